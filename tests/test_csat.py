"""Compressed-sensing attention, against slow references written from its equations."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from helpers import needs_cuda, randomized
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tersa
from tersa.jobs.study.attention_error import basis_pursuit
from tersa.measure.operations import gmacs_of
from tersa.nn import CompressedSensingAttention
from tersa.nn.csat import PHIS
from tersa.nn.csat.decoders import Ista, Lista
from tersa.nn.csat.phi import Moments, Sizes
from tersa.nn.performer import Performer, Sums

RANDOM = ["gaussian", "rademacher", "hadamard"]


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def layer(measurements=4, causal=False, **options):
    torch.manual_seed(0)
    return CompressedSensingAttention(12, 3, measurements, causal, **options).double()


def soft(x, threshold):
    return x.sign() * (x.abs() - threshold).clamp_min(0)


def reference(own, x, context=None):
    """One sequence, one head and one query at a time."""
    source, count, rows = x if context is None else context, own.layout.rows, []
    queries, keys, values = (y.view(-1, 3, 4) for y in (own.query(x), own.key(source), own.value(source)))
    for position in range(len(x)):
        seen, mixed, heads = len(source), len(source), []
        if own.causal:
            seen, over = position + 1, position - own.layout.budget
            mixed = 0 if over < 0 else count + own.layout.block * (over // own.layout.block + 1)
        for head in range(3):
            k, v = keys[mixed:seen, head], values[mixed:seen, head]
            if mixed:
                phi = own.phi.columns(count, 0, mixed, x) / mixed**0.5
                k, v = torch.cat([phi[0] @ keys[:mixed, head], k]), torch.cat([phi[-1] @ values[:mixed, head], v])
            z, decoder = (k @ queries[position, head] / 2).softmax(0) @ v, own.decoder
            alpha = torch.zeros(8, dtype=x.dtype)
            for threshold in decoder.thresholds:
                alpha = soft(decoder.feedback.T @ alpha + decoder.encoder.T @ z, threshold[0].clamp_min(0))
            heads.append(decoder.dictionary @ alpha)
        rows.append(own.output(torch.cat(heads)))
    return torch.stack(rows)


@pytest.mark.parametrize("phi", RANDOM)
@pytest.mark.parametrize("form", ["self", "cross", "causal"])
def test_the_layer_follows_its_equations(phi, form):
    own = randomized(layer(causal=form == "causal", phi=phi, tied=False, learned=True, recent=3, learned_length=9))
    x, context = noise(2, 23, 12), noise(2, 17, 12, seed=1) if form == "cross" else None
    expected = torch.stack([reference(own, x[n], context[n] if form == "cross" else None) for n in range(2)])
    assert_close(own(x, context), expected)


def test_long_input_without_gradients_gives_the_same():
    own, x = layer(), noise(1, 1100, 12)
    with torch.no_grad():
        lean = own(x)
    assert_close(lean, own(x))


@pytest.mark.parametrize("phi", PHIS)
@given(cut=st.integers(1, 39))
def test_a_later_token_changes_no_earlier_output(phi, cut):
    own, x = layer(causal=True, phi=phi, recent=5), noise(1, 40, 12)
    changed = torch.cat([x[:, :cut], noise(1, 40 - cut, 12, seed=1)], 1)
    assert_close(own(changed)[:, :cut], own(x)[:, :cut])
    assert not torch.allclose(own(changed)[:, cut:], own(x)[:, cut:])


@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize("causal", [False, True])
def test_padding_changes_nothing(phi, causal):
    own, x, mask = layer(causal=causal, phi=phi), noise(5, 30, 12), torch.ones(5, 30, dtype=torch.long)
    mask[0, :7] = mask[1, 21:] = mask[2, ::3] = mask[3] = 0
    output = own(x, mask=mask)
    assert output.isfinite().all()
    for row in 0, 1, 2, 4:
        real = mask[row].bool()
        assert_close(output[row, real], own(x[None, row, real])[0])


@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize("causal", [False, True])
def test_every_weight_learns_under_autocast(phi, causal):
    own = layer(causal=causal, phi=phi, learned=True).float()
    with torch.autocast("cpu"):
        output = own(noise(2, 40, 12).float())
    output.float().square().sum().backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in own.parameters())


@pytest.mark.parametrize("phi", RANDOM)
def test_a_random_phi_is_white_and_fixed_by_its_seed(phi):
    def drawn(start, stop, seed=0):
        return PHIS[phi](Sizes(1, 1, 32, tied=False, seed=seed)).columns(32, start, stop, noise(1)).flatten(0, 1)

    whole = drawn(0, 8192)
    assert (whole @ whole.T / 8192 - torch.eye(64)).abs().max() < 0.05
    assert abs(whole.pow(4).mean() - (3 if phi == "gaussian" else 1)) < 0.05
    assert_close(drawn(100, 130), whole[:, 100:130])
    assert (drawn(0, 8192, seed=1) @ whole.T / 8192).abs().max() < 0.05


def test_hadamard_rows_are_sylvesters_up_to_the_columns_signs():
    rows = PHIS["hadamard"](Sizes(1, 1, 6)).columns(6, 0, 64, noise(1))[0]
    matches = (rows * rows[0]) @ torch.tensor(scipy.linalg.hadamard(64)).double()
    assert (matches.amax(1) == 64).all() and len(set(matches.argmax(1).tolist())) == 6


def test_segments_are_means_of_neighbours_with_log_size():
    keys, phi, rows = noise(1, 2, 50, 4), PHIS["segments"](Sizes(2, 4, 6)), None
    for start, stop in (0, 20), (20, 27), (27, 50):
        rows = phi(rows, keys[:, :, start:stop], 2 * keys[:, :, start:stop], 6, None)
        means = torch.stack([part.mean(2) for part in keys[:, :, :stop].split(rows.lengths, 2)], 2)
        assert_close((rows.keys, rows.values), (means, 2 * means))
        assert_close(rows.bias.exp(), torch.tensor(rows.lengths).double().expand(1, 2, 6))
        assert max(rows.lengths) <= 2 * stop / 6


@pytest.mark.parametrize("name", RANDOM)
def test_a_draw_does_not_depend_on_the_one_before(name):
    used, like = PHIS[name](Sizes(1, 4, 8)), torch.empty(0)
    for span in (8, 0, 50), (8, 0, 20), (8, 30, 40), (8, 40, 60), (8, 10, 45), (4, 10, 20):
        assert torch.equal(used.columns(*span, like), PHIS[name](Sizes(1, 4, 8)).columns(*span, like))


def test_clusters_of_equal_keys_lose_nothing():
    keys = noise(1, 2, 8, 4)[:, :, torch.randint(8, (90,), generator=torch.Generator().manual_seed(0))]
    queries, values = noise(1, 2, 5, 4, seed=1), noise(1, 2, 90, 4, seed=2)
    rows = PHIS["clusters"](Sizes(2, 4, 8))(None, keys, values, 8, None)
    assert_close(
        (queries @ rows.keys.mT + rows.bias[:, :, None]).softmax(3) @ rows.values,
        (queries @ keys.mT).softmax(3) @ values,
    )


def test_clusters_are_exact_for_the_mean_query():
    queries, keys, values = (noise(1, 2, 60, 4, seed=seed) + 1 for seed in range(3))
    rows, mean = (
        PHIS["clusters"](Sizes(2, 4, 8))(None, keys, values, 8, Moments().add(queries, 2)),
        queries.mean(2, True),
    )
    actual = (mean @ rows.keys.mT / 2 + rows.bias[:, :, None]).softmax(3) @ rows.values
    assert_close(actual, (mean @ keys.mT / 2).softmax(3) @ values)


def test_clusters_spare_the_keys_that_the_queries_heed():
    """Two pairs are equally far apart, and one must merge."""
    keys = torch.tensor([[3.0, 1], [3, -1], [-3, 1], [-3, -1]])[None, None]
    for side in 1, -1:
        queries = noise(1, 1, 200, 2).float() + torch.tensor([4.0 * side, 0])
        rows = PHIS["clusters"](Sizes(1, 2, 3))(None, keys, keys, 3, Moments().add(queries, 1))
        assert (side * rows.keys[0, 0, :, 0] > 0).sum() == 2


def test_moments_fade_the_same_in_any_pieces():
    queries, moments = noise(1, 4, 30, 4), Moments(0.9)
    for piece in queries.split([7, 1, 22], 2):
        moments.add(piece, 2)
    shared, weights = queries[0, 2:].flatten(0, 1).numpy() / 2, np.tile(0.9 ** np.arange(30)[::-1], 2)
    mean, covariance = moments.mean_and_covariance()
    np.testing.assert_allclose(mean[0, 1], np.average(shared, 0, weights))
    np.testing.assert_allclose(covariance[0, 1], np.cov(shared.T, aweights=weights, bias=True))


@torch.no_grad()
def test_ista_reaches_the_reference_solvers():
    ista, truth = Ista(24, 20_000, 1e-3).double(), np.zeros(48)
    ista.sensing += 0.05 * noise(24, 24)
    truth[[3, 17, 40]] = 1.5, -1, 0.7
    sensed = (ista.sensing @ ista.dictionary).numpy()
    z = sensed @ truth

    def lasso(parts):
        residual = sensed @ (parts[:48] - parts[48:]) - z
        gradient = sensed.T @ residual
        return residual @ residual / 2 + 1e-3 * parts.sum(), np.concatenate([gradient, -gradient]) + 1e-3

    parts = scipy.optimize.minimize(lasso, np.zeros(96), jac=True, bounds=[(0, None)] * 96, tol=1e-15).x
    output, alpha = ista(torch.tensor(z)[None])
    np.testing.assert_allclose(alpha[0], parts[:48] - parts[48:], atol=1e-6)
    np.testing.assert_allclose(basis_pursuit(sensed, z), truth, atol=1e-7)
    np.testing.assert_allclose(alpha[0], truth, atol=5e-3)
    assert_close(output, alpha @ ista.dictionary.T)


@pytest.mark.parametrize("heads", [None, 2])
def test_lista_starts_as_ista_and_with_no_sparsity_as_the_identity(heads):
    z = noise(3, 2, 5, 8).float()
    assert_close(Lista(8, 5, 0.3, heads)(z), Ista(8, 5, 0.3, heads)(z))
    assert_close(Lista(8, 5, 0, heads)(z)[0], z)


def test_the_coefficients_are_sparse_and_make_the_output():
    own, x = layer(sparsity=0.1), noise(2, 9, 12)
    output, alpha = own(x, return_coefficients=True)
    assert alpha.shape == (2, 3, 9, 8) and 0 < (alpha == 0).double().mean() < 1
    assert_close(output, own.output((alpha @ own.decoder.dictionary.T).transpose(1, 2).flatten(2)))


@pytest.mark.parametrize(("phi", "causal"), [("gaussian", False), ("clusters", False), ("gaussian", True)])
def test_work_is_linear_in_the_length(phi, causal):
    short, long = (gmacs_of(layer(16, causal, phi=phi), noise(1, length, 12)) for length in (256, 1024))
    assert 3.5 < long / short < 4.4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer(0), "at least 1"),
        (lambda: layer(phi="fourier"), "gaussian, rademacher"),
        (lambda: layer(decoder="omp"), "lista, ista"),
        (lambda: layer(steps=0), "steps"),
        (lambda: layer(phi="clusters", tied=False), "same tokens"),
        (lambda: layer()(noise(2, 0, 12)), "a token or more"),
        (lambda: layer()(noise(2, 5, 8)), r"\(batch, tokens, 12\)"),
        (lambda: layer()(noise(2, 5, 12), mask=torch.ones(2, 4)), "mask needs"),
        (lambda: layer(causal=True)(noise(2, 5, 12), noise(2, 5, 12)), "no context"),
        (lambda: layer(decoder=None)(noise(2, 5, 12), return_coefficients=True), "no coefficients"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tersa.TersaError, match=message):
        call()


@pytest.mark.parametrize("causal", [False, True])
def test_performer_approaches_softmax(causal):
    torch.manual_seed(0)
    queries, keys, values = 0.5 * noise(1, 2, 100, 4), 0.5 * noise(1, 2, 100, 4, seed=1), noise(1, 2, 100, 4, seed=2)
    exact = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal)
    few, many = ((Performer(4, n)(queries, keys, values, Sums() if causal else None) - exact).norm() for n in (8, 8192))
    assert many < 0.05 * exact.norm() < few


@needs_cuda
@pytest.mark.parametrize("phi", PHIS)
@pytest.mark.parametrize("causal", [False, True])
def test_cuda_agrees(phi, causal):
    own, x = layer(causal=causal, phi=phi), noise(2, 40, 12)
    expected = own(x)
    assert_close(own.cuda()(x.cuda()).cpu(), expected, atol=1e-5, rtol=1e-5)
