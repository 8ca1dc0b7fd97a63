"""The Predictor, and `predict` into a file or on a cluster."""

import csv
import http.client
import importlib.metadata
import io
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from helpers import SAVED, blocks, needs_cuda, picture, pixels, write_pictures

import tersa
from tersa.deploy import runner
from tersa.deploy.requirements import serving_requirements
from tersa.jobs.predict import journal, shards
from tersa.kinds import compiled
from tersa.targets import find_target

MODEL = SAVED / "format-1"
SUFFIXES = ".csv", ".jsonl", ".npy"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The fourth is broken, and so is the last."""
    names = [*(f"{number:02}.png" for number in range(37)), '=a, "b"\nç.png', "z.png"]
    folder = write_pictures(tmp_path_factory.mktemp("images"), names)
    for name in "03.png", "z.png":
        (folder / name).write_text("broken")
    return folder


def written(file, images, **options):
    rows = list(tersa.predict(MODEL, images, output=file, **options))
    return rows, file.read_bytes()


def test_a_predictor_takes_any_picture_and_gives_the_rows_of_predict(images):
    file, predictor = images / "00.png", tersa.Predictor(MODEL, top=2, batch=3)
    given = [file, str(file), file.read_bytes(), picture(0), np.asarray(picture(0))]
    assert (rows := predictor(given)) == list(tersa.predict(MODEL, given, top=2, batch=3))
    assert len({row["score"] for row in rows}) == 1 and predictor([]) == []
    with pytest.raises(tersa.TersaError, match=r"03\.png is not a readable"):
        predictor(images)
    assert len(pickled := pickle.dumps(predictor)) < 300 + len(str(MODEL)) and pickle.loads(pickled)(given) == rows


@pytest.mark.parametrize("target", ["portable", "openvino"])
def test_threads_share_a_predictor_of_a_folder_of_format_8(target, tmp_path):
    """Never regenerate the archive."""
    shutil.unpack_archive(SAVED / "format-8.tar.xz", tmp_path, filter="data")
    predictor, pictures = tersa.Predictor(tmp_path / target, show_path=True), [picture(seed) for seed in range(24)]
    alone = list(map(predictor, pictures))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(predictor, pictures * 5)) == alone * 5
    expected = json.loads((tmp_path / f"{target}.json").read_text())
    assert [[row["label"], row["path"]] for [row] in alone] == expected and len(set(map(str, expected))) > 2
    (tmp_path / target / ("draft.json" if target == "portable" else "openvino_model.bin")).write_text("{}")
    with pytest.raises(tersa.TersaError, match="does not match its checksum"):
        tersa.Predictor(tmp_path / target)


def test_the_manuals_service_runs_with_only_a_servers_packages(tmp_path, images, monkeypatch):
    listed = re.findall(r"(?m)^[\w-]+", serving_requirements(find_target()))
    others = {re.match(r"[\w-]+", line)[0] for line in importlib.metadata.requires("tersa")} - {
        *listed,
        "numpy",
        "tersa",
    }
    owners = importlib.metadata.packages_distributions().items()
    absent = [name for name, own in owners if others & {one.lower().replace("_", "-") for one in own}]
    assert {"torch", "onnx", "huggingface_hub", "scipy"} <= set(absent)
    simple, service, *_ = blocks("serving", "python")
    shutil.copytree(MODEL, tmp_path / "fast-vit")
    picture().save(tmp_path / "cat.jpg")
    script = f"import sys; sys.modules |= dict.fromkeys({absent})\n{simple}\n{service}"
    options = {"cwd": tmp_path, "env": os.environ | {"PORT": "0"}, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **options) as server:

        def post(file):
            (connection := http.client.HTTPConnection("127.0.0.1", port)).request("POST", "/", file.read_bytes())
            return (response := connection.getresponse()).status, json.load(response)

        try:
            port = int(server.stdout.readline())
            assert post(images / "00.png") == (200, list(tersa.predict(MODEL, (images / "00.png").read_bytes())))
            assert post(images / "03.png")[0] == 400
        finally:
            server.kill()


def test_each_kind_of_file_holds_what_is_printed(cli, images, tmp_path):
    printed, rows = cli("predict", MODEL, images, "--top", 2)[1], list(tersa.predict(MODEL, images, top=2))
    outs = [cli("predict", MODEL, images, "--top", 2, "-o", tmp_path / f"out{suffix}")[1] for suffix in SUFFIXES]
    assert outs == ["", "", printed] and (tmp_path / "out.csv").read_text() == printed
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == rows
    assert [tersa.load(MODEL).labels[best] for best in np.load(tmp_path / "out.npy").argmax(1)] == [
        row["label"] for row in rows
    ]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("taken", [1, 2, 20, 37])
@pytest.mark.parametrize("cut", [None, "data", "journal"])
def test_resuming_gives_the_very_same_file(images, tmp_path, suffix, taken, cut):
    rows, whole = written(tmp_path / f"whole{suffix}", images)
    stopped = tersa.predict(MODEL, images, output=(file := tmp_path / f"out{suffix}"))
    list(islice(stopped, taken))
    stopped.close()
    assert not file.exists()
    if cut:
        torn = tmp_path / (f"{file.name}.partial" if cut == "data" else f".{file.name}.journal")
        torn.write_bytes(torn.read_bytes()[:-3])
    later, content = written(file, images, resume=True)
    assert content == whole and len(list(tmp_path.iterdir())) == 2
    assert later == (rows if suffix == ".npy" else rows[max(taken - 1 - bool(cut), 0) :])


def test_resuming_after_a_kill(images, tmp_path):
    script = f"""
