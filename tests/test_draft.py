"""`speedup` with a draft and a review, as a user runs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import (
    batch,
    contrary_answers,
    forbid_repeats,
    needs_cuda,
    picture,
    private_report,
    rows_of,
    tiny_vit,
    without_levers,
    write,
)
from PIL import Image, ImageEnhance, ImageFilter
from torch.testing import assert_close

import tersa
from tersa.certify.splits import images_to_train
from tersa.jobs.speedup.cascade import drafts, order
from tersa.measure.paired import clopper_pearson_bound
from tersa.models.vit import ViT

UNSEEN = [picture(seed) for seed in range(1000, 1400)]


def test_the_certificate_is_of_the_file_on_images_that_nothing_was_fitted_to(drafted, many_photos, original):
    report, model = private_report(drafted), tersa.load(drafted)
    parts = [report["images"][part] for part in ("search", "training", "calibration")]
    assert len({name for part in parts for name in part}) == sum(map(len, parts)) > 490 and min(map(len, parts)) > 90
    x = batch(model, [Image.open(many_photos / name) for name in parts[2]])
    before, (after, by_draft) = original(x).numpy().argmax(-1), model.session.route(x.numpy())
    changed, certificate = (before != after.argmax(-1)).sum(), report["certificate"]
    assert (certificate["verdict"], certificate["changed"], certificate["images"]) == ("certified", changed, len(x))
    assert certificate["bound"] == pytest.approx(100 * clopper_pearson_bound(changed, len(x), 0.9)) and changed
    assert certificate["bound"] <= 3 and report["budget_met"] and report["verdict"].startswith("Certified")
    assert report["draft"]["share"]["value"] == by_draft.mean() > 0.2
    for row in report["classes"]:
        own = before == model.labels.index(row["label"])
        assert (row["images"], row["same_answer"]["value"]) == (own.sum(), (after.argmax(-1) == before)[own].mean())
    cost, stages = report["cost"], report["stages"]
    assert stages[0]["milliseconds"]["value"] < cost["milliseconds"]["value"] < cost["slow_milliseconds"]["value"]
    assert sum(stage["share"]["value"] for stage in stages) == pytest.approx(1)
    assert cost["file_mb"] == (drafted / "model.onnx").stat().st_size / 1e6
    assert sorted(path.name for path in drafted.parent.iterdir()) == [drafted.name, f"{drafted.name}.work"]


def test_no_candidate_after_the_first_failure_is_certified(drafted):
    rows = private_report(drafted)["candidates"]
    passed = next(number for number, row in enumerate(rows) if row["bound"] > 3)
    assert [row["certified"] for row in rows] == [True] * passed + [False] * (len(rows) - passed)
    assert any(row["chosen"] for row in rows[1:passed]) and rows[0]["stages"] == ["the model in fp32"]


def test_on_new_images_it_keeps_the_budget_and_the_scale_in_both_runtimes(drafted, original):
    fast, plain = tersa.load(drafted), tersa.load(drafted, runtime="torch")
    x = batch(fast, UNSEEN)
    before, after = original(x), fast(x)
    assert (before.argmax(-1) != after.argmax(-1)).float().mean() <= 0.03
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
    assert tersa.bench([model], rounds=1)["models"][0]["runtime"] == "ONNX Runtime, on noise"
    assert tersa.bench([model], rounds=1, batch=3, images=many_photos)["models"][0]["runtime"] == "ONNX Runtime"


def test_other_jobs_start_from_the_original_weights(drafted, original, many_photos, tmp_path):
    x = batch(original, UNSEEN[:2])
    for model in drafted, tersa.load(drafted, runtime="torch"):
        assert_close(tersa.reduce_tokens(model, keep_rate=1)(x), original(x))
        assert tersa.explain(model, many_photos / "0.png", tmp_path / "why.png", force=True)["label"] in original.labels


def test_a_review_certifies_a_faster_model_and_repeats_no_work(
    again, drafted, original, many_photos, tmp_path, monkeypatch
):
    """The reviewer finds the original wrong on most images. The labels go in review.csv itself."""
    forbid_repeats(monkeypatch)
    first, review = private_report(drafted), tmp_path / "out.work/review.csv"
    rows = rows_of(review)
    assert len(rows) == first["review"]["images"] and not any(row["label"] for row in rows)
    assert {row["file"] for row in rows} < set(first["images"]["calibration"])
    truth = contrary_answers(original, [many_photos / row["file"] for row in rows])
    write(
        review,
        filled := "file,label\n"
        + "".join(f'{row["file"]},"{original.labels[n]}"\n' for row, n in zip(rows, truth, strict=True)),
    )
    report = again(max_drop=3, labels=review)
    certificate = report["certificate"]
    assert (certificate["verdict"], certificate["evidence"]) == ("certified", "labels")
    assert certificate["changed"] > 0.03 * certificate["images"] and report["quality"]["measured_drop"]["value"] < 0
    assert report["speedup"]["value"] > 1.1 * first["speedup"]["value"]
    assert report["speedup"]["value"] >= 0.9 * first["review"]["speedup"]
    assert review.read_text() == filled
    # What is left to label comes with the labels so far, in a file of its own.
    rest = rows_of(review.with_name(report["review"]["file"])) if report["review"] else []
    assert sum(bool(row["label"]) for row in rest) in (0, len(rows)) and rest != rows_of(review)


def test_labels_that_side_with_the_original_change_nothing(again, drafted, checkpoint, many_photos, tmp_path):
    lines = [f'{row["file"]},"{row["label"]}"' for row in tersa.predict(checkpoint, many_photos)]
    report = again(max_drop=3, labels=write(tmp_path / "all.csv", "\n".join(["file,label", *lines])))
    assert report["certificate"]["bound"] == private_report(drafted)["certificate"]["bound"]
    assert report["review"] is None
    assert not (tmp_path / "out.work/review.csv").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "file,label\n1.png,\n", "gives no image a label"),
        ("a.csv", "file,label\n1.png,dog\n", "'dog' are not among the model's classes"),
        ("a.csv", "file,label\nx.png,cat\n", "No row of .* names an image"),
        ("a.csv", "file,label\n1.png,cat\n1.png,1\n", "is both 'cat' and '1'"),
        ("a.xlsx", "", "Save it as CSV"),
        ("none.csv", None, "is not a file"),
    ],
)
def test_labels_that_cannot_be_used_stop_the_job(again, tmp_path, name, text, message):
    with pytest.raises(tersa.TersaError, match=message):
        again(labels=tmp_path / name if text is None else write(tmp_path / name, text))


def test_a_second_budget_reuses_the_work(again, drafted, monkeypatch):
    forbid_repeats(monkeypatch)
    first, second = private_report(drafted), again(max_drop=8)
    assert second["speedup"]["value"] > first["speedup"]["value"] and second["images"] == first["images"]


def test_no_draft_means_one_stage(again, tmp_path):
    report = again(max_drop=3, draft=False)
    assert report["draft"] is None and len(report["stages"]) == 1 and not tersa.load(tmp_path / "out").spec.cascade
    assert report["cost"]["milliseconds"] == report["cost"]["slow_milliseconds"]


def test_min_speedup_gives_the_mildest_model_that_fast_with_its_bound(again, drafted, monkeypatch):
    monkeypatch.setattr("tersa.certify.classes.RECALL_BUDGET", 15)  # so that the small class allows a draft
    fastest = private_report(drafted)["speedup"]["value"]
    reports = [again(min_speedup=share * fastest) for share in (0.8, 1.5)]
    for report in reports:
        assert 1 <= report["speedup"]["value"] / report["min_speedup"] < 1.4 and report["budget_met"] is None
        assert report["certificate"]["verdict"] is None and report["verdict"].startswith("No budget")
    assert reports[0]["certificate"]["bound"] < reports[1]["certificate"]["bound"]
    assert again(min_speedup=1.2 * fastest, draft=False)["speedup"]["value"] >= 1.2 * fastest


def test_a_speed_out_of_reach_is_refused_and_the_folder_stays(again, tmp_path, monkeypatch):
    monkeypatch.setattr("tersa.jobs.speedup.request.MAX_SPEEDUP", 10**9)
    with pytest.raises(tersa.TersaError, match="times as fast"):
        again(min_speedup=10**9, draft=False)
    assert private_report(tmp_path / "out")["budget"]["max_drop"] == 3


def test_a_stopped_run_goes_on_where_it_was(again, drafted, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    shutil.rmtree(tmp_path / "out")
    shutil.rmtree(tmp_path / "out.work")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tersa.jobs.speedup.finish.certify", stop)
        again(max_drop=3)
    assert [path.name for path in tmp_path.iterdir()] == ["out.work"]
    forbid_repeats(monkeypatch)
    with pytest.raises(tersa.TersaError, match="with --resume, or discard it with --force"):
        again(max_drop=3, resume=False)
    assert again(max_drop=3)["certificate"] == private_report(drafted)["certificate"]


@pytest.mark.parametrize(
    ("options", "marker", "message"),
    [
        ({"mean": 0.4}, None, "is from another model"),
        ({"resume": False}, None, "already exists"),
        ({}, "mine", "is damaged"),
        ({}, json.dumps({"format_version": 3, "run": {}}), "a newer Tersa"),
        ({"force": True}, "", "is not Tersa's"),
    ],
)
def test_resume_takes_only_its_own_work(again, tmp_path, options, marker, message):
    if marker:
        write(tmp_path / "out.work/work.json", marker)
    elif marker is not None:
        (tmp_path / "out.work/work.json").unlink()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    with pytest.raises(tersa.TersaError, match=message):
        again(**options)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_a_stage_that_does_not_pay_is_left_out(again, monkeypatch):
    monkeypatch.setattr(order, "STAGE_PENALTY", 100)
    report = again(max_drop=3)
    assert len(report["stages"]) == 1 and "Draft" in [lever["name"] for lever in report["unused_levers"]]


def test_a_cascade_that_measures_slower_than_it_promised_is_not_shipped(again, clock, monkeypatch):
    monkeypatch.setattr(clock, "routing", 10.0)
    report = again(max_drop=3)
    passed = [row for row in report["candidates"] if row["certified"]]
    assert len(report["stages"]) == 1 < len(passed[-1]["stages"]) and report["budget_met"]


def test_any_small_network_is_distilled_once(again, tmp_path, monkeypatch):
    torch.manual_seed(0)
    without_levers(monkeypatch, "tokens.TokenReduction")
    student = timm.create_model("test_resnet")
    before = {name: weight.clone() for name, weight in student.state_dict().items()}
    report = again(max_drop=10, draft=student)
    assert "distilled at 32×32" in report["draft"]["description"] and report["draft"]["views"] > 0
    assert_close(student.state_dict(), before, atol=0, rtol=0)
    fast, plain = (tersa.load(tmp_path / "out", runtime=runtime) for runtime in ("fastest", "torch"))
    logits, drafted = fast.route((x := batch(fast, UNSEEN[:50])).numpy())
    np.testing.assert_allclose(logits[drafted], plain(x).detach()[drafted], atol=1e-3)
    forbid_repeats(monkeypatch)
    assert again(max_drop=10, draft=student)["certificate"] == report["certificate"] and drafted.any()


def test_a_network_runs_in_int8_where_that_is_faster(again, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "int8_network", 0.5)
    torch.manual_seed(0)
    report = again(max_drop=10, draft=timm.create_model("test_resnet"))
    assert report["draft"]["precision"] == "int8" and report["budget_met"]
    fast, plain = (tersa.load(tmp_path / "out", runtime=runtime) for runtime in ("fastest", "torch"))
    logits, drafted = fast.route((x := batch(fast, UNSEEN[:50])).numpy())
    assert 1e-3 < np.median(abs(logits - plain(x).detach().numpy())[drafted]) < 0.1 * logits.std()


def test_behind_a_draft_that_answers_nearly_all_no_tokens_are_searched(again, monkeypatch):
    monkeypatch.setattr("tersa.levers.tokens.TokenReduction.search", pytest.fail)
    report = again(max_drop=60)
    assert report["budget_met"] and report["draft"]["share"]["value"] > 0.9
    assert [trial["description"] for trial in report["frontier"]] == [
        "the model in fp32",
        "the model in int8",
        "the model in int8 with 16-bit inputs",
    ]


@pytest.mark.parametrize("labels", ["right", "swapped", "none outside"])
def test_a_draft_learns_a_training_splits_labels_where_they_can_count(
    checkpoint, original, tmp_path, monkeypatch, labels
):
    """By these labels, the original is wrong on its closest calls."""

    def learnt(_, student, training, *rest):
        raise StopIteration(training)

    logits = original(batch(original, pictures := [picture(seed) for seed in range(420)]))
    top = logits.topk(2)
    truth = torch.where(-top.values.diff()[:, 0] > (-top.values.diff()).quantile(0.1), *top.indices.T).numpy()
    for number, (one, label) in enumerate(zip(pictures, truth, strict=True)):
        folder = f"train/{3 - label if labels == 'swapped' else label}" if number < 220 else f"val/{label}"
        write(tmp_path / ("val" if labels == "none outside" and number >= 220 else folder) / f"{number}.png", one)
    monkeypatch.setattr(drafts.Drafter, "trained", learnt)
    with pytest.raises(StopIteration) as stop:
        tersa.speedup(checkpoint, tmp_path, 20)
    rows = [int(Path(name).stem) for name in stop.value.value.names]
    expected = truth[rows] if labels == "right" else logits.argmax(1).numpy()[rows]
    assert max(rows) < 220 and (stop.value.value.original.argmax(1) == expected).mean() > 0.98


def test_a_smaller_model_that_has_the_classes_needs_no_training(again, original, monkeypatch):
    monkeypatch.setattr(drafts, "distil", pytest.fail)
    small = tersa.reduce_tokens(original, reducer="topk", schedule=(32, 16, 8))
    monkeypatch.setattr(order, "STAGE_PENALTY", 1)
    report = again(max_drop=3, draft=small)
    assert (
        isinstance(small, ViT) and report["images"]["counts"]["training"] == 0 < report["certificate"]["images"] - 350
    )


def test_without_its_download_or_its_training_the_first_blocks_are_the_draft(again, monkeypatch, capfd):
    monkeypatch.setattr(drafts, "SMALLEST_GMACS", 0)
    monkeypatch.setattr(drafts, "DEFAULT_DRAFT", "no_such_model")
    report = again(max_drop=3)
    assert "first blocks" in report["draft"]["description"] and "downloads it" in capfd.readouterr().err
    assert any("could not be downloaded" in note for note in report["notes"])
    monkeypatch.setattr("tersa.jobs.speedup.cascade.distil.RATE", 1e30)
    report = again(max_drop=3, draft=tiny_vit(outputs=None))
    assert "first blocks" in report["draft"]["description"]
    assert any("its training stopped" in note for note in report["notes"])


def test_no_draft_is_trained_for_more_classes_than_the_images_could_show(again, monkeypatch):
    monkeypatch.setattr("tersa.certify.classes.BY_CHANCE", 1e-300)
    report = again(max_drop=3)
    assert report["images"]["training"] == [] and any("to see every class" in note for note in report["notes"])


def test_too_few_images_for_a_draft_are_told_how_many_it_needs(again, many_photos):
    report = again(max_drop=3, images=sorted(many_photos.iterdir())[:200])
    assert report["images"]["training"] == []
    assert any(f"needs about {images_to_train(0.03):,} different images" in note for note in report["notes"])


def test_a_class_that_the_images_lack_keeps_its_recall(checkpoint, original, monkeypatch, quick_costs):
    monkeypatch.setattr(drafts, "Trained", pytest.fail)
    images = [picture(seed) for seed in range(700)]
    x = batch(original, images)
    absent = original(x).argmax(-1) == 2
    result = tersa.speedup(checkpoint, [images[index] for index in np.flatnonzero(~absent)], 2, reducer="topk")
    report = result.report
    assert report["rare_classes"][0] == original.labels[2] and report["budget_met"]
    assert any(f"{original.labels[2]} (0)" in note and "Bring each class up to" in note for note in report["notes"])
    assert (result.model(x).argmax(-1)[absent] == 2).float().mean() >= 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recover": 5}, "made from your own images"),
        ({"draft": "uniform_t"}, "made from your own images"),
        ({"recover": 5, "images": UNSEEN, "draft": False}, "does not go with --no-draft"),
        ({"draft": "uniform_t", "images": UNSEEN, "task": "embedding"}, "Leave out --draft"),
        ({"labels": "a.csv", "images": UNSEEN[:2], "task": "embedding"}, "uses no labels"),
        ({"labels": "a.csv"}, "needs the images"),
        ({"fallback": False}, "made from your own images"),
        ({"fallback": False, "images": UNSEEN, "draft": False}, "leave out --no-draft"),
        ({"fallback": False, "images": UNSEEN, "task": "embedding"}, "Leave out --no-fallback"),
        ({"fallback": False, "images": UNSEEN[:9]}, "No draft could be made"),
        ({"plain_int8": True, "reducer": "topk"}, "only rounds the model"),
        ({"ignore": 0}, "for true masks or maps"),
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
