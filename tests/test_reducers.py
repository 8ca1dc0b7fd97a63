"""Each reducer against a slow reference, written from its equations, one image at a time."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tersa.nn.reducers import REDUCERS
from tersa.nn.reducers.base import Tokens

HEADS = 2


def least_attended(t, prefix, count):
    gone = sorted(range(prefix, len(t.sizes)), key=lambda i: t.class_attention[i])[:count]
    return gone, [i for i in range(len(t.sizes)) if i not in gone]


def slow_topk(t, prefix, remove):
    _, kept = least_attended(t, prefix, remove)
    return [t.values[i] for i in kept], [t.sizes[i] for i in kept], [[i] for i in kept]


def slow_evit(t, prefix, remove):
    gone, _ = least_attended(t, prefix, remove + 1)
    values, sizes, groups = slow_topk(t, prefix, remove + 1)
    return (
        [*values, sum(t.class_attention[i] * t.values[i] for i in gone)],
        [*sizes, torch.tensor(1.0)],
        [*groups, gone],
    )


def slow_merge(t, prefix, remove, cost):
    first, second = range(prefix, len(t.sizes), 2), range(prefix + 1, len(t.sizes), 2)
    match = {i: min(second, key=lambda j: cost(i, j)) for i in first}
    groups = {i: [i] for i in range(len(t.sizes))}
    for i in sorted(first, key=lambda i: cost(i, match[i]))[:remove]:
        groups[match[i]] += groups.pop(i)
    groups = list(groups.values())
    sizes = [sum(t.sizes[i] for i in group) for group in groups]
    values = [sum(t.sizes[i] * t.values[i] for i in group) / size for group, size in zip(groups, sizes, strict=True)]
    return values, sizes, groups


def slow_tome(t, prefix, remove):
    keys = t.keys.view(len(t.sizes), HEADS, -1).mean(1)
    return slow_merge(t, prefix, remove, lambda i, j: -torch.cosine_similarity(keys[i], keys[j], 0))


def slow_ward(t, prefix, remove):
    w = (t.sizes * (t.class_attention + t.mean_attention) / 2).sqrt()
    means, sizes, groups = slow_merge(
        t, prefix, remove, lambda i, j: (t.keys[i] - t.keys[j]).square().sum() * w[i] * w[j] / (w[i] + w[j])
    )
    lengths = [
        sum(t.sizes[i] * t.values[i].norm() for i in group) / size for group, size in zip(groups, sizes, strict=True)
    ]
    return [mean / mean.norm() * length for mean, length in zip(means, lengths, strict=True)], sizes, groups


REFERENCES = {"topk": slow_topk, "evit": slow_evit, "tome": slow_tome, "ward": slow_ward}


def random_tokens(length, seed=0):
    torch.manual_seed(seed)
    attention = torch.randn(2, 2, length).softmax(-1)
    return Tokens(
        torch.randn(2, length, 8), torch.randn(2, length, 8), torch.randint(1, 5, (2, length)).float(), *attention
    )


@pytest.mark.parametrize("name", REDUCERS)
@given(prefix=st.integers(0, 3), patches=st.integers(2, 17), seed=st.integers(0, 999), data=st.data())
def test_matches_its_reference(name, prefix, patches, seed, data):
    reducer, tokens = REDUCERS[name](prefix, HEADS), random_tokens(prefix + patches, seed)
    remove = data.draw(st.integers(1, patches - reducer.fewest(patches)))
    reduced = reducer(tokens, remove)
    assert reduced.values.shape[1] == prefix + patches - remove
    assert torch.equal(reduced.values[:, :prefix], tokens.values[:, :prefix])
    for image in range(2):
        values, sizes, groups = REFERENCES[name](Tokens(*(field[image] for field in tokens)), prefix, remove)
        assert_close(reduced.values[image], torch.stack(values))
        assert_close(reduced.sizes[image], torch.stack(sizes))
        homes = {member: home for home, group in enumerate(groups) for member in group}
        assert reduced.destinations[image].tolist() == [homes.get(i, -1) for i in range(prefix + patches)]


@pytest.mark.parametrize("name", REDUCERS)
def test_gradients_are_right(name):
    tokens = Tokens(*(field.double() for field in random_tokens(12)))
    reducer = REDUCERS[name](1, HEADS)
    assert torch.autograd.gradcheck(
        lambda x: reducer(tokens._replace(values=x), 5).values, tokens.values.requires_grad_()
    )


@pytest.mark.parametrize("name", REDUCERS)
def test_blank_tokens_stay_finite(name):
    blank = Tokens(torch.zeros(1, 9, 8), torch.zeros(1, 9, 8), torch.ones(1, 9), torch.zeros(1, 9), torch.zeros(1, 9))
    assert torch.equal(REDUCERS[name](1, HEADS)(blank, 4).values, torch.zeros(1, 5, 8))
