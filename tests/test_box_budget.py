"""A detector's budget: against COCO's evaluator, by simulation, and with wrong labels."""

from pathlib import Path

import numpy as np
import pytest
import scipy
from helpers import PREPROCESS, SHAPES, write_shapes

import tersa
from tersa.certify.bounds import Condition
from tersa.data.boxes.found import Found
from tersa.data.boxes.scene import Scene
from tersa.data.listing import Listing
from tersa.measure.box_matches import Matches, outcomes, row_errors
from tersa.measure.detection import AveragePrecision
from tersa.models.network_spec import CROWD, LABELLED
from tersa.models.traced_spec import TracedSpec
from tersa.tasks import find_task
from tersa.tasks.box_budget import BoxBudget

CLASSES, SLOTS = ("common", "small", "rare"), 12
POPULATION, IMAGES, RUNS = 3000, 80, 100
AT_MOST = scipy.stats.binom.ppf(0.999, RUNS, 0.1)  # runs with too low a bound, allowing for the simulation's own error
BUDGET = BoxBudget(5, 0.5, len(CLASSES))


def task_for(labels=CLASSES, preprocess=PREPROCESS):
    return find_task(TracedSpec(traced="a", preprocess=preprocess, output_shape=(300, 6), labels=labels, task="detect"))


class Scenes:
    """Each has a row of slots, of which a skewed number hold an object. The others hold the models' false boxes."""

    def __init__(self, count=POPULATION, shares=(0.8, 0.17, 0.03)):
        self.random, shape = np.random.default_rng(0), (count, SLOTS)
        self.filled = np.arange(SLOTS) < self.random.geometric(0.35, (count, 1)) - self.some(0.2, count)
        left, top = 100 * np.arange(SLOTS) + self.random.uniform(0, 30, shape), self.random.uniform(0, 300, shape)
        self.boxes = np.stack([left, top, left + 40, top + 40], 2)
        self.classes = self.random.choice(len(shares), shape, p=shares)
        self.logits = np.where(self.filled, 2, -3.5) + 1.5 * self.random.standard_normal(shape)
        self.truth, self.original = self.rows(LABELLED * self.filled, self.boxes), self.found()

    def some(self, share, count=None, columns=1):
        return self.random.random((count or len(self.boxes), columns)) < share

    def rows(self, scores, boxes):
        rows = np.concatenate([boxes, scores[..., None], self.classes[..., None]], 2) * (scores[..., None] > 0)
        return np.take_along_axis(rows, np.argsort(-scores)[..., None], 1).astype(np.float32)

    def found(self, noise=0.0, kept=1, moved=0, jitter=0):
        scores = scipy.special.expit(self.logits + noise * self.random.standard_normal(self.logits.shape)) * kept
        shifts = 1000 * np.asarray(moved)[..., None] + jitter * self.random.standard_normal(self.boxes.shape)
        return self.rows(scores, self.boxes + shifts)


def unlabelled(rows):
    return np.full_like(rows, np.nan)


def test_the_average_precision_is_cocos():
    scenes = Scenes(300)
    scenes.truth[::5, 0, 4] = np.where(scenes.truth[::5, 0, 4] > 0, CROWD, 0)
    new = np.concatenate([scenes.found(1, jitter=5), scenes.found(2, jitter=5)], 1)  # with duplicates
    truths, answers = [rows[rows[:, 4] != 0] for rows in scenes.truth], [rows[rows[:, 4] > 0] for rows in new]
    size = 2000, 2000
    theirs = AveragePrecision(
        [Scene("", Path(), size, x[:, :4], x[:, 5].astype(int), x[:, 4] == CROWD, (), size, None) for x in truths],
        [Found(size, x[:, :4], x[:, 4], x[:, 5].astype(int), None) for x in answers],
        len(CLASSES),
    )
    matches = Matches.of(scenes.truth, new, 0.5, len(CLASSES))
    assert [matches.precision(label).value for label in range(3)] == pytest.approx(theirs.by_class(), abs=0.008)
    assert 0.2 < theirs.by_class()[0] < 0.9


