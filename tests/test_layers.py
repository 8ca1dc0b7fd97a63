"""Reuse Attention, Local-Global Attention and their baselines, against slow references."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import needs_cuda, randomized
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tersa
from tersa.measure.memory import attention_traffic, peak_bytes
from tersa.measure.operations import gmacs_of
from tersa.nn import FadeIn, LocalGlobalAttention, ReuseAttention, local_global, reuse
from tersa.nn.convolutions import Depthwise
from tersa.nn.multi_head import MultiHeadAttention
from tersa.nn.reuse import OwnMapsAttention, ReuseAblation
from tersa.nn.shuffle import ShuffleAttention

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def offset_bias(table, height, width, causal=False):
    cells, last = list(itertools.product(range(height), range(width))), len(table) - 1
    bias = torch.stack([table[min(abs(y - v), last), min(abs(x - u), last)] for y, x in cells for v, u in cells])
    bias = bias.view(len(cells), -1)
    return bias.masked_fill(torch.ones_like(bias).triu(1) > 0, -math.inf) if causal else bias


def each_head_filtered(x, kernels, causal):
    for part, kernel in zip(x.chunk(len(kernels), 1), kernels, strict=True):
        size = kernel.shape[3]
        yield F.conv2d(F.pad(part, (size - 1, 0) if causal else [size // 2] * 4), kernel, groups=len(kernel))


def slow_reuse(layer, x):
    """One head at a time. A sequence comes as a row."""
    prefix, queries = layer.prefix, layer.query(x)
    queries = torch.cat([queries[..., :prefix], layer.query_filter(queries[..., prefix:])], 3).flatten(2)
    logits = queries.mT @ layer.key(x).flatten(2) / math.sqrt(x.shape[1] // 4)
    weights = (logits + offset_bias(layer.bias[0], *x.shape[2:], layer.causal)).softmax(-1)
    filtered = list(each_head_filtered(x[..., prefix:], layer.value_filters.kernels, layer.causal))
    heads = [
        torch.cat([plain[..., :prefix], part], 3).flatten(2) @ weights.mT
        for plain, part in zip(x.chunk(len(filtered), 1), filtered, strict=True)
    ]
    return layer.output(torch.cat(heads, 1).view_as(x).relu()), weights


@pytest.fixture(params=["one product", "blocks", "blocks, no gradients"])
def path(request, monkeypatch):
    if request.param != "one product":
        monkeypatch.setattr(reuse, "SHORT", 0)
        monkeypatch.setattr(reuse, "BLOCK", 10)
    with torch.set_grad_enabled("no gradients" not in request.param):
        yield


@pytest.mark.parametrize("size", [(7, 7), (9, 4), (3, 11), (5, 1), (1, 1)])
def test_reuse_on_maps_follows_its_equations(path, size):
    layer, x = randomized(ReuseAttention(16, 4, span=5)), noise(2, 16, *size)
    expected, weights = slow_reuse(layer, x)
    assert [kernel.shape[2:] for kernel in layer.value_filters.kernels] == [(1, 1), (3, 3), (5, 5), (7, 7)]
    assert_close(layer(x), expected, **CLOSE)
    assert_close(layer.received(x).flatten(1), weights.mean(1), **CLOSE)


@pytest.mark.parametrize(("causal", "prefix"), [(False, 0), (True, 0), (False, 2), (True, 1)])
def test_reuse_on_sequences_follows_its_equations(path, causal, prefix):
    layer, x = randomized(ReuseAttention(24, 6, causal=causal, prefix=prefix)), noise(2, 23, 24)
    assert_close(layer(x), slow_reuse(layer, x.mT[:, :, None])[0][:, :, 0].mT, **CLOSE)


@given(st.integers(2, 300), st.data(), st.booleans())
def test_a_later_token_never_changes_an_earlier_one(length, data, training):
    layer, x = randomized(ReuseAttention(8, 4, causal=True)).train(training), noise(2, length, 8)
    cut = data.draw(st.integers(1, length - 1))
    assert_close(layer(x)[:, :cut], layer(x[:, :cut]), **CLOSE)


def test_blocks_give_the_gradients_of_one_product(monkeypatch):
    layer, x = randomized(ReuseAttention(8, 2)), noise(2, 8, 6, 5)
    whole = torch.autograd.grad(layer(x).square().sum(), list(layer.parameters()))
    monkeypatch.setattr(reuse, "SHORT", 0)
    monkeypatch.setattr(reuse, "BLOCK", 20)
    assert_close(torch.autograd.grad(layer(x).square().sum(), list(layer.parameters())), whole, **CLOSE)


def test_unsharing_the_map_changes_nothing_else(path):
    shared, x = randomized(ReuseAttention(32, 4)), noise(2, 32, 5, 4)
    layer, weights = ReuseAblation(32, 4, shared=False).eval(), shared.state_dict() | {"bias": noise(4, 7, 7)}
    layer.load_state_dict(weights)
    heads = zip(*(part.flatten(2).chunk(4, 1) for part in shared.project(x)), weights["bias"], strict=True)
    mixed = [v @ (q.mT @ k / 2**0.5 + offset_bias(bias, 5, 4)).softmax(-1).mT for q, k, v, bias in heads]
    assert_close(layer(x), shared.output(torch.cat(mixed, 1).view_as(x).relu()), **CLOSE)


def test_the_other_ablations_each_take_one_part_away():
    x, unfiltered = noise(2, 16, 5, 4), randomized(ReuseAblation(16, 4, filtered=False))
    assert {kernel.shape[2:] for kernel in unfiltered.value_filters.kernels} == {(1, 1)}
    assert_close(unfiltered(x), slow_reuse(unfiltered, x)[0], **CLOSE)
    alone = ReuseAblation(16, 4, attending=False).eval()
    randomized(alone.output)
    assert_close(alone(x), alone.output(alone.value_filters(x).relu()), **CLOSE)


def test_the_multi_head_swap_has_a_map_per_head(path):
    layer, x = randomized(OwnMapsAttention(12, 3)), noise(2, 12, 5, 4)
    q, k, v = (part.flatten(2).chunk(3, 1) for part in layer.qkv(x).chunk(3, 1))
    heads = [v[h] @ (q[h].mT @ k[h] / 2 + offset_bias(layer.bias[h], 5, 4)).softmax(-1).mT for h in range(3)]
    assert_close(layer(x), layer.output(torch.cat(heads, 1).view_as(x).relu()), **CLOSE)


def slow_attention(q, k, v, heads):
    parts = zip(*(part.flatten(2).chunk(heads, 1) for part in (q, k, v)), strict=True)
    return torch.cat([v @ (q.mT @ k / math.sqrt(q.shape[1])).softmax(-1).mT for q, k, v in parts], 1).view_as(q)


def slow_local_global(layer, x, heads, window, cell):
    def resized(part):
        return F.interpolate(part, x.shape[2:], mode="bilinear")

    parts, weights = [x, *(x + resized(scale(x)) for scale in layer.scales)], layer.scale_weights(x).softmax(1)
    x = sum(weights[:, [index]] * part for index, part in enumerate(parts)) + resized(layer.positions)
    total = 0
    for name, alpha, branches in zip(layer.sides, layer.alpha, layer.branches, strict=True):
        for branch in branches:
            q, k, v = (projection(branch.filter(x)) for projection in (branch.query, branch.key, branch.value))
            if name == "global":
                attended = slow_attention(q, *(F.avg_pool2d(part, cell, ceil_mode=True) for part in (k, v)), heads)
            else:
                attended = torch.zeros_like(x)
                for top, left in itertools.product(*map(range, (0, 0), x.shape[2:], window)):
                    tile = ..., slice(top, top + window[0]), slice(left, left + window[1])
                    attended[tile] = slow_attention(q[tile], k[tile], v[tile], heads)
            total = total + alpha * (attended + x) / len(branches)
    return layer.output(total)


@pytest.mark.parametrize("switches", [{}, {"local_kernels": ()}, {"global_kernel": None, "local_kernels": [5]}])
@pytest.mark.parametrize(
    ("size", "window", "cell"),
    [((7, 7), (7, 7), 1), ((1, 3), (1, 3), 1), ((11, 8), (6, 4), 1), ((29, 15), (6, 5), (3, 2))],
)
def test_local_global_follows_its_equations(switches, size, window, cell, monkeypatch):
    monkeypatch.setattr(local_global, "BAND", 200)
    layer, x = randomized(LocalGlobalAttention(8, 2, **switches)), noise(2, 8, *size)
    expected = slow_local_global(layer, x, 2, window, cell)
    assert_close(layer(x), expected, **CLOSE)
    with torch.no_grad():  # the fused kernel
        assert_close(layer(x), expected, **CLOSE)
        assert {side: tuple(m.shape) for side, m in layer.received(x).items()} == dict.fromkeys(layer.sides, (2, *size))


def test_queries_and_keys_get_gradients():
    """In the authors' code the attention map cancels out."""
    layer = LocalGlobalAttention(8, 2)
    layer(noise(2, 8, 9, 9)).square().sum().backward()
    gradients = {name: weight.grad for name, weight in layer.named_parameters()}
    assert sum(name.endswith(("query.weight", "key.weight")) for name in gradients) == 8
    assert [name for name, grad in gradients.items() if grad.abs().max() < 1e-4 and "key.bias" not in name] == []


