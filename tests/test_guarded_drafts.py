"""Drafts of masks, values and maps of values, which only their guards stop."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from helpers import (
    PREPROCESS,
    copy_run,
    forbid_repeats,
    needs_chromium,
    opened,
    picture,
    pixels,
    private_report,
    randomized,
    tiny_vit,
    without_near_copies,
    write,
)
from PIL import Image, ImageEnhance
from torch import nn

import tersa
from tersa.certify.images import ImageSet
from tersa.data.listing import Listing
from tersa.graph.from_draft import draft_graph, trace_trunk
from tersa.jobs.speedup.cascade import distil, guards, shapes, views
from tersa.kinds import resolve
from tersa.models.spec import Scale
from tersa.models.traced_spec import TracedSpec
from tersa.targets import find_target
from tersa.targets.design import Design, Variant
from tersa.tasks import find_task

COLOURS = ["red", "green", "blue"]
DESCRIBED = {"mean": 0.5, "std": 0.5, "image_size": 32}
AS_SEGMENTER = {"task": "segment", "classes": COLOURS} | DESCRIBED


def task_for(name, shape, preprocess=PREPROCESS, **fields):
    return find_task(TracedSpec(traced="model", preprocess=preprocess, output_shape=shape, task=name, **fields))


def small_network():
    torch.manual_seed(0)
    return timm.create_model("test_resnet").eval()


class Tinted(nn.Module):
    """It sees each pixel's colours through a tint, and does much work for nothing. `finish` makes its output."""

    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.finish, self.idle = finish, randomized(nn.Sequential(nn.Conv2d(3, 64, 3, 1, 1), nn.Conv2d(64, 3, 3, 1, 1)))

    def forward(self, x):
        return self.finish(8 * (x + x.new_tensor([0.2, 0, -0.1])[:, None, None]) + 1e-3 * self.idle(x))


def true_mask(image):
    return np.asarray(image).argmax(-1).astype(np.uint8)


def write_set(folder, seeds, truth=true_mask, suffix="png"):
    for seed in seeds:
        write(folder / f"images/{seed}.png", image := picture(seed))
        if truth:
            write(folder / f"labels/{seed}.{suffix}", Image.fromarray(truth(image)))
    return folder


def quickly(patch):
    patch.setattr(distil, "MOST_VIEWS", 16)
    patch.setattr(views, "MOST_MIXED", 1)
    without_near_copies(patch)
    patch.setattr("tersa.jobs.speedup.shipping.resident_mb", lambda *_: 1.0)


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    home = tmp_path_factory.mktemp("masks")
    write_set(home / "data/train", range(140))
    write_set(home / "data/val", range(200, 300))
    write_set(home / "data/test", range(300, 320), truth=None)
    with pytest.MonkeyPatch.context() as patch:
        quickly(patch)
        tersa.speedup(Tinted(), home / "data", 4, draft=small_network(), output=home / "fast", **AS_SEGMENTER)
    return home / "fast"


def test_a_draft_that_differs_from_the_original_is_certified_on_true_masks(fast, tmp_path):
    report = private_report(fast)
    assert report["budget_met"] and report["draft"]["share"]["value"] > 0.9 and not report["with_labels"]
    assert "on the true masks" in report["verdict"] and "each of 3 classes" in report["verdict"]
    assert report["quality"]["mean_iou"]["value"] < 0.9 and report["quality"]["true_iou_drop"]["value"] < 0
    assert {name.partition("/")[0] for name in report["images"]["calibration"]} == {"val"}
    new = write_set(tmp_path, range(400, 460))
    before, after = tersa.evaluate(Tinted(), new, **AS_SEGMENTER)["miou"], tersa.evaluate(fast, new)["miou"]
    assert after > before and tersa.load(fast)(pixels()).shape == Tinted()(pixels()).shape


def test_degraded_images_go_to_the_original(fast, tmp_path, cli):
    files = [write(tmp_path / f"{seed}.png", picture(seed)) for seed in range(500, 520)]
    dark = [ImageEnhance.Brightness(picture(seed)).enhance(0.1) for seed in range(500, 520)]
    assert cli("predict", fast, *files, "--show-path")[1].count(",draft,") >= 18
    rows, expected = list(tersa.predict(fast, dark, show_path=True)), tersa.predict(Tinted(), dark, **AS_SEGMENTER)
    assert {row["path"] for row in rows} == {"fallback"}
    assert np.mean([row["mask"] == other["mask"] for row, other in zip(rows, expected, strict=True)]) > 0.98


def test_verify_takes_new_masks_and_is_undecided_without_them(fast, tmp_path):
    new = write_set(tmp_path / "new", range(600, 700))
    with_masks, without = (tersa.verify(fast, new, original=Tinted(), folder_labels=read) for read in (True, False))
    assert with_masks["certificate"]["verdict"] == "certified" and with_masks["class_ious"][0]["true_iou"] > 0.7
    assert without["certificate"]["verdict"] == "undecided" and without["certificate"]["labels_could_certify"]
    assert with_masks["fallback"]["value"] < 0.1 and without["certificate"]["images"] == 100


