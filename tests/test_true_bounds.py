"""The budgets on true masks and values: against their definitions, by simulation, and with wrong labels."""

import numpy as np
import pytest
import scipy
from helpers import PREPROCESS, evidence_of

import tersa
from tersa.certify.verdict import Standing, verdict
from tersa.data.label_options import LabelOptions
from tersa.models.traced_spec import TracedSpec
from tersa.tasks import find_task
from tersa.tasks.mask_budget import MaskBudget
from tersa.tasks.regression import ErrorBudget

POPULATION, IMAGES, RUNS, WIDTH = 12_000, 100, 150, 120
AT_MOST = scipy.stats.binom.ppf(0.999, RUNS, 0.1)  # runs with too low a bound, allowing for the simulation's own error
CLASSES = "background", "large", "small", "rare"


def task_for(name, shape, labels):
    return find_task(TracedSpec(traced="model", preprocess=PREPROCESS, output_shape=shape, labels=labels, task=name))


SEGMENT, REGRESSION = task_for("segment", (4, 32, 32), CLASSES), task_for("regression", (2,), ("age", "mass"))


class Scenes:
    """Each is one row of pixels, with an object of each class. Their sizes are skewed, and a class may be rare."""

    def __init__(self, count=POPULATION, rare=0.3):
        self.count, self.random = count, np.random.default_rng(0)
        sizes = self.random.lognormal(np.log([25, 3, 8]), [0.3, 0.6, 0.6], (count, 3)).clip(1, 36)
        self.sizes = sizes * (self.random.random((count, 3)) < [1, 0.8, rare])
        self.starts = self.random.uniform(0, 15, (count, 3)) + np.array([0, 45, 75])
        self.truth, self.original = self.drawn(0), self.drawn(0.15)

    def some(self, share, columns=1):
        return self.random.random((self.count, columns)) < share

    def drawn(self, noise, kept=1, moved=0):
        starts = self.starts + self.sizes * (noise * self.random.standard_normal(self.sizes.shape) + moved)
        masks, places = np.zeros((self.count, 1, WIDTH), np.float16), np.arange(WIDTH)
        for index, (start, size) in enumerate(zip(starts.T, (kept * self.sizes).T, strict=True), 1):
            masks[:, 0][(places >= start[:, None]) & (places < (start + size)[:, None])] = index
        return masks


def ious(truth, found):
    known = ~np.isnan(truth)
    pairs = [((truth == index), (found == index) & known) for index in range(len(CLASSES))]
    return np.array([100 * (true & other).sum() / (true | other).sum() for true, other in pairs])


def test_the_drop_is_the_difference_of_the_true_ious():
    scenes = Scenes(200)
    truth, original, new = scenes.truth, scenes.original, scenes.drawn(0.3)
    truth[:, :, 20:30] = np.nan
    expected, evidence = (
        ious(truth, original) - ious(truth, new),
        evidence_of(SEGMENT, MaskBudget(2, 4), original, truth),
    )
    mean, *by_class = evidence.certificate(new).conditions
    assert mean.losses.mean() == pytest.approx(expected.mean()) and {one.limit for one in by_class} == {10}
    assert {one.subject: one.losses.mean() for one in by_class} == pytest.approx(
        dict(zip(CLASSES, expected, strict=True))
    )
    assert evidence.quality(new)["true_iou"].value == pytest.approx(ious(truth, new).mean() / 100)


def test_what_changes_in_an_image_with_no_mask_counts_as_lost():
    scenes = Scenes(200)
    labels, new = scenes.truth.copy(), scenes.drawn(0.1)
    labels[100:] = np.nan
    truth = np.concatenate([scenes.truth[:100], scenes.original[100:]])
    drops = [MaskBudget(2, 4).conditions(scenes.original, new, one)[0].losses.mean() for one in (labels, scenes.truth)]
    assert (
        drops[0] == pytest.approx((ious(truth, scenes.original) - ious(truth, new)).mean())
        and drops[0] > 5 > 0 > drops[1]
    )


