"""Detectors: training, the saved folder, and the commands that take it."""

import csv
import json
import subprocess
import sys
from itertools import count

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import SHAPES, lively, needs_cuda, shapes_scene, tiny_vit, training_task, write, write_shapes
from PIL import Image
from processes import in_two_processes
from pycocotools import mask as coco_mask
from torch.testing import assert_close

import tersa
from tersa.models.build import new_network
from tersa.models.networks import detectors

QUICK = {"pretrained": False, "image_size": 96, "precision": "fp32", "augment": "crop"}


def test_it_learns_and_reports_the_model_that_it_saved(detector, shapes):
    report, scored = json.loads((detector / "report.json").read_text()), tersa.evaluate(detector, shapes)
    assert report["map50"] > 0.85 and (report["split"], scored["split"], scored["images"]) == ("test", "test", 8)
    assert scored["map50_95"] == pytest.approx(report["map50_95"], abs=1e-3) and scored["ap_large"] is None
    assert report["network"]["input"] == [64, 96] and "alpha_global" in report["history"][0]
    page = (detector / "report.html").read_text()
    assert "mAP50-95" in page and "<b>disc" not in page


def test_three_formats_give_one_score(detector, tmp_path):
    voc, coco, yolo = (
        tersa.evaluate(detector, write_shapes(tmp_path / kind, kind)) for kind in ("voc", "coco", "yolo")
    )
    assert "42 of 48 images got boxes, from Pascal VOC" in voc["label_source"]
    own = {"notes": 0, "label_source": 0}
    assert voc | own == coco | own == yolo | own


def test_the_onnx_file_runs_alone_at_any_batch(detector):
    model = tersa.load(detector, runtime="torch")
    pixels = np.stack([model.preprocess(shapes_scene(seed)[0]) for seed in range(300, 303)])
    (rows,) = onnxruntime.InferenceSession(detector / "model.onnx").run(["detections"], {"pixel_values": pixels})
    assert rows.shape == (3, 300, 6) and (np.diff(rows[..., 4]) <= 0).all() and not rows[:, -1].any()
    assert_close(torch.from_numpy(rows[:, :5]), model(torch.from_numpy(pixels))[:, :5], atol=1e-2, rtol=1e-3)


def test_decoding_is_torchvisions(detector):
    model = lively(new_network(tersa.load(detector).spec))
    model.heads.head.regression_head.bbox_reg.bias.data += 2
    maps = model.features(torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0)))
    counts = [shape[1:].numel() for shape in model.shapes]
    model.heads.score_thresh, model.heads.detections_per_img = detectors.LOWEST_SCORE, 300
    outputs = {name: list(x.split(counts, 1)) for name, x in model.outputs(maps).items()}
    theirs = model.heads.postprocess_detections(outputs, [model.anchors.split(counts)] * 2, [(64, 96)] * 2)
    for rows, found in zip(model.finish(maps), theirs, strict=True):
        expected = torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)
        assert 10 < len(expected) < 2 * sum(counts)
        assert_close(rows[rows[:, 4] > 0], expected, atol=1e-3, rtol=1e-3)


def test_predict_gives_boxes_in_the_images_own_pixels_and_draws_them(cli, detector, tmp_path):
    image, objects = shapes_scene(201)
    write(tmp_path / "in/deep/big.png", image.resize((291, 127)))
    write(tmp_path / "in/empty.bmp", shapes_scene(7)[0])
    code, text, _ = cli("predict", detector, tmp_path / "in", "--draw", tmp_path / "out")
    *found, nothing = csv.DictReader(text.splitlines())
    assert code == 0 and list(nothing) == ["file", "label", "score", "xmin", "ymin", "xmax", "ymax"]
    assert nothing["file"].endswith("empty.bmp") and nothing["label"] == nothing["xmin"] == ""
    for row, (name, box, _) in zip(sorted(found, key=lambda row: float(row["xmin"])), objects, strict=True):
        corners = np.array(list(row.values())[3:], float) / ([291 / 96, 127 / 64] * 2)
        assert row["label"].removeprefix("'") == name and np.abs(corners - box).max() < 7
    drawn = Image.open(tmp_path / "out/deep/big.png")
    assert drawn.size == (291, 127) and drawn.tobytes() != image.resize((291, 127)).tobytes()
    assert Image.open(tmp_path / "out/empty.bmp.png").tobytes() == shapes_scene(7)[0].tobytes()
    assert len(list(tersa.predict(detector, tmp_path / "in", min_score=0))) > 3

    for arguments, message in [
        (["--draw", tmp_path / "out"], "already exists"),
        (["--draw", tmp_path / "in", "--force"], "would replace the image"),
        (["--min-score=2"], "from 0 to 1"),
        (["--top=2"], "top is for classifiers"),
    ]:
        code, text, error = cli("predict", detector, tmp_path / "in", *arguments)
        assert (code, text) == (2, "") and message in error
    assert cli("predict", detector, tmp_path / "in", "--draw", tmp_path / "out", "--force")[0] == 0


