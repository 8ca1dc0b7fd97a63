"""The draft's threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tersa.jobs.tasks.classify import TopOneBudget
from tersa.measure.risk import conformal_threshold

IMAGE = st.tuples(st.sampled_from([-3.0, -2.0, -1.5, -1.0, -0.5, np.inf]), *[st.sampled_from([0.0, 0, 0, 7, 90])] * 2)


@given(st.lists(IMAGE, min_size=1, max_size=40), st.floats(0, 60))
def test_against_trying_every_threshold(images, budget):
    doubts, drafted, fallen_back = np.array(images).T
    expected, count = None, len(images)
    for threshold in [-np.inf, *sorted(set(doubts) - {np.inf})]:
        losses = np.where(doubts <= threshold, np.maximum(drafted, fallen_back), fallen_back)
        if max((losses.sum() + 100) / (count + 1), losses.mean() + 1.65 * losses.std() / count**0.5) > budget:
            break
        expected = threshold if np.isfinite(threshold) else None
    assert conformal_threshold(doubts, drafted, fallen_back, budget) == expected


@pytest.mark.parametrize(("count", "max_drop"), [(200, 1.0), (448, 1.0), (448, 3.0)])
def test_the_budget_holds_on_unseen_images_over_many_splits(count, max_drop):
    random, budget = np.random.default_rng(0), TopOneBudget(max_drop)
    original = 5 * random.standard_normal((3000, 10))
    draft, fallback = (original + noise * random.standard_normal(original.shape) for noise in (1.5, 0.1))
    second, first = np.sort(draft)[:, -2:].T
    doubts, losses = second - first, [budget.losses(original, logits) for logits in (draft, fallback)]
    drops = []
    for _ in range(100):
        seen, unseen = np.split(random.permutation(len(original)), [count])
        threshold = conformal_threshold(doubts[seen], *(loss[seen] for loss in losses), max_drop)
        drops.append(np.where(doubts <= threshold, *losses)[unseen].mean())
    assert losses[0].mean() > 3 * max_drop  # so the threshold has work to do
    assert 0.3 * max_drop < np.mean(drops) <= max_drop
    assert np.quantile(drops, 0.9) < 1.5 * max_drop
