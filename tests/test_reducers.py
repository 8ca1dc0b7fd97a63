"""Each reducer against a slow reference, written from its equations, one image at a time."""

import math
from functools import partial

import pytest
import torch
from helpers import randomized
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, layer_norm, normalize
from torch.testing import assert_close

from tersa.nn import Site, Tokens
from tersa.nn.reducers import BUILT_IN, REDUCERS

HEADS, WIDTH = 2, 8
NAMES = sorted(BUILT_IN)


def least_attended(t, prefix, count):
    gone = sorted(range(prefix, len(t.sizes)), key=lambda i: t.class_attention[i])[:count]
    return gone, [i for i in range(len(t.sizes)) if i not in gone]


def slow_topk(t, prefix, remove, _=None):
    _, kept = least_attended(t, prefix, remove)
    return [t.values[i] for i in kept], [t.sizes[i] for i in kept], [[i] for i in kept]


def slow_evit(t, prefix, remove, _=None):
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


def slow_tome(t, prefix, remove, _=None):
    keys = t.keys.view(len(t.sizes), HEADS, -1).mean(1)
    return slow_merge(t, prefix, remove, lambda i, j: -torch.cosine_similarity(keys[i], keys[j], 0))


def slow_ward(t, prefix, remove, _=None):
    w = (t.sizes * (t.class_attention + t.mean_attention) / 2).sqrt()
    means, sizes, groups = slow_merge(
        t, prefix, remove, lambda i, j: (t.keys[i] - t.keys[j]).square().sum() * w[i] * w[j] / (w[i] + w[j])
    )
    lengths = [
        sum(t.sizes[i] * t.values[i].norm() for i in group) / size for group, size in zip(groups, sizes, strict=True)
    ]
    return [mean / mean.norm() * length for mean, length in zip(means, lengths, strict=True)], sizes, groups


def slow_peaks(t, prefix, remove, _=None):
    w = (t.sizes * (t.class_attention + t.mean_attention) / 2).sqrt()

    def mean(group, of):
        return sum(w[i] * of[i] for i in group) / w[group].sum()

    def cost(a, b):
        return (mean(a, t.contents) - mean(b, t.contents)).square().sum() / (1 / w[a].sum() + 1 / w[b].sum())

    groups = [[i] for i in range(prefix, len(t.sizes))]
    for count in remove // 2, remove - remove // 2:
        needs = [min((cost(a, b) for b in groups if w[b].sum() > w[a].sum()), default=math.inf) for a in groups]
        gone = [groups[i] for i in sorted(range(len(groups)), key=needs.__getitem__)[:count]]
        kept = [group for group in groups if group not in gone]
        targets = [min(kept, key=partial(cost, group)) for group in gone]
        groups = [[*a, *(i for b, to in zip(gone, targets, strict=True) if to is a for i in b)] for a in kept]
    groups = [[i] for i in range(prefix)] + groups
    values = [normalize(mean(group, t.values), dim=0) * mean(group, t.values.norm(dim=1)) for group in groups]
    return values, [t.sizes[group].sum() for group in groups], groups


def slow_ats(t, prefix, remove, _):
    patches = range(prefix, len(t.sizes))
    scores = [float(t.class_attention[i] * t.contents[i].norm()) for i in patches]
    count, drawn = len(patches) - remove, []
    for k in range(count):
        drawn.append(
            next(i for i in patches if sum(scores[: i - prefix + 1]) / sum(scores) >= (2 * k + 1) / (2 * count))
        )
    drawn = [*range(prefix), *drawn]
    groups = [[] if i in drawn[:slot] else [i] for slot, i in enumerate(drawn)]
    return [t.values[i] for i in drawn], [t.sizes[group].sum() for group in groups], groups


def slow_dpcknn(t, prefix, remove, reducer):
    patches = range(prefix, len(t.sizes))
    distance = {(i, j): float((t.values[i] - t.values[j]).norm()) / WIDTH**0.5 for i in patches for j in patches}
    nearest = {i: sorted(distance[i, j] for j in patches)[:5] for i in patches}
    density = {i: math.exp(-sum(d * d for d in nearest[i]) / len(nearest[i])) for i in patches}

    def peak(i):
        denser = [distance[i, j] for j in patches if (density[j], -j) > (density[i], -i)]
        return density[i] * min(denser, default=max(distance[i, j] for j in patches))

    centres = sorted(sorted(patches, key=peak)[remove:])
    groups = [[i] for i in range(prefix)]
    groups += [[i for i in patches if min(centres, key=lambda c: distance[i, c]) == centre] for centre in centres]
    weight = [(reducer.score.weight[0] @ value).exp() for value in t.values]
    values = [sum(weight[i] * t.values[i] for i in group) / sum(weight[i] for i in group) for group in groups]
    return values, [t.sizes[group].sum() for group in groups], groups


