"""What a task's budget makes of two models' outputs."""

import numpy as np
import pytest
from helpers import certified, tiny_vit

from tersa.measure import fidelity
from tersa.tasks import find_task
from tersa.tasks.classify import TopOneBudget
from tersa.tasks.embedding import EmbeddingBudget
from tersa.tasks.multilabel import FlipBudget

RANDOM = np.random.default_rng(0)


def test_the_expected_drop_tends_to_half_the_kl():
    logits = 3 * RANDOM.standard_normal((400_000, 2))
    noisy = logits + 0.1 * RANDOM.standard_normal(logits.shape)
    drop = fidelity.expected_drop(logits, noisy).mean()
    assert drop == pytest.approx(50 * fidelity.kl_divergence(logits, noisy).mean(), rel=0.1)


def test_the_search_steers_by_kl_even_when_no_answer_changes():
    original, new = np.log([[0.9, 0.1]]), np.log([[0.8, 0.2]])
    kl = fidelity.kl_divergence(original, new)[0]
    assert TopOneBudget(2.0).spent(original, new) == pytest.approx(20 * kl)
    assert TopOneBudget(2.0, temperature=0.5).spent(original / 2, new / 2) == pytest.approx(20 * kl)


@pytest.mark.parametrize("confidence", [0.5001, 0.99])
@pytest.mark.parametrize(("flips", "holds"), [(3, True), (4, False)])
def test_a_changed_answer_counts_as_lost_whatever_the_confidence(confidence, flips, holds):
    original = np.log(np.tile([confidence, 1 - confidence], (750, 1)))
    new = np.concatenate([original[:flips, ::-1], original[flips:]])
    assert certified(TopOneBudget(1.0), original, new) == holds
    assert sorted(TopOneBudget(1.0).changed(original, new)) == list(range(flips))


def test_each_case_of_a_label():
    before, after, labels = [0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], np.array([-1, 2, -1, 0, 1, 2])
    [condition] = TopOneBudget(1).conditions(np.eye(3)[before], np.eye(3)[after], labels)
    assert condition.losses.tolist() == [0, 0, 100, 100, -100, 0]


def test_a_model_that_corrects_the_original_is_certified_once_the_changed_answers_are_labelled():
    original, labels = np.tile([1.0, 0], (750, 1)), np.full(750, -1)
    new = np.concatenate([original[:40, ::-1], original[40:]])
    assert not certified(TopOneBudget(1), original, new, labels)
    labels[:40] = np.arange(40) < 22
    assert certified(TopOneBudget(1), original, new, labels)
    assert TopOneBudget(1).quality(original, new, labels)["measured_drop"].value == pytest.approx(-400 / 750)


def test_a_gap_is_negative_where_the_answers_differ():
    logits, answering = np.array([[3.0, 1, -2], [3, 1, -2]]), np.array([[1.0, 0.5, -1], [-1, 1, -1]])
    assert TopOneBudget(1).gaps(logits, answering).tolist() == [2, -2]
    assert FlipBudget(1).gaps(logits, answering).tolist() == [1, -3]


@pytest.mark.parametrize(("offset", "noise", "holds"), [(0, 0.1, True), (0, 0.4, False), (30, 2, False)])
def test_embeddings_need_both_cosine_and_neighbours(offset, noise, holds):
    original = offset + RANDOM.standard_normal((200, 16))
    new, budget = original + noise * RANDOM.standard_normal(original.shape), EmbeddingBudget(0.97, 0.9)
    assert certified(budget, original, new) == holds == (budget.spent(original, new) <= 1)


def test_even_probabilities_are_sharpened_for_the_search():
    original, notes = 0.001 * RANDOM.standard_normal((200, 5)), []
    budget = find_task(tiny_vit().spec).budget({"max_drop": 1}, original, notes)
    assert TopOneBudget(1).spent(original, -original) < 1 < budget.spent(original, -original) and "even" in notes[0]
    assert budget.can_fail(original) and not TopOneBudget(100).can_fail(original)
