"""The certificate, by simulation: a model that is over its budget is certified in a tenth of the runs at most."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy
from helpers import NO_LABELS, evidence_of, task_of
from hypothesis import given
from hypothesis import strategies as st

from tersa.certify.bounds import Certificate, Condition
from tersa.certify.sequence import certify
from tersa.measure.paired import clopper_pearson_bound, tango_bound
from tersa.tasks.classify import TopOneBudget
from tersa.tasks.multilabel import FlipBudget
from tersa.tasks.regression import ErrorBudget

RUNS = 600
AT_MOST = scipy.stats.binom.ppf(0.999, RUNS, 0.1)  # certified runs, allowing for the simulation's own error


def counted(gained):
    """So many answers become right, for each that the budget allows to be lost."""

    def conditions(random, count, mean, limit):
        shares = [gained * limit, 1 - mean - 2 * gained * limit, mean + gained * limit]
        return [Condition("drop", random.choice([-1.0, 0, 1], count, p=shares), limit, worst=1, counted=True)]

    return conditions


def dense(draw):
    return lambda random, count, mean, limit: [Condition("cosine", draw(random, count, mean), limit, worst=1)]


def flips(random, count, mean, limit):
    """Each of five labels is positive in three images of ten, and an image's flips come in pairs."""
    original = np.where(random.random((count, 5)) < 0.3, 1.0, -1.0)
    flipped = (random.random((count, 1)) < mean * 1.5 / 2) & (np.arange(5) < 2)
    return FlipBudget(100 * limit).conditions(original, np.where(flipped, -original, original), -1)


def labelled_flips(random, count, mean, limit):
    """Every flip has a label, and those that become right are as many as the budget."""
    original, draw = np.where(random.random((count, 5)) < 0.3, 1.0, -1.0), random.random((count, 1))
    gained, lost = draw < limit * 1.5 / 2, 1 - draw < (mean + limit) * 1.5 / 2
    new = np.where((gained | lost) & (np.arange(5) < 2), -original, original)
    return FlipBudget(100 * limit).conditions(original, new, (np.where(gained, new, original) > 0) * 1)


def replaced_labels(random, count, mean, limit):
    """Each image has one of five labels, and a wrong one takes its place."""
    truth = random.integers(5, size=count)
    original, new = (2 * np.eye(5)[one % 5] - 1 for one in (truth, truth + (random.random(count) < mean / 2)))
    return FlipBudget(100 * limit).conditions(original, new, -1)


def errors(random, count, mean, limit):
    """Heavy-tailed, with a variance of `mean` times the outputs'."""
    original = random.standard_normal((count, 1))
    noise = random.standard_t(5, (count, 1)) * (mean * 3 / 5) ** 0.5
    return ErrorBudget(100 * limit).conditions(original, original + noise, NO_LABELS)


LABELLED_FLIPS = "flips, with labels"  # the widest bound: it has both gains and a ceiling to allow for
LOSSES = {
    "changed answers": counted(0),
    "labels, few gains": counted(0.3),
    "labels, many gains": counted(2),
    "even": dense(lambda random, count, mean: random.gamma(8, mean / 8, count)),
    "skewed": dense(lambda random, count, mean: random.gamma(0.3, mean / 0.3, count)),
    "rare and large": dense(lambda random, count, mean: 0.8 * (random.random(count) < mean / 0.8)),
    "flips": flips,
    LABELLED_FLIPS: labelled_flips,
    "replaced labels": replaced_labels,
    "R²": errors,
}


def certified_runs(kind, count, mean, limit, runs=RUNS):
    random = np.random.default_rng(count)
    return sum(Certificate(LOSSES[kind](random, count, mean, limit)).certified for _ in range(runs))


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("count", "limit"), [(100, 0.05), (300, 0.01), (800, 0.01), (3000, 0.01)])
def test_a_model_just_over_the_budget_is_seldom_certified(kind, count, limit):
    assert certified_runs(kind, count, 1.001 * limit, limit) <= AT_MOST


@pytest.mark.parametrize("kind", LOSSES)
def test_a_model_well_within_the_budget_is_mostly_certified(kind):
    assert certified_runs(kind, 3000, 0.002, 0.01, runs=100) >= 75
    assert certified_runs(kind, 300, 0.002, 0.05, runs=100) >= (59 if kind == LABELLED_FLIPS else 60)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("count", "limit"), [(100, 0.05), (800, 0.01)])
