"""A cascade, in PyTorch against its equations, and in ONNX against PyTorch."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from helpers import PREPROCESS, builder_of, needs_cuda, pixels, randomized, tiny_vit
from torch.testing import assert_close

from tersa import TersaError
from tersa.adapt.from_cnn import import_network
from tersa.certify.images import ImageSet
from tersa.graph.checks import check_draft_export
from tersa.graph.from_draft import draft_graph, trace_trunk
from tersa.graph.saving import session_of
from tersa.jobs.speedup import shipping
from tersa.jobs.speedup.candidates import Candidate, Stage
from tersa.jobs.speedup.cascade import shapes
from tersa.jobs.speedup.shipping import in_pytorch
from tersa.levers.int8 import Int8
from tersa.levers.shortcut import Shortcut
from tersa.levers.tokens import TokenReduction
from tersa.models.draft import colour_change, gaps, image_statistics
from tersa.models.spec import Limits
from tersa.targets.cuda.runtime import TorchRuntime
from tersa.targets.design import Variant
from tersa.tasks import find_task

X = pixels(24) * torch.linspace(0.2, 2, 24).view(-1, 1, 1, 1) + torch.linspace(-1, 1, 72).sin().view(24, 3, 1, 1)
PLAN = Shortcut(), TokenReduction("topk", (64, 40, 40))
NO_CLASS_TOKEN = {"prefix": 0, "class_token": False, "pooling": "attention"}


@cache
def draft_of(form, **switches):
    """The margin's limit stops half of X, and each of the others a fifth."""
    task = find_task((vit := tiny_vit(**switches)).spec)
    if form == "network":
        draft = shapes.with_new_head(import_network(timm.create_model("test_resnet")), task)
        randomized(draft.trunk)
    elif form == "small ViT":
        draft = shapes.as_it_is(tiny_vit(prefix=3, pooling="class_and_mean", depth=2), task)
    else:
        randomized((draft := shapes.first_blocks(vit, task)).head)
    randomized(draft.detector)
    draft.basis = torch.empty(draft.width, 3)
    for buffer in draft.centre, draft.scale, draft.basis:
        buffer.normal_(generator=torch.Generator().manual_seed(buffer.numel()))
    limits = draft.uncertainties(X, *draft(X)).quantile(torch.tensor([0.5, 0.8, 0.8, 0.8]), 0).diag().tolist()
    limits = Limits(**dict(zip(Limits.model_fields, limits, strict=True)))
    draft.spec = draft.spec.model_copy(update={"directions": 3, "limits": limits})
    return Variant(draft, lambda: draft_graph(draft, trace_trunk(draft)))


def builder_for(target="onnxruntime", **switches):
    images = ImageSet.of(list(np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)), PREPROCESS)
    return builder_of(tiny_vit(**switches).requires_grad_(False), images, target)


def joined(builder, drafts, *plans, close_call=None, activation=None):
    """The design of these stages."""
    stages = tuple(Stage(model, "", 1, None, None) for model in (*drafts, *plans))
    thresholds = *(-draft.module.spec.limits.margin for draft in drafts), close_call
    return shipping.design_of(builder, Candidate(stages, thresholds[: len(stages) - 1], 1, 0), activation)


def design_of(*forms, **switches):
    """Half of the images that reach the fallback are close calls."""
    builder, drafts = builder_for(**switches), [draft_of(form, **switches) for form in forms]
    logits, drafted = in_pytorch(joined(builder, drafts, PLAN, (), close_call=0)).route(X)
    return joined(builder, drafts, PLAN, (), close_call=gaps(logits[~drafted], False).quantile(0.49).item())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("form", ["network", "small ViT", "first blocks"])
def test_every_draft_runs_in_half_precision(form, device):
    model = in_pytorch(design_of(form))
    logits, drafted = model.route(X)
    ours, by_draft = TorchRuntime.of_model(model, torch.device(device), half=True).route(X.numpy())
    assert (by_draft == drafted.numpy()).mean() > 0.8 and by_draft.any()
    assert np.median(abs(ours - logits.detach().numpy())) < 0.02


