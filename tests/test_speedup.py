"""The main job. Its searches read the clock in clock.py."""

import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import PHOTOS, needs_cuda, needs_photos, picture, pixels, tiny_vit, write_pictures
from PIL import Image
from torch.testing import assert_close

import tersa
from tersa.data.listing import Listing
from tersa.deploy.devices import as_run
from tersa.deploy.export import vit_computation
from tersa.jobs.speedup import sample, verify
from tersa.jobs.speedup.backends import Plan
from tersa.jobs.speedup.search import Trial
from tersa.jobs.speedup.token_search import TokenSearch
from tersa.jobs.speedup.vit_backends import CudaBackend, TargetBackend
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.jobs.tasks.embedding import EmbeddingBudget
from tersa.measure import fidelity
from tersa.measure.operations import count_gmacs
from tersa.measure.timer import Timings
from tersa.models.spec import Reduction
from tersa.nn.reducers import REDUCERS
from tersa.resources import default_threads

PICTURES = [picture(seed) for seed in range(60)]


def test_the_report_describes_the_file_that_was_saved(result, saved, checkpoint, photos):
    report, model = result.report, tersa.load(saved)
    search, check = report["images"]["search"], report["images"]["check"]
    assert len(search) == len(check) == 110 and not set(search) & set(check)
    x = torch.from_numpy(np.stack([model.preprocess(Image.open(photos / name)) for name in check]))
    original, new = (
        as_run(tersa.reduce_tokens(checkpoint, keep_rate=1))(x.numpy()),
        torch.cat([model(one[None]) for one in x]).numpy(),
    )
    labels = np.array([int(name[0]) for name in check])
    quality = {name: figure["value"] for name, figure in report["quality"].items()}
    assert quality["kl"] == pytest.approx(fidelity.kl_divergence(original, new).mean(), rel=1e-2)
    assert quality["top1"] == (new.argmax(-1) == labels).mean()
    assert max(quality["expected_drop"], quality["calibrated_drop"]) <= 10
    assert {change["file"] for change in report["changed"]} == set(
        np.array(check)[original.argmax(-1) != new.argmax(-1)]
    )
    assert not report["indicative"] and report["budget_met"]
    assert report["draft"] is None and any("at least 300 different images" in note for note in report["notes"])
    assert torch.equal(model(x[:16]), torch.from_numpy(new[:16]))  # whatever the batch


def test_the_fastest_candidate_within_the_budget_is_chosen(result):
    within = [trial for trial in result.report["frontier"] if trial["budget_spent"] <= 1]
    assert result.report["steps_back"] == 0
    assert max(within, key=lambda trial: trial["speedup"])["chosen"]
    assert result.report["chosen"]["schedule"][-1] < 64
    assert {trial["reducer"] for trial in result.report["reducers"]} == {"peaks", "ward", "tome", "evit", "topk"}


@pytest.mark.parametrize("seed", range(3))
def test_on_a_very_noisy_machine_the_choice_is_still_near_the_fastest(verifier, clock, monkeypatch, seed):
    def operations(seed, noise, spikes):
        for name, value in {"seed": seed, "noise": noise, "spikes": spikes}.items():
            monkeypatch.setattr(clock, name, value)
        search = TokenSearch(verifier.backend, EmbeddingBudget(0.97, 0), verifier.images, verifier.original_outputs, 8)
        search.explore(["topk"])
        chosen = next(search.candidates())
        assert chosen.plan.precision == "int8" and chosen.spent <= 1
        return count_gmacs(verifier.backend.model(chosen.plan).spec)

    assert operations(seed, 0.08, 0.15) < 1.15 * operations(0, 0, 0) < count_gmacs(verifier.backend.vit.spec)


def test_a_budget_of_zero_ships_an_exact_model(checkpoint, quick_costs):
    result = tersa.speedup(checkpoint, PICTURES, max_drop=0, reducer="topk", progress=False)
    assert_close(result.model(pixels()), tersa.reduce_tokens(checkpoint, keep_rate=1)(pixels()), atol=1e-4, rtol=1e-4)
    assert "too few to judge" in result.report["verdict"]


def test_an_embedding_model_with_no_images(tmp_path, quick_costs):
    report = tersa.speedup(tiny_vit(outputs=None), batch=4, reducer="ward", output=tmp_path / "out").report
    assert report["quality"]["cosine"]["value"] >= 0.97 and report["quality"]["neighbours"]["value"] >= 0.9
    assert report["indicative"] and "only indicative" in report["verdict"]
    [row] = tersa.predict(tmp_path / "out", write_pictures(tmp_path / "in", ["a.png"]))
    assert len(row["embedding"]) == 32