@pytest.mark.parametrize("stride", [2, 4])
def test_bfloat16_gradients_are_right_on_maps_narrower_than_the_stride(stride):
    layer = Depthwise(32, 3, stride)
    for size in itertools.product((1, 2, 3, 5, 9), range(1, 6)):
        x = noise(4, 32, *size).contiguous(memory_format=torch.channels_last)
        (expected,) = torch.autograd.grad(torch.nn.Conv2d.forward(layer, x).square().sum(), layer.weight)
        with torch.autocast("cpu"):
            (actual,) = torch.autograd.grad(layer(x).float().square().sum(), layer.weight)
        assert (actual - expected).norm() < 0.03 * expected.norm(), size


def test_alpha_starts_at_a_half_and_can_be_fixed():
    fixed = LocalGlobalAttention(8, learn_alpha=False)
    assert fixed.alphas() == LocalGlobalAttention(8).alphas() == {"local": 0.5, "global": 0.5}
    assert "alpha" not in dict(fixed.named_parameters()) and "alpha" in fixed.state_dict()


def test_local_global_work_and_memory_are_linear_in_the_pixels():
    layer, inputs = LocalGlobalAttention(8, 2), [noise(1, 8, side, side) for side in (40, 80, 160)]
    with torch.no_grad():
        peaks = [peak_bytes(lambda x=x: layer(x), torch.device("cpu")) for x in inputs]
    for costs in peaks, [gmacs_of(layer, x) for x in inputs]:
        assert all(1 < after / before < 4.5 for before, after in itertools.pairwise(costs))


