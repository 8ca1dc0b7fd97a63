"""CLCA against a slow reference that follows one image, with a list of tagged tokens."""

import pytest
import torch
from helpers import pixels, tiny_vit
from torch.nn.functional import gelu
from torch.testing import assert_close

import tersa
from tersa.models.layers import _masked_attention
from tersa.nn.multi_head import attend
from tersa.nn.reducers import REDUCERS
from tersa.report.pictures import token_groups


def slow_block(block, tokens, keep):
    """Tokens are (kind, vector). Top-k runs between the attention and the MLP, on the patches alone."""
    x = torch.stack([vector for _, vector in tokens])
    attention, normed = block.attention, block.norm1(x)
    q, k, v = (layer(normed).view(len(x), 2, 16) for layer in (attention.query, attention.key, attention.value))
    maps = [(q[:, head] @ k[:, head].T / 4).softmax(-1) for head in range(2)]
    x = x + attention.out(torch.cat([maps[head] @ v[:, head] for head in range(2)], -1))
    patches = [i for i, (kind, _) in enumerate(tokens) if kind == "patch"]
    gone = sorted(patches, key=lambda i: -maps[0][0, i] - maps[1][0, i])[keep:]
    return [(kind, x[i] + block.mlp(block.norm2(x[i]))) for i, (kind, _) in enumerate(tokens) if i not in gone]


def slow_head(head, stacked):
    def normalized(norm, x, channel):
        deviation = (norm.running_var[channel] + norm.eps).sqrt()
        return (x - norm.running_mean[channel]) / deviation * norm.weight[channel] + norm.bias[channel]

    features = []
    for out in range(2 * stacked.shape[1]):
        filtered = head.depthwise.weight[out, 0] @ normalized(head.norm1, stacked[:, out // 2], out // 2)
        features.append(gelu(normalized(head.norm2, filtered, out)))
    return head.pointwise(torch.stack(features))


def slow_clca(vit, image, register_token=True, cached=("mean", "register"), late_fill=False, head=True):
    patches = vit.embed(vit.patches(image[None])[0]) + vit.positions[0]
    tokens = [("class", vit.prefix[0, 0]), *(("patch", patch) for patch in patches)]
    tokens += [("register", vit.register[0, 0])] if register_token else []
    cache, stacked, lengths = [], [], []
    for number, (block, keep) in enumerate(zip(vit.blocks, [*vit.spec.reduction.schedule, 64], strict=True), 1):
        lengths.append(len(tokens))
        tokens = slow_block(block, tokens, keep)
        if number in (4, 7, 10, 12):
            stacked.append(tokens[0][1])
        kinds = [{"mean": "patch"}.get(name, name) for name in cached]
        pair = [("cached", torch.stack([vector for its, vector in tokens if its == kind]).mean(0)) for kind in kinds]
        if number in (4, 7, 10, 11) and cache:
            tokens, cache = tokens + (pair * (len(cache) // len(pair)) if late_fill else cache), []
        cache += pair
    return slow_head(vit.aggregation, torch.stack(stacked)) if head else vit.head(vit.norm(tokens[0][1])), lengths


SCHEDULE = (64, 64, 64, 32, 32, 32, 16, 16, 16, 8, 8)


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"head": False},
        {"cached": (), "register_token": False},
        {"cached": ()},
        {"cached": ("mean",), "register_token": False},
        {"cached": ("register",)},
        {"late_fill": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_matches_its_reference(switches):
    vit = tiny_vit("topk", SCHEDULE, depth=12, clca=switches)
    expected = torch.stack([slow_clca(vit, image, **switches)[0] for image in pixels()])
    assert_close(vit(pixels()), expected, atol=1e-4, rtol=1e-4)


def test_the_cache_gives_six_six_six_and_two_tokens():
    vit = tiny_vit("topk", SCHEDULE, depth=12, clca={})
    lengths = [66] * 4 + [34 + 6] * 3 + [18 + 12] * 3 + [10 + 18, 10 + 20]
    assert slow_clca(vit, pixels()[0])[1] == lengths
    assert [vit.advance(vit.start(pixels()), stop=stop).x.shape[1] for stop in range(12)] == lengths
    assert set(token_groups(vit, pixels(1).numpy())[10][0]) == {-1, *range(8)}


@pytest.mark.parametrize("reducer", REDUCERS)
@pytest.mark.parametrize(
    "form", [{}, {"pooling": "attention", "prefix": 0, "class_token": False}], ids=["class", "none"]
)
def test_every_weight_learns_under_mixed_precision(reducer, form):
    torch.manual_seed(0)
    vit = tersa.reduce_tokens(tiny_vit(depth=8, **form), reducer, 0.5, clca=True).train()
    with torch.autocast("cpu", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(vit(pixels(4)), torch.arange(4))
    loss.backward()
    for name, weight in vit.named_parameters():
        assert not weight.numel() or (weight.grad.isfinite().all() and (weight.grad.any() or "bias" in name)), name


@pytest.mark.parametrize(("depth", "stages"), [(1, ()), (2, (1,)), (3, (1, 2)), (6, (2, 4, 5)), (24, (7, 13, 19))])
def test_any_depth(depth, stages):
    vit = tersa.reduce_tokens(tiny_vit(depth=depth), "evit", 0.5, clca=True)
    assert vit.spec.clca.stages == stages
    assert vit(pixels()).shape == (2, 5)


def test_another_image_size_keeps_the_layout_of_the_positions():
    vit = tiny_vit()
    vit.positions.data = torch.arange(8.0).repeat_interleave(8)[None, :, None].expand(-1, -1, 32)  # the row
    large = tersa.reduce_tokens(vit, "evit", 0.1, clca=True, image_size=64)
    rows = large.patch_positions()[0, :, 0].view(16, 16).detach()
    assert_close(rows[4:12], (torch.arange(4, 12.0)[:, None] / 2 - 0.25).expand(-1, 16))
    assert large.spec.reduction.schedule == (256, 26, 3) and large(pixels(size=64)).shape == (2, 5)
    assert 0 < (large.register - large.prefix).abs().max() < 0.1
    with pytest.raises(tersa.TersaError, match="multiple of this model's patch size, 4"):
        tersa.reduce_tokens(vit, image_size=30)


def test_masked_attention_equals_attention_over_what_is_left():
    q, k, v = torch.randn(3, 1, 2, 6, 4)
    mask, left = torch.tensor([[1.0, 0, 1, 1, 0, 1]], requires_grad=True), [0, 2, 3, 5]
    masked = _masked_attention(q, k, v, mask)
    assert_close(masked[:, :, left], attend(q[:, :, left], k[:, :, left], v[:, :, left], None))
    masked[:, :, 0].sum().backward()
    assert mask.grad[0, 1] != 0  # a masked token can earn its way back


def test_training_and_inference_attend_alike():
    vit = tiny_vit("ward", (50, 40, 30))
    with torch.no_grad():
        fused = vit(pixels())
    assert_close(vit(pixels()), fused)
