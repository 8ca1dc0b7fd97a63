"""Rotary positions, relative position bias and restored tokens, once patches have merged or been dropped."""

import numpy as np
import pytest
import torch
from helpers import file_of, pixels, tiny_vit
from torch.testing import assert_close

from tersa.graph.from_vit import export, vit_graph
from tersa.graph.session import Session
from tersa.models.positions import coordinates, merged_rotations, pair_offsets, rotated
from tersa.report.pictures import token_groups

SCHEDULE = 50, 50, 30
MODERN = {"norm": "rms", "patch_norm": True, "qk_norm": True, "attention_norm": True, "mlp_norm": True}
TOKENS = {"pooling": "tokens", "outputs": None}


def placed_vit(*arguments, **switches):
    vit = tiny_vit(*arguments, **switches)
    if vit.rotary is not None:
        vit.rotary.copy_(torch.randn(vit.rotary.shape, generator=torch.Generator().manual_seed(0)))
    return vit


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_merged_token_gets_the_mean_of_its_patches_rotations(interleaved):
    random, places = torch.Generator().manual_seed(0), coordinates((2, 3))
    rotary, key = torch.randn(3, 4, generator=random), torch.randn(8, generator=random)
    pairs = [[2 * i, 2 * i + 1] if interleaved else [i, i + 4] for i in range(4)]

    def turned(row, column):
        result = torch.zeros(8)
        for pair, angle in zip(pairs, rotary[0] + row * rotary[1] + column * rotary[2], strict=True):
            result[pair] = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]]) @ key[pair]
        return result

    rotation = merged_rotations(rotary, places, torch.tensor([[1, 0, -1, 1, 1, -1]]), 2)
    expected = torch.stack([turned(0, 1), (turned(0, 0) + turned(1, 0) + turned(1, 1)) / 3])
    assert_close(rotated(key.expand(1, 2, 1, 8), rotation, interleaved)[0, :, 0], expected)


def test_offsets_on_a_grid_that_is_not_square_are_beits():
    from timm.models.beit import gen_relative_position_index

    assert_close(pair_offsets((2, 3), coordinates((2, 3))[None].long(), 1)[0], gen_relative_position_index((2, 3)))


@pytest.mark.parametrize("reducer", ["peaks", "topk"])
def test_each_patch_gets_the_token_that_holds_it(reducer):
    vit, x = tiny_vit(reducer, SCHEDULE, **TOKENS), pixels(1)
    left, holders = vit.norm(vit.advance(vit.start(x)).x)[0], token_groups(vit, x.numpy())[3][0]
    expected = [left[0], *(left[1 + holder] if holder >= 0 else torch.zeros(32) for holder in holders)]
    assert_close(vit(x)[0], torch.stack(expected))


@pytest.mark.parametrize(
    ("reducer", "switches"),
    [
        ("peaks", MODERN | {"rotary": "halves"}),
        ("topk", {"rotary": "interleaved", "clca": {}}),
        ("peaks", {"relative_bias": True}),
        ("topk", TOKENS | {"relative_bias": True}),
        ("peaks", TOKENS | {"rotary": "halves"}),
        (None, {"pooling": "attention", "pool_mlp": False, "pool_heads": 4, "projection": 7, "cosine_head": True}),
    ],
)
def test_the_export_follows_pytorch(reducer, switches):
    vit, x = placed_vit(reducer, SCHEDULE if reducer else (), **switches), pixels(3)
    for file in export(vit), file_of(vit_graph(vit), vit.spec, "portable"):
        np.testing.assert_allclose(Session(file)(x.numpy()), vit(x).detach(), atol=2e-4)


@pytest.mark.parametrize("switches", [{"rotary": "halves"}, {"relative_bias": True}])
def test_a_reducer_that_learns_trains_with_them(switches):
    vit = placed_vit("dynamicvit", SCHEDULE, **switches).train()
    vit(pixels()).sum().backward()
    assert vit.blocks[0].reducer.decide[0].weight.grad.abs().sum() > 0