def test_an_int8_embedding_does_not_depend_on_its_batch(verifier):
    model, x = verifier.backend.build(Plan("int8", Reduction())), pixels(4) * torch.arange(1, 5)[:, None, None, None]
    assert torch.equal(model(x), torch.cat([model(one[None]) for one in x]))


def test_a_missing_class_is_named_and_limits_the_cut_with_no_draft(checkpoint, photos, quick_costs):
    files = [row["file"] for row in tersa.predict(checkpoint, photos) if row["label"] != "cat"]
    report = tersa.speedup(checkpoint, files, max_drop=10, reducer="topk", draft=False).report
    assert report["rare_classes"][0] == "cat" and any("cat (0)" in note for note in report["notes"])
    [chosen] = (trial for trial in report["frontier"] if trial["chosen"])
    assert chosen["budget_spent"] <= 0.1 < min(t["budget_spent"] for t in report["frontier"] if not t["within_budget"])


def test_labels_that_the_model_never_gives_are_dropped(checkpoint, photos, tmp_path, quick_costs):
    labels = tersa.reduce_tokens(checkpoint).labels
    for row in list(tersa.predict(checkpoint, photos, top=4))[::4]:
        folder = tmp_path / str(labels.index(row["label_4"]))
        folder.mkdir(exist_ok=True)
        shutil.copy(row["file"], folder)
    report = tersa.speedup(checkpoint, tmp_path, reducer="topk").report
    assert "measured_drop" not in report["quality"]
    assert any("seem not to be its classes" in note for note in report["notes"])


def test_the_sample_is_bounded_and_holds_no_copies(monkeypatch):
    monkeypatch.setattr(sample, "MAX_SEARCH", 20)
    monkeypatch.setattr(sample, "MAX_CHECK", 30)
    drawn = sample.draw_sample(PICTURES * 100, tiny_vit(outputs=None).spec, seed=0)
    assert len(drawn.search) == 20 and 20 < len(drawn.check) <= 30
    pictures = [*drawn.search.pictures, *drawn.check.pictures]
    assert len({one.tobytes() for one in pictures}) == len(pictures)


def test_a_training_split_only_trains_the_draft(tmp_path):
    write_pictures(tmp_path, [f"{'val' if number < 300 else 'train'}/{number}.png" for number in range(350)])
    shutil.copytree(tmp_path / "val", tmp_path / "train/copies")
    drawn = sample.draw_sample(Listing(tmp_path), (spec := tiny_vit().spec), seed=0)
    parts = drawn.training, drawn.calibration, drawn.check
    assert [len(part) for part in parts] == [80 + 50, 120, 100]
    assert all(name.startswith("val/") for name in drawn.calibration.names + drawn.check.names)
    assert len({one.tobytes() for part in parts for one in part.pictures}) == 350
    for part in parts:
        assert (part.pictures[-1] == spec.preprocess.fit(Image.open(tmp_path / part.names[-1]))).all()


def test_a_handful_of_images_all_go_to_the_check():
    drawn = sample.draw_sample(PICTURES[:3], tiny_vit().spec, seed=0)
    assert len(drawn.check) == 3 and "crop" in drawn.search.names[0]
    assert "Too few images to judge" in drawn.notes[-1]


@pytest.fixture
def verifier():
    vit = tiny_vit(outputs=None)
    images = sample.draw_sample(PICTURES, vit.spec, seed=0).check
    original = as_run(vit)
    backend = TargetBackend(vit, images, threads=1)
    return verify.Verifier(backend, EmbeddingBudget(0.999, 0), images, original, images.outputs(original, 4, ""), 1)


def trial(schedule, spent):
    return Trial(Plan("fp32", Reduction(reducer="topk", schedule=schedule)), 1, np.empty(0), 0, spent)


def test_verification_steps_back_from_a_broken_budget(verifier):
    verified = verifier.first_to_pass([trial((4, 2, 1), 0.9), trial((), 0)])
    assert (verified.trial.plan.reduction.schedule, verified.steps_back) == ((), 1)


