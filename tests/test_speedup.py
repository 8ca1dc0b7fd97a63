"""The main job. Its searches read the clock in clock.py."""

import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import (
    PHOTOS,
    builder_of,
    needs_cuda,
    needs_photos,
    picture,
    pixels,
    quick_draft,
    tiny_vit,
    write,
    write_pictures,
)
from PIL import Image
from torch.testing import assert_close

import tersa
from tersa.certify.evidence import Evidence
from tersa.certify.history import History
from tersa.certify.sample import Offer, draw_new
from tersa.certify.sequence import certify
from tersa.certify.splits import images_to_calibrate, images_to_train, split
from tersa.data.listing import Listing
from tersa.graph.from_vit import vit_graph
from tersa.jobs.speedup.candidates import one_stage
from tersa.jobs.speedup.finish import Finisher
from tersa.jobs.speedup.searching import Scope, search
from tersa.levers.int8 import Int8, calibration_of
from tersa.levers.shortcut import Shortcut
from tersa.levers.tokens import TokenReduction
from tersa.measure import fidelity
from tersa.measure.operations import count_gmacs
from tersa.models.devices import as_run
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.resources import default_threads
from tersa.search.plan import lever_in
from tersa.search.scorer import Aim, Scorer
from tersa.search.work import Work
from tersa.tasks import find_task
from tersa.tasks.classify import TopOneBudget
from tersa.tasks.embedding import EmbeddingBudget

PICTURES = [picture(seed) for seed in range(60)]


TASK = find_task(tiny_vit().spec)


EXACT, ROUNDED = (Shortcut(),), (Shortcut(), Int8())


def scorer_of(min_cosine=0.97, reducer=None):
    images = Offer.of(PICTURES, find_task((vit := tiny_vit(outputs=None)).spec)).drawn(seed=0).images
    images = replace(images, original=images.outputs(as_run(vit), 4, ""))
    return Scorer(builder_of(vit, images), EmbeddingBudget(min_cosine, 0), 8, "", {"reducer": reducer})


def searched(scorer):
    return search(scorer, Scope(Aim(1), False, True, True, True, 0, 1, np.zeros(0)), []).pareto_front


def finished(scorer, pareto_front):
    evidence = Evidence(scorer.builder.task, scorer.budget, scorer.images, np.arange(len(scorer.images)))
    finisher = Finisher(scorer, evidence, as_run(scorer.builder.vit), None)
    return finisher.fastest(certify(one_stage(scorer, pareto_front), evidence)).tested.candidate.plan


def splits_of(images, near_copies=None):
    return split(Offer.of(images, TASK).drawn(seed=0), alike, History(), 0, near_copies)[0]


def alike(images):
    return np.ones((len(images), 5))


def test_the_report_describes_the_file_that_was_saved(result, saved, checkpoint, photos):
    report, model = result.report, tersa.load(saved)
    search, check = report["images"]["search"], report["images"]["calibration"]
    assert len(check) > 170 and not set(search) & set(check)
    x = torch.from_numpy(np.stack([model.preprocess(Image.open(photos / name)) for name in check]))
    original = as_run(tersa.reduce_tokens(checkpoint, keep_rate=1))(x.numpy())
    new, labels = torch.cat([model(one[None]) for one in x]).numpy(), np.array([int(name[0]) for name in check])
    quality = {name: figure["value"] for name, figure in report["quality"].items()}
    assert quality["kl"] == pytest.approx(fidelity.kl_divergence(original, new).mean(), rel=1e-2)
    assert quality["top1"] == (new.argmax(-1) == labels).mean()
    certificate, changed = report["certificate"], np.array(check)[original.argmax(-1) != new.argmax(-1)]
    drop = 100 * ((original.argmax(-1) == labels).mean() - quality["top1"])
    assert certificate["mean"] == pytest.approx(drop) and drop < certificate["bound"] <= 10
    assert (certificate["evidence"], report["budget_met"], report["review"]) == ("labels", True, None)
    assert {change["file"] for change in report["changed"]} == set(changed)
    assert torch.equal(model(x[:16]), torch.from_numpy(new[:16]))  # whatever the batch


