"""The public layers inside a user's model, under autocast and torch.compile."""

import copy

import pytest
import torch
from helpers import pixels, randomized, tiny_vit
from torch.testing import assert_close

import tersa

CSAT = tersa.nn.CompressedSensingAttention
LAYERS = {
    "reuse map": (lambda: tersa.nn.ReuseAttention(16, 4), (2, 16, 5, 6)),
    "reuse causal": (lambda: tersa.nn.ReuseAttention(16, 4, causal=True), (2, 30, 16)),
    "local-global": (lambda: tersa.nn.FadeIn(tersa.nn.LocalGlobalAttention(16, 4), 16), (2, 16, 9, 8)),
    "csat": (lambda: CSAT(16, 4, measurements=8), (2, 30, 16)),
    "csat causal": (lambda: CSAT(16, 4, measurements=8, causal=True), (2, 30, 16)),
}
# All of the compiler but its last step, the C++, which takes a minute for each.
BACKEND = "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_compiles_whole_and_trains_under_autocast(name):
    make, shape = LAYERS[name]
    plain, x = randomized(make()).train(), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, backend=BACKEND, fullgraph=True)
    for model in plain, compiled:
        with torch.autocast("cpu"):
            y = model(x)
        y.float().square().mean().backward()
    expected, actual = (torch.cat([w.grad.flatten() for w in model.parameters()]) for model in (plain, twin))
    assert (actual - expected).norm() < 0.05 * expected.norm()
    with torch.no_grad():
        assert_close(compiled.eval()(x), twin(x), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_reduced_vit_compiles_whole():
    vit = tiny_vit("peaks", (64, 20, 20))
    assert_close(torch.compile(vit, backend=BACKEND, fullgraph=True)(pixels()), vit(pixels()))
