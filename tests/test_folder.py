"""Saved folders: opened whole, refused when damaged, written whole or not at all."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import SAVED, picture, pixels, private_report, tiny_vit, write, write_pictures
from torch.testing import assert_close

import tersa
from tersa.deploy.atomic import locked, write_folder
from tersa.deploy.folder import CONFIG, PROCESSOR_CONFIG, read_manifest
from tersa.search.work import Work

OLD = {"tersa.json": b"old", "model.onnx": b"old"}
REPORTS = "report.json", "report.html"
NEW = {"tersa.json": b"new", "model.onnx": b"new"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_folder_loads_as_the_model_that_was_verified(result, saved):
    assert set(contents(saved)) == {*OLD, "model.safetensors", "README.md", CONFIG, PROCESSOR_CONFIG, *REPORTS}
    assert private_report(saved) == result.report
    fast, plain = tersa.load(saved), tersa.load(saved, runtime="torch")
    assert not fast.training and not plain.training
    assert_close(fast(pixels()), result.model(pixels()))
    assert plain.spec == fast.spec
    assert (plain(pixels(16)) - fast(pixels(16))).abs().median() < 0.2 * plain(pixels(16)).std()


def test_model_onnx_needs_only_onnx_runtime(saved, tmp_path):
    np.save(tmp_path / "x.npy", pixels(3).numpy())
    script = f"""
import numpy, onnxruntime
session = onnxruntime.InferenceSession({str(saved / "model.onnx")!r})
numpy.save("y.npy", session.run(None, {{"pixel_values": numpy.load("x.npy")}})[0])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), tersa.load(saved)(pixels(3)), atol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_keeps_opening(version):
    """Never regenerate these folders: they stand for what users have saved."""
    folder = SAVED / f"format-{version}"
    expected = json.loads((folder / "expected.json").read_text())
    x = torch.linspace(0, 300, 3 * 32 * 32).sin().view(1, 3, 32, 32)
    np.testing.assert_allclose(tersa.load(folder, runtime="torch")(x).detach(), expected, atol=1e-4)
    np.testing.assert_allclose(tersa.load(folder)(x), expected, atol=0.15)


@pytest.mark.parametrize("kind", ["classifier", "fcos", "mask-rcnn"])
def test_networks_of_format_3_keep_opening(kind, tmp_path):
    """Never regenerate the archive. Its weights repeat, so that it packs small."""
    shutil.unpack_archive(SAVED / "format-3.tar.xz", tmp_path, filter="data")
    expected = json.loads((tmp_path / kind / "expected.json").read_text())
    x = torch.linspace(0, 300, 3 * 130 * 150).sin().view(1, 3, 130, 150)
    for runtime in "torch", "fastest":
        actual = tersa.load(tmp_path / kind, runtime=runtime)(x)[0, :3].detach()
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["new-head", "own-head", "recovered"])
def test_drafts_and_recovered_models_keep_opening(kind, tmp_path):
    """Never regenerate the archive. The drafts are of format 5; `recovered` has the narrow heads of format 4."""
    shutil.unpack_archive(SAVED / "format-5.tar.xz", tmp_path, filter="data")
    expected, x = json.loads((tmp_path / kind / "expected.json").read_text()), np.load(tmp_path / "pixels.npy")
    for runtime, tolerance in ("torch", 1e-3), ("fastest", 0.15):
        actual = tersa.load(tmp_path / kind, runtime=runtime)(torch.from_numpy(x)).detach()
        np.testing.assert_allclose(actual, expected[runtime], atol=tolerance)
    assert tersa.load(tmp_path / kind).session.route(x)[1].tolist() == expected["drafted"]


@pytest.mark.parametrize("kind", ["vit", "traced"])
def test_cascades_of_format_9_keep_opening(kind, tmp_path):
    """Never regenerate the archive. Each has a network and a ViT as drafts, and passes on close calls."""
    shutil.unpack_archive(SAVED / "format-9.tar.xz", tmp_path, filter="data")
    expected, x = json.loads((tmp_path / f"{kind}.json").read_text()), np.load(tmp_path / "pixels.npy")
    logits, drafted = tersa.load(tmp_path / kind).route(x)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3)
    assert drafted.tolist() == expected["drafted"]
    if kind == "vit":
        in_torch = tersa.load(tmp_path / kind, runtime="torch")(torch.from_numpy(x)).detach()
        np.testing.assert_allclose(in_torch, expected["logits"], atol=1e-3)