def test_an_images_influence_is_what_repeating_it_does():
    scenes = Scenes(40)
    truth, new = np.tile(scenes.truth, (30, 1, 1)), np.tile(scenes.found(2, jitter=4), (30, 1, 1))
    before = Matches.of(truth, new, 0.5, 3).precision(0)
    again = [Matches.of(*(np.concatenate([x, x[[n]]]) for x in (truth, new)), 0.5, 3).precision(0) for n in range(10)]
    assert before.influences.sum() == pytest.approx(0, abs=1e-9)
    moves = [one.value - before.value for one in again]
    assert np.corrcoef(moves, before.influences[:10])[0, 1] > 0.95
    assert np.std(moves) == pytest.approx(before.influences[:10].std(), rel=0.25)


def test_a_score_that_wavers_around_the_threshold_loses_nothing():
    scenes = Scenes(200)
    new, nothing = scenes.found(noise=0.15), unlabelled(scenes.truth)
    assert ((new[..., 4] >= 0.5).sum(1) != (scenes.original[..., 4] >= 0.5).sum(1)).sum() > 5
    assert BUDGET.conditions(scenes.original, new, nothing)[0].losses.mean() == pytest.approx(0, abs=1e-6)
    assert BUDGET.changed(scenes.original, new) == []
    new[7, 0, :4] += 1000
    assert BUDGET.changed(scenes.original, new) == [7]
    assert task_for().change(scenes.original[7], new[7]) == {"lost": 1, "added": 1}


def test_a_class_that_only_the_new_model_sees_is_a_loss_and_a_stray_box_is_not():
    scenes = Scenes(200, shares=(0.7, 0.3))
    flooded, stray, nothing = scenes.original.copy(), scenes.original.copy(), unlabelled(scenes.truth)
    flooded[:20, -1] = stray[0, -1] = 0, 500, 40, 540, 0.6, 2
    assert BUDGET.conditions(scenes.original, flooded, nothing)[0].losses.mean() == pytest.approx(100 / 3)
    usual, with_stray = (BUDGET.conditions(x, x, nothing)[0].bound for x in (scenes.original, stray))
    assert with_stray < 1.5 * usual


def test_nothing_is_certified_where_the_original_finds_nothing():
    nothing = np.zeros((500, 4, 6), np.float32)
    assert not BUDGET.conditions(nothing, nothing, unlabelled(nothing))[0].holds


HARMS = {
    "noise": lambda scenes: scenes.found(1, jitter=4),
    "missed boxes": lambda scenes: scenes.found(kept=~scenes.some(0.04, columns=SLOTS)),
    "missed images": lambda scenes: scenes.found(kept=~scenes.some(0.03)),
    "misplaced images": lambda scenes: scenes.found(moved=scenes.some(0.02)),
    "missed crowded images": lambda scenes: scenes.found(kept=~(scenes.some(0.15) & scenes.filled[:, 5:6])),
    "a missed rare class": lambda scenes: scenes.found(kept=~(scenes.some(0.3) & (scenes.classes == 2))),
}


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("harm", HARMS)
def test_the_bounds_hold_nine_times_in_ten(harm, has_labels, monkeypatch):
    def matched_once(truth, found, threshold):
        if (key := truth.tobytes() + found.tobytes()) not in known:
            known[key] = outcomes(truth, found, threshold)
        return known[key]

    known = {}
    monkeypatch.setattr("tersa.measure.box_matches.outcomes", matched_once)
    scenes = Scenes()
    new, labels = HARMS[harm](scenes), scenes.truth if has_labels else unlabelled(scenes.truth)
    whole, too_low = BUDGET.compared(scenes.original, new, labels), np.zeros(3)
    true = [one.losses.mean() for one in (whole.mean, whole.classes[0], whole.classes[1])]
    for rows in scenes.random.integers(POPULATION, size=(RUNS, IMAGES)):
        sample = BUDGET.compared(scenes.original[rows], new[rows], labels[rows])
        drops = sample.mean, sample.classes[0], sample.classes[1]
        bounds = [Condition("", drop.losses, 0, drop.worst).bound for drop in drops]
        too_low += np.less(bounds, true)
    assert true[0] > 1 and too_low.max() <= AT_MOST, too_low