def test_predicting_with_a_detector_imports_no_torch(detector, shapes):
    script = (
        f"import sys, tersa; print(len([*tersa.predict('{detector}', '{shapes}/test2017')]), 'torch' in sys.modules)"
    )
    count, imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert int(count) >= 8 and imported == "False"


@pytest.fixture(scope="module")
def masker(tmp_path_factory, detector, shapes):
    folder = tmp_path_factory.mktemp("masker") / "model"
    options = {"head": "mask-rcnn", "epochs": 7, "batch": 2, "precision": "fp32", "freeze": True, "max_images": 8}
    with pytest.MonkeyPatch.context() as patch:  # so the last epoch is kept, and only that is scored
        epochs = count()
        patch.setattr(
            "tersa.training.boxes.Detection.validate",
            lambda *_: dict.fromkeys(("validation_map50", "validation_map50_95"), next(epochs) / 10),
        )
        tersa.train(detector, shapes, output=folder, **options)
    return folder


def test_mask_rcnn_learns_masks(cli, masker, shapes, tmp_path):
    report = json.loads((masker / "report.json").read_text())
    assert min(report["map50"], report["mask_map50"]) > 0.6 and not (masker / "model.onnx").exists()
    assert report["network"]["attention"] == "local-global"
    code, text, _ = cli("eval", masker, shapes)
    assert code == 0 and f"map50 {report['map50']:.4f}" in text and "Masks" in text
    best = next(tersa.predict(masker, shapes / "test2017/201.png", draw=tmp_path / "drawn"))
    inside = np.asarray(shapes_scene(201)[0])[coco_mask.decode(best["mask"]) > 0]
    assert tuple(np.median(inside, 0)) in SHAPES.values()
    assert "mask" not in cli("predict", masker, shapes / "test2017/201.png")[1].splitlines()[0]
    assert "Grad-CAM" in tersa.explain(masker, shapes / "test2017/201.png", tmp_path / "x.png")["panels"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("model", "head"), [("uniform_t", "fcos"), ("test_resnet", "mask-rcnn")])
def test_odd_sizes_half_precision_and_boxes_alone(tmp_path, model, head, device):
    options = QUICK | {"head": head, "image_size": 101, "precision": "bf16", "epochs": 3, "max_images": 8, "batch": 4}
    task = training_task(model, write_shapes(tmp_path, "voc"), device, **options)
    history = task.fit(0, None)[1].history
    assert task.spec.preprocess.crop == (64, 101) and history[-1]["loss"] < history[0]["loss"]
    assert ("learns only boxes" in task.notes[-1]) == (head == "mask-rcnn")


def test_two_processes_score_each_image_once(masker, shapes, tmp_path):
    options = ["--epochs=1", "--max-images=8", "--freeze", "--device=cpu", "-o", tmp_path / "out"]
    report = in_two_processes("train", masker, shapes, *options)
    assert report["machine"]["processes"] == 2
    assert tersa.evaluate(tmp_path / "out", shapes)["map50_95"] == pytest.approx(report["map50_95"], abs=1e-3)
    assert report["map50"] > 0.5


def test_a_study_of_detectors(shapes, tmp_path, quick_costs):
    base = f"model = 'test_resnet'\ndata = '{shapes}'\npretrained = false\nimage_size = 96\nepochs = 3"
    write(tmp_path / "s.toml", f"seeds = [0, 1]\n[base]\n{base}\n[variants.se]\nattention = 'se'\n[variants.none]")
    report = tersa.study(tmp_path / "s.toml", tmp_path / "out", device="cpu")
    first, second = report["rows"]
    assert report["metric"] == "map50" and first["parameters"] > second["parameters"] and first["images"] == 8
    assert second["difference"]["value"] == pytest.approx(second["map50"]["value"] - first["map50"]["value"])
    assert (
        first["map50"]["value"] == pytest.approx(np.mean(first["map50_by_seed"])) and first["history"][-1]["gate"] > 0
    )
    assert "map50_95" in (tmp_path / "out/report.csv").read_text()


def test_models_and_data_that_do_not_fit_are_named(detector, shapes, colours):
    with pytest.raises(tersa.TersaError, match="needs a convolutional backbone"):
        tersa.train(tiny_vit(), shapes)
    with pytest.raises(tersa.TersaError, match="has no boxes"):
        tersa.evaluate(detector, colours)
    with pytest.raises(tersa.TersaError, match="teacher does not apply"):
        tersa.train(detector, shapes, teacher=detector)
