import math
from dataclasses import astuple

import numpy as np
import pytest
import scipy

from tersa.jobs.study import summary
from tersa.measure import fidelity, intervals, timer


def test_kl_and_expected_drop_by_hand():
    original, new = np.log([[0.6, 0.3, 0.1], [0.6, 0.3, 0.1]]), np.log([[0.2, 0.7, 0.1], [0.6, 0.3, 0.1]]) + 5
    assert fidelity.kl_divergence(original, new) == pytest.approx([0.6 * math.log(3) + 0.3 * math.log(3 / 7), 0])
    assert fidelity.expected_drop(original, new) == pytest.approx([30, 0])


def test_neighbours_ignore_a_rotation_but_not_a_shuffle():
    random = np.random.default_rng(0)
    embeddings, rotation = random.standard_normal((100, 8)), np.linalg.qr(random.standard_normal((8, 8)))[0]
    assert fidelity.neighbour_agreement(embeddings, embeddings @ rotation).all()
    assert fidelity.neighbour_agreement(embeddings, random.permutation(embeddings)).mean() < 0.15
    assert fidelity.cosine(embeddings, -3 * embeddings) == pytest.approx(-1)


def test_intervals_against_known_values():
    assert astuple(intervals.share_estimate(np.arange(100) < 90)) == pytest.approx((0.9, 0.8256, 0.9448), abs=1e-4)
    assert astuple(intervals.median_estimate(np.arange(1, 21))) == (10.5, 6, 15)
    values = np.random.default_rng(0).standard_normal(400)
    estimate = intervals.mean_estimate(values)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_the_paired_interval_covers_the_truth_and_is_never_empty():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        outcome = random.choice(3, 250, p=[0.02, 0.01, 0.97])
        estimate = intervals.difference_estimate(outcome != 1, outcome != 0)
        covered += estimate.low <= 0.01 <= estimate.high
    assert 0.93 <= covered / 400 < 1
    same = intervals.difference_estimate(np.ones(50, bool), np.ones(50, bool))
    assert same.low < same.value == 0 < same.high


@pytest.mark.parametrize("seed_spread", [0, 0.03])
def test_the_interval_over_seeds_covers_the_truth(seed_spread):
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        chances = random.choice([0.55, 0.9], 200) + random.normal(0, seed_spread, (3, 1))
        estimate = intervals.seeds_estimate((random.random((3, 200)) < chances).astype(float))
        covered += estimate.low <= 0.725 <= estimate.high
    assert 0.92 <= covered / 400 <= 0.99


def test_one_item_of_sixty_gives_the_exact_bound():
    right = np.ones((3, 60))
    but_one = right - np.eye(60)[0]
    exact = scipy.stats.beta.ppf(0.975, 2, 59)
    assert exact == pytest.approx(0.0894, abs=1e-4)
    assert summary._difference(but_one - right, "top1").low == pytest.approx(-exact)
    assert summary._score(but_one, "top1").low == pytest.approx(1 - exact)
    assert intervals.difference_estimate(but_one[0] > 0, right[0] > 0).low == pytest.approx(-exact)


@pytest.mark.parametrize(("lost", "chance"), [(0.03, 1.0), (0.06, 1.0), (0.08, 0.5)])
def test_a_study_covers_a_gap_that_few_items_show(lost, chance):
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        gaps = -1.0 * ((random.random(60) < lost) & (random.random((3, 60)) < chance))
        estimate = summary._difference(gaps, "top1")
        covered += estimate.low <= -lost * chance <= estimate.high
    assert covered / 300 >= 0.95


def test_seeds_that_agree_on_one_image_prove_nothing():
    differences = np.zeros((3, 400))
    assert intervals.seeds_estimate(differences).high > 0
    assert astuple(intervals.seeds_estimate(differences, bounded=False)) == (0, 0, 0)
    differences[:, 0] = 1
    assert intervals.seeds_estimate(differences).low < 0
    differences[:, :20] = 1
    assert astuple(intervals.seeds_estimate(differences)) == pytest.approx((0.05, 0.0286, 0.0714), abs=1e-4)


def test_the_timer_cancels_drift_and_the_cold_call(monkeypatch):
    """On a fake clock, in a machine that grows five times slower."""
    clock = {"now": 0.0, "calls": 0}

    def contender(seconds):
        def run():
            clock["calls"] += 1
            clock["now"] += 100 if clock["calls"] <= 2 else seconds * (1 + clock["calls"] / 10)

        return run

    monkeypatch.setattr(timer, "perf_counter", lambda: clock["now"])
    timings = timer.time_interleaved({"slow": contender(0.6), "fast": contender(0.2)}, rounds=20)
    assert timings.rounds == 20
    assert timings.speedup("fast", over="slow").value == pytest.approx(3, rel=0.02)
    assert timings.seconds["slow"].max() < 4