def is_sure(draft, image):
    guess, features = (tensor[0] for tensor in draft(image[None]))
    rows = torch.arange(0, 32, 5)
    contrasts = [(c[(rows + gap).clamp_max(31)] - c[rows]).abs().mean() for gap in (1, 2, 4) for c in image]
    statistics = torch.cat([image[:, rows].mean((1, 2)), (torch.stack(contrasts) + 1e-5).log()])
    assert_close(image_statistics(image[None])[0], statistics)
    f, basis, limits = (features - draft.centre) * draft.scale, draft.basis, draft.spec.limits
    residual = f - basis @ basis.T @ f
    return (
        guess.topk(2).values.diff() / (residual.square().mean() + 1e-5) <= limits.margin
        and residual.norm() <= limits.unfamiliar
        and draft.detector(torch.cat([statistics, features])).max() <= limits.degraded
    )


def test_the_routing_against_its_equations():
    builder, design = builder_for(), design_of("first blocks", "small ViT")
    model, answered_by = in_pytorch(design), []
    for image, answer, by_draft in zip(X, *model.route(X), strict=True):
        sure = [bool(is_sure(draft, image)) for draft in model.drafts]
        sure += [model.fallback(image[None])[0].topk(2).values.diff() <= -design.close_call, True]
        outputs = [draft(image[None])[0] for draft in model.drafts] + [
            model.fallback(image[None]),
            builder.vit(image[None]),
        ]
        answered_by.append(stage := sure.index(True))
        assert_close(answer, outputs[stage][0], atol=1e-4, rtol=1e-4)
        assert by_draft == (stage < 2)
    assert set(answered_by) == {0, 1, 2, 3}


def test_only_the_unsure_rows_take_the_fallback():
    model, sizes = in_pytorch(joined(builder_for(), [draft_of("first blocks")], PLAN)), []
    model.fallback.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    drafted = model.route(X)[1]
    model(X[drafted])
    assert sizes == [(~drafted).sum()]


@pytest.mark.parametrize(
    ("target", "forms", "switches"),
    [
        ("onnxruntime", [], {}),
        ("onnxruntime", ["first blocks"], NO_CLASS_TOKEN),
        ("onnxruntime", ["network", "first blocks", "small ViT"], {}),
        ("openvino", ["network", "first blocks"], {}),
        ("portable", ["network"], {}),
    ],
)
def test_the_file_agrees_with_pytorch(target, forms, switches):
    builder, design = builder_for(target, **switches), design_of(*forms, **switches)
    design = design if builder.target.branches else joined(builder, design.drafts, PLAN)
    files, model = (built := builder.build(design)).files, in_pytorch(design)
    logits, drafted = built.runtime.route(X.numpy())
    assert drafted.tolist() == model.route(X)[1].tolist()
    assert_close(torch.from_numpy(logits), model(X), atol=1e-3, rtol=1e-3)
    if target == "onnxruntime":
        graph = onnx.load_from_string(files["model.onnx"]).graph
        assert [value.name for value in (*graph.input, *graph.output)] == ["pixel_values", "logits"]
        onnx.checker.check_model(files["model.onnx"], full_check=True)


