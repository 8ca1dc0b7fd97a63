import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import COLOURS, SAVED, export_once, needs_cuda, pixels, tiny_vit, training_task, write_colours, write_mnist
from processes import forks, in_two_processes, kill_at_step
from safetensors.torch import load_file
from torch.testing import assert_close

import tersa
from tersa.cli import commands
from tersa.kinds import resolve
from tersa.nn import reducers
from tersa.nn.reducers import REDUCERS
from tersa.report.train import _matrix
from tersa.training import loop
from tersa.training.classes import Classification
from tersa.training.cluster import Cluster
from tersa.training.recipe import Options
from tersa.training.vit import TrainableViT

QUICK = {"epochs": 3, "batch": 8, "learning_rate": 1e-3, "precision": "fp32"}


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def flags(**options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def fit(colours, device="cpu", **options):
    task = training_task(tiny_vit(), colours, device, **QUICK | options)
    return task, *task.fit(0, None)


def test_it_learns_and_reports_the_model_that_it_saved(trained, colours):
    report = report_of(trained)
    assert report["top1"]["value"] == tersa.evaluate(trained, colours)["top1"] == 1
    assert report["classes"] == sorted(COLOURS) and report["confusion"] == [[0, 0, 5], [1, 1, 5], [2, 2, 5]]
    assert report["history"][-1]["loss"] < 0.7 * report["history"][0]["loss"]
    assert [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()] == report["history"]
    assert report["reduction"]["schedule"] == [64, 19, 6] and report["gmacs"] < 0.6 * report["unreduced_gmacs"]
    assert_close(tersa.load(trained)(pixels()), tersa.load(trained, runtime="torch")(pixels()), atol=1e-3, rtol=1e-3)
    assert list(trained.parent.iterdir()) == [trained]


def test_the_other_jobs_take_the_folder_and_keep_its_reduction(trained, colours, checkpoint):
    rows = list(tersa.predict(trained, colours / "val"))
    assert all(f"/{row['label']}/" in row["file"] for row in rows) and len(rows) == 15
    assert tersa.bench([tersa.load(trained)], rounds=1)["models"][0]["gmacs"] == report_of(trained)["gmacs"]
    faster = tersa.speedup(trained, colours, max_drop=20)
    assert faster.model.spec.reduction == tersa.load(trained).spec.reduction
    assert faster.report["chosen"]["precision"] == "int8" and faster.report["quality"]["top1"]["value"] > 0.9
    with pytest.raises(tersa.TersaError, match="fitted to its reduction"):
        tersa.speedup(trained, colours, reducer="tome")


@pytest.mark.parametrize("reducer", REDUCERS)
def test_every_reducer_trains_with_clca(colours, reducer):
    task, vit, progress = fit(colours, reducer=reducer, keep_rate=0.5, clca=True, precision="bf16")
    assert progress.history[-1]["loss"] < progress.history[0]["loss"]
    start = task.trainable.model(0)[0].state_dict()
    for name, weight in vit.state_dict().items():
        frozen = not name.startswith(("blocks.2", "blocks.3", "aggregation", "blocks.1.reducer"))
        assert "bias" in name or torch.equal(weight, start[name]) == frozen, name


def test_computing_the_frozen_blocks_once_changes_nothing(colours, monkeypatch):
    options = {"reducer": "sit", "clca": True}
    stored, _, once = fit(colours, **options)
    monkeypatch.setattr("tersa.training.images.MAX_FROZEN_BYTES", 0)
    streamed, _, each_time = fit(colours, **options)
    assert (stored.views, stored.trainable.first_block, streamed.views) == (3, 1, 0)
    assert once.history == [pytest.approx(row, rel=1e-3) for row in each_time.history]


@pytest.mark.parametrize(("device", "precision"), [("cpu", "fp16"), pytest.param("cuda", None, marks=needs_cuda)])
def test_the_whole_model_trains_in_half_precision(colours, device, precision):
    task, vit, progress = fit(colours, device, freeze=False, precision=precision, keep_rate=0.5, clca=True)
    assert progress.history[-1]["loss"] < progress.history[0]["loss"]
    assert not torch.equal(vit.embed.weight.cpu(), task.trainable.base.embed.weight)


@pytest.mark.parametrize("freeze", [True, False])
def test_the_register_trains_or_a_note_says_that_it_does_not(colours, freeze):
    task, model, _ = fit(colours, clca=True, keep_rate=0.5, freeze=freeze, epochs=1)
    assert torch.equal(model.register, task.model(0).register) == freeze == ("register" in "".join(task.notes))


def test_the_best_epoch_is_kept(colours, monkeypatch):
    scores, heads = iter([0.5, 0.9, 0.7]), []

    def validate(_, vit):
        heads.append(vit.head.weight.clone())
        return {"validation_top1": next(scores), "validation_loss": 1.0}

    monkeypatch.setattr(Classification, "validate", validate)
    _, vit, progress = fit(colours)
    assert progress.best_epoch == 2
    assert [torch.equal(vit.head.weight, head) for head in heads] == [False, True, False]


def test_a_test_split_gives_the_figure(tmp_path):
    for split, count in {"train": 4, "val": 1, "test": 2}.items():
        write_colours(tmp_path / split, count, first_seed=10 * count)
    report = tersa.train(tiny_vit(), tmp_path, **QUICK).report
    assert report["split"] == "test" and sum(count for *_, count in report["confusion"]) == 6


def test_mnist_files_train_and_evaluate(tmp_path):
    write_mnist(tmp_path / "digits", suffix=".gz")
    report = tersa.train(tiny_vit(), tmp_path / "digits", output=tmp_path / "out", **QUICK).report
    scored = tersa.evaluate(tmp_path / "out", tmp_path / "digits")
    assert (scored["split"], scored["images"], scored["top1"]) == ("test", 10, report["top1"]["value"])
    assert report["options"]["augment"] == "crop"


def test_the_matrix_of_many_classes_shows_the_most_confused():
    confusion = [[label, label, 3] for label in range(50)] + [[47, 31, 2]]
    rows = _matrix({"classes": [str(label) for label in range(50)], "confusion": confusion})
    assert [row["index"] for row in rows] == [*range(18), 31, 47]
    assert (rows[-1]["counts"][-2:], rows[-1]["total"]) == ([2, 3], 5)


@pytest.mark.parametrize(("images", "epochs"), [(33, 50), (600, 16), (60_000, 3)])
def test_more_images_get_fewer_epochs(images, epochs):
    examples = SimpleNamespace(classes=("a", "b"), train=range(images))
    assert TrainableViT(resolve(tiny_vit()), Options(), examples, Cluster("cpu")).epochs == epochs


def test_running_out_of_memory_is_one_message(cli, checkpoint, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    code, _, error = cli("train", checkpoint, colours, "--epochs=1", "-o", tmp_path / "out")
    assert code == 2 and error.endswith("Out of memory. Try a smaller --batch, or fewer tokens.\n")


def test_the_rate_warms_up_then_follows_a_cosine():
    assert [loop.rate(step, 100) for step in (0, 4, 9, 10, 55)] == pytest.approx([0.1, 0.5, 1, 1, 0.5])
    assert 0 < loop.rate(99, 100) < 0.001 and loop.rate(0, 1) == 1


@forks
def test_a_killed_run_resumes_to_the_very_same_weights(cli, checkpoint, colours, tmp_path, monkeypatch):
    export_once(monkeypatch)
    monkeypatch.setattr("tersa.kinds.vit.ViTKind.export", lambda _: None)
    command = ["train", checkpoint, colours, *flags(**QUICK, reducer="dynamicvit", keep_rate=0.5, clca=True), "-o"]
    kill_at_step(7, *command, tmp_path / "broken")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["broken.checkpoint"]
    assert len((tmp_path / "broken.checkpoint/metrics.jsonl").read_text().splitlines()) == 1

    assert "unfinished run" in cli(*command, tmp_path / "broken")[2]
    assert "differs in: epochs" in cli(*command, tmp_path / "broken", "--resume", "--epochs=4")[2]
    code, _, log = cli(*command, tmp_path / "broken", "--resume")
    assert code == 0 and "Resuming after 7 of 15 steps" in log
    assert cli(*command, tmp_path / "whole")[0] == 0
    for name in "model.safetensors", "metrics.jsonl":
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken", "whole"]


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(colours, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "rate", lambda step, _: 1 if step < 6 else math.inf)
        with pytest.raises(tersa.TersaError, match=r"NaN or infinite after 7 steps.*out\.checkpoint"):
            tersa.train(tiny_vit(), colours, output=tmp_path / "out", **QUICK)
    state = tmp_path / "out.checkpoint/state.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(state).values()) and not (tmp_path / "out").exists()
    good = state.read_bytes()
    state.write_bytes(good[:-9])
    with pytest.raises(tersa.TersaError, match="is damaged"):
        tersa.train(tiny_vit(), colours, output=tmp_path / "out", resume=True, **QUICK)
    state.write_bytes(good)
    result = tersa.train(tiny_vit(), colours, output=tmp_path / "out", resume=True, **QUICK | {"learning_rate": 1e-4})
    assert len(result.report["history"]) == 3


@forks
def test_two_processes_match_one(cli, checkpoint, colours, tmp_path):
    """With BatchNorm in the head, and 15 validation images, which two cannot share evenly."""
    command = ["train", checkpoint, colours, *flags(**QUICK, clca=True, no_freeze=True, device="cpu", json=True), "-o"]
    report, alone = in_two_processes(*command, tmp_path / "two"), json.loads(cli(*command, tmp_path / "one")[1])
    assert (report["machine"]["processes"], alone["machine"]["processes"]) == (2, 1)
    assert report["confusion"] == alone["confusion"] and sum(count for *_, count in report["confusion"]) == 15
    assert report["history"] == [pytest.approx(row, rel=2e-3) for row in alone["history"]]
    assert_close(tersa.load(tmp_path / "two")(pixels()), tersa.load(tmp_path / "one")(pixels()), atol=0.02, rtol=0.02)


class Strongest(tersa.nn.Reducer):
    """Keeps the longest tokens."""

    def forward(self, tokens, remove):
        return self.dropped(tokens, tokens.values.norm(dim=-1), remove)


class Moody(tersa.nn.Reducer):
    def forward(self, tokens, remove):
        return self.dropped(tokens, tokens.sizes if tokens.values.sum() > 0 else tokens.class_attention, remove)


def test_a_reducer_of_ones_own(colours, tmp_path, monkeypatch):
    for name, reducer in {"strongest": Strongest, "moody": Moody}.items():
        monkeypatch.setitem(REDUCERS, name, None)  # to be removed afterwards
        tersa.register_reducer(name, reducer)
    with pytest.raises(tersa.TersaError, match="Moody does not export"):
        tersa.train(tiny_vit(), colours, reducer="moody", output=tmp_path / "out")
    assert not any(tmp_path.iterdir())
    tersa.train(tiny_vit(depth=2), colours, reducer="strongest", output=tmp_path / "out", **QUICK)
    expected = tersa.load(tmp_path / "out", runtime="torch")(pixels())
    del REDUCERS["strongest"]
    assert_close(tersa.load(tmp_path / "out")(pixels()), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(tersa.TersaError, match="register your own first"):
        tersa.load(tmp_path / "out", runtime="torch")
    for name, reducer in ("tome", Strongest), ("mine", object):
        with pytest.raises(tersa.TersaError, match=repr(name)):
            tersa.register_reducer(name, reducer)


def test_an_installed_package_can_bring_a_reducer(cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text('import tersa\nclass Mine(tersa.nn.Reducer):\n    """My own."""')
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[tersa.reducers]\nmine = mine:Mine")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(reducers, "REDUCERS", dict(REDUCERS))
    monkeypatch.setattr(reducers, "_register_installed", reducers._register_installed.__wrapped__)
    assert json.loads(cli("list", "--json")[1])["reducers"]["mine"] == "My own."


def test_a_checkpoint_of_format_1_keeps_resuming(tmp_path, capfd):
    """Never regenerate it. It stopped after the first of two epochs."""
    shutil.copytree(SAVED / "checkpoint-1", tmp_path / "out.checkpoint")
    write_mnist(tmp_path / "digits")
    result = tersa.train(
        SAVED / "format-1", tmp_path / "digits", output=tmp_path / "out", resume=True, epochs=2, device="cpu"
    )
    assert "Resuming after 1 of 2 steps" in capfd.readouterr().err
    assert result.report["history"][0] == json.loads((SAVED / "checkpoint-1/metrics.jsonl").read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--keep-rate=0", "keep_rate should be greater than 0, not 0.0"),
        ("--keep-rate=70", "keep_rate should be less than or equal to 1"),
        ("--keep-rate=nan", "keep_rate should be"),
        ("--reducer=evti", "no reducer named 'evti'"),
        ("--clca --batch=1", "cannot train on a batch of 1"),
        ("--clca --no-clca-mean --no-clca-register", "cache would be empty"),
        ("--clca-late-fill", "Turn clca or clca_cache on"),
        ("--augment=lots", "augment should be 'none', 'crop', 'flip' or 'rotate'"),
        ("--epochs=0", "epochs should be"),
        ("--device=tpu", "'tpu' is not supported"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_sought(cli, colours, tmp_path, options, message):
    code, out, error = cli("train", "no/such-model", colours, *options.split(), "-o", tmp_path / "out")
    assert (code, out) == (2, "") and message in error and not any(tmp_path.iterdir())


def test_the_command_offers_every_option_and_states_its_default():
    hints = commands.train.__annotations__
    for name, field in Options.model_fields.items():
        if field.default is not None and not isinstance(field.default, bool) and name != "learning_rate":
            assert hints[name].__metadata__[0].show_default.split(";")[0] == str(field.default)
    assert Options.model_fields.keys() - hints.keys() == {"tiles"}  # which only a study takes


def test_reduce_tokens_keeps_a_trained_schedule_unless_given_one(trained):
    own = tersa.load(trained).spec.reduction
    assert own.reducer == "evit" and tersa.reduce_tokens(trained).spec.reduction == own
    assert tersa.reduce_tokens(trained, keep_rate=0.9).spec.reduction.schedule > own.schedule
    assert tersa.reduce_tokens(trained, image_size=64).spec.reduction.schedule == tuple(4 * n for n in own.schedule)


def test_training_leaves_accelerates_state_to_the_caller(colours):
    try:
        for _ in range(2):  # before the caller's own, and after it
            tersa.train(tiny_vit(), colours, epochs=1, max_images=4, precision="fp32", device="cpu")
            assert Accelerator(cpu=True, mixed_precision="bf16").mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