def slow_dynamicvit(t, prefix, remove, reducer):
    features = [reducer.features(value) for value in t.values]
    pooled = sum(t.sizes[i] * features[i][4:] for i in range(prefix, len(features))) / t.sizes[prefix:].sum()
    keep = torch.stack([reducer.decide(torch.cat([own[:4], pooled])).softmax(0)[0] for own in features])
    return slow_topk(t._replace(class_attention=keep), prefix, remove)


def slow_soft_merge(t, prefix, logits):
    weights = torch.stack([logits(value).exp() for value in t.values[prefix:]])
    weights = weights / weights.sum(0)
    values = [sum(w * value for w, value in zip(column, t.values[prefix:], strict=True)) for column in weights.T]
    groups = [[prefix + i for i, row in enumerate(weights) if row.argmax() == slot] for slot in range(len(values))]
    sizes = [*t.sizes[:prefix], *torch.ones(len(values))]
    return [*t.values[:prefix], *values], sizes, [[i] for i in range(prefix)] + groups


def slow_patchmerger(t, prefix, _, reducer):
    norm, linear = reducer.score
    return slow_soft_merge(t, prefix, lambda x: linear.weight @ layer_norm(x, [WIDTH], norm.weight))


def slow_sit(t, prefix, _, reducer):
    norm, first, _, second = reducer.score
    return slow_soft_merge(t, prefix, lambda x: second.weight @ gelu(first(norm(x))) * reducer.sharpness)


def random_tokens(length, seed=0):
    torch.manual_seed(seed)
    sizes, attention = torch.randint(1, 5, (2, length)).float(), torch.randn(2, 2, length).softmax(-1)
    return Tokens(*torch.randn(3, 2, length, WIDTH), sizes, *attention)


def built(name, prefix, keep):
    return randomized(REDUCERS[name](Site(prefix, HEADS, WIDTH, keep)))


@pytest.mark.parametrize("name", NAMES)
@given(prefix=st.integers(0, 3), patches=st.integers(2, 17), seed=st.integers(0, 999), data=st.data())
@torch.no_grad()
def test_matches_its_reference(name, prefix, patches, seed, data):
    remove = data.draw(st.integers(1, patches - REDUCERS[name].fewest(patches)))
    reducer, tokens = built(name, prefix, patches - remove), random_tokens(prefix + patches, seed)
    reduced = reducer(tokens, remove)
    assert reduced.values.shape[1] == prefix + patches - remove
    assert torch.equal(reduced.values[:, :prefix], tokens.values[:, :prefix])
    for image in range(2):
        one = Tokens(*(field[image] for field in tokens))
        values, sizes, groups = globals()[f"slow_{name}"](one, prefix, remove, reducer)
        assert_close(reduced.values[image], torch.stack(values))
        assert_close(reduced.sizes[image], torch.stack(sizes))
        homes = {member: home for home, group in enumerate(groups) for member in group}
        assert reduced.destinations[image].tolist() == [homes.get(i, -1) for i in range(prefix + patches)]


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_right(name):
    tokens = Tokens(*(field.double() for field in random_tokens(12)))
    reducer = built(name, 1, 6).double()
    assert torch.autograd.gradcheck(
        lambda x: reducer(tokens._replace(values=x), 5).values, tokens.values.requires_grad_()
    )


@pytest.mark.parametrize("name", NAMES)
def test_blank_tokens_stay_finite(name):
    blank = Tokens(*torch.zeros(3, 1, 9, WIDTH), torch.ones(1, 9), *torch.zeros(2, 1, 9))
    assert torch.equal(built(name, 1, 4)(blank, 4).values, torch.zeros(1, 5, WIDTH))


def test_dynamicvit_masks_in_training_and_learns_its_keep_ratio():
    tokens = random_tokens(41)._replace(sizes=torch.ones(2, 41))
    tokens.sizes[:, 1:5] = 0  # masked at an earlier block
    reducer = built("dynamicvit", 1, 8).train()
    reduced = reducer(tokens, 28)
    assert torch.equal(reduced.values, tokens.values)
    assert set(reduced.sizes.flatten().tolist()) == {0, 1} and reduced.sizes[:, :5].tolist() == [[1, 0, 0, 0, 0]] * 2
    assert_close(reduced.loss, 2 * (reduced.sizes[:, 1:].sum(1) / 40 - 0.2) ** 2)

    def share_kept():
        return torch.stack([reducer(tokens, 28).sizes[:, 1:].mean() for _ in range(20)]).mean().item()

    assert share_kept() > 0.3
    optimizer = torch.optim.Adam(reducer.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        reducer(tokens, 28).loss.mean().backward()
        optimizer.step()
    assert share_kept() == pytest.approx(0.2, abs=0.05)
