"""What a certificate is fed: labels, small classes, decoding, budgets and timings."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from helpers import (
    NO_LABELS,
    PREPROCESS,
    SAVED,
    evidence_of,
    picture,
    private_report,
    task_of,
    tiny_vit,
    write,
    write_pictures,
)
from PIL import Image

import tersa
from tersa.certify.agreement import better_order
from tersa.certify.bounds import Certificate
from tersa.certify.classes import Coverage, memberships
from tersa.certify.images import ImageSet
from tersa.certify.labels import GivenLabels, with_labels
from tersa.certify.verdict import Standing, verdict
from tersa.data.dataset import Dataset
from tersa.kinds import resolve, timing
from tersa.models.runtime import Runtime
from tersa.models.traced_spec import TracedSpec
from tersa.report.verdict import certificate_text
from tersa.targets import find_target
from tersa.tasks import find_task
from tersa.tasks.classify import TopOneBudget
from tersa.tasks.regression import ErrorBudget


def checked(logits, in_folder=None, in_table=None, name="classify", splits=None, by_position=False):
    """The labels that are used, and the notes."""
    task, notes = task_of([f"kind {number}" for number in range(logits.shape[1])], name), []
    budget = task.budget({"max_drop": 1}, logits, [])
    images = evidence_of(task, budget, logits, in_folder).images
    images = replace(images, names=np.arange(len(logits)), splits=images.splits if splits is None else splits)
    given = (
        None
        if in_table is None
        else GivenLabels(dict(enumerate(in_table)), Dataset([], [], [], [], [], by_position=by_position))
    )
    return with_labels(images, given, task, budget, notes).labels, " ".join(notes)


def answering(truth, classes, strength=3.0):
    return np.random.default_rng(0).normal(size=(len(truth), classes)) + strength * np.eye(classes)[truth]


@pytest.mark.parametrize(("classes", "count"), [(2, 30), (2, 900), (10, 100), (10, 900), (100, 400), (1000, 400)])
def test_right_labels_never_stop_a_job_however_many_classes(classes, count):
    random = np.random.default_rng(count)
    for _ in range(10):
        truth = random.choice(classes, count, p=random.dirichlet(np.full(classes, 3)))
        logits = answering(truth, classes, 2 + np.log10(classes))
        assert (checked(logits, truth)[0] == truth).all() and (checked(logits, None, truth)[0] == truth).all()


def test_labels_that_cannot_be_checked_go_unused():
    few = np.concatenate([[0, 1, 1], np.full(297, -1)])
    for answers, stated in (np.arange(300) < 9, np.zeros(300, int)), (np.arange(300) % 2, few):
        labels, notes = checked(answering(answers.astype(int), 2, 9), stated)
        assert (labels == -1).all() and "go unused" in notes


def test_one_folder_of_unsorted_images_goes_unused():
    truth = np.arange(900) % 10
    stated = np.where(np.arange(900) < 200, 9, truth % 9)
    labels, notes = checked(answering(np.where(stated == 9, truth, stated), 10), stated)
    assert (labels == np.where(stated == 9, -1, stated)).all() and "'kind 9' go unused" in notes


def test_a_split_that_is_numbered_in_its_own_way_stops_the_job():
    truth, in_test = np.arange(900) % 2, np.arange(900) < 60
    with pytest.raises(tersa.TersaError, match="'kind 0' meant 'kind 1'"):
        checked(answering(truth, 2), truth ^ in_test, splits=np.where(in_test, "test", "validation"))


@pytest.mark.parametrize("share", [0.1, 1])
def test_a_table_in_the_wrong_order_stops_the_job_and_a_review_by_name_does_not(share):
    truth = np.arange(900) % 2
    logits = answering(truth, 2)
    with pytest.raises(tersa.TersaError, match="of --labels have two readings"):
        checked(logits, None, np.where(np.arange(900) < share * 900, 1 - truth, -1))
    margins = abs(logits[:, 0] - logits[:, 1])
    review = np.where(margins < np.quantile(margins, 0.06), logits.argmax(1) ^ (np.arange(900) % 4 > 0), -1)
    assert (checked(logits, None, review)[0] == review).all()
    with pytest.raises(tersa.TersaError, match="own name for its class"):
        checked(logits, None, review, by_position=True)


def test_a_review_of_other_classes_stops_the_job():
    truth = np.arange(900) % 10
    with pytest.raises(tersa.TersaError, match="labels of --labels"):
        checked(answering(truth, 10), None, np.where(np.arange(900) < 12, (truth + 1) % 10, -1))


@pytest.mark.parametrize(("outputs", "order"), [(5, [1, 0, 2, 3, 4]), (5, [4, 0, 1, 2, 3]), (1, None)])
def test_several_labels_in_the_wrong_columns_or_a_yes_for_a_no_stop_the_job(outputs, order):
    logits = np.random.default_rng(0).normal(-0.5, size=(300, outputs))
    truth = (logits > 0).astype(np.int8)
    assert (checked(logits, truth, name="multilabel")[0] == truth).all()
    with pytest.raises(tersa.TersaError, match="two readings"):
        checked(logits, truth[:, order] if order else 1 - truth, name="multilabel")


def test_the_better_order_is_the_one_that_was_applied():
    truth, order = np.arange(600) % 6, np.array([2, 0, 1, 3, 5, 4])
    moves = better_order(memberships(order[truth], 6), memberships(truth, 6))
    assert moves == {int(stated): true for true, stated in enumerate(order) if stated != true}


def test_wrong_labels_stop_both_commands_until_they_are_left_out(checkpoint, photos, cli, tmp_path, quick_costs):
    for number in range(4):
        shutil.copytree(photos / str(number), tmp_path / f"in/{(number + 1) % 4}")
    arguments = "speedup", checkpoint, tmp_path / "in", "-o", tmp_path / "out", "--max-drop", 0
    code, _, err = cli(*arguments)
    assert code == 2 and "two readings" in err and not (tmp_path / "out.work").exists()
    assert cli(*arguments, "--no-folder-labels")[0] == 0 == private_report(tmp_path / "out")["images"]["labelled"]
    shutil.rmtree(tmp_path / "out.work")
    assert cli("verify", tmp_path / "out", tmp_path / "in")[0] == 2
    assert cli("verify", tmp_path / "out", tmp_path / "in", "--no-folder-labels")[0] == 0


@pytest.mark.parametrize(
    ("counts", "small", "lacking", "overlooked"),
    [
        ([70, 70, 70], [], [], False),
        ([9, 9, 9], [], [], False),
        ([99, 99, 3], [2], [2], True),
        ([0, 99, 99], [0], [0], True),
        ([2000, 44], [1], [1], True),
        ([2000, 45], [1], [], False),
        ([2, 1, 0, 2] * 100, list(range(2, 400, 4)), list(range(2, 400, 4)), False),
    ],
)
def test_which_classes_are_small_and_lack_images(counts, small, lacking, overlooked):
    logits = np.eye(len(counts))[np.repeat(range(len(counts)), counts)]
    coverage = Coverage.of(list(map(str, range(len(counts)))), TopOneBudget(1), logits)
    assert (coverage.small, coverage.lacking, coverage.overlooked) == (small, lacking, overlooked)


def test_a_small_class_is_bounded_by_its_true_recall_and_named_in_the_verdict():
    truth = (np.arange(3000) < 200).astype(int)
    before, after = truth.copy(), truth.copy()
    before[:10], before[200:230], after[10:22] = 0, 1, 0
    evidence = evidence_of(task_of(["ok", "defect"]), TopOneBudget(1), np.eye(2)[before], truth)
    found = verdict(evidence, np.eye(2)[after], Standing(), None)
    assert [(one["figure"], one["mean"]) for one in found["conditions"]][1] == ("recall_drop", 1.0)
    text = certificate_text({"certificate": found, "task": "classification"})
    assert "at most 1 point of top-1" in text and "at most 5 points of its recall of defect" in text


def test_labels_speak_only_for_the_share_that_changed_then():
    def judged(changed):
        outputs = np.eye(2)[answers ^ (np.arange(800) < changed)]
        return verdict(evidence, outputs, Standing(vouched=0.06), None)["verdict"]

    answers = np.arange(800) % 2
    evidence = evidence_of(task_of("ab"), TopOneBudget(1), np.eye(2)[answers])
    assert [judged(count) for count in (2, 48, 80)] == ["certified", "undecided", "broken"]


def test_rounding_does_not_break_an_exact_model_at_a_budget_of_zero():
    original = np.random.default_rng(0).normal(size=(300, 2))
    evidence = evidence_of(task_of("ab", "regression"), ErrorBudget(0), original)
    found = [verdict(evidence, original + shift, Standing(exact=True), None)["verdict"] for shift in (1e-5, 0.1)]
    assert found == ["exact", "broken"]


def test_a_regression_counts_the_errors_beyond_its_ceiling():
    original = np.random.default_rng(0).normal(size=(2000, 4))
    beyond = np.arange(2000)[:, None] // 6 == np.arange(4)
    r2, count = ErrorBudget(1).conditions(original, original + 1.1 * beyond, NO_LABELS)
    assert r2.holds and not count.holds and count.losses.mean() == pytest.approx(1.2)
    found = Certificate(ErrorBudget(2).conditions(original, original + 1.1 * beyond, NO_LABELS)).described()
    text = certificate_text(
        {"certificate": found | {"verdict": "certified", "images": 1, "changed": 0, "evidence": ""}, "task": ""}
    )
    assert "2 points of R²" in text and "over one standard deviation on at most 2% of the images" in text


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({}, {"max_distance": 0.01}),
        ({"min_cosine": 0.9}, {"min_cosine": 0.9, "min_neighbours": 0.9, "min_recall": 0.8}),
        ({"min_neighbours": 0.5}, {"min_cosine": 0.97, "min_neighbours": 0.5, "min_recall": 0.4}),
        (
            {"max_distance": 0.1, "min_recall": 0},
            {"max_distance": 0.1, "min_cosine": 0.97, "min_neighbours": 0.9, "min_recall": 0},
        ),
    ],
)
def test_an_embeddings_budget_is_its_distance_unless_another_is_named(named, expected):
    assert find_task(tiny_vit(outputs=None).spec).tolerance(named) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_speedup": 3, "max_drop": 1}, "one or the other"),
        ({"min_speedup": 3, "max_distance": 0.01}, "one or the other"),
        ({"min_cosine": 0.97}, "has no --min-cosine. Use --max-drop"),
        ({"task": "embedding", "max_drop": 1}, "Use --max-distance or --min-cosine"),
        ({"task": "features", "max_distance": 0.01, "check": True}, "has no --max-distance"),
        ({"max_distance": 3}, "max-distance must be from 0 to 2"),
        ({"near_copies": "drop"}, "keep or merge"),
    ],
)
def test_no_budget_is_ignored(options, message):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(tiny_vit(), **options)


def test_an_embedding_keeps_its_distance_and_reports_it(tmp_path, quick_costs):
    model, pictures = tiny_vit(outputs=None), [picture(seed) for seed in range(400)]
    result = tersa.speedup(model, pictures[:200], reducer="topk", output=tmp_path / "out")
    x = torch.from_numpy(np.stack([PREPROCESS(one) for one in pictures[200:]]))
    distances = 1 - torch.cosine_similarity(model(x), result.model(x)).detach().numpy()
    assert "keeps at least 95% of the vectors within a cosine distance of 0.01" in result.report["verdict"]
    assert result.report["chosen"]["precision"] == "int8" and (distances <= 0.01).mean() >= 0.95
    report = tersa.verify(tmp_path / "out", pictures[200:])
    quality = {name: figure["value"] for name, figure in report["quality"].items()}
    assert [quality["median_distance"], quality["p99_distance"]] == pytest.approx(
        np.quantile(distances, [0.5, 0.99]), rel=0.02
    )
    noisy = x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)) / 127.5
    moved = (1 - torch.cosine_similarity(model(x).double(), model(noisy).double())).median().item()
    assert (
        quality["noise_distance"] == pytest.approx(moved, rel=0.5)
        and "vectors moved further than 0.01" in report["verdict"]
    )
    other = tersa.verify(tmp_path / "out", pictures[200:], min_cosine=0.9)
    assert other["certificate"]["figure"] == "cosine" and "from their five nearest" in other["verdict"]


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    """Large enough for reduced decoding."""
    folder = tmp_path_factory.mktemp("jpegs")
    for seed in range(170):
        write(folder / f"{'first' if seed < 130 else 'new'}/{seed}.jpg", picture(seed, (240, 200)))
    return folder


def test_a_model_gets_a_jpeg_as_its_own_library_decodes_it(jpegs):
    file = jpegs / "new/130.jpg"
    expected = np.asarray(Image.open(file).resize((32, 32), Image.Resampling.BILINEAR))
    for given in file, file.read_bytes(), Image.open(file):
        assert (PREPROCESS.read(given) == expected).all() and PREPROCESS.could_reduce(given)
    assert (PREPROCESS.with_reduced_decoding().read(file) != expected).any()


@pytest.mark.parametrize(("distance", "reduced"), [(0.01, True), (1e-9, False)])
def test_reduced_decoding_is_kept_only_where_it_is_certified(jpegs, tmp_path, quick_costs, distance, reduced):
    model, files = tiny_vit(outputs=None), sorted((jpegs / "new").iterdir())
    options = {"max_distance": distance, "reducer": "topk", "output": tmp_path / "out"}
    report = tersa.speedup(model, jpegs / "first", **options).report
    assert report["budget_met"] and report["reduced_decoding"] == reduced
    assert json.loads((tmp_path / "out/tersa.json").read_text())["preprocess"]["reduced_decoding"] == reduced
    assert any(lever["name"] == "Reduced JPEG decoding" for lever in report["unused_levers"]) != reduced
    for folder, bounded in (jpegs / "new", tersa.verify(tmp_path / "out", files)), (jpegs / "first", report):
        names = report["images"]["calibration"] if bounded is report else [file.name for file in files]
        before, after = (
            torch.tensor([row["embedding"] for row in tersa.predict(one, [folder / name for name in names])]).double()
            for one in (model, tmp_path / "out")
        )
        median = np.median(1 - torch.cosine_similarity(before, after))
        assert bounded["quality"]["median_distance"]["value"] == pytest.approx(median, rel=1e-2, abs=1e-10)
    with pytest.raises(tersa.TersaError, match="made with all of these images"):
        tersa.verify(tmp_path / "out", jpegs / "first")


def test_both_decodings_of_a_picture_are_scored_at_the_same_places():
    task = find_task(TracedSpec(traced="model", preprocess=PREPROCESS, output_shape=(100, 200)), "features")
    images = ImageSet.of([PREPROCESS.fit(picture(seed)) for seed in range(2)], PREPROCESS, scored=task.scored)
    images, maps = replace(images[:1], fast=np.array([1])), np.random.default_rng(0).normal(size=(1, 100, 200))
    full, reduced = (images.decoded(one) for one in (False, True))
    assert (full.in_one_batch(lambda _: maps) == reduced.in_one_batch(lambda _: maps)).all()
    assert full.input_digests != reduced.input_digests and (full.pixels() != reduced.pixels()).any()


def test_an_earlier_folder_goes_on_decoding_at_a_reduced_size(jpegs):
    model, file = tersa.load(SAVED / "format-1"), jpegs / "new/130.jpg"
    (image := Image.open(file)).draft(None, (96, 96))
    assert image.width == 120 and (model.preprocess(file) == model.preprocess(image.copy())).all()


def test_an_onnx_file_is_timed_with_no_wrapper(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        small (float[1, 3, 8, 8] x) => (float[1, 3] scores) { means = GlobalAveragePool(x) scores = Flatten(means) }""")
    onnx.save(model, tmp_path / "small.onnx")
    kind = resolve(tmp_path / "small.onnx", for_inference=True, only_timed=True)
    [baseline] = find_target().baselines(kind.original(), None, np.zeros((1, 3, 8, 8))).values()
    assert isinstance(baseline, Runtime)
    for one in kind, resolve(tersa.load(SAVED / "format-1")):
        assert isinstance(timing._timed(one.runner(1, "cpu", 1), []).run, Runtime)


def test_finished_work_outlasts_its_folder(checkpoint, tmp_path, quick_costs):
    images = write_pictures(tmp_path / "in", ["a.png", "b.png"])
    result = tersa.speedup(checkpoint, images, output=tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "deployed")
    before = set((tmp_path / "out.work").rglob("*"))
    for run in (
        lambda: tersa.speedup(checkpoint, images, output=tmp_path / "out"),
        lambda: tersa.speedup(checkpoint, images).save(tmp_path / "out"),
    ):
        with pytest.raises(tersa.TersaError, match="--resume, or discard it with --force"):
            run()
    assert set((tmp_path / "out.work").rglob("*")) == before
    result.save(tmp_path / "out")