@pytest.mark.parametrize(("channels", "bgr"), [(3, False), (3, True), (1, False)])
def test_a_draft_sees_the_colours_that_it_was_made_for(channels, bgr):
    own = PREPROCESS.model_copy(update={"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)})
    given = PREPROCESS.model_copy(update={"bgr": bgr}).with_channels(channels)
    pictures = np.random.default_rng(0).integers(0, 256, (2, 32, 32, channels), np.uint8).repeat(4 - channels, -1)
    changed = torch.conv2d(*map(torch.from_numpy, (given.normalize(pictures), *colour_change(given, own))))
    np.testing.assert_allclose(changed, own.normalize(pictures), atol=1e-5)


def test_a_wrong_export_of_a_draft_is_caught(monkeypatch):
    draft = draft_of("first blocks").module
    check_draft_export(draft, session_of(draft_graph(draft, None), 1), X[:5].numpy())
    monkeypatch.setattr("tersa.graph.from_draft.FLAT", 5.0)
    with pytest.raises(TersaError, match="differs from PyTorch"):
        check_draft_export(draft, session_of(draft_graph(draft, None), 1), X[:5].numpy())


def test_in_int8_an_answer_does_not_depend_on_its_batch():
    builder = builder_for()
    rounded = builder.variant((Int8(),), draft_of("first blocks"))
    run = builder.build(joined(builder, [rounded], (*PLAN, Int8()), (), close_call=design_of().close_call)).runtime
    assert np.array_equal(run(X.numpy()), np.concatenate([run(one[None]) for one in X.numpy()]))


def test_the_stage_for_close_calls_shares_the_fallbacks_int8_weights(monkeypatch):
    monkeypatch.setattr("tersa.graph.saving.LARGE_CONSTANT", 1000)
    builder, plans = builder_for(), [(*PLAN, Int8()), (Shortcut(), Int8(inputs="by token"))]
    first, second = (builder.runtime(plan)(X.numpy()) for plan in plans)
    close = (margins := gaps(torch.from_numpy(first), False).numpy()) < (least := float(np.median(margins)))
    built = builder.build(joined(builder, [], *plans, close_call=least))
    np.testing.assert_allclose(built.runtime(X.numpy()), np.where(close[:, None], second, first), atol=1e-5)
    weights = onnx.load_from_string(built.files["model.onnx"]).graph.initializer
    assert sum(weight.data_type == onnx.TensorProto.INT8 for weight in weights) == 1 + 4 * 6


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_image_that_is_not_finite_falls_back(value):
    builder, design, image = builder_for(), design_of("first blocks"), torch.full((1, 3, 32, 32), value)
    assert not in_pytorch(design).route(image)[1] and not builder.build(design).runtime.route(image.numpy())[1]


def test_the_runtime_finds_a_later_stages_int8_weights_in_its_own_branch(tmp_path, monkeypatch):
    """It would not pack those that lie further out, and a convolution would take four times as long."""

    def inner(graph, name):
        return next(one.g for node in graph.node for one in node.attribute if one.name == name)

    monkeypatch.setattr("tersa.graph.saving.LARGE_CONSTANT", 1000)
    files = (builder := builder_for()).build(joined(builder, [draft_of("first blocks")], (Int8(),))).files
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "a.onnx"), 3
    onnxruntime.InferenceSession(files["model.onnx"], options)
    branch = inner(inner(onnx.load(tmp_path / "a.onnx").graph, "body"), "else_branch")
    weights = {
        name
        for node in branch.node
        if "Quantize" in node.op_type or "Integer" in node.op_type
        for name in node.input[1:2]
    }
    assert len(weights) > 10 and weights <= {one.name for one in branch.initializer}


@pytest.mark.parametrize("form", ["network", "first blocks"])
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "portable", "cuda"])
def test_a_draft_alone_answers_every_image_and_marks_those_that_its_guards_stop(form, target):
    draft = draft_of(form).answering_from(0)
    built = (builder := builder_for(target)).build(joined(builder, [draft], activation="softmax"))
    model, files = built.runtime, built.files
    logits, features = draft.module(X)
    limits = draft.module.spec.limits
    known = (draft.module.uncertainties(X, logits, features)[:, 1:3] <= torch.tensor(limits.values[1:3])).all(1)
    scores, familiar = model.route(X.numpy())
    np.testing.assert_allclose(scores, logits.softmax(1).detach(), atol=1e-4)
    assert familiar.tolist() == known.tolist() and 0 < familiar.mean() < 1
    if "model.onnx" in files:
        graph = onnx.load_from_string(files["model.onnx"]).graph
        assert [output.name for output in graph.output] == ["logits", "familiar"] and b"then_branch" not in files[
            "model.onnx"
        ]
