"""The options that describe a model: the same in every job and command, and for every kind of model."""

import inspect
import json
from dataclasses import fields
from http.client import IncompleteRead
from importlib.metadata import version

import cv2
import numpy as np
import pytest
import timm
import torch
from helpers import PREPROCESS, SAVED, picture, tiny_vit, write
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.transforms import v2

import tersa
from tersa.adapt import hub
from tersa.adapt.usage import Usage
from tersa.cli import commands
from tersa.graph.checks import export_error
from tersa.jobs.speedup.subject import import_model
from tersa.kinds import resolve
from tersa.models.resampling import without_antialias

PHOTO = picture(1, (90, 60))
RAW = {"mean": 0, "std": "1/255"}


def pixels_for(**options):
    """What a module that states nothing is given, as (H, W, 3)."""
    [row] = tersa.predict(nn.Identity(), PHOTO, task="features", **RAW, **options)
    return row["features"].transpose(1, 2, 0).round()


def test_every_job_and_command_that_describes_a_model_takes_every_option():
    names = {one.name for one in fields(Usage)}
    for job in "speedup", "predict", "evaluate", "explain":
        assert inspect.signature(getattr(tersa, job)).parameters.keys() >= names | {"progress"}
        assert inspect.signature(getattr(commands, job)).parameters.keys() >= names - {"preprocess"}
    assert tersa.__version__ == version("tersa")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"resize": 40, "crop": 32}, [v2.Resize(40), v2.CenterCrop(32)]),
        ({"resize": "40,48", "crop": "24x32"}, [v2.Resize((40, 48)), v2.CenterCrop((24, 32))]),
        ({"resize": (24, 32)}, [v2.Resize((24, 32))]),
        ({"crop": 28}, [v2.Resize(32), v2.CenterCrop(28)]),
        ({"image_size": 30, "letterbox": True}, [v2.Resize((20, 30)), v2.Pad((0, 5), 114)]),
        ({"resize": (24, 32), "interpolation": "nearest"}, [v2.Resize((24, 32), v2.InterpolationMode.NEAREST)]),
        ({"resize": (60, 90), "bgr": True}, [lambda image: np.asarray(image)[..., ::-1]]),
    ],
)
def test_the_flags_give_the_pixels_that_torchvision_would(options, steps):
    np.testing.assert_array_equal(pixels_for(**options), np.asarray(v2.Compose(steps)(PHOTO)))


@given(st.integers(0, 99), st.lists(st.integers(1, 40), min_size=4, max_size=4), st.booleans())
def test_without_antialias_a_picture_is_resized_as_by_opencv(seed, sides, cubic):
    noise, (height, width) = np.random.default_rng(seed).integers(256, size=(*sides[:2], 3), dtype=np.uint8), sides[2:]
    expected = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)
    window = width // 3, height // 4, width, height
    ours = without_antialias(noise, (height, width), window, "bicubic" if cubic else "bilinear")
    np.testing.assert_allclose(ours, expected[height // 4 :, width // 3 :].astype(int), atol=1)


@pytest.mark.parametrize("kind", ["ours", "transformers", "timm's ViT", "timm's CNN"])
def test_the_flags_and_a_preprocess_reach_every_kind_of_model(kind, checkpoint):
    name = "test_vit" if "ViT" in kind else "test_resnet"
    model = {"ours": tiny_vit(), "transformers": checkpoint}.get(kind) or timm.create_model(name, num_classes=4).eval()
    flags = {"crop": "32,48", "letterbox": True, "bgr": True, "antialias": False, "interpolation": "bilinear"}
    original = import_model(resolve(model, **flags, mean=0.2, std=0.3)).original
    stated = PREPROCESS.updated(**flags | {"crop": (32, 48)}, resize=(32, 48), mean=(0.2,) * 3, std=(0.3,) * 3)
    expected = original(torch.from_numpy(stated(PHOTO))[None]).softmax(1).max().item()
    for options in flags | {"mean": 0.2, "std": 0.3}, {"preprocess": stated}:
        assert next(tersa.predict(model, PHOTO, **options))["score"] == pytest.approx(expected, abs=1e-5)


def test_a_librarys_own_transform_checks_ours_only_while_no_option_changes_that(checkpoint):
    for model in checkpoint, timm.create_model("test_vit"):
        assert resolve(model).source().transform and not resolve(model, bgr=True).source().transform


def test_the_command_line_passes_them_on(cli, checkpoint, tmp_path):
    flags = "--resize", "40,44", "--crop", 32, "--bgr", "--no-antialias", "--json"
    [row] = json.loads(cli("predict", checkpoint, file := write(tmp_path / "a.png", PHOTO), *flags)[1])
    [expected] = tersa.predict(checkpoint, file, resize=(40, 44), crop=32, bgr=True, antialias=False)
    assert row["score"] == pytest.approx(expected["score"]) != next(tersa.predict(checkpoint, file))["score"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": "0"}, "--resize takes one side"),
        ({"crop": "1,2,3"}, "--crop takes one side"),
        ({"crop": 2.5}, "--crop takes one side"),
        ({"resize": 100}, "leaves less than the input of 224×224"),
        ({"crop": 32, "image_size": 32}, "Leave one out"),
        ({"resize": 40, "crop": 32, "letterbox": True}, "a letterbox crops nothing"),
        ({"interpolation": "lanczos", "antialias": False}, "must be bilinear or bicubic"),
        ({"scores": "odds"}, "must be one of logits, probabilities"),
        ({"preprocess": print}, "must be a tersa.Preprocess"),
    ],
)
def test_options_that_are_unclear_are_refused(options, message):
    with pytest.raises(tersa.TersaError, match=message):
        pixels_for(**options)


@pytest.mark.parametrize("options", [{"bgr": True}, {"preprocess": PREPROCESS}, {"output_name": "a"}])
def test_a_saved_model_is_run_as_it_was_saved(options):
    with pytest.raises(tersa.TersaError, match="does not apply"):
        next(tersa.predict(SAVED / "format-1", PHOTO, **options))


def test_progress_is_shown_only_while_the_job_itself_runs(capfd):
    for progress in False, True:
        for _ in tersa.predict(SAVED / "format-1", [PHOTO, PHOTO], task="classify", progress=progress):
            tersa.progress.notice("the caller's")
        said = capfd.readouterr().err
        assert ("Task: classify" in said) == progress and "the caller's" not in said


def test_an_output_of_zeros_is_exported_exactly():
    outputs = np.array([[0.0], [0], [0], [2]])
    assert export_error(outputs, outputs) == export_error(0 * outputs, 0 * outputs) == 0
    assert export_error(outputs + 0.01, outputs) > 0.1


@pytest.mark.parametrize(
    ("error", "message"), [(IncompleteRead(b""), "broke off"), (ImportError("Install x."), "Install x.")]
)
def test_a_cut_download_or_a_missing_package_is_one_message(error, message, tmp_path):
    class Failing:
        @staticmethod
        def from_pretrained(*_, **__):
            raise error

    with pytest.raises(tersa.TersaError, match=message):
        hub.from_pretrained(Failing, str(tmp_path))