def test_the_fastest_certified_candidate_is_chosen(result):
    passed = [row for row in result.report["candidates"] if row["certified"]]
    assert max(passed, key=lambda row: row["speedup"])["chosen"] and result.report["chosen"]["schedule"][-1] < 64
    assert {trial["reducer"] for trial in result.report["reducers"]} == {"peaks", "ward", "tome", "evit", "topk"}


def test_on_a_very_noisy_machine_the_search_still_ends_near_the_fastest(clock, monkeypatch):
    def operations(seed, noise, spikes):
        for name, value in {"seed": seed, "noise": noise, "spikes": spikes}.items():
            monkeypatch.setattr(clock, name, value)
        pareto_front = searched(scorer := scorer_of(reducer="topk"))
        assert pareto_front[0].plan == EXACT and Int8() in pareto_front[-1].plan
        assert all(a.distortion < b.distortion and a.time > b.time for a, b in pairwise(pareto_front))
        return scorer.builder.variant(pareto_front[-1].plan).gmacs

    noisy = max(operations(seed, 0.08, 0.15) for seed in range(3))
    assert noisy < 1.15 * operations(0, 0, 0) < count_gmacs(tiny_vit().spec)


@pytest.mark.parametrize("max_drop", [0, 1])
def test_too_few_images_are_named_before_any_search_and_the_model_is_exact(
    checkpoint, quick_costs, cli, tmp_path, monkeypatch, max_drop
):
    folder = write_pictures(tmp_path / "in", [f"{number}.png" for number in range(100)])
    arguments = "speedup", checkpoint, folder, "--reducer", "topk", "-o", tmp_path / "out", "--resume"
    with monkeypatch.context() as patch:
        patch.setattr("tersa.search.scorer.Scorer.trial", pytest.fail)
        code, out, err = cli(*arguments, "--max-drop", max_drop)
    assert code == 0 and out.startswith("Exact: the model computes what the original does")
    assert err.index("faster model") < err.index("Running the original on 68")
    exact = tersa.reduce_tokens(checkpoint, keep_rate=1)(pixels())
    assert_close(tersa.load(tmp_path / "out")(pixels()), exact, atol=1e-4, rtol=1e-4)
    code, checked, _ = cli("verify", tmp_path / "out", write(tmp_path / "new/a.png", picture(500)).parent)
    assert code == 0 and checked.startswith("Exact")
    if not max_drop:
        assert "with any number of images" in out
        return
    fewest, more = (int(out.partition(words)[2].split()[0].strip(",")) for words in ("That takes ", "add about "))
    assert 230 <= len(splits_of([picture(n) for n in range(fewest)], "keep").calibration) < 245
    assert 460 <= len(splits_of([picture(n) for n in range(100 + more)], "keep").calibration) < 490 and "luck" in out
    wider = out.partition("With --max-drop ")[2].split(",")[0]
    assert "With --min-speedup" in out and cli(*arguments, "--max-drop", wider)[1].startswith("Certified")


def test_an_embedding_model_with_no_images(tmp_path, quick_costs):
    report = tersa.speedup(tiny_vit(outputs=None), batch=4, reducer="ward", output=tmp_path / "out").report
    assert report["chosen"]["precision"] == "fp32" and report["certificate"]["bound"] is report["budget_met"] is None
    assert report["indicative"] and report["verdict"].startswith("Exact")
    [row] = tersa.predict(tmp_path / "out", write_pictures(tmp_path / "in", ["a.png"]))
    assert len(row["embedding"]) == 32


def test_an_int8_embedding_does_not_depend_on_its_batch():
    run, x = scorer_of().builder.runtime(ROUNDED), (pixels(4) * torch.arange(1, 5)[:, None, None, None]).numpy()
    assert np.array_equal(run(x), np.concatenate([run(one[None]) for one in x]))


def test_a_missing_class_is_named_and_limits_the_cut_with_no_draft(checkpoint, photos, quick_costs):
    files = [row["file"] for row in tersa.predict(checkpoint, photos) if row["label"] != "cat"]
    report = tersa.speedup(checkpoint, files, max_drop=15, reducer="topk", draft=False).report
    assert report["rare_classes"][0] == "cat" and any("cat (0)" in note for note in report["notes"])
    [chosen] = (trial for trial in report["frontier"] if trial["chosen"])
    assert chosen["schedule"] and chosen["budget_spent"] <= 0.1 and report["certificate"]["mild"]