# The share of the images that show the rare class, and the new model's masks.
SEGMENTERS = {
    "other errors": (0.3, lambda scenes: scenes.drawn(0.17)),
    "better, but with small objects lost": (0.3, lambda scenes: scenes.drawn(0.1, scenes.sizes > 2.5)),
    "a rare class is lost in some images": (0.25, lambda scenes: scenes.drawn(0.15, ~scenes.some([0, 0, 0.1], 3))),
    "a very rare one": (0.05, lambda scenes: scenes.drawn(0.15, ~scenes.some([0, 0, 0.15], 3))),
    "the largest objects are lost": (0.3, lambda scenes: scenes.original * (scenes.sizes[:, 2:, None] < 22)),
    "a few images are empty": (0.3, lambda scenes: scenes.original * ~scenes.some(0.025)[..., None]),
    "a few are displaced": (
        0.3,
        lambda scenes: np.where(scenes.some(0.02)[..., None], scenes.drawn(0, 1, 1), scenes.original),
    ),
}


@pytest.mark.parametrize("with_masks", [1, 0.8])
@pytest.mark.parametrize("case", SEGMENTERS)
def test_the_bounds_on_the_mean_and_on_each_class_keep_their_confidence(case, with_masks):
    scenes = Scenes(rare=SEGMENTERS[case][0])
    new, labels = SEGMENTERS[case][1](scenes), np.where(scenes.some(with_masks)[..., None], scenes.truth, np.nan)
    drops = ious(scenes.truth, scenes.original) - ious(scenes.truth, new)
    true_drops, too_low = dict(zip(CLASSES, drops, strict=True)) | {"": drops.mean()}, dict.fromkeys(["", *CLASSES], 0)
    for rows in scenes.random.integers(POPULATION, size=(RUNS, IMAGES)):
        evidence = evidence_of(SEGMENT, MaskBudget(2, 4), scenes.original[rows], labels[rows])
        for condition in evidence.certificate(new[rows]).conditions:
            too_low[condition.subject] += condition.bound < true_drops[condition.subject]
    assert max(too_low.values()) <= AT_MOST, too_low


def test_a_better_mean_does_not_excuse_a_class():
    scenes = Scenes(600)
    evidence = evidence_of(SEGMENT, MaskBudget(2, 4), scenes.original, scenes.truth)
    certificate = evidence.certificate(scenes.drawn(0, ~scenes.some([0, 0.5, 0], 3)))
    assert [one.subject for one in certificate.conditions if not one.holds] == ["small"]
    assert evidence.certificate(scenes.drawn(0.1)).certified


@pytest.mark.parametrize("rare", [0, 0.05])
def test_beside_a_class_with_few_true_masks_only_a_mild_model_may_ship(rare):
    scenes = Scenes(200, rare)
    evidence = evidence_of(SEGMENT, MaskBudget(2, 4), scenes.original, scenes.truth)
    assert (
        evidence.coverage.lacking_names == ["rare"] and evidence.allows(mild=True) and not evidence.allows(mild=False)
    )
    (ignoring := task_for("segment", (4, 32, 32), CLASSES)).read_labels_as(LabelOptions(ignore=3))
    assert evidence_of(ignoring, MaskBudget(2, 4), scenes.original, scenes.truth).allows(mild=False)


def test_verify_excuses_only_the_changes_that_the_first_masks_spoke_for():
    scenes = Scenes(300)
    first, same, worse = scenes.drawn(0.1), scenes.drawn(0.1), scenes.drawn(0.6)
    with_masks = evidence_of(SEGMENT, MaskBudget(2, 4), scenes.original, scenes.truth)
    without = evidence_of(SEGMENT, MaskBudget(2, 4), scenes.original, scenes.truth * np.nan)
    standing = Standing(
        disagreement=MaskBudget(2, 4).conditions(scenes.original, first, without.images.labels)[0].bound
    )
    found = [verdict(one, new, standing, None)["verdict"] for one in (with_masks, without) for new in (same, worse)]
    assert found == ["certified", "broken", "undecided", "broken"]
    assert verdict(without, same, Standing(), None)["verdict"] == "broken"