def test_each_step_back_is_milder_and_the_last_is_exact(verifier):
    search = TokenSearch(verifier.backend, EmbeddingBudget(0.99, 0), verifier.images, verifier.original_outputs, 8)
    search.explore(["ward"])
    candidates = search.candidates()
    steps, scored = [next(candidates)], len(search.frontier)
    steps += candidates
    assert all(a.distortion > b.distortion for a, b in pairwise(steps))
    assert steps[-1].plan == Plan("fp32", Reduction())
    assert len(search.frontier) > scored  # it filled gaps that the bisection left


def test_a_slower_model_is_never_shipped(verifier, monkeypatch):
    def original_wins(runs, *_, **__):
        return Timings({name: np.full(5, 1.0 if name == verify.ORIGINAL else 1.1) for name in runs})

    monkeypatch.setattr(verify, "time_interleaved", original_wins)
    with pytest.raises(tersa.TersaError, match="faster than the original"):
        verifier.first_to_pass([trial((), 0)])


def test_a_wrong_export_is_never_shipped(verifier, monkeypatch):
    monkeypatch.setattr(
        "tersa.jobs.speedup.vit_backends.vit_computation",
        lambda vit, int8=None: vit_computation(vit.reduced(Reduction(reducer="topk", schedule=(9, 9, 9)))),
    )
    with pytest.raises(tersa.TersaError, match="differs from PyTorch"):
        replace(verifier, budget=EmbeddingBudget(-1, 0)).first_to_pass([trial((), 0)])


def test_a_better_reducer_takes_over_from_the_first(verifier, monkeypatch):
    class Vandal(REDUCERS["topk"]):
        def forward(self, tokens, remove):
            return super().forward(tokens._replace(values=-tokens.values), remove)

    monkeypatch.setitem(REDUCERS, "vandal", Vandal)
    search = TokenSearch(verifier.backend, EmbeddingBudget(0.97, 0), verifier.images, verifier.original_outputs, 8)
    search.explore(["vandal", "ward"])
    assert next(search.candidates()).plan.reduction.reducer == "ward"


def test_the_gpu_backend_searches_half_precision(verifier):
    """On the CPU, which runs everything but the CUDA graph."""
    backend = CudaBackend(verifier.backend.vit, torch.device("cpu"))
    search = TokenSearch(backend, EmbeddingBudget(0.97, 0), verifier.images, verifier.original_outputs, 8)
    search.explore(["ward"])
    trials = search.candidates()
    verified = replace(verifier, backend=backend, budget=EmbeddingBudget(0.97, 0)).first_to_pass(trials)
    assert verified.trial.plan.precision == "fp16" and verified.trial.plan.reduction.schedule


@needs_cuda
def test_on_cuda(checkpoint, photos, tmp_path):
    result = tersa.speedup(checkpoint, photos, max_drop=10, device="cuda", output=tmp_path / "out")
    assert_close(tersa.load(tmp_path / "out", device="cuda")(pixels()), result.model(pixels()))
    assert tersa.load(tmp_path / "out")(pixels()).shape == (2, 4)


@needs_photos
def test_real_weights_on_real_photos():
    """ViT-B/16: the labels match, int8 costs little, and our reducers beat ToMe on one schedule."""
    vit = tersa.reduce_tokens("google/vit-base-patch16-224", keep_rate=1)
    drawn = sample.draw_sample(Listing(PHOTOS), vit.spec, seed=0)
    images, backend = drawn.check[:8], TargetBackend(vit, drawn.search[:4], default_threads())
    original = images.outputs(as_run(vit), 4, "")
    assert (original.argmax(-1) == images.labels).mean() > 0.8

    def distortion(model):
        return TopOneBudget(1).distortion(original, images.outputs(as_run(model), 4, ""))

    schedule = (196, 196, 150, 150, 150, 96, 96, 96, 48, 48, 48)
    peaks, ward, tome = (
        distortion(vit.reduced(Reduction(reducer=name, schedule=schedule))) for name in ("peaks", "ward", "tome")
    )
    assert distortion(backend.build(Plan("int8", Reduction()))) < 0.0006
    assert max(peaks, ward) < 0.9 * tome


def test_a_fitted_models_own_schedule_is_no_cut(verifier):
    vit = tiny_vit("topk", (9, 9, 9), outputs=None)
    vit.spec = vit.spec.model_copy(update={"fitted": True})
    search = TokenSearch(TargetBackend(vit, verifier.images, 1), verifier.budget, verifier.images, np.empty(0), 1)
    search.spendable = 0.25
    assert search.within(trial((9, 9, 9), 0.9)) and not search.within(trial((9, 9, 4), 0.9))
