"""The one calibration and the one quantiser, against their equations."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import PREPROCESS, builder_of, file_of, in_int8, lively, picture, pixels, tiny_vit
from hypothesis import given
from hypothesis import strategies as st
from test_traced import Hybrid
from torch import nn
from torch.testing import assert_close

from tersa.graph import linear_int8, rounding
from tersa.graph.calibration import Calibration, calibrate
from tersa.graph.conv_int8 import equalized
from tersa.graph.from_module import trace_module
from tersa.graph.from_vit import vit_graph
from tersa.graph.int8 import quantized
from tersa.graph.layers import layers
from tersa.graph.saving import session_of
from tersa.graph.session import Session
from tersa.levers.int8 import Int8
from tersa.levers.tokens import TokenReduction
from tersa.models.traced_spec import TracedSpec
from tersa.search.scorer import Aim, Found, Scorer
from tersa.tasks.classify import TopOneBudget

X = np.stack([PREPROCESS(picture(seed)) for seed in range(40)])


def error(graph, expected, x=X[24:]):
    return np.linalg.norm(session_of(graph, 1)(x) - expected) / np.linalg.norm(expected)


def worst_pair(levels):
    """The most that two neighbours of (out, in) weights can add up to, with inputs of 255."""
    pairs = np.asarray(levels, int)[:, : levels.shape[1] // 2 * 2].reshape(len(levels), -1, 2)
    return 255 * max(pairs.clip(0).sum(2).max(), -pairs.clip(max=0).sum(2).min())


@pytest.mark.parametrize("lazy", [2, 64])
def test_rounding_with_compensation_follows_its_equations(lazy, monkeypatch):
    """Each weight is rounded once the later ones have moved to their least-squares best, given the earlier."""
    monkeypatch.setattr(rounding, "LAZY_COLUMNS", lazy)
    random = torch.Generator().manual_seed(0)
    x = torch.randn(6, 3, generator=random) @ torch.randn(3, 40, generator=random)
    exact = 20 * torch.randn(5, 6, generator=random)
    damped, expected = (x @ x.T) / (x @ x.T).diag().mean() + rounding.DAMPING * torch.eye(6), exact.clone()
    for done in range(6):
        errors = exact[:, :done] - expected[:, :done]
        best = exact[:, done:] + errors @ damped[:done, done:] @ damped[done:, done:].inverse()
        expected[:, done] = best[:, 0].round().clamp(-63, 63)
    assert_close(levels := rounding.compensated(exact, x @ x.T, paired=False), expected)
    assert ((levels - exact) @ x).norm() < 0.8 * ((exact.round() - exact) @ x).norm()


@given(st.integers(0, 1000), st.integers(2, 41), st.booleans())
def test_no_two_neighbours_can_saturate(seed, inputs, paired):
    random = torch.Generator().manual_seed(seed)
    weight = torch.randn(7, inputs, generator=random) + seed % 3 - 1
    x = torch.randn(50, 2, generator=random) @ torch.randn(2, inputs, generator=random)
    scale = rounding.weight_scales(weight, paired)
    levels = rounding.rounded(weight / scale[:, None], rounding.block_moments(x), paired)
    assert worst_pair(levels) < 2**15 and levels.abs().max() <= (127 if paired else 63)
    assert (scale <= rounding.weight_scales(weight, False)).all()


def test_a_convolutions_neighbours_are_its_channels():
    graph = trace_module(lively(Hybrid()), pixels(1))
    convs = [calibrate(graph, lambda: X[:8, None], 1).convs[layer.name] for layer in layers(graph)[:5]]
    stem, grouped, pointwise, depthwise, _ = (conv.levels.transpose(0, 2, 3, 1) for conv in convs)
    for levels in stem, grouped, pointwise:
        assert worst_pair(levels.reshape(len(levels), -1)) < 2**15
    assert [abs(levels).max() > 63 for levels in (stem, grouped, pointwise, depthwise)] == [True, False, True, True]


def test_any_layers_can_be_int8_and_equalising_changes_nothing():
    graph, spec = (
        trace_module(model := lively(Hybrid()), pixels(1)),
        TracedSpec(traced="Hybrid", preprocess=PREPROCESS, output_shape=(4,)),
    )
    expected, every = model.eval()(torch.from_numpy(X[24:])).detach().numpy(), layers(graph)
    calibration = Calibration.of(calibrate(graph, lambda: X[:24, None], threads=1).arrays())
    assert [layer.is_conv for layer in every] == [True] * 5 + [False] * 3
    assert any(gain.max() > 1.1 for gain in calibration.gains.values())
    assert error(equalized(graph, calibration.gains), expected) < 1e-4
    for chosen in range(8), *([index] for index in range(8)), [0, 2, 4, 6]:
        content = file_of(quantized(graph, calibration, [every[index].name for index in chosen]), spec)
        onnx.checker.check_model(content)
        actual = (session := Session(content))(X[24:])
        assert 0 < np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
        np.testing.assert_array_equal(session(X[-1:]), actual[-1:])
    assert error(graph, expected) < 1e-5


@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_smoothing_outlier_channels_cuts_the_error(norm, monkeypatch):
    vit = tiny_vit(mlp_width=256, norm=norm).requires_grad_(False)
    for block in vit.blocks:
        block.mlp.up.weight[0] *= 60
        block.mlp.down.weight[:, 0] /= 60
        block.norm2.weight[1] *= 30
        block.mlp.up.weight[:, 1] /= 30
    expected = vit(torch.from_numpy(X[24:])).numpy()
    smoothed = error(in_int8(vit_graph(vit), X[:24]), expected)
    plain = lambda inputs: linear_int8.Transform(0 * inputs.total, 0 * inputs.total + 1)  # noqa: E731
    monkeypatch.setattr(linear_int8.LinearInputs, "best_transform", plain)
    assert smoothed < 0.05 and smoothed < error(in_int8(vit_graph(vit), X[:24]), expected) / 2


class OneLayer(nn.Module):
    """Its tokens are rows of pixels, of which the first is far larger. The second product stands for a head."""

    def __init__(self, loud):
        super().__init__()
        self.layer, self.sizes = nn.Linear(96, 8), torch.tensor([loud] + [1.0] * 31)[:, None]

    def forward(self, x):
        return (self.layer((x.transpose(1, 2).flatten(2) + 1) * self.sizes) / self.sizes) @ torch.eye(8)


def test_a_scale_per_token_is_used_only_where_it_pays():
    for loud in 100.0, 1.0:
        graph, x = trace_module(model := lively(OneLayer(loud)), pixels(1)), pixels(16).numpy()
        expected = model(torch.from_numpy(x)).detach().numpy()
        by_image, by_token = (error(in_int8(graph, x, inputs=each), expected, x) for each in ("by image", "by token"))
        assert by_token < by_image / 10 if loud > 1 else by_token == by_image


def test_an_input_that_is_rounded_twice_leaves_only_the_error_of_the_weights():
    graph, x = trace_module(lively(OneLayer(30.0)), pixels(1)), pixels(16).numpy()
    calibration, layer, expected = calibrate(graph, lambda: x[:, None], 1), layers(graph)[0], graph.clone()
    int8, rounded_layer = calibration.linears[layer.name], layers(expected)[0]
    weight = int8.levels * int8.scale
    rounded_layer.node.inputs[1].const_value = ir.Tensor(weight * int8.smoothing[:, None])
    rounded_layer.added.const_value = ir.Tensor(int8.fine_bias + int8.shift @ weight)
    outputs = session_of(expected, 1)(x)
    once, twice = (
        error(quantized(graph, calibration, [layer.name], each), outputs, x) for each in ("by image", "twice")
    )
    assert twice < once / 100


def test_the_bias_absorbs_the_mean_error():
    graph, x = trace_module(model := lively(OneLayer(1.0)), pixels(1)), pixels(4)
    errors = session_of(in_int8(graph, x), 1)(x.numpy()) - model(x).detach().numpy()
    assert abs(errors.mean((0, 1))).max() < 1e-5 < 1e-3 < errors.std()


@pytest.mark.parametrize("spread", [0, 1e-4])
def test_inputs_that_hardly_vary_are_calibrated_too(spread):
    graph, x = trace_module(model := lively(OneLayer(1.0)), pixels(1)), 3.3 + spread * pixels(8)
    assert error(in_int8(graph, x), model(x).detach().numpy(), x.numpy()) < 1e-3


def test_one_calibration_serves_every_cut_and_any_choice_of_a_vits_layers(monkeypatch):
    builder, cut = builder_of(tiny_vit(), [picture(seed) for seed in range(8)]), TokenReduction("topk", (50, 40, 30))
    whole = builder.built((Int8(),)).files["model.onnx"]
    monkeypatch.setattr("tersa.levers.int8.calibrate", pytest.fail)
    some = builder.built((cut, Int8((0, 5, 6)))).files["model.onnx"]
    assert [file.count(b"\x0dMatMulInteger") for file in (whole, some)] == [25, 3]
    assert builder.in_words((cut, Int8((0, 5, 6)))) == "the model with 3 of its 25 layers in int8, on 72% of its tokens"


@pytest.mark.parametrize("model", [tiny_vit(), lively(Hybrid())], ids=["vit", "traced"])
def test_where_int8_does_harm_the_search_leaves_the_worst_layers_out(model):
    builder = builder_of(model, [picture(seed) for seed in range(24)], preprocess=PREPROCESS)
    builder.images = replace(builder.images, original=builder.runtime(())(builder.images.pixels()))
    spent = Scorer(builder, TopOneBudget(1), 8, "").rounded.spent
    loose, scorer = (Scorer(builder, TopOneBudget(spent * times), 8, "") for times in (10, 0.5))
    assert all(trial.plan[-1].layers is None for trial in Int8.search(loose, Found(), Aim(1)).trials)
    trials = Int8.search(scorer, Found(), Aim(1, close_calls=True)).trials
    linear = next(Int8.options(builder)).layers
    some = [trial for trial in trials if trial.plan[-1].layers not in (None, linear)]
    assert {trial.plan[-1] for trial in trials} >= {Int8(linear, "twice"), *[Int8(linear)] * bool(linear)}
    assert len(some) > 1 and some[0].distortion < some[-1].distortion < scorer.rounded.distortion
    assert {*some[0].plan[-1].layers} < {*some[-1].plan[-1].layers}
