"""`speedup` with a draft, as a user runs it."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import needs_cuda, picture, quick_draft, tiny_vit, write
from PIL import Image, ImageEnhance, ImageFilter
from torch.testing import assert_close

import tersa
from tersa.jobs.speedup import selection, verify
from tersa.jobs.speedup.draft import distil, job, probes
from tersa.jobs.speedup.sample import Part
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.measure import fidelity
from tersa.measure.intervals import Estimate
from tersa.report.tables import budget_text

UNSEEN = [picture(seed) for seed in range(1000, 1300)]


def report_of(folder):
    return json.loads((folder / "report.json").read_text())


def batch(model, images):
    return torch.from_numpy(np.stack([model.preprocess(image) for image in images]))


@pytest.fixture(scope="module")
def original(checkpoint):
    return tersa.reduce_tokens(checkpoint, keep_rate=1).requires_grad_(False)


@pytest.fixture
def again(drafted, checkpoint, many_photos, tmp_path, monkeypatch, quick_costs):
    """Resumes a copy of the finished run."""
    quick_draft(monkeypatch)
    shutil.copytree(drafted, tmp_path / "out")

    def run(**options):
        given = {"images": many_photos, "reducer": "topk", "output": tmp_path / "out", "resume": True} | options
        return tersa.speedup(checkpoint, **given).report

    return run


def forbid(monkeypatch, *methods):
    for owner, name in methods:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was repeated"))


def test_the_report_describes_the_file_on_images_that_nothing_was_chosen_on(drafted, many_photos, original):
    report, model = report_of(drafted), tersa.load(drafted)
    training, calibration, check = (report["images"][part] for part in ("training", "calibration", "check"))
    assert [len(training), len(calibration), len(check), len({*training, *calibration, *check})] == [200, 200, 100, 500]
    assert set(report["images"]["search"]) <= set(training) and model.spec.draft.new_head
    x = batch(model, [Image.open(many_photos / name) for name in check])
    before, (after, by_draft) = original(x).numpy(), model.session.route(x.numpy())
    drop = fidelity.expected_drop(before, after).mean()
    assert report["quality"]["expected_drop"]["value"] == pytest.approx(drop, abs=1e-3)
    assert report["draft"]["share"]["value"] == by_draft.mean() > 0.5
    for row in report["classes"]:
        own = before.argmax(-1) == model.labels.index(row["label"])
        assert (row["images"], row["same_answer"]["value"]) == (
            own.sum(),
            (after.argmax(-1) == before.argmax(-1))[own].mean(),
        )
    cost, levers = report["cost"], report["levers"]
    assert cost["milliseconds"]["value"] < levers[-2]["milliseconds"]["value"] < cost["slow_milliseconds"]["value"]
    assert cost["file_mb"] == (drafted / "model.onnx").stat().st_size / 1e6
    assert [path.name for path in drafted.parent.iterdir()] == [drafted.name]


def test_on_new_images_it_keeps_the_budget_and_the_scale_in_both_runtimes(drafted, original):
    fast, plain = tersa.load(drafted), tersa.load(drafted, runtime="torch")
    x = batch(fast, UNSEEN)
    before, after = original(x), fast(x)
    assert fidelity.expected_drop(before.numpy(), after.numpy()).mean() < 3
    assert (after - before).std() < 0.4 * before.std()
    assert (plain(x).argmax(-1) == after.argmax(-1)).float().mean() > 0.97
    assert (plain.route(x)[1].numpy() == fast.session.route(x.numpy())[1]).mean() > 0.9
    assert torch.equal(after[:9], torch.cat([fast(one[None]) for one in x[:9]]))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.filter(ImageFilter.GaussianBlur(12)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.1),
        lambda image: Image.blend(image, Image.effect_noise(image.size, 60).convert("RGB"), 0.3),
    ],
    ids=["blurred", "dark", "noisy"],
)
def test_unfamiliar_images_fall_back(drafted, change):
    model = tersa.load(drafted)
    assert model.session.route(batch(model, map(change, UNSEEN[:60])).numpy())[1].mean() < 0.1


def test_predict_and_bench_know_the_paths(drafted, saved, many_photos, cli):
    files, model = sorted(many_photos.iterdir())[:20], tersa.load(drafted)
    expected = np.where(model.session.route(batch(model, map(Image.open, files)).numpy())[1], "draft", "fallback")
    code, out, _ = cli("predict", drafted, *files, "--show-path", "--batch", 7)
    assert code == 0 and [line.rpartition(",")[2] for line in out.splitlines()] == ["path", *expected]
    assert len(set(expected)) == 2 and "path" not in next(tersa.predict(drafted, files))
    in_torch = [row["path"] for row in tersa.predict(tersa.load(drafted, runtime="torch"), files, show_path=True)]
    assert (in_torch == expected).mean() > 0.8
    assert next(tersa.predict(saved, files, show_path=True))["path"] == "fallback"
    assert tersa.bench([model], rounds=1)["models"][0]["runtime"] == "ONNX Runtime, slow case"
    assert tersa.bench([model], rounds=1, batch=3, images=many_photos)["models"][0]["runtime"] == "ONNX Runtime"


def test_other_jobs_start_from_the_original_weights(drafted, original, many_photos, tmp_path):
    x = batch(original, UNSEEN[:2])
    for model in drafted, tersa.load(drafted, runtime="torch"):
        assert_close(tersa.reduce_tokens(model, keep_rate=1)(x), original(x))
        assert tersa.explain(model, many_photos / "0.png", tmp_path / "why.png", force=True)["label"] in original.labels


def test_a_second_budget_reuses_the_draft(again, drafted, monkeypatch):
    forbid(monkeypatch, (distil.Distillation, "run"), (job.Drafter, "best_probe"))
    first, second = report_of(drafted), again(max_drop=8)
    assert second["speedup"]["value"] > first["speedup"]["value"] and second["images"] == first["images"]
    assert second["draft"]["views"] == first["draft"]["views"] > 0


def test_no_draft(again, tmp_path):
    report = again(max_drop=3, draft=False)
    assert report["draft"] is None and tersa.load(tmp_path / "out").spec.draft is None
    assert report["cost"]["milliseconds"] == report["cost"]["slow_milliseconds"]


def test_min_speedup_gives_the_most_accurate_model_that_fast(again, drafted):
    fastest = report_of(drafted)["speedup"]["value"]
    reports = [again(min_speedup=share * fastest) for share in (0.5, 0.85)]
    for report in reports:
        assert 1 <= report["speedup"]["value"] / report["min_speedup"] < 1.3 and report["budget_met"] is None
    assert reports[0]["quality"]["kl"]["value"] < reports[1]["quality"]["kl"]["value"]
    plain = report_of(drafted)["levers"][-2]["speedup"]["value"]
    assert again(min_speedup=0.8 * plain, draft=False)["speedup"]["value"] >= 0.8 * plain


def test_a_speed_out_of_reach_is_refused_and_the_folder_stays(again, tmp_path, monkeypatch):
    monkeypatch.setattr("tersa.jobs.speedup.options.MAX_SPEEDUP", 10**9)
    with pytest.raises(tersa.TersaError, match="times as fast"):
        again(min_speedup=10**9)
    assert report_of(tmp_path / "out")["budget"]["max_drop"] == 3


def test_a_stopped_run_goes_on_where_it_was(again, drafted, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    shutil.rmtree(tmp_path / "out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(distil.Distillation, "run", stop)
        again(max_drop=3)
    assert [path.name for path in tmp_path.iterdir()] == [".out.search"]
    titles, outputs = [], Part.outputs
    monkeypatch.setattr(Part, "outputs", lambda *given: titles.append(given[-1]) or outputs(*given))
    forbid(monkeypatch, (job.Drafter, "best_probe"))
    assert again(max_drop=3)["draft"]["threshold"] == pytest.approx(report_of(drafted)["draft"]["threshold"])
    assert not [title for title in titles if title.startswith(("Original", "Scoring a fallback", "Labelling"))]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("options", "file", "message"),
    [
        ({"seed": 1}, None, "differs in: images, seed"),
        ({"images": UNSEEN}, None, "differs in: images"),
        ({"resume": False}, None, "already exists"),
        ({}, "search.safetensors", "is damaged"),
    ],
)
def test_resume_takes_only_its_own_work(again, tmp_path, options, file, message):
    if file:
        write(tmp_path / "out" / file, "mine")
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(tersa.TersaError, match=message):
        again(**options)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_draft_that_does_not_pay_is_left_out(again, monkeypatch):
    monkeypatch.setattr(selection, "PAYS", 0.01)
    report = again(max_drop=3)
    assert report["draft"] is None and any("More images, a wider budget" in note for note in report["notes"])


def test_failed_training_leaves_the_untrained_draft(again, monkeypatch):
    monkeypatch.setattr(distil, "POSITION_RATE", 1e30)
    report = again(max_drop=8, recover=1)
    assert report["draft"]["views"] == 0 and any("The draft is untrained" in note for note in report["notes"])


@pytest.mark.parametrize("ships", [True, False], ids=["draft", "no draft pays"])
def test_a_class_that_the_draft_never_saw_keeps_its_recall(checkpoint, original, monkeypatch, quick_costs, ships):
    monkeypatch.setattr(distil, "MOST_VIEWS", 8 if ships else 1)
    monkeypatch.setattr(selection, "PAYS", 10 if ships else 0)
    forbid(monkeypatch, (probes.Prober, "new_heads"))
    images = [picture(seed) for seed in range(900)]
    absent = original(batch(original, images)).argmax(-1) == 2
    result = tersa.speedup(checkpoint, [images[index] for index in np.flatnonzero(~absent)], 2, reducer="topk")
    assert result.report["rare_classes"][0] == original.labels[2] and bool(result.model.spec.draft) == ships
    assert not ships or result.model.spec.draft.rare
    assert any(f"{original.labels[2]} (0)" in note for note in result.report["notes"])
    # Many of these pictures are near ties, so each belongs to the class with the probability that the original gives.
    x = batch(original, images)
    belongs, (logits, drafted) = original(x).softmax(-1)[:, 2].numpy(), result.model.session.route(x.numpy())
    before, after = (np.average(found, weights=belongs) for found in (absent, logits.argmax(-1) == 2))
    assert after >= before - 0.05 and drafted[absent].mean() < 0.1 and (drafted.mean() > 0.1) == ships


@pytest.mark.parametrize(("drop", "ships"), [(Estimate(1.4, 0.6, 2.5), True), (Estimate(2.0, 1.1, 3.0), False)])
def test_after_calibration_the_check_vetoes_only_a_sure_breach(drop, ships):
    budget, quality = TopOneBudget(1.0), {"expected_drop": drop}
    assert verify.Verifier(None, budget, None, None, None, 1, calibrated=True).passes(quality) == ships
    assert not verify.Verifier(None, budget, None, None, None, 1).passes(quality)
    assert "NOT confirmed" in budget_text(
        {"min_speedup": None, "images": {"own": True}, "budget_met": budget.holds(quality)}
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recover": 5}, "distils on your own images"),
        ({"recover": 5, "images": UNSEEN, "draft": False}, "does not go with --no-draft"),
        ({"recover": -1}, "recover must be from 0"),
        ({"reducer": "sit"}, "use it with `tersa train`"),
        ({"min_speedup": 3, "max_drop": 2}, "one or the other"),
        ({"min_speedup": float("nan")}, "min-speedup must be from 1"),
        ({"resume": True}, "give the output folder"),
    ],
)
def test_options_that_conflict_are_refused(options, message):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(tiny_vit(), **options)


@needs_cuda
def test_a_draft_on_cuda(drafted):
    fast = tersa.load(drafted)
    x = batch(fast, UNSEEN)
    assert (tersa.load(drafted, device="cuda")(x).argmax(-1) == fast(x).argmax(-1)).float().mean() > 0.95
