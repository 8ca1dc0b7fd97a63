"""`export`, and a server that has only what its requirements.txt lists."""

import json
import shutil
import subprocess
import sys
import venv

import pytest
from helpers import ROOT, SAVED, picture, write

import tersa
from tersa.graph import session


def test_an_export_holds_the_file_and_little_more_and_gives_the_same_rows(drafted, many_photos, cli, tmp_path):
    code, out, _ = cli("export", drafted, "-o", served := tmp_path / "served")
    sizes = {file.name: file.stat().st_size for file in served.iterdir()}
    assert code == 0 and sizes.keys() == {"model.onnx", "tersa.json", "README.md", "requirements.txt"}
    assert sum(sizes.values()) - sizes["model.onnx"] < 10_000 and "requirements.txt" in out
    assert (
        "Certified" in (served / "README.md").read_text() and "scipy" not in (served / "requirements.txt").read_text()
    )
    files = sorted(many_photos.iterdir())[:30]
    for options in {}, {"show_path": True}:
        expected = list(tersa.predict(drafted, files, **options))
        assert tersa.Predictor(served, **options)(files) == list(tersa.predict(served, files, **options)) == expected
    assert tersa.load(served).labels == tersa.load(drafted).labels
    with pytest.raises(tersa.TersaError, match="only for serving"):
        tersa.load(served, runtime="torch")


def test_an_export_replaces_nothing_unasked_and_never_its_source(drafted, cli, tmp_path):
    tersa.export(drafted, served := tmp_path / "served")
    assert "already exists" in cli("export", drafted, "-o", served)[2]
    assert "never replaced" in cli("export", served, "-o", served, "--force")[2]
    write(served / "notes.txt", "mine")
    assert cli("export", drafted, "-o", served, "--force")[0] == 0 and (served / "notes.txt").read_text() == "mine"
    (served / "requirements.txt").write_text("mine too")
    assert "is not Tersa's" in cli("export", drafted, "-o", served, "--force")[2]
    (served / "model.onnx").write_bytes(b"damaged")
    assert "checksum" in cli("export", served, "-o", tmp_path / "other")[2] and not (tmp_path / "other").exists()


@pytest.mark.parametrize("name", ["format-1", "portable", "openvino"])
def test_earlier_folders_and_other_targets_export(name, tmp_path):
    shutil.unpack_archive(SAVED / "format-8.tar.xz", tmp_path, filter="data")
    folder, pictures = SAVED / name if name == "format-1" else tmp_path / name, [picture(seed) for seed in range(6)]
    tersa.export(folder, served := tmp_path / "served")
    assert tersa.Predictor(served, batch=3)(pictures) == tersa.Predictor(folder, batch=3)(pictures)
    assert ("openvino" in (served / "requirements.txt").read_text()) == (name == "openvino")


def test_a_server_never_holds_the_file_beside_the_model(drafted, monkeypatch):
    given, opening = [], session.onnxruntime.InferenceSession
    monkeypatch.setattr(session.onnxruntime, "InferenceSession", lambda *a, **k: given.append(a[0]) or opening(*a, **k))
    tersa.Predictor(drafted)
    assert given == [drafted / "model.onnx"]


def test_a_server_from_the_wheel_is_small_predicts_and_says_what_else_to_install(tmp_path):
    def run(program, *arguments):
        return subprocess.run([program, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)

    def pip(*arguments):
        done = run(sys.executable, "-m", "pip", *arguments)
        assert done.returncode == 0, done.stderr

    tersa.export(SAVED / "format-1", tmp_path / "served")
    image, programs = write(tmp_path / "cat.jpg", picture()), tmp_path / "env/bin"
    venv.create(tmp_path / "env", symlinks=True)
    pip("wheel", "--no-deps", ROOT)
    pip("--python", programs / "python", "install", "-r", "served/requirements.txt")
    pip("--python", programs / "python", "install", "--no-deps", *tmp_path.glob("tersa-*.whl"))
    assert sum(file.lstat().st_size for file in (tmp_path / "env").rglob("*")) < 220e6
    [row], [expected] = (
        json.loads(run(programs / "tersa", "predict", "served", image, "--json").stdout),
        tersa.predict(SAVED / "format-1", image),
    )
    assert row == pytest.approx(expected, abs=1e-3)
    assert run(programs / "tersa", "predict", "served", image, "-o", "rows.csv", "--draw", "drawn").returncode == 0
    for command in "speedup served . -o out", "verify served .", "bench served", "train served . -o out", "list":
        done = run(programs / "tersa", *command.split())
        assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "without --no-deps" in done.stderr, done.stderr
