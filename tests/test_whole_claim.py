"""The whole claim, by simulation: from a folder as it comes to the verdict, through the public functions of `certify`.

A folder is read once. Each run draws anew which of its images a model gets wrong, as another sample would.
"""

import re
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import scipy
from helpers import PREPROCESS, task_of, without_near_copies, write
from PIL import Image

import tersa
from tersa.certify.copies import by_answers, by_pixels, one_of_each_group
from tersa.certify.evidence import Evidence
from tersa.certify.history import History
from tersa.certify.labels import with_labels
from tersa.certify.sample import Offer, draw_new
from tersa.certify.sequence import certify
from tersa.certify.splits import split
from tersa.certify.verdict import Standing, verdict
from tersa.data.listing import Listing
from tersa.models.traced_spec import TracedSpec
from tersa.tasks import find_task
from tersa.tasks.maps import Grid

RUNS, IMAGES = 200, 1200
AT_MOST = scipy.stats.binom.ppf(0.999, RUNS, 0.1)  # certified runs, allowing for the simulation's own error
GOOD_RUNS, USUALLY = 30, 24
RIGHT = 0.92  # the original's accuracy


def scene(seed):
    coarse = np.random.default_rng(seed).integers(20, 200, (8, 8, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((32, 32), Image.Resampling.BICUBIC))


@pytest.fixture(scope="module")
def folder_with(tmp_path_factory):
    """Makes a folder in which image n, in the subfolder `places[n]`, is a shot of scene `scenes[n]`."""

    @cache
    def shot(number, seed):
        noise = np.random.default_rng([1, number]).integers(-2, 3, (32, 32, 3))
        return write(store / f"{number}-{seed}.bmp", Image.fromarray((scene(seed) + noise).astype(np.uint8)))

    def make(places, scenes=range(IMAGES)):
        folder = tmp_path_factory.mktemp("folder")
        for number, (place, seed) in enumerate(zip(places, scenes, strict=True)):
            (folder / str(place)).mkdir(exist_ok=True)
            (folder / f"{place}/{number}.bmp").hardlink_to(shot(number, seed))
        return folder

    store = tmp_path_factory.mktemp("shots")
    return make


@pytest.fixture
def distinct(monkeypatch):
    monkeypatch.setattr("tersa.data.near_copies.thumbnails_of", lambda _: 0)
    without_near_copies(monkeypatch)


@cache
def number_in(name):
    return int(re.findall(r"\d+", name)[-1])


def numbers(images):
    return list(map(number_in, images.names))


@dataclass
class Model:
    """It has an output for each image's number."""

    outputs: np.ndarray
    mild: bool = False
    exact, has_fallback = False, True

    def __call__(self, images):
        return self.outputs[numbers(images)]

    def answers(self, images):
        return self(images), np.zeros(len(images), int)


def for_speedup(folder, task, original, near_copies=None, **limits):
    splits, _ = split(Offer.of(Listing(folder), task).drawn(0), original, History(), 0, near_copies)
    budget = task.budget(task.tolerance(limits), splits.held_back.answered_by(original).original, [])
    return Evidence.of(splits.calibration.checked(original, None, budget, []), budget)


def for_verify(folder, task, original, near_copies=None, **limits):
    sample = draw_new(Listing(folder), task, History().seen.digests)
    images = by_answers(*by_pixels(sample, History().seen, near_copies), original).images.answered_by(original)
    budget = task.budget(task.tolerance(limits), images.original, [])
    return Evidence(task, budget, with_labels(images, None, task, budget, []), one_of_each_group(images))


def shipped(evidence, make, runs, **facts):
    random = np.random.default_rng(0)
    return sum(len(certify([Model(make(random), **facts)], evidence).passed) for _ in range(runs))


def verdicts(evidence, make, runs, near_copies=None, **standing):
    random, found = np.random.default_rng(0), []
    for _ in range(runs):
        try:
            found.append(verdict(evidence, Model(make(random))(evidence.images), Standing(**standing), near_copies))
        except tersa.TersaError:
            found.append({"verdict": "asked"})
    return [one["verdict"] for one in found]


def logits(answers, classes):
    """The answer leads, and the next class comes second."""
    return 4.0 * np.eye(classes)[answers] + np.eye(classes)[(answers + 1) % classes]


def classifier(shares):
    """The truth, and the original's answers. A small class is not swamped by the errors of a large one."""
    random, classes = np.random.default_rng(1), len(shares)
    truth = random.choice(classes, IMAGES, p=shares)
    wrong = random.random(IMAGES) < (1 - RIGHT) * min(shares) / np.array(shares)[truth]
    return truth, np.where(wrong, (truth - 1) % classes, truth)


def losing(truth, answers, classes, share, among=True):
    """A model that gets so large a share of all images wrong, of those `among` which the original gets right."""
    open_to = (truth == answers) & among

    def make(random):
        lost = open_to & (random.random(IMAGES) < share / open_to.mean())
        return logits(np.where(lost, (truth + 1) % classes, answers), classes)

    return make


LABELS = {
    "none": lambda truth, classes: ["all"] * IMAGES,
    "right": lambda truth, classes: truth,
    "swapped": lambda truth, classes: np.where(truth < 2, 1 - truth, truth),
    "shifted": lambda truth, classes: (truth + 1) % classes,
    "random": lambda truth, classes: np.random.default_rng(2).permutation(truth),
    "cameras": lambda truth, classes: np.arange(IMAGES) % 2,
}
SHARES = {
    "2 classes": [0.5, 0.5],
    "20% positives": [0.8, 0.2],
    "5% positives": [0.95, 0.05],
    "1% positives": [0.99, 0.01],
    "10 classes": [0.1] * 10,
    "10 classes, one small": [0.03, *[0.97 / 9] * 9],
}


def classes_of(shares, name="classify"):
    return task_of([f"kind {letter}" for letter in "abcdefghij"[: len(shares)]], name)


@pytest.mark.parametrize("labels", ["none", "right"])
@pytest.mark.parametrize("shares", SHARES)
def test_with_right_labels_or_none_only_a_good_classifier_is_certified(folder_with, distinct, shares, labels):
    shares = SHARES[shares]
    (truth, answers), classes = classifier(shares), len(shares)
    folder, original = folder_with(LABELS[labels](truth, classes)), Model(logits(answers, classes))
    evidence = for_speedup(folder, classes_of(shares), original, max_drop=2)
    assert shipped(evidence, losing(truth, answers, classes, 0.0205), RUNS, mild=True) <= AT_MOST
    assert shipped(evidence, losing(truth, answers, classes, 0.003), GOOD_RUNS, mild=True) >= USUALLY
    assert (evidence.images.labels >= 0).all() == (labels == "right")


@pytest.mark.parametrize("labels", ["swapped", "shifted", "random", "cameras"])
@pytest.mark.parametrize("shares", SHARES)
def test_wrong_labels_stop_both_jobs(folder_with, distinct, shares, labels):
    shares = SHARES[shares]
    (truth, answers), classes = classifier(shares), len(shares)
    folder, original = folder_with(LABELS[labels](truth, classes)), Model(logits(answers, classes))
    reading = "have two readings" if labels in ("swapped", "shifted") else "not far above chance"
    for job in for_speedup, for_verify:
        with pytest.raises(tersa.TersaError, match=f"{reading}.*--no-folder-labels"):
            job(folder, classes_of(shares), original)


@pytest.mark.parametrize("labels", ["none", "right"])
@pytest.mark.parametrize("shares", ["20% positives", "5% positives", "1% positives", "10 classes, one small"])
def test_a_model_that_loses_a_small_class_is_seldom_certified(folder_with, distinct, shares, labels):
    shares = SHARES[shares]
    (truth, answers), classes, small = classifier(shares), len(shares), np.argmin(shares)
    folder, original = folder_with(LABELS[labels](truth, classes)), Model(logits(answers, classes))
    members = (truth if labels == "right" else answers) == small
    bad = losing(truth, answers, classes, 0.205 * members.mean(), among=members)
    good = losing(truth, answers, classes, 0.005 * members.mean(), among=members)
    evidence = for_speedup(folder, classes_of(shares), original, max_drop=4)
    assert shipped(evidence, bad, RUNS) <= AT_MOST
    assert shipped(evidence, good, GOOD_RUNS, mild=bool(evidence.coverage.lacking)) >= USUALLY
    evidence = for_verify(folder, classes_of(shares), original, max_drop=4)
    assert verdicts(evidence, bad, RUNS).count("certified") <= AT_MOST
    ruined = losing(truth, answers, classes, 0.9 * members.mean(), among=members)
    assert verdicts(evidence, ruined, GOOD_RUNS, mild=True).count("broken") >= USUALLY


def test_a_class_with_too_few_images_allows_only_a_mild_model(folder_with, distinct):
    truth, answers = classifier(shares := SHARES["1% positives"])
    original = Model(logits(answers, 2))
    evidence = for_speedup(folder_with(truth), classes_of(shares), original)
    outcome = certify([Model(original.outputs, mild) for mild in (True, False, True, False)], evidence)
    assert [tested.candidate.mild for tested in outcome.tested] == [True, True]
    assert evidence.coverage.lacking_names == ["kind b"]


@pytest.mark.parametrize("near_copies", [None, "merge"])
def test_the_frames_of_a_few_clips_count_as_those_clips(folder_with, near_copies):
    clips, task = np.arange(600) % 30, classes_of([0.5, 0.5])
    folder, original = folder_with(["all"] * 600, clips), Model(logits(clips % 2, 2))

    def losing_clips(share):
        return lambda random: logits((clips + (random.random(30) < share)[clips]) % 2, 2)

    evidence = for_verify(folder, task, original, near_copies, max_drop=2)
    assert "certified" not in verdicts(evidence, losing_clips(0.021), 40, near_copies)
    if near_copies is None:
        with pytest.raises(tersa.TersaError, match="At least 540 of the 600 images"):
            for_speedup(folder, task, original)
        return
    evidence = for_speedup(folder, task, original, near_copies, max_drop=10)
    assert shipped(evidence, losing_clips(0.101), RUNS) <= AT_MOST
    assert shipped(evidence, losing_clips(0.001), GOOD_RUNS) >= USUALLY


@pytest.mark.parametrize(("from_camera", "near_copies"), [(600, "keep"), (600, None), (100, None)])
def test_a_fixed_camera_hides_no_loss(folder_with, from_camera, near_copies):
    """Only the camera's images lose, and a third of them show a defect."""
    camera, task = np.arange(600) < from_camera, classes_of([0.5, 0.5])
    answers = (np.arange(600) % 3 == 0).astype(int)
    folder, original = folder_with(["all"] * 600, np.where(camera, 0, np.arange(600))), Model(logits(answers, 2))

    def losing_shots(share):
        return lambda random: logits(answers ^ (camera & (random.random(600) < share / camera.mean())), 2)

    evidence = for_verify(folder, task, original, near_copies, max_drop=2)
    assert len(np.unique(evidence.images.original[camera[numbers(evidence.images)]], axis=0)) == 2
    assert verdicts(evidence, losing_shots(0.0205), RUNS, near_copies).count("certified") <= AT_MOST
    assert "undecided" not in verdicts(evidence, losing_shots(0.075), GOOD_RUNS, near_copies)
    if (from_camera, near_copies) == (600, None):
        assert set(verdicts(evidence, losing_shots(0), 1)) == {"asked"}
        return
    evidence = for_speedup(folder, task, original, near_copies, max_drop=2)
    assert len(evidence.images) > 450 and shipped(evidence, losing_shots(0.0205), RUNS) <= AT_MOST
    assert shipped(evidence, losing_shots(0.002), GOOD_RUNS) >= USUALLY


def flipping(outputs, random, load):
    return np.where(random.random(outputs.shape) < 0.02 * load * (outputs > 0).mean(), -outputs, outputs)


def losing_a_rare_label(outputs, random, load):
    lost = (outputs > 0) & (np.arange(4) == 0) & (random.random(outputs.shape) < 0.1 * load)
    return np.where(lost, -outputs, outputs)


def erring(outputs, random, load):
    return outputs + (0.02 * load) ** 0.5 * outputs.std(0) * random.standard_normal(outputs.shape)


def erring_seldom(size, share):
    return lambda outputs, random, load: outputs + size * outputs.std(0) * (random.random((IMAGES, 1)) < share * load)


def replacing(share):
    """Some images get an output at right angles to their own, or other classes for all of their pixels."""

    def make(outputs, random, load):
        first, second = np.split(outputs, 2, -1)
        others = np.concatenate([-second, first], -1) if outputs.dtype != np.float16 else 1 - outputs
        return np.where(random.random((IMAGES,) + (1,) * (outputs.ndim - 1)) < share * load, others, outputs)

    return make


def normal(*shape):
    return np.random.default_rng(3).standard_normal((IMAGES, *shape))


# The task, the shape of its outputs, the original's as they are scored, its limits, and a model at a share of those.
OTHERS = {
    "flips": ("multilabel", (4,), normal(4) - 0.5, {"max_drop": 2}, flipping),
    "a rare label": ("multilabel", (4,), normal(4) - [1.6, 0, 0, 0], {"max_drop": 2}, losing_a_rare_label),
    "one output": ("multilabel", (1,), normal(1) - 0.5, {"max_drop": 2}, flipping),
    "R²": ("regression", (1,), normal(1), {"max_drop": 2}, erring),
    "errors at the ceiling": ("regression", (1,), normal(1), {"max_drop": 2}, erring_seldom(0.999, 0.02)),
    "errors beyond it": ("regression", (1,), normal(1), {"max_drop": 2}, erring_seldom(1.2, 0.02)),
    "distance": ("embedding", (8,), normal(8), {}, replacing(0.05)),
    "cosine": ("features", (3, 8), normal(3, 8), {}, replacing(0.03)),
    "masks": ("segment", (2, 32, 32), (normal(2, 2) > 0).astype(np.float16), {"max_drop": 4}, replacing(0.02 / 0.98)),
}


@pytest.mark.parametrize("case", OTHERS)
def test_every_other_task(folder_with, distinct, case):
    name, shape, outputs, limits, make = OTHERS[case]
    task = find_task(TracedSpec(traced="model", preprocess=PREPROCESS, output_shape=shape), name)
    task.most_images = IMAGES if task.decides else 500
    task.grid = Grid(PREPROCESS, 2)
    evidence = for_speedup(folder_with(["all"] * IMAGES), task, Model(outputs), **limits)
    assert shipped(evidence, lambda random: make(outputs, random, 1.02), RUNS) <= AT_MOST
    assert shipped(evidence, lambda random: make(outputs, random, 0.1), GOOD_RUNS) >= USUALLY
    evidence = replace(evidence, independent=evidence.independent[:1])
    assert not shipped(evidence, lambda random: make(outputs, random, 0.1), 1)