@needs_chromium
def test_the_report_shows_each_classes_true_iou(fast):
    with opened(fast.with_name("fast.work") / "report.html") as page:
        assert "True IoU after" in page.inner_text(".classes") and "True mean IoU before" in page.inner_text("body")


@pytest.mark.parametrize(("target", "fallback"), [("onnxruntime", False), ("portable", True), ("openvino", True)])
def test_another_target_or_no_fallback_keeps_the_drafts(fast, tmp_path, monkeypatch, target, fallback):
    quickly(monkeypatch)
    monkeypatch.setattr("tersa.jobs.speedup.cascade.drafts.distil", lambda *_: pytest.fail("it was trained again"))
    options = {"target": target, "fallback": fallback, "output": copy_run(fast, tmp_path / "out"), "resume": True}
    report = tersa.speedup(Tinted(), fast.parent / "data", 4, draft=small_network(), **options, **AS_SEGMENTER).report
    [row] = tersa.Predictor(tmp_path / "out", show_path=True)(picture(500))
    assert report["budget_met"] and len(report["stages"]) == 1 + fallback and row["path"] == "draft"
    assert (row["mask"] == true_mask(picture(500))).mean() > 0.8 and row.get("unfamiliar") is (
        None if fallback else False
    )


def test_with_no_masks_it_says_what_they_would_give(fast, tmp_path, monkeypatch):
    quickly(monkeypatch)
    options = {"folder_labels": False, "draft": small_network(), "output": tmp_path / "out"} | AS_SEGMENTER
    report = tersa.speedup(Tinted(), fast.parent / "data", 4, **options).report
    outlook = report["with_labels"]
    assert not report["draft"] and outlook["drop"] > 4 and outlook["speedup"] > 10 * report["speedup"]["value"]
    assert 57 <= outlook["fewest_labels"] < outlook["labels"] < 1000
    assert f"about {outlook['labels']} would decide" in (tmp_path / "out/report.html").read_text()
    with pytest.raises(tersa.TersaError, match="with true masks in a folder `val`"):
        tersa.speedup(Tinted(), fast.parent / "data", 4, fallback=False, resume=True, **options)


def test_a_regression_is_certified_on_true_values(tmp_path, monkeypatch):
    """The original is a ViT whose weights are saved. The values come in a table of --labels, in a unit far from 1."""
    quickly(monkeypatch)
    original = tiny_vit(outputs=1, labels=("age",), task="regression")
    files = [write(tmp_path / f"in/{seed}.png", picture(seed)) for seed in range(400)]
    x = torch.from_numpy(np.stack([PREPROCESS(file) for file in files]))
    colours, outputs = torch.cat([x.mean((2, 3)), torch.ones(400, 1)], 1), original(x).detach()
    original.head.weight.data *= 100
    original.head.bias.data = 100 * original.head.bias + 5000
    truth = 100 * colours @ torch.linalg.lstsq(colours, outputs).solution + 5000
    table = write(
        tmp_path / "ages.csv", "file,age\n" + "".join(f"{n}.png,{one.item()}\n" for n, one in enumerate(truth))
    )
    options = {"labels": table, "draft": small_network(), "reducer": "topk", "output": tmp_path / "fast"}
    report = tersa.speedup(original, tmp_path / "in", 5, **options).report
    assert report["budget_met"] and "points of R² on the true values" in report["verdict"] and report["draft"]["views"]
    assert report["quality"]["r2_drop"]["value"] > 5 and report["quality"]["true_r2"]["value"] > 0.8
    in_onnx, in_torch = (tersa.load(tmp_path / "fast", runtime=one)(x[:20]) for one in ("fastest", "torch"))
    assert (in_onnx - in_torch).abs().median() < 0.05 * truth.std()
    assert json.loads((tmp_path / "fast/tersa.json").read_text())["drafts"][0]["scale"]["mean"][0] > 4000
    forbid_repeats(monkeypatch)
    assert tersa.speedup(original, tmp_path / "in", 8, resume=True, **options).report["draft"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "−2", "1,250"], [1.5, -2, 1.25]),
        (["1.5", "", "n/a"], [1.5, np.nan, np.nan]),
        (["1,500", "2", "3"], None),
    ],
)
def test_true_values_are_read_as_a_spreadsheet_saves_them(cells, values, tmp_path):
    write_set(tmp_path, range(3), truth=None)
    write(tmp_path / "labels.csv", "file;age\n" + "".join(f"{seed}.png;{cell}\n" for seed, cell in enumerate(cells)))
    with nullcontext() if values else pytest.raises(tersa.TersaError, match=r"could be 1\.500 or 1500"):
        found = task_for("regression", (1,), labels=("age",)).known_labels(Listing(tmp_path))[1]
        np.testing.assert_array_equal(found[:, 0], values)