def test_reuse_never_holds_the_whole_map():
    layer, x = ReuseAttention(8, 4).eval(), noise(1, 8192, 8)
    with torch.no_grad():
        assert 4 * 1024 * 8192 <= peak_bytes(lambda: layer(x), torch.device("cpu")) < 4 * 8192**2 / 4


def test_the_formula_gives_the_published_traffic():
    """32 layers of width 4,096 with 32 heads, at 4,096 tokens, in half precision."""
    assert [round(32 * 2 * attention_traffic(4096, 4096, 4096, maps) / 1e9, 2) for maps in (32, 1)] == [141.73, 8.59]


def test_the_plain_baseline_is_torchs_own():
    ours, theirs, x = (
        randomized(MultiHeadAttention(12, 3)),
        torch.nn.MultiheadAttention(12, 3, batch_first=True),
        noise(2, 6, 12),
    )
    theirs.in_proj_weight, theirs.in_proj_bias, theirs.out_proj = ours.qkv.weight, ours.qkv.bias, ours.output
    assert_close(ours(x), theirs(x, x, x)[0], **CLOSE)
    assert_close(ours(x.mT.unflatten(2, (2, 3))).flatten(2).mT, ours(x))


def test_shuffle_attention_follows_its_equations():
    layer, x, groups = randomized(ShuffleAttention(12, 2)), noise(2, 12, 4, 5), []
    for first, second in (group.chunk(2, 1) for group in x.chunk(2, 1)):
        groups += [
            first * (layer.gains[0] * first.mean((2, 3), keepdim=True) + layer.shifts[0]).sigmoid(),
            second * (layer.gains[1] * F.group_norm(second, 3) + layer.shifts[1]).sigmoid(),
        ]
    assert_close(layer(x), F.channel_shuffle(torch.cat(groups, 1), 2), **CLOSE)