def test_a_lone_draft_of_format_10_keeps_opening_and_knowing_its_original(tmp_path):
    """Never regenerate the archive."""
    shutil.unpack_archive(SAVED / "format-10.tar.xz", tmp_path, filter="data")
    expected, x = json.loads((tmp_path / "expected.json").read_text()), np.load(tmp_path / "pixels.npy")
    logits, familiar = tersa.load(tmp_path / "alone").route(x)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3)
    assert familiar.tolist() == expected["familiar"]
    report = tersa.verify(tmp_path / "alone", [picture(seed) for seed in (0, 1, 900, 901, 902)])
    assert (report["images"]["repeated"], report["certificate"]["images"]) == (2, 3)
    probe = read_manifest(tmp_path / "alone").original.probe
    assert len(Work(probe, tmp_path / "alone", resume=True).known("original")) > 200


def test_a_segmenter_of_format_11_keeps_opening_and_knowing_its_file(tmp_path):
    """Never regenerate the archive. It came as an ONNX file for pairs of 8-bit pictures, with their channels last."""
    shutil.unpack_archive(SAVED / "format-11.tar.xz", tmp_path, filter="data")
    [row] = tersa.Predictor(tmp_path / "fast")(picture(900))
    assert [*row["shares"]] == ["red", "green", "blue"]
    assert (row["mask"] == np.load(tmp_path / "mask.npy")).mean() > 0.99
    assert tersa.verify(tmp_path / "fast", list(map(picture, range(900, 940))))["certificate"]["verdict"] == "certified"


def test_a_folder_of_format_12_keeps_its_reduced_decoding_and_the_originals_full_one(tmp_path):
    """Never regenerate the archive."""
    shutil.unpack_archive(SAVED / "format-12.tar.xz", tmp_path, filter="data")
    [row] = tersa.Predictor(tmp_path / "fast")(tmp_path / "large.jpg")
    np.testing.assert_allclose(row["embedding"], np.load(tmp_path / "embedding.npy"), atol=1e-4)
    report = tersa.verify(tmp_path / "fast", tmp_path / "large.jpg")
    assert report["certificate"]["figure"] == "within_distance" and report["quality"]["median_distance"]["value"] > 1e-8


def test_a_folder_of_format_13_keeps_its_refitted_head(tmp_path):
    """Never regenerate the archive. Its close calls go to the same int8 weights, with the model's own head."""
    shutil.unpack_archive(SAVED / "format-13.tar.xz", tmp_path, filter="data")
    x, expected = torch.linspace(0, 300, 6 * 3 * 32 * 32).sin().view(6, 3, 32, 32), np.load(tmp_path / "logits.npz")
    for runtime, tolerance in ("torch", 1e-3), ("fastest", 0.05):
        model = tersa.load(tmp_path / "fast", runtime=runtime)
        assert np.median(abs(model(x).detach().numpy() - expected["torch"])) < tolerance
    assert model.spec.reduction.head_blocks == (1, 2) and model.spec.close_call
    np.testing.assert_allclose(
        tersa.reduce_tokens(tmp_path / "fast", keep_rate=1)(x).detach(), expected["original"], atol=1e-4
    )


def test_a_folder_of_format_14_keeps_its_letterbox_and_its_argmax(tmp_path):
    """Never regenerate the archive. Its file gives each pixel's strongest colour, with the channels as BGR."""
    shutil.unpack_archive(SAVED / "format-14.tar.xz", tmp_path, filter="data")
    mask = np.arange(3).repeat(20)[None].repeat(20, 0)
    [row] = tersa.Predictor(tmp_path / "fast")(np.uint8(255 * np.eye(3)[mask]))
    assert (row["mask"] == 2 - mask).mean() > 0.95 and row["shares"]["red"] == pytest.approx(1 / 3, abs=0.03)