def test_the_sample_is_bounded_and_its_copies_count_as_one(monkeypatch):
    monkeypatch.setattr(TASK, "most_images", 50)
    assert len(Offer.of(PICTURES, TASK).drawn(seed=0).images) == 50
    monkeypatch.undo()
    mirrored = [one.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for one in PICTURES]
    assert splits_of(PICTURES * 3).calibration.drawn == 60 == splits_of(PICTURES + mirrored, "merge").calibration.drawn
    assert splits_of(PICTURES * 3 + mirrored, "keep").calibration.drawn == 120
    with pytest.raises(tersa.TersaError, match=r"60 of the 120 .*--near-copies keep.*--near-copies merge"):
        splits_of(PICTURES + mirrored)


@pytest.mark.parametrize(
    ("others", "certifying"),
    [
        ({"val": 220, "test": 30}, {"val"}),
        ({"test": 100}, {"test"}),
        ({"val": 60, "test": 30}, {"val", "test"}),
        ({"more": 90}, {"more"}),
    ],
)
def test_a_training_split_only_guides_and_trains(tmp_path, others, certifying):
    folders = [name for name, count in (others | {"train": 200}).items() for _ in range(count)]
    write_pictures(tmp_path, [f"{name}/all/{number}.png" for number, name in enumerate(folders)])
    for number in range(10):
        shutil.copy(tmp_path / f"{folders[0]}/all/{number}.png", tmp_path / f"train/all/copy{number}.png")
    splits = splits_of(Listing(tmp_path))
    splits = splits.with_training(splits.training_size(0.01))
    parts = splits.held_back, splits.training, splits.calibration._images
    assert [{name.split("/")[0] for name in part.names} for part in parts] == [{"train"}, {"train"}, certifying]
    assert -15 < len(splits.calibration) - sum(others[name] for name in certifying) <= -10
    assert len({one.tobytes() for part in parts for one in part.pictures}) == sum(map(len, parts))
    for part in parts:
        assert (part.pictures[-1] == TASK.spec.preprocess.fit(Image.open(tmp_path / part.names[-1]))).all()
    new = draw_new(Listing(tmp_path), TASK, parts[2].digests).images
    assert {name.split("/")[0] for name in new.names} - certifying == others.keys() - certifying


def test_a_training_split_alone_certifies_and_says_so(tmp_path):
    write_pictures(tmp_path, [*(f"train/a/{number}.png" for number in range(9)), "logo.png"])
    for folder in tmp_path, tmp_path / "train":
        sample = Offer.of(Listing(folder), TASK).drawn(seed=0)
        assert sample.certifying.all() and "Training images were used" in sample.caveats[0]


def test_no_earlier_step_can_reach_a_picture_that_certifies_or_a_label():
    splits = splits_of([picture(seed) for seed in range(420)])
    splits = splits.with_training(splits.training_size(0.1))
    for part in splits.held_back, splits.training:
        assert len(part.source) == len(part) > 75 and not hasattr(part, "labels")
        assert not np.isin(part.groups, splits.calibration.identities).any()


def test_a_handful_of_images_all_calibrate():
    splits = splits_of(PICTURES[:3])
    assert (len(splits.calibration), splits.training_size(0.5)) == (3, 0) and "crop" in splits.held_back.names[0]


@pytest.mark.parametrize("allowed", [0.002, 0.01, 0.1])
def test_the_numbers_of_images_that_are_asked_for_suffice(allowed, monkeypatch):
    def splits(count):
        return splits_of(list(np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), np.uint8)), "keep")

    monkeypatch.setattr("tersa.data.near_copies.Seen.adding", lambda seen, *_: seen)
    assert splits(images_to_train(allowed)).training_size(allowed)
    assert len(splits(images_to_calibrate(needed := round(3 / allowed))).calibration) == needed


def test_work_runs_a_model_once_on_each_image_and_redoes_a_damaged_step():
    images, work, seen = scorer_of().images, Work([]), []

    def outputs(part):
        return work.outputs("mean", part, lambda: lambda x: seen.append(len(x)) or x.mean((2, 3)), 8, "")

    outputs(images[::3])
    np.testing.assert_array_equal(outputs(images[::-1]), images.pixels().mean((2, 3))[::-1])
    assert sum(seen) == len(images)
    next(work.folder.rglob("*.safetensors")).write_bytes(b"cut")
    np.testing.assert_array_equal(outputs(images[:2]), images[:2].pixels().mean((2, 3)))


