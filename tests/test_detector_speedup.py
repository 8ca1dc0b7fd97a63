"""`speedup` and `verify` for detectors."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    SHAPES,
    builder_of,
    needs_chromium,
    opened,
    picture,
    private_report,
    shapes_scene,
    without_levers,
    without_near_copies,
    write,
    write_shapes,
)
from test_box_budget import task_for
from test_other_detectors import SIZES, saved_detr, ultralytics_file

import tersa
from tersa.certify.images import ImageSet
from tersa.data.boxes.canvas import of_other_sizes
from tersa.jobs.speedup.cascade import shapes as drafts
from tersa.jobs.speedup.cascade.distil import Imitation
from tersa.kinds import resolve
from tersa.levers.resolution import Resolution
from tersa.models.build import new_network
from tersa.models.devices import as_run
from tersa.models.networks.base import carry_over
from tersa.models.preprocess import Preprocess
from tersa.targets import find_target
from tersa.targets.design import Design

WIDE = Preprocess(resize=(64, 96), crop=(64, 96), interpolation="bilinear", mean=(0,) * 3, std=(1,) * 3)
SEEDS = {"train": range(300, 420), "val": range(500, 600)}


def painted_box(pixels):
    rows, columns = np.nonzero(pixels.any(0))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("crop", [(64, 96), (64, 64)])
def test_a_views_boxes_follow_its_picture(crop):
    preprocess = WIDE.updated(resize=crop, crop=crop)
    image, rows = np.zeros((*crop, 3), np.uint8), np.zeros((1, 300, 6), np.float32)
    image[20:31, 25:44], rows[0, 0] = 255, (25, 20, 44, 31, 0.9, 1)
    images = ImageSet.of([image], preprocess).answered_by(lambda _: rows)
    turns = [(mirrored, count) for mirrored in (False, True) for count in range(0, 4, 1 + (crop[0] != crop[1]))]
    task = Imitation(task_for(preprocess=preprocess).draft_head(), images, images[:0], turns, [], 0)
    for pixels, targets in task.batches([[number] * 4 for number in range(8)], 0):
        for one, target in zip(pixels.numpy(), targets.numpy(), strict=True):
            np.testing.assert_allclose(target[0, :4] * (one.shape[:0:-1] * 2), painted_box(one), atol=1e-3)


@pytest.mark.parametrize("name", ["uniform_t", "test_resnet"])
def test_any_backbone_becomes_an_fcos_whose_scores_are_calibrated(name):
    task = task_for(preprocess=WIDE)
    student = new_network(resolve(name).backbone(pretrained=False))
    draft, head, pixels = drafts.with_new_head(student, task), task.draft_head(), torch.randn(2, 3, 64, 96)
    assert draft.spec.trunk.head == "fcos" and draft.spec.trunk.labels == task.labels
    original = np.zeros((2, 300, 6), np.float32)
    original[:, :5] = 0, 0, 9, 9, 0.9, 0
    draft.trunk.heads.head.classification_head.cls_logits.bias.data += 3
    head.calibrate(draft, [pixels.numpy()], original)
    assert (draft(pixels)[0][..., 4] >= 0.499).sum() >= 10 >= (draft(pixels)[0][..., 4] >= 0.501).sum()


@pytest.fixture(scope="module")
def many_shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("many"), "voc", SEEDS)


def fake_times(monkeypatch):
    """These models are too small for any lever to pay."""
    monkeypatch.setattr("tersa.search.scorer.Scorer.times", lambda self, models, *_, **__: [0.1] * len(models))


@pytest.fixture(scope="module")
def fast(tmp_path_factory, detector, many_shapes):
    """Its draft is the detector itself, with Local-Global Attention, which needs no training."""
    folder = tmp_path_factory.mktemp("fast") / "model"
    with pytest.MonkeyPatch.context() as patch:
        fake_times(patch)
        without_levers(patch, "int8.Int8", "resolution.Resolution")
        without_near_copies(patch)
        patch.setattr("tersa.jobs.speedup.findings.memory_mb", lambda *_: 1.0)
        patch.setattr("tersa.jobs.speedup.finish.Finisher.original_time", 0)
        tersa.speedup(detector, many_shapes, 15, draft=detector, output=folder)
    return folder


def test_a_detector_is_certified_on_true_boxes_and_keeps_its_output(fast, detector, shapes):
    report = private_report(fast)
    certificate = report["certificate"]
    assert (certificate["verdict"], certificate["evidence"]) == ("certified", "labels")
    assert {one["subject"] for one in certificate["conditions"]} == {"", *SHAPES} and report["draft"]
    assert "mAP50 on the true boxes" in report["verdict"] and len(report["class_aps"]) == 2
    model = tersa.load(fast)
    pixels = np.stack([model.preprocess(shapes_scene(seed)[0]) for seed in range(3)])
    [rows] = onnxruntime.InferenceSession(fast / "model.onnx").run(["detections"], {"pixel_values": pixels})
    assert rows.shape == (3, 300, 6) and model.spec.min_score == tersa.load(detector).spec.min_score
    assert tersa.evaluate(fast, shapes)["map50"] == pytest.approx(tersa.evaluate(detector, shapes)["map50"], abs=0.02)
    assert tersa.Predictor(fast, show_path=True)([shapes_scene(201)[0]])[0]["path"] == "draft"
    assert next(tersa.predict(fast, [picture(0, (96, 64))], show_path=True))["path"] == "fallback"


@needs_chromium
def test_verify_judges_it_and_draws_the_changes(fast, tmp_path, monkeypatch):
    new = write_shapes(tmp_path / "new", "coco", {"val": range(700, 790)})
    assert tersa.verify(fast, new)["certificate"]["verdict"] == "certified"
    assert tersa.verify(fast, new, folder_labels=False)["certificate"]["evidence"] == "outputs"
    monkeypatch.setattr("tersa.jobs.verify.served.as_logits", lambda rows, _: rows * (rows[..., 5:] == 0))
    report = tersa.verify(fast, new, output=tmp_path / "out")
    assert report["certificate"]["verdict"] == "broken" and report["changed"][0]["lost"] > 0
    with opened(tmp_path / "out/report.html") as page:
        assert "Boxes lost" in page.inner_text("body") and "<b>disc" in page.text_content("table.classes")


def test_a_draft_learns_the_boxes(detector, many_shapes, monkeypatch, quick_costs):
    monkeypatch.setattr("tersa.jobs.speedup.cascade.drafts.LABELLED_SHARES", (1,))
    monkeypatch.setattr("tersa.jobs.speedup.cascade.distil.MOST_VIEWS", 10)
    monkeypatch.setattr("tersa.levers.int8.Int8.concerns", classmethod(lambda *_: False))
    without_levers(monkeypatch, "resolution.Resolution")
    student = new_network(resolve("test_resnet").backbone(pretrained=False))
    report = tersa.speedup(detector, many_shapes, 50, draft=student, fallback=False, recover=30).report
    assert report["quality"]["true_map"]["value"] > 0.6


def test_a_lower_resolution_gives_boxes_in_the_inputs_pixels(detector):
    builder = builder_of(detector, [np.asarray(shapes_scene(seed)[0]) for seed in range(201, 207)])
    lever, pixels = next(Resolution.options(builder)), builder.images.batch(6)
    rows, original = builder.runtime((lever,))(pixels), as_run(builder.original)(pixels)
    assert lever.size < (64, 96)
    np.testing.assert_allclose(rows[:, 0], as_run(builder.variant((lever,)).module)(pixels)[:, 0], atol=0.01)
    assert builder.task.budget({"max_drop": 1}, original, []).compared(original, rows).mean.after.mean() > 0.7


@pytest.mark.parametrize(("head", "targets"), [("mask-rcnn", ["onnxruntime"]), ("fcos", ["portable", "openvino"])])
def test_each_head_and_each_target_gives_the_boxes(detector, head, targets):
    model = tersa.load(detector, runtime="torch")
    if head != "fcos":
        trained, model = model, new_network(model.spec.model_copy(update={"head": head}))
        carry_over(trained, model)
    builder = builder_of(model, [np.asarray(shapes_scene(seed)[0]) for seed in range(201, 207)])
    pixels, design = builder.images.batch(6), Design(builder.spec, (builder.root,))
    for target in map(find_target, targets):
        assert builder.task.same_up_to_rounding(as_run(model)(pixels), target.open(target.build(design), 1)(pixels))


def test_the_reference_is_the_library_at_each_pictures_own_size(tmp_path):
    saved_detr("DETR", tmp_path / "detr")
    files = [write(tmp_path / f"{number}.png", picture(number, size)) for number, size in enumerate(SIZES)]
    original = resolve(tmp_path / "detr").original()
    canvas = original.spec.preprocess.for_picture(SIZES[0])
    others, task = of_other_sizes(files, canvas), task_for(original.spec.labels, canvas)
    images = ImageSet.of(list(map(canvas.read, files)), canvas, off_canvas=others).detached()
    assert images[:1].fit_the_canvas and not images[1:2].fit_the_canvas
    for file, rows in zip(files, images.for_the_original().in_one_batch(as_run(original)), strict=True):
        expected = next(tersa.predict(tmp_path / "detr", [file], min_score=0))
        found = task.rows(rows, tersa.tasks.base.RowOptions(min_score=0), file)[0]
        assert found == pytest.approx({key: expected[key] for key in found}, abs=0.02)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_of_any_size_ships_on_a_canvas_and_says_what_changes(tmp_path, quick_costs):
    file = ultralytics_file(tmp_path / "best.onnx", "YOLO of any size")
    for number in range(100):
        write(tmp_path / f"photos/{number}.png", picture(number, (96, 64) if number % 5 else (96, 40)))
        write(tmp_path / f"more/{number}.png", picture(100 + number, (96, 64)))
    report = tersa.speedup(
        file, tmp_path / "photos", 30, plain_int8=True, min_score=0.9, output=tmp_path / "fast"
    ).report
    notes, spec = " ".join(report["notes"]), json.loads((tmp_path / "fast/tersa.json").read_text())
    assert "takes only 48×64" in notes and "(batch, 300, 6)" in notes and report["certificate"]["changed"] > 0
    assert (spec["min_score"], spec["signature"], spec["preprocess"]["crop"]) == (0.9, None, [48, 64])
    assert tersa.verify(tmp_path / "fast", tmp_path / "more")["certificate"]["verdict"] == "certified"


def test_options_that_do_not_fit_are_refused(detector, checkpoint, many_photos):
    for model, options, message in [
        (checkpoint, {"min_score": 0.5}, "it is for detectors"),
        (checkpoint, {"task": "detect"}, "which are not rows"),
        (checkpoint, {"draft": detector}, "cannot be this model's draft"),
        (detector, {"draft": checkpoint}, "is not a CNN"),
        (detector, {"min_score": 1}, "between 0 and 1"),
    ]:
        with pytest.raises(tersa.TersaError, match=message):
            tersa.speedup(model, many_photos, **options)