def test_a_folder_of_format_15_keeps_its_canvas_and_its_attention(tmp_path):
    """Never regenerate the archive. It has a detector of any size, and a ViT with Reuse Attention."""
    shutil.unpack_archive(SAVED / "format-15.tar.xz", tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    best = tersa.Predictor(tmp_path / "boxes")([picture(3, (96, 40))])[0]
    assert best == pytest.approx(expected["boxes"], abs=0.01)
    for runtime in "torch", "fastest":
        outputs = tersa.load(tmp_path / "reuse", runtime=runtime)(pixels())
        np.testing.assert_allclose(outputs.detach(), expected["reuse"], atol=1e-4)


def edit(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tersa.json", None, "tersa.json is missing"),
        ("tersa.json", lambda content: content[:50], "not valid JSON"),
        ("tersa.json", lambda _: b"[" * 100_000, "not valid JSON"),
        ("tersa.json", lambda _: b"[]", "top level"),
        ("tersa.json", edit(labels=["a"]), "one label per output"),
        ("tersa.json", edit(architecture={}), "architecture.image_size"),
        ("tersa.json", lambda content: content.replace(b'"depth": 4', b'"depth": 9999999999'), "architecture.depth"),
        ("tersa.json", edit(format_version=999, unknown=1), "format version 999, newer"),
        ("tersa.json", lambda content: content.replace(b"0.5", b"NaN", 1), "preprocess.mean.0"),
        ("tersa.json", edit(target="tflite"), "unknown target"),
        ("model.onnx", None, "model.onnx is missing"),
        ("model.onnx", lambda content: content[:-1] + b"?", "model.onnx does not match"),
        ("model.safetensors", None, "model.safetensors is missing"),
        ("model.safetensors", lambda content: content[:-9], "model.safetensors does not match"),
    ],
)
def test_damage_is_named(saved, tmp_path, name, damage, message):
    folder = shutil.copytree(saved, tmp_path / "copy")
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(tersa.TersaError, match=message):
        tersa.load(folder, runtime="torch" if name == "model.safetensors" else "fastest")


def test_a_folder_is_replaced_only_with_force(tmp_path):
    write_folder(out := tmp_path / "new/out", OLD)
    with pytest.raises(tersa.TersaError, match="--force"):
        write_folder(out, NEW)
    assert contents(out) == OLD
    write_folder(out, NEW, force=True)
    assert contents(out) == NEW
    assert list(out.parent.iterdir()) == [out]