def test_a_model_is_called_broken_only_if_it_is(kind, count, limit):
    def broken_runs(mean, runs):
        return sum(bool(Certificate(LOSSES[kind](random, count, mean, limit)).breach()) for _ in range(runs))

    random = np.random.default_rng(count)
    assert broken_runs(0.999 * limit, RUNS) <= AT_MOST
    assert broken_runs(5 * limit, 50) >= (44 if kind == LABELLED_FLIPS else 45)


@pytest.mark.parametrize("labelled", [0, 0.5, 1])
def test_the_whole_procedure_keeps_its_confidence(labelled):
    """Thirty candidates, each of which changes the answers of the one before and a few more."""
    random, count, budget = np.random.default_rng(0), 400, TopOneBudget(2.0)
    shares = np.linspace(0, 0.15, 30)
    drops = 100 * shares * (0.6 - 0.3)  # of the changed answers, 60% were right and 30% become right
    task = task_of("abc")
    original, shipped = np.tile([1.0, 0, 0], (count, 1)), []

    def candidate(share, hardness):
        outputs = np.where(hardness[:, None] < share, [0.0, 1, 0], original)
        return SimpleNamespace(
            answers=lambda _: (outputs, np.zeros(count, int)), has_fallback=True, exact=False, mild=True
        )

    for _ in range(runs := 150):
        hardness, truth = random.random(count), random.choice(3, count, p=[0.6, 0.3, 0.1])
        labels = np.where(random.random(count) < labelled, truth, -1)
        evidence = evidence_of(task, budget, original, labels)
        shipped.append(len(certify([candidate(share, hardness) for share in shares], evidence).passed) - 1)
    assert (drops[shipped] > 2).sum() <= scipy.stats.binom.ppf(0.99, runs, 0.1)
    assert np.median(shipped) >= 1 + 2 * labelled


def test_the_figures_of_the_method():
    assert clopper_pearson_bound(0, 230, 0.9) <= 0.01 < clopper_pearson_bound(0, 229, 0.9)
    assert clopper_pearson_bound(3, 750, 0.9) <= 0.01 < clopper_pearson_bound(4, 750, 0.9)
    assert clopper_pearson_bound(7, 90, 0.9) == pytest.approx(scipy.stats.beta.ppf(0.9, 8, 83))
    assert Condition("drop", np.zeros(50), 0.01, worst=1, counted=True).images_needed() in range(230, 242)
    assert Condition("drop", np.arange(50) < 1, 0.01, worst=1, counted=True).images_needed() is None


@given(st.integers(0, 30), st.integers(1, 30), st.integers(60, 900))
def test_tangos_bound_against_maximising_the_likelihood(lost, gained, count):
    bound = tango_bound(lost, gained, count, 0.9)
    gains = np.linspace(max(-bound, 0), (1 - bound) / 2, 200_001)[1:-1]
    same = 1 - 2 * gains - bound
    likelihood = gained * np.log(gains) + lost * np.log(gains + bound) + (count - lost - gained) * np.log(same)
    variance = count * (2 * gains[likelihood.argmax()] + bound * (1 - bound))
    assert (count * bound - (lost - gained + 0.5)) / variance**0.5 == pytest.approx(1.2816, abs=0.01)


@given(st.lists(st.sampled_from([-1, 0, 1]), min_size=1, max_size=60), st.integers(100, 3000))
def test_no_label_raises_the_bound(labelled, count):
    losses = np.concatenate([np.ones(len(labelled)), np.zeros(count)])
    for index, loss in enumerate(labelled):
        before, losses = Condition("drop", losses, 1, worst=1, counted=True).bound, losses.copy()
        losses[index] = loss
        assert Condition("drop", losses, 1, worst=1, counted=True).bound <= before


def test_every_condition_must_hold_and_none_that_is_not_finite_does():
    fine, wide = (Condition("cosine", np.full(500, loss), 0.03, worst=1) for loss in (0.01, 0.04))
    assert Certificate([fine]).certified and not Certificate([fine, wide]).certified
    assert Certificate([fine, wide]).tightest is wide
    assert not Certificate([Condition("cosine", np.append(fine.losses, np.nan), 0.03, worst=1)]).certified