def test_new_layers_start_by_adding_nothing():
    x = noise(2, 8, 5, 6)
    assert torch.equal(FadeIn(LocalGlobalAttention(8), 8)(x), x)
    assert not ReuseAttention(8, 4)(x).any() and not ReuseAttention(8, 4, causal=True)(noise(2, 5, 8)).any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("kind", [ReuseAttention, LocalGlobalAttention])
def test_layers_run_in_half_precision(kind, gradients, device):
    layer, x = randomized(kind(32, 4)), noise(2, 32, 19, 23)
    expected = layer(x)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(gradients):
        actual = layer.to(device)(x.to(device))
    assert (actual.cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ReuseAttention(30, 4), "30 channels do not divide into 4 heads"),
        (lambda: LocalGlobalAttention(30, 4), "30 channels do not divide into 4 heads"),
        (lambda: ReuseAttention(8, 0), "0 heads"),
        (lambda: LocalGlobalAttention(8, local_kernels=(), global_kernel=None), "needs a branch"),
        (lambda: LocalGlobalAttention(8, local_kernels=[4]), "odd kernels"),
        (lambda: ReuseAttention(8, 4, causal=True)(noise(1, 8, 3, 3)), "takes sequences"),
        (lambda: ReuseAttention(8, 4)(noise(1, 8, 5)), r"\(batch, tokens, 8\)"),
        (lambda: LocalGlobalAttention(8)(noise(1, 5, 5, 8)), r"\(batch, 8, height, width\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tersa.TersaError, match=message):
        mistake()


def test_bench_compares_layers_over_lengths(cli):
    result = tersa.bench(["mha", "reuse", "local-global", "se"], lengths="64, 16x16", width=16, heads=4, rounds=1)
    rows = {(row["length"], row["layer"]): row for row in result["layers"]}
    assert len(rows) == 8 and rows["64", "mha"]["speedup"]["value"] == 1 and rows["64", "mha"]["growth"] is None
    assert rows["64", "mha"]["gmacs"] == pytest.approx((4 * 64 * 16**2 + 2 * 64**2 * 16) / 1e9)
    assert rows["16x16", "reuse"]["traffic_mb"] == pytest.approx(4 * (4 * 256 * 16 + 4 * 256**2) / 1e6)
    assert rows["16x16", "reuse"]["peak_mb"] > 4 * 256**2 / 1e6 and rows["64", "se"]["traffic_mb"] is None
    assert "Traffic MB" in cli("bench", "reuse", "--lengths=1k", "--width=8", "--rounds=1")[1]
    for arguments, message in {
        "reuse --lengths=1.5k": "not a length",
        "reuse --lengths=999999999k": "GB are free",
        "reuse --width=30 --heads=4": "do not divide",
        "reuse uniform_t": "only models, or only layers",
    }.items():
        code, _, error = cli("bench", *arguments.split())
        assert code == 2 and message in error