def r2(truth, found):
    return 100 * (1 - ((found - truth) ** 2).mean(0) / truth.var(0))


# From the true values, the original's and a generator, to the new model's.
REGRESSIONS = {
    "other errors": lambda truth, original, random: truth + 0.42 * random.standard_normal(truth.shape),
    "added noise": lambda truth, original, random: original + 0.15 * random.standard_normal(truth.shape),
    "shrunk to the mean": lambda truth, original, random: 0.7 * original,
    "large values are cut off": lambda truth, original, random: original.clip(max=np.quantile(truth, 0.9)),
    "rare errors at the ceiling": lambda truth, original, random: original + (random.random(truth.shape) < 0.025),
}


@pytest.mark.parametrize("with_values", [1, 0.8])
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("case", REGRESSIONS)
def test_the_bound_on_the_true_r2_keeps_its_confidence(case, skewed, with_values):
    random, shape = np.random.default_rng(0), (10 * POPULATION, 1)
    truth = (random.gamma(4, size=shape) - 4) / 2 if skewed else random.standard_normal(shape)
    original = truth + 0.4 * random.standard_t(8, shape) / 1.155
    new, labels = (
        REGRESSIONS[case](truth, original, random),
        np.where(random.random(shape) < with_values, truth, np.nan),
    )
    true_drop = (r2(truth, original) - r2(truth, new)).item()
    assert with_values < 1 or ErrorBudget(1).conditions(original, new, labels)[0].losses.mean() == pytest.approx(
        true_drop
    )
    samples = random.integers(len(truth), size=(RUNS, IMAGES))
    bounds = np.array([ErrorBudget(1).conditions(original[x], new[x], labels[x])[0].bound for x in samples])
    assert (bounds < true_drop).sum() <= AT_MOST


def checked(task, original, labels):
    check = task.label_check(original, np.full(len(original), None), None, "here")
    return check.credible(labels, notes := []), notes


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda truth: np.float16([0, 1, 3, 2])[truth.astype(int)], "'small' meant 'rare'"),
        (lambda truth: (truth + 1) % 4, "two readings"),
        (lambda truth: np.roll(truth, 7, 0), "belong to other images"),
        (lambda truth: np.random.default_rng(0).integers(4, size=truth.shape).astype(np.float16), "above chance"),
    ],
)
def test_wrong_masks_stop_the_job(spoil, message):
    scenes = Scenes(100)
    labels, notes = checked(SEGMENT, scenes.original, scenes.truth)
    assert np.array_equal(labels, scenes.truth) and not notes
    with pytest.raises(tersa.TersaError, match=message):
        checked(SEGMENT, scenes.original, spoil(scenes.truth))


def test_the_masks_of_a_class_that_the_original_never_finds_there_go_unused():
    scenes = Scenes(400)
    misplaced = np.where(scenes.truth == 2, 0, scenes.truth)
    misplaced[:, :, -2:] = 2
    labels, [note] = checked(SEGMENT, scenes.original, misplaced)
    assert "'small' go unused" in note and np.array_equal(labels == 2, scenes.original == 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda truth: 100 * truth, "another unit: 9"),
        (lambda truth: truth + 1, "another unit"),
        (lambda truth: truth[:, ::-1], "another quantity"),
        (lambda truth: -truth, "correlation of -0.9"),
    ],
)
def test_wrong_values_stop_the_job(spoil, message):
    random = np.random.default_rng(0)
    original = (truth := random.standard_normal((400, 2))) + 0.3 * random.standard_normal((400, 2))
    assert np.array_equal(checked(REGRESSION, original, truth)[0], truth)
    assert np.isnan(checked(REGRESSION, original[:3], truth[:3])[0]).all()
    with pytest.raises(tersa.TersaError, match=message):
        checked(REGRESSION, original, spoil(truth))
