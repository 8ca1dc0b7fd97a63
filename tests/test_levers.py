"""A lever or a target is one file and one line. Also the refitted head, against its equations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import PREPROCESS, batch, builder_of, picture, pixels, tiny_vit
from test_traced import Around, dinov2
from torch.testing import assert_close
from toy_lever import FewerBlocks

import tersa
from tersa.certify.images import ImageSet
from tersa.levers.head import RefittedHead
from tersa.levers.int8 import Int8
from tersa.levers.shortcut import Shortcut
from tersa.levers.tokens import TokenReduction
from tersa.measure.ridge import fit_ridge
from tersa.models.cascade import Cascade
from tersa.models.devices import as_run
from tersa.models.spec import Reduction
from tersa.search.plan import only_rounds, with_lever
from tersa.search.scorer import Aim, Found, Scorer
from tersa.targets import TARGETS
from tersa.targets.onnxruntime import OnnxRuntime
from tersa.tasks.classify import TopOneBudget

PICTURES = [picture(seed) for seed in range(300)]
CUT = Shortcut(), TokenReduction("topk", (12, 6, 3))


def test_a_new_lever_is_searched_certified_shipped_and_reported(tmp_path, monkeypatch, quick_costs):
    """The last two blocks of this model add next to nothing."""
    vit = tiny_vit(outputs=None).requires_grad_(False)
    for layer in (layer for block in vit.blocks[2:] for layer in (block.attention.out, block.mlp.down)):
        layer.weight *= 0.01
        layer.bias *= 0.01
    monkeypatch.setattr(OnnxRuntime, "levers", ("tersa.levers.int8:Int8", "toy_lever:FewerBlocks"))
    report = tersa.speedup(vit, PICTURES, output=tmp_path / "fast").report
    assert report["budget_met"] and report["chosen"]["description"] == "the model in int8, with 2 blocks"
    assert [row["name"] for row in report["levers"]] == ["Original", "ONNX Runtime", "int8", "Fewer blocks"]
    x = batch(vit, PICTURES[:8])
    assert torch.cosine_similarity(tersa.load(tmp_path / "fast")(x), vit(x)).min() > 0.99


def test_a_new_target_needs_no_onnx(checkpoint, photos, tmp_path, monkeypatch, quick_costs):
    monkeypatch.setitem(TARGETS, "eager", "toy_target:Eager")
    monkeypatch.setattr("tersa.graph.writer.Writer.new", pytest.fail)
    folder = tmp_path / "fast"
    result = tersa.speedup(checkpoint, photos, 10, target="eager", reducer="topk", draft=False, output=folder)
    assert result.report["certificate"]["verdict"] == "certified" and result.report["chosen"]["schedule"]
    assert not list(folder.glob("*.onnx")) and (folder / "eager.safetensors").exists()
    assert_close(tersa.load(folder)(pixels()), tersa.load(folder, runtime="torch")(pixels()))
    assert tersa.Predictor(folder)(picture(900))[0]["label"] in result.model.labels
    assert tersa.verify(folder, [picture(seed) for seed in range(900, 1000)])["certificate"]["verdict"] != "broken"


def test_a_plan_has_one_lever_of_a_kind_and_rounds_last():
    plan = with_lever(with_lever((Shortcut(), Int8()), FewerBlocks(3)), FewerBlocks(2))
    assert plan == (Shortcut(), FewerBlocks(2), Int8()) and not only_rounds(plan) and only_rounds((Shortcut(), Int8()))


def test_outputs_are_kept_under_the_hash_of_the_file(monkeypatch):
    builder = builder_of(tiny_vit(), PICTURES[:8])
    first = Scorer(builder, TopOneBudget(1), 1, "").outputs((FewerBlocks(2),), builder.images)
    builder.free_memory()
    apply = FewerBlocks.apply
    monkeypatch.setattr(FewerBlocks, "apply", lambda _, *given: apply(FewerBlocks(1), *given))
    assert abs(Scorer(builder, TopOneBudget(1), 1, "").outputs((FewerBlocks(2),), builder.images) - first).max() > 0.1


def with_training(vit):
    images = ImageSet.of([PREPROCESS.read(one) for one in PICTURES], PREPROCESS)
    images = replace(images, original=images.outputs(as_run(vit), 50, ""))
    builder = builder_of(vit, images[:60], preprocess=PREPROCESS)
    builder.training = images[60:]
    return builder


@pytest.mark.parametrize("switches", [{}, {"outputs": None}, {"prefix": 0, "class_token": False, "pooling": "mean"}])
def test_the_refitted_head_is_a_ridge_regression_on_what_the_cut_changed(switches):
    builder = with_training(tiny_vit(**switches).requires_grad_(False))
    cut, training, x = (
        builder.variant(CUT).module.requires_grad_(False),
        builder.training,
        torch.from_numpy(builder.images.pixels()),
    )

    def read(pixels):
        states = [cut.advance(cut.start(pixels), stop=block).x for block in (1, 2, 3, 4)]
        return torch.cat([state.mean(1) if "pooling" in switches else state[:, 0] for state in states], 1)

    seen = torch.from_numpy(training.pixels())
    weight, bias = fit_ridge(read(seen).numpy(), training.original - cut(seen).numpy())
    expected, plan = cut(x) + read(x) @ weight.T + bias, (*CUT, RefittedHead(CUT))
    for actual in builder.variant(plan).module(x).detach().numpy(), builder.runtime(plan)(x.numpy()):
        assert np.median(abs(actual - expected.numpy())) < 1e-3
    original = torch.from_numpy(builder.images.original)
    assert (expected - original).norm() < 0.7 * (cut(x) - original).norm()


def test_the_head_corrects_what_a_users_own_head_gives():
    model = Around(dinov2(), lambda backbone, head, x: head(backbone(x).pooler_output)).eval().requires_grad_(False)
    builder = with_training(model)
    cut = (TokenReduction("topk", (3,) * (builder.vit.spec.architecture.depth - 1)),)
    x, original, refitted = builder.images.pixels(), builder.images.original, (*cut, RefittedHead(cut))
    before, after = (np.linalg.norm(builder.runtime(plan)(x) - original) for plan in (cut, refitted))
    assert after < 0.8 * before and builder.variant(refitted).gmacs == builder.variant(cut).gmacs


def test_the_head_replaces_a_cut_that_it_mends_and_leaves_the_original_whole():
    builder = with_training(vit := tiny_vit().requires_grad_(False))
    scorer = Scorer(builder, TopOneBudget(0.1), 8, "")
    found = Found((scorer.exact, cut := scorer.trial(CUT)))
    _, mended = RefittedHead.search(scorer, found, Aim(1)).trials
    assert mended.plan == (*CUT, RefittedHead(CUT)) and mended.distortion < cut.distortion / 2
    refitted = builder.variant(mended.plan).module
    for whole in refitted.reduced(Reduction()), Cascade([], refitted, close_call=1e9):
        assert_close(whole(pixels()), vit(pixels()))
    builder.training = builder.training[:0]
    assert RefittedHead.search(scorer, found, Aim(1)) is found