def test_a_class_needs_images_enough_and_only_labels_make_a_claim_on_it():
    scenes, task = Scenes(150), task_for()
    known, unknown = (task.coverage(BUDGET, scenes.original, x) for x in (scenes.truth, unlabelled(scenes.truth)))
    assert known.lacking_names == unknown.lacking_names == ["rare"] and known.shown == [1, 0]
    assert known.overlooked and not unknown.overlooked


def credible(scenes, labels, notes=None):
    check = task_for().label_check(scenes.original, np.full(len(labels), None), BUDGET, "in the folder")
    return check.credible(labels, [] if notes is None else notes)


def test_wrong_boxes_stop_the_job():
    scenes = Scenes(100)
    assert np.array_equal(credible(scenes, scenes.truth), scenes.truth)
    swapped = scenes.truth.copy()
    swapped[..., 5] = np.array([1, 0, 2])[swapped[..., 5].astype(int)]
    with pytest.raises(tersa.TersaError, match="'small' meant 'common'"):
        credible(scenes, swapped)
    with pytest.raises(tersa.TersaError, match="belong to other images"):
        credible(scenes, np.roll(scenes.truth, 1, 0))
    notes = []
    assert (
        np.isnan(credible(scenes, scenes.truth * np.float32([3, 3, 3, 3, 1, 1]), notes)).all() and "unused" in notes[0]
    )


def test_a_class_that_nobody_drew_is_held_against_the_original():
    scenes = Scenes(200, shares=(0.6, 0.4))
    labels = credible(scenes, scenes.truth * (scenes.truth[..., 5:] == 0))
    without = scenes.original * (scenes.original[..., 5:] == 0)
    assert BUDGET.conditions(scenes.original, without, labels)[0].losses.mean() == pytest.approx(50)


def test_every_layout_gives_the_same_truth_and_a_missing_file_gives_none(tmp_path):
    def truth(path):
        listed, read = task.folder_labels(Listing(path))
        tables = read(list(range(len(listed))), None)
        return {
            Path(name).stem: (split, rows)
            for name, split, rows in zip(listed.names, listed.splits, tables, strict=True)
        }

    task = task_for(tuple(SHAPES), PREPROCESS.updated(resize=(48, 48), crop=(48, 48), letterbox=True))
    voc, coco = (truth(write_shapes(tmp_path / kind, kind)) for kind in ("voc", "coco"))
    yolo = truth(write_shapes(tmp_path / "yolo", "yolo") / "data.yaml")
    assert voc.keys() == coco.keys() and voc["101"][0] == coco["101"][0] == yolo["101"][0] == "validation"
    np.testing.assert_allclose(voc["101"][1], coco["101"][1])
    np.testing.assert_allclose(voc["101"][1], yolo["101"][1], atol=0.01)
    boxes = np.concatenate([rows[rows[:, 4] > 0] for _, rows in voc.values()])
    assert boxes[:, 1].min() >= 8 and boxes[:, 3].max() <= 40, "they lie inside the letterbox"
    assert not voc["7"][1].any() and np.isnan(truth(tmp_path / "yolo")["7"][1]).all()


def test_an_export_that_moves_a_small_box_differs_however_large_the_picture():
    rows = np.array([[[700, 700, 710, 705, 0.9, 1], [0, 0, 800, 400, 0.8, 0]]], np.float32)
    moved = rows + np.array([0.5, 0, 0.5, 0, 0, 0], np.float32)
    assert row_errors(moved, rows) == pytest.approx([0.5 / 10, 0.5 / 800])
    assert not row_errors(rows[:, ::-1], rows).any()