import itertools, os, tersa, tersa.jobs.predict.journal as journal
rows, journal.SYNC_SECONDS = tersa.predict({str(MODEL)!r}, {str(images)!r}, output="out.csv"), -1
list(itertools.islice(rows, 10))
journal.GrowingFile.sync = lambda self: self.file.flush()
list(itertools.islice(rows, 5))
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert len((tmp_path / "out.csv.partial").read_text().splitlines()) == 16
    later, content = written(tmp_path / "out.csv", images, resume=True)
    assert len(later) == 37 - 9 and content == written(tmp_path / "whole.csv", images)[1]


def test_only_the_same_job_is_resumed_and_nothing_of_the_users_is_lost(images, tmp_path, monkeypatch):
    next(stopped := tersa.predict(MODEL, images, output=(file := tmp_path / "out.csv")))
    with pytest.raises(tersa.TersaError, match="Another Tersa job"):
        written(file, images)
    stopped.close()
    (tmp_path / "mine.csv.partial").write_text("mine")
    (tmp_path / "done.csv").write_text("mine")
    for change, message in (
        ({"top": 2}, "differs in: top"),
        ({"images": images / "00.png"}, "differs in: images"),
        ({"model": SAVED / "format-2"}, "differs in: model"),
        ({"images": [picture()]}, "not in memory"),
        ({"output": None}, "need a file"),
        ({"output": tmp_path / "out.txt"}, "must end in one of"),
        ({"output": tmp_path / "mine.csv"}, "is in the way"),
        ({"output": tmp_path / "done.csv"}, "nothing to resume"),
    ):
        with pytest.raises(tersa.TersaError, match=message):
            list(tersa.predict(**{"model": MODEL, "images": images, "output": file, "resume": True} | change))
    monkeypatch.setattr(journal, "JOURNAL_VERSION", 0)
    with pytest.raises(tersa.TersaError, match="newer Tersa"):
        written(file, images, resume=True)
    assert (tmp_path / "mine.csv.partial").read_text() == "mine" and (tmp_path / "out.csv.partial").exists()


@pytest.mark.parametrize("batch", [1, 3, 20])
def test_a_long_job_runs_batches_side_by_side_for_the_same_rows_and_notes(cli, images, monkeypatch, batch):
    expected, workers = cli("predict", MODEL, images, "--batch", batch, "--threads", 1), []
    monkeypatch.setattr(compiled, "BATCHES_PER_THREAD", 0)
    monkeypatch.setattr(runner, "ThreadPoolExecutor", lambda count: workers.append(count) or ThreadPoolExecutor(count))
    assert cli("predict", MODEL, images, "--batch", batch, "--threads", 3) == expected and workers == [3]


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    with shards.connected(ray := shards.find_ray(), "local"):
        yield ray


def read_shards(folder):
    return [row for file in sorted(folder.glob("*.csv")) for row in csv.DictReader(io.StringIO(file.read_text()))]


