from itertools import cycle

import numpy as np
import onnx
import pytest
import torch
from helpers import file_of, in_int8, needs_cuda, pixels, tiny_vit
from torch.testing import assert_close

from tersa.deploy.modules import RuntimeModule
from tersa.graph.from_vit import export, vit_graph
from tersa.graph.session import Session
from tersa.graph.writer import Writer
from tersa.nn.reducers import REDUCERS
from tersa.targets.cuda.runtime import TorchRuntime

FORMS = [
    {"pooling": "two_tokens", "prefix": 2, "activation": "relu"},
    {"pooling": "mean", "final_norm": "after_pooling", "input_norm": True, "activation": "quick_gelu"},
    {"pooling": "class_and_mean", "prefix": 2, "gated_mlp": True, "activation": "silu"},
    {"pooling": "attention", "prefix": 0, "class_token": False, "outputs": None, "activation": "gelu_tanh"},
    {"pooling": "mean", "pool_prefix": True, "final_norm": "none", "patch_size": (5, 3)},
]


def assert_exports(vit, plain=True):
    """With the newest operators, and with the plain ones."""
    for model in [export(vit), file_of(vit_graph(vit), vit.spec, "portable")] if plain else [export(vit)]:
        onnx.checker.check_model(model)
        exported = RuntimeModule(vit.spec, Session(model))
        for batch in 1, 3:
            assert_close(exported(pixels(batch)), vit(pixels(batch)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reducer", [name for name, reducer in REDUCERS.items() if reducer.any_length])
@pytest.mark.parametrize("schedule", [(63, 63, 33, 17, 9, 8, 8), (32, 16, 8, 4, 2, 1, 1)])
def test_one_trace_serves_every_length(reducer, schedule):
    assert_exports(tiny_vit(reducer, schedule, depth=8), plain=reducer == "peaks")


@pytest.mark.parametrize("reducer", [name for name, reducer in REDUCERS.items() if not reducer.any_length])
def test_a_reducer_with_weights_exports(reducer):
    assert_exports(tiny_vit(reducer, (64, 9, 1), clca={}), plain=False)


CLCA_PARTS = {"head": False}, {"cached": ["mean"], "register_token": False}, {"cached": ["register"], "late_fill": True}


@pytest.mark.parametrize(("form", "clca"), list(zip(FORMS, cycle(CLCA_PARTS))))
def test_every_form_exports_with_a_part_of_clca(form, clca):
    assert_exports(tiny_vit("ward", (50, 50, 50), clca=clca, **form | {"outputs": 5}))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form["pooling"])
@pytest.mark.parametrize("schedule", [(), (50, 50, 29)])
def test_every_form_exports(form, schedule):
    assert_exports(tiny_vit("ward", schedule, **form))


def test_the_file_is_standard_onnx_whose_int8_cannot_saturate():
    vit = tiny_vit("ward", (50, 40, 30))
    content = file_of(in_int8(vit_graph(vit), pixels()), vit.spec)
    graph = onnx.load_from_string(content).graph
    body = onnx.helper.get_node_attr_value(graph.node[0], "body")
    constants = [*graph.initializer, *body.initializer]
    weights = [onnx.numpy_helper.to_array(t).astype(int) for t in constants if t.data_type == onnx.TensorProto.INT8]
    assert len(weights) == 1 + 4 * 6
    pairs = [weight.reshape(-1, 2, weight.shape[1]) for weight in weights]
    assert 255 * max(max(pair.clip(0).sum(1).max(), -pair.clip(max=0).sum(1).min()) for pair in pairs) < 2**15
    assert {node.domain for node in (*graph.node, *body.node)} == {""}
    assert [entry.name for entry in (*graph.input, *graph.output)] == ["pixel_values", "logits"]
    assert b".py" not in content


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("reducer", REDUCERS)
def test_half_precision_follows_float32(device, reducer):
    vit = tiny_vit(reducer, (60, 56, 52))
    half = RuntimeModule(vit.spec, TorchRuntime.of_model(vit, torch.device(device), half=True))
    for x in pixels(7), pixels(3), pixels(7, seed=1):  # a graph is recorded per batch size, then replayed
        assert (half(x) - vit(x)).abs().amax(1).median() < 0.05


def test_indices_are_64_bits_where_numpys_default_is_32(monkeypatch):
    real, writer = np.asarray, Writer.new((2,))
    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", lambda x, *a, **k: real(x, np.int32) if isinstance(x, list) else real(x, *a, **k))
        shape = writer.value([1, 2])
    assert shape.dtype == onnx.TensorProto.INT64
