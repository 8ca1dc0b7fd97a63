import pytest
import torch
from helpers import pixels, tiny_vit
from torch.testing import assert_close

import tersa
from tersa.measure.operations import count_gmacs
from tersa.models.layers import QUERY_STRIDE
from tersa.report.pictures import token_groups


@pytest.mark.parametrize("pooling", ["class", "two_tokens"])
def test_the_last_block_shortcut_is_exact_and_saves_work(pooling):
    short, whole = (tiny_vit("ward", (50, 40, 30), shortcut, pooling=pooling, prefix=2) for shortcut in (True, False))
    assert_close(short(pixels()), whole(pixels()))
    assert count_gmacs(short.spec) < 0.95 * count_gmacs(whole.spec)


@pytest.mark.parametrize("reducer", ["tome", "ward", "peaks"])
@pytest.mark.parametrize("pooling", ["class", "mean", "class_and_mean", "attention"])
def test_merging_identical_tokens_changes_nothing(reducer, pooling):
    """It holds only if sizes weight both the attention and the pooling."""
    whole, merged = tiny_vit(pooling=pooling), tiny_vit(reducer, (50, 42, 34), pooling=pooling)
    image = torch.cat([pixels(2, 4).repeat(1, 1, 2, 8), pixels(2, 4, seed=1).repeat(1, 1, 6, 8)], 2)
    for model in whole, merged:
        model.positions.data.zero_()
    assert_close(merged(image), whole(image), atol=1e-4, rtol=1e-4)


def test_the_sampled_map_is_rows_of_the_attention_map():
    attention = tiny_vit().blocks[0].attention
    queries, keys, sizes = torch.randn(1, 20, 32), torch.randn(1, 20, 32), torch.rand(1, 20) + 1
    weights = [(queries[0, :, h : h + 16] @ keys[0, :, h : h + 16].T / 4).exp() * sizes for h in (0, 16)]
    expected = sum(w / w.sum(1, keepdim=True) for w in weights) / 2
    assert_close(attention.sampled_map(queries, keys, sizes)[0], expected[::QUERY_STRIDE])


def test_operations_follow_the_formula():
    n, d = 65, 32
    block = 4 * n * d * d + 2 * n * n * d + 2 * n * d * 64
    assert count_gmacs(tiny_vit(shortcut=False).spec) * 1e9 == pytest.approx(64 * 48 * d + 4 * block + d * 5)


@pytest.mark.parametrize(
    ("reducer", "keep_rate", "schedule"),
    [
        ("topk", 0.5, (64, 64, 64, 32, 32, 32, 16, 16, 16, 8, 8)),
        ("tome", 0.25, (64, 64, 64, 32, 16, 16, 8, 4, 4, 2, 1)),
        ("ward", 1.0, (64,) * 11),
    ],
)
def test_a_keep_rate_applies_at_blocks_4_7_and_10(reducer, keep_rate, schedule):
    model = tersa.reduce_tokens(tiny_vit(depth=12), reducer, keep_rate=keep_rate)
    assert model.spec.reduction.schedule == schedule
    assert model(pixels()).shape == (2, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_rate": 0}, "keep_rate must be"),
        ({"keep_rate": float("nan")}, "keep_rate must be"),
        ({"reducer": "tom"}, "ward, tome"),
        ({"schedule": [60, 50]}, "3 token counts"),
        ({"schedule": [60, 20, 20]}, "30 to 60"),
        ({"schedule": [50, 60, 60]}, "not 60"),
        ({"schedule": [50, 0.5, 0]}, "whole numbers"),
    ],
)
def test_bad_reductions_are_refused(options, message):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.reduce_tokens(tiny_vit(), **options)


def test_reducing_draws_none_of_the_callers_random_numbers():
    vit, before = tiny_vit(), torch.get_rng_state()
    tersa.reduce_tokens(vit, "sit", clca=True)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_wrong_image_size_is_refused():
    with pytest.raises(tersa.TersaError, match=r"\(batch, 3, 32, 32\)"):
        tiny_vit()(pixels(size=64))


@pytest.mark.parametrize(("reducer", "dropped"), [("ward", 0), ("topk", 44)])
def test_every_patch_is_traced_to_its_token(reducer, dropped):
    stages = token_groups(tiny_vit(reducer, (64, 40, 20)), pixels(1).numpy())
    assert list(stages) == [2, 3]
    assert set(stages[3][0]) - {-1} == set(range(20))
    assert (stages[3] < 0).sum() == dropped