def test_a_map_of_values_is_certified_on_true_maps(tmp_path, monkeypatch):
    def depth(image):
        values = 1000 + 16 * np.asarray(image, np.float32)[..., 1] / 255 * 50
        values[:4] = 0
        return values.astype(np.uint16)

    quickly(monkeypatch)
    original, described = Tinted(lambda x: 1400 + 50 * x[:, 1] + 20 * x[:, 0]), {"task": "regression"} | DESCRIBED
    data = write_set(tmp_path / "data", range(300), depth)
    (data / "labels").rename(data / "depth")
    with pytest.raises(tersa.TersaError, match="has many zeros"):
        tersa.speedup(original, data, 5, **described)
    described["ignore"] = 0
    report = tersa.speedup(original, data, 5, draft=small_network(), output=tmp_path / "fast", **described).report
    assert report["budget_met"] and report["draft"] and report["images"]["labelled"] == report["certificate"]["images"]
    new = write_set(tmp_path / "new", range(400, 420), depth, "tif")
    assert (
        tersa.evaluate(tmp_path / "fast", new, ignore=0)["rmse"]
        < tersa.evaluate(original, new, **described)["rmse"]
        < 200
    )
    assert tersa.load(tmp_path / "fast")(pixels()).shape == (2, 32, 32)


@pytest.mark.parametrize(
    ("name", "shape", "activation", "student"),
    [
        ("segment", (3, 8, 8), None, tiny_vit),
        ("segment", (32, 32, 3), "softmax", small_network),
        ("segment", (20, 20), "sigmoid", lambda: "uniform_t"),
        ("regression", (2, 16, 16), None, small_network),
        ("regression", (2,), "sigmoid", tiny_vit),
    ],
)
def test_a_drafts_file_gives_what_it_does_in_the_originals_form(name, shape, activation, student):
    task = task_for(name, shape, activation=activation)
    draft = shapes.with_new_head(resolve(student()).student(), task)
    randomized(draft.learner)
    count = draft.spec.classes
    draft.rescale(Scale(mean=range(count), std=[0.1] * count))
    design = Design(task.spec, (Variant(draft, lambda: draft_graph(draft, trace_trunk(draft))),))
    target, expected = find_target("onnxruntime"), draft(pixels())[0]
    np.testing.assert_allclose(target.open(target.build(design), 1)(pixels().numpy()), expected, atol=1e-3)
    assert expected.shape == (2, *shape) and (not activation or 0 < expected.min() < expected.max() < 1)
    assert activation != "softmax" or torch.allclose(expected.sum(-1), torch.ones(1))


def test_a_view_and_its_map_are_turned_and_cropped_together():
    task = task_for("segment", (3, 32, 32))
    images = ImageSet.of([PREPROCESS.read(picture(seed)) for seed in range(8)], PREPROCESS, scored=task.scored)
    images = images.answered_by(lambda some: some.outputs(lambda x: x, 8, ""))
    every = [(mirrored, turns) for mirrored in (False, True) for turns in range(4)]
    for x, targets in distil.Imitation(task.draft_head(), images, images[:0], every, [], 0).batches(
        [[*range(8)], [3], [4], [5]], 0
    ):
        assert torch.equal(x.argmax(1), targets.long())


@pytest.mark.parametrize(("sided", "mirrors"), [(False, {False, True}), (True, {False})])
def test_a_segmenter_of_left_and_right_sees_no_mirrored_view(sided, mirrors):
    def run(x):
        return np.where(sided & (np.arange(32) < 16), x[:, [1, 0, 2]], x)

    task = task_for("segment", (3, 32, 32))
    images = ImageSet.of([PREPROCESS.read(picture(seed)) for seed in range(8)], PREPROCESS, scored=task.scored)
    found = views.orientations(
        teacher := lambda some: some.outputs(run, 8, ""), images.answered_by(teacher), task.draft_head(), None
    )
    assert {mirrored for mirrored, _ in found} == mirrors


@pytest.mark.parametrize("fit", [{}, {"letterbox": True}, {"letterbox": True, "resize": (200, 200)}])
def test_true_masks_are_read_at_the_pixels_that_are_scored(fit, tmp_path):
    preprocess = PREPROCESS.updated(**{"resize": (300, 300), "crop": (300, 300)} | fit)
    task, image = task_for("segment", (3, 300, 300), preprocess), picture(3, (400, 200))
    write(tmp_path / "images/0.png", image), write(tmp_path / "masks/0.png", Image.fromarray(true_mask(image)))
    images = ImageSet.of([preprocess.read(image)], preprocess, scored=task.scored)
    labels, found = task.folder_labels(Listing(tmp_path))[1]([0], images), images.in_one_batch(lambda x: x)
    left, top, right, bottom = preprocess.extent(image.size)
    known = ~np.isnan(labels)
    assert known.mean() == pytest.approx((right - left) * (bottom - top), abs=0.02)
    assert (labels == found)[known].mean() > 0.99


@pytest.mark.parametrize("draw", ["standard_normal", "standard_exponential"])
def test_a_guard_lets_its_share_through_from_few_images_too(draw):
    draw = getattr(np.random.default_rng(0), draw)
    limits = np.array([guards.guard_limits(draw((58, 3))).unfamiliar for _ in range(300)])
    assert 0.001 < (draw(20_000)[:, None] > limits).mean() < 0.011