def test_ray_gives_the_rows_of_one_process_though_a_worker_is_killed(cluster, images, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_IMAGES", 1)
    monkeypatch.chdir(images.parent)
    expected = list(csv.DictReader(io.StringIO(written(tmp_path / "one.csv", images.name)[1].decode())))
    job = tersa.predict(MODEL, images.name, output=tmp_path / "out.csv", ray="local")
    done = [next(job)]
    workers = [one for one in psutil.Process().children(True) if "MapWorker" in " ".join(one.cmdline())]
    workers[0].kill()
    assert len(list((tmp_path / "out.csv.partial").glob("part-*"))) < 39
    done += job
    assert read_shards(tmp_path / "out.csv") == expected and sum(row["skipped"] for row in done) == 2


def test_ray_resumes_with_the_shards_that_are_missing(cluster, images, tmp_path, monkeypatch):
    def first_only(ray, address, left, *rest):
        shards.Worker(str(MODEL), rest[1])(left[0])
        raise KeyboardInterrupt

    monkeypatch.setattr(shards, "SHARD_IMAGES", 16)
    options = {"output": (folder := tmp_path / "out.npy"), "ray": "local", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards, "_on_cluster", first_only)
        list(tersa.predict(MODEL, images, **options))
    assert sorted(row["file"] for row in tersa.predict(MODEL, images, **options)) == [
        "part-00001.npy",
        "part-00002.npy",
    ]
    rows, _ = written(tmp_path / "one.npy", images)
    arrays = np.concatenate([np.load(file) for file in sorted(folder.glob("*.npy"))])
    np.testing.assert_array_equal(arrays, np.load(tmp_path / "one.npy"))
    assert [row["file"] for row in read_shards(folder)] == [row["file"] for row in rows]
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(tersa.TersaError, match="is kept"):
        list(tersa.predict(MODEL, images, force=True, **options))


def test_a_worker_without_the_shared_storage_says_so(tmp_path):
    shard = json.dumps([str(tmp_path / "elsewhere/part-00000.csv"), str(tmp_path), ["a.png"]])
    assert "under the same paths" in shards.Worker(str(MODEL), {})({"shard": shard})["done"]


def test_without_ray_the_extra_is_named(cli, images, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.data", None)
    assert "tersa[ray]" in cli("predict", MODEL, images, "--ray", "local", "-o", tmp_path / "out.csv")[2]


def test_a_stopped_job_is_not_lost_to_a_second_run(images, tmp_path):
    stopped = tersa.predict(MODEL, images, output=(file := tmp_path / "out.csv"))
    list(islice(stopped, 5))
    stopped.close()
    before = (tmp_path / "out.csv.partial").read_bytes()
    with pytest.raises(tersa.TersaError, match=r"with --resume, or discard it with --force"):
        written(file, images)
    assert (tmp_path / "out.csv.partial").read_bytes() == before and len(written(file, images, force=True)[0]) == 37


def test_ray_gives_up_on_a_shard_that_kills_its_worker_and_keeps_the_rest(cluster, images, tmp_path, monkeypatch):
    class Dying(shards.Worker):
        def write(self, *_):
            os._exit(1)

    options = {"output": tmp_path / "out.csv", "ray": "auto"}
    monkeypatch.setattr(shards, "Worker", Dying)
    with pytest.raises(tersa.TersaError, match=r"from \S+00\.png to \S+z\.png failed 3 times, as its worker died"):
        list(tersa.predict(MODEL, images, **options))
    with pytest.raises(tersa.TersaError, match="Lower --threads"):
        list(tersa.predict(MODEL, images, threads=999, **options))
    (tmp_path / "out.csv.partial/part-00000.csv").write_text("finished")
    with pytest.raises(tersa.TersaError, match="discard it with --force"):
        list(tersa.predict(MODEL, images, **options))


def test_a_carriage_return_in_a_name_stays_in_its_row(tmp_path):
    content = written(tmp_path / "out.csv", write_pictures(tmp_path, ["a\rb.png"]))[1].decode()
    assert [row["file"] for row in csv.DictReader(io.StringIO(content, newline=""))] == [str(tmp_path / "a\rb.png")]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_class_whose_name_is_not_utf_8_can_be_saved(tmp_path, suffix):
    manifest = shutil.copytree(MODEL, tmp_path / "model") / "tersa.json"
    fields = json.loads(manifest.read_text())
    manifest.write_text(
        json.dumps(fields | {"labels": [os.fsdecode(b"caf\xe9%d" % n) for n in range(len(fields["labels"]))]})
    )
    file = write_pictures(tmp_path, ["a.png"]) / "a.png"
    [row] = tersa.predict(manifest.parent, file, output=tmp_path / f"out{suffix}", draw=tmp_path / "drawn")
    assert os.fsencode(row["label"]).startswith(b"caf\xe9")


@needs_cuda
def test_threads_share_a_model_on_cuda():
    model, batches = tersa.load(MODEL, device="cuda"), [pixels(1 + n % 12, seed=n).cuda() for n in range(48)]
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, list(pool.map(model, batches)), map(model, batches)))


def test_a_worker_tries_again_after_an_error_of_the_storage(images, tmp_path, monkeypatch):
    def write_file(path, content):
        if errors:
            raise errors.pop()
        path.write_bytes(content)

    errors, _ = [OSError("Stale file handle")], (tmp_path / shards.RUN).touch()
    monkeypatch.setattr(shards, "write_file", write_file)
    shard = json.dumps([str(tmp_path / "part-00000.csv"), str(images), ["00.png"]])
    assert json.loads(shards.Worker(str(MODEL), {})({"shard": shard})["done"])["images"] == 1
    assert not errors and len(list(tmp_path.iterdir())) == 2
