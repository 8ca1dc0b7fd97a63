from dataclasses import asdict

import numpy as np
import pytest
from helpers import tiny_vit

from tersa.jobs.tasks import find_task
from tersa.jobs.tasks.base import Tolerance
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.jobs.tasks.embedding import EmbeddingBudget
from tersa.measure import fidelity
from tersa.report.speedup import verdict

RANDOM = np.random.default_rng(0)
NO_LABELS = np.full(200, -1)


def test_the_expected_drop_tends_to_half_the_kl():
    logits = 3 * RANDOM.standard_normal((400_000, 2))
    noisy = logits + 0.1 * RANDOM.standard_normal(logits.shape)
    drop = fidelity.expected_drop(logits, noisy).mean()
    assert drop == pytest.approx(50 * fidelity.kl_divergence(logits, noisy).mean(), rel=0.1)


def test_the_search_steers_by_kl_even_when_no_answer_changes():
    original, new = np.log([[0.9, 0.1]]), np.log([[0.8, 0.2]])
    kl = fidelity.kl_divergence(original, new)[0]
    assert TopOneBudget(2.0, temperature=0.5).spent(original / 2, new / 2) == pytest.approx(20 * kl / 2)
    assert TopOneBudget(2.0).spent(original, new) == pytest.approx(1.35 * 20 * kl / 2)


@pytest.mark.parametrize(("flips", "temperature", "holds"), [(9, 1.0, True), (11, 1.0, False), (9, 0.5, False)])
def test_the_estimates_decide(flips, temperature, holds):
    original = np.log(np.tile([0.6, 0.4], (200, 1)))
    new = np.concatenate([original[:flips, ::-1], original[flips:]])
    budget = TopOneBudget(1.0, temperature)
    assert budget.holds(budget.quality(original, new, NO_LABELS)) == holds
    assert sorted(budget.changed(original, new)) == list(range(flips))


@pytest.mark.parametrize(("flips", "holds"), [(4, True), (20, False)])
def test_labels_overrule_the_estimate_only_when_they_are_sure(flips, holds):
    original = np.log(np.tile([0.501, 0.499], (200, 1)))
    budget = TopOneBudget(1.0)
    quality = budget.quality(original, np.concatenate([original[:flips, ::-1], original[flips:]]), np.zeros(200, int))
    assert quality["measured_drop"].value == pytest.approx(flips / 2)
    assert budget.holds(quality) == holds


@pytest.mark.parametrize(("offset", "noise", "holds"), [(0, 0.1, True), (0, 0.4, False), (30, 2, False)])
def test_embeddings_need_both_cosine_and_neighbours(offset, noise, holds):
    original = offset + RANDOM.standard_normal((200, 16))
    new, budget = original + noise * RANDOM.standard_normal(original.shape), EmbeddingBudget(0.97, 0.9)
    assert budget.holds(budget.quality(original, new, NO_LABELS)) == holds == (budget.spent(original, new) <= 1)


@pytest.mark.parametrize(("max_drop", "holds"), [(8, False), (12, True)])
def test_labels_that_contradict_the_estimate_decide(max_drop, holds):
    original, labels = np.log(np.tile([0.6, 0.4], (200, 1))), np.zeros(200, int)
    new, budget = np.concatenate([original[:20, ::-1], original[20:]]), TopOneBudget(max_drop)
    quality = budget.quality(original, new, labels)
    assert quality["expected_drop"].value == pytest.approx(2) and quality["measured_drop"].low < 8
    assert (budget.holds(quality), budget.broken(quality)) == (holds, not holds)
    assert budget.spent(original, new) < 0.5 < 10 / max_drop < budget.spent(original, new, labels)
    facts = {"model": "m", "speedup": {"value": 2}, "draft": None, "batch": 1, "indicative": False}
    facts |= {"task": "classification", "deciding": budget.deciding(quality), "images": {"own": True, "check": labels}}
    said = verdict(facts | {"quality": {name: asdict(figure) for name, figure in quality.items()}})
    assert "a measured drop of 10.0 points" in said and "contradict the estimate of 2.00" in said


def test_even_probabilities_are_sharpened_so_that_the_budget_can_fail():
    original, notes = 0.001 * RANDOM.standard_normal((200, 5)), []
    budget = find_task(tiny_vit().spec).budget(Tolerance(1, 0, 0), original, NO_LABELS, notes)
    assert TopOneBudget(1).holds(TopOneBudget(1).quality(original, -original, NO_LABELS))
    assert not budget.holds(budget.quality(original, -original, NO_LABELS)) and "sharpened" in notes[0]
    assert budget.can_fail(original) and not TopOneBudget(100).can_fail(1e5 * original)