def test_force_never_replaces_other_files(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for target in tmp_path, tmp_path / "thesis.txt":
        with pytest.raises(tersa.TersaError, match="not a Tersa folder"):
            write_folder(target, NEW, force=True)
    assert contents(tmp_path) == {"thesis.txt": b"mine"}


@pytest.mark.parametrize(
    ("step", "call"), [("os.fsync", 1), ("os.fsync", 2), ("pathlib.Path.rename", 1), ("pathlib.Path.rename", 2)]
)
@pytest.mark.parametrize(
    ("fault", "seen"),
    [(OSError(errno.ENOSPC, "No space left on device"), tersa.TersaError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_at_any_step_keeps_the_old_folder(tmp_path, monkeypatch, step, call, fault, seen):
    write_folder(out := tmp_path / "out", OLD)
    real, calls = os.fsync if step == "os.fsync" else Path.rename, []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise fault
        return real(*arguments)

    monkeypatch.setattr(step, failing)
    with pytest.raises(seen):
        write_folder(out, NEW, force=True)
    assert contents(out) == OLD
    assert list(tmp_path.iterdir()) == [out]


def test_a_kill_leaves_no_folder_and_the_next_run_sweeps_up(tmp_path):
    script = """
import os, pathlib, signal
from tersa.deploy.atomic import write_folder
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
write_folder(pathlib.Path("out"), {"tersa.json": b"", "model.onnx": b""})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert [path.name[:12] for path in tmp_path.iterdir()] == [".out.partial"]
    write_folder(tmp_path / "out", NEW)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


MINE = {"notes.txt": b"mine", "config.json": b"{}", "metrics.jsonl": b"my own log"}


def with_my_files(folder):
    for name, content in MINE.items():
        (folder / name).write_bytes(content)
    return write(folder / "model/weights.safetensors", "mine too")


def test_force_replaces_only_what_tersa_wrote(result, saved, tmp_path):
    nested = with_my_files(out := shutil.copytree(saved, tmp_path / "out"))
    (out / "report.html").write_text("old")
    result.save(out, force=True)
    assert nested.read_text() == "mine too" and {name: (out / name).read_bytes() for name in MINE} == MINE
    assert (out / "report.html").read_text() != "old" and tersa.load(out).labels == result.model.labels
    with pytest.raises(tersa.TersaError, match=r"metrics\.jsonl is not Tersa's"):
        write_folder(out, NEW | {"metrics.jsonl": b""}, force=True)
    assert sorted(tmp_path.iterdir()) == [out, tmp_path / "out.work"]


@pytest.mark.parametrize("call", range(1, 11))
def test_a_kill_at_any_step_of_a_replacement_loses_nothing(tmp_path, call):
    write_folder(out := tmp_path / "out", OLD | {"tersa.json": b'{"files": ["model.onnx"]}'})
    nested = with_my_files(out)
    if not (child := os.fork()):
        calls = itertools.count(1)
        for name in "rename", "unlink", "rmdir", "fsync":
            real = getattr(os, name)
            setattr(os, name, lambda *given, real=real: os._exit(9) if next(calls) == call else real(*given))
        try:
            with locked(out):
                write_folder(out, NEW, force=True)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    with locked(out):  # as the next job does first
        assert nested.exists() and {name: (out / name).read_bytes() for name in MINE} == MINE
        assert ((out / "tersa.json").read_bytes() == b"new") == ((out / "model.onnx").read_bytes() == b"new")
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("job", ["speedup", "train"])
def test_a_folder_in_use_or_read_from_is_refused(cli, job, saved, colours, tmp_path):
    with locked(out := tmp_path / "out"):
        code, _, err = cli(job, saved, colours, "-o", out, "--force")
    assert code == 2 and "Another Tersa job is writing" in err and not any(tmp_path.iterdir())
    (tmp_path / "link").symlink_to(shutil.copytree(saved, out))
    code, _, err = cli(job, out, colours, "-o", tmp_path / "link", "--force")
    assert code == 2 and "holds a model that this job reads" in err and contents(out) == contents(saved)


def test_finished_training_outlives_a_failure_to_save(colours, tmp_path, monkeypatch):
    options = {"output": tmp_path / "out", "epochs": 1, "precision": "fp32"}
    with monkeypatch.context() as patch, pytest.raises(tersa.TersaError, match=r"kept in .*out\.checkpoint"):
        patch.setattr("tersa.training.images.check_export", Mock(side_effect=tersa.TersaError("It differs.")))
        tersa.train(tiny_vit(), colours, **options)
    monkeypatch.setattr("tersa.training.loop.Loop.step", pytest.fail)
    tersa.train(tiny_vit(), colours, resume=True, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_force_replaces_drawings_and_no_other_picture(tmp_path):
    photos, others = (write_pictures(tmp_path / name, ["a.jpg", "b.png"]) for name in ("photos", "others"))
    for force in False, True:
        assert len(list(tersa.predict(tiny_vit(), photos, draw=tmp_path / "drawn", force=force))) == 2
    with pytest.raises(tersa.TersaError, match="not marked as Tersa's drawing"):
        list(tersa.predict(tiny_vit(), photos, draw=others, force=True))
    assert contents(others) == contents(photos)


def test_an_older_int8_file_is_run_one_image_at_a_time():
    model, x = tersa.load(SAVED / "format-1"), pixels(4) * torch.arange(1, 5)[:, None, None, None]
    assert torch.equal(model(x), torch.cat([model(one[None]) for one in x]))


def test_format_6_keeps_opening(tmp_path):
    """Never regenerate the archive. It has one sigmoid output, and a pixel range."""
    shutil.unpack_archive(SAVED / "format-6.tar.xz", tmp_path, filter="data")
    [row], expected = (
        tersa.predict(tmp_path / "model", tmp_path / "12-bit.png"),
        json.loads((tmp_path / "expected.json").read_text()),
    )
    assert row["labels"] == expected["labels"] and row["score"] == pytest.approx(expected["score"], abs=0.02)


@pytest.mark.parametrize("name", ["traced", "rotary", "bias"])
def test_format_7_keeps_opening(tmp_path, name):
    """Never regenerate the archive. It has a traced model with a draft, and ViTs with every new switch."""
    shutil.unpack_archive(SAVED / "format-7.tar.xz", tmp_path, filter="data")
    expected = torch.from_numpy(np.load(tmp_path / f"{name}.npy"))
    for runtime in ["fastest"] + ["torch"] * (name != "traced"):
        model = tersa.load(tmp_path / name, runtime=runtime)
        outputs = model(torch.from_numpy(np.stack([model.preprocess(picture(seed)) for seed in range(8)])))
        assert (outputs - expected).norm() < 0.02 * expected.norm()