def test_a_wrong_export_is_never_shipped(monkeypatch):
    scorer = scorer_of(min_cosine=-1)
    monkeypatch.setattr(
        "tersa.targets.design.vit_graph",
        lambda vit: vit_graph(vit.reduced(Reduction(reducer="topk", schedule=(9, 9, 9)))),
    )
    with pytest.raises(tersa.TersaError, match="differs from PyTorch"):
        finished(scorer, [scorer.exact])


def test_outputs_that_are_not_finite_are_never_certified(monkeypatch):
    scorer = scorer_of(min_cosine=-1)
    pareto_front, outputs = [scorer.exact, scorer.rounded], scorer.outputs
    assert finished(scorer, pareto_front) == ROUNDED
    monkeypatch.setattr(scorer, "outputs", lambda plan, images: outputs(plan, images) / (plan == EXACT))
    with np.errstate(all="ignore"):
        assert finished(scorer, pareto_front) == EXACT


def test_the_file_that_ships_is_run_whatever_outputs_were_kept(monkeypatch):
    scorer = scorer_of(min_cosine=0.9)
    pareto_front = [scorer.exact, scorer.rounded]
    assert finished(scorer, pareto_front) == ROUNDED
    linears = calibration_of(scorer.builder.root, scorer.builder).linears
    linears |= {name: replace(layer, scale=-layer.scale) for name, layer in linears.items()}
    assert finished(scorer, pareto_front) == EXACT


def test_a_better_reducer_takes_over_from_the_first(monkeypatch):
    class Vandal(REDUCERS["topk"]):
        def forward(self, tokens, remove):
            return super().forward(tokens._replace(values=-tokens.values), remove)

    monkeypatch.setitem(REDUCERS, "vandal", Vandal)
    monkeypatch.setattr("tersa.levers.tokens.SEARCHED_REDUCERS", ["vandal", "ward"])
    assert lever_in(searched(scorer_of())[-1].plan, TokenReduction).reducer == "ward"


@needs_cuda
@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_work_on_a_gpu_ships_a_model_for_the_cpu(checkpoint, many_photos, target, monkeypatch):
    quick_draft(monkeypatch)
    options = {"draft": tiny_vit(outputs=None), "reducer": "topk", "target": target}
    report = tersa.speedup(checkpoint, many_photos, 10, device="cuda", **options).report
    assert report["budget_met"] and report["draft"]["views"] and report["machine"]["gpu"] is None


@needs_photos
def test_real_weights_on_real_photos():
    """ViT-B/16: the labels match, int8 costs little, and our reducers beat ToMe on one schedule."""
    vit = tersa.reduce_tokens("google/vit-base-patch16-224", keep_rate=1)
    drawn = Offer.of(Listing(PHOTOS), find_task(vit.spec)).drawn(seed=0).images
    images, builder = drawn[250:258], builder_of(vit, drawn[:4], threads=default_threads())
    original = images.outputs(as_run(vit), 4, "")
    assert (original.argmax(-1) == images.labels).mean() > 0.8

    def distortion(run):
        return TopOneBudget(1).distortion(original, images.outputs(run, 4, ""))

    schedule = (196, 196, 150, 150, 150, 96, 96, 96, 48, 48, 48)
    peaks, ward, tome = (
        distortion(as_run(vit.reduced(Reduction(reducer=name, schedule=schedule))))
        for name in ("peaks", "ward", "tome")
    )
    assert distortion(builder.runtime(ROUNDED)) < 0.0006
    assert max(peaks, ward) < 0.9 * tome


def test_a_resized_original_is_named_and_predict_takes_the_flag(saved, photos, tmp_path, quick_costs):
    options = {"image_size": 16, "reducer": "topk", "draft": False}
    report = tersa.speedup(saved, sorted(photos.rglob("*.png"))[:4], output=tmp_path / "out", **options).report
    for text in report["verdict"], *((tmp_path / "out" / name).read_text() for name in ("README.md", "report.html")):
        assert "against the original at 16×16 px" in text
    [ours], [resized] = tersa.predict(tmp_path / "out", picture()), tersa.predict(saved, picture(), image_size=16)
    assert ours["score"] == pytest.approx(resized["score"], abs=1e-4)
