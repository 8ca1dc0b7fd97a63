import numpy as np
import onnx
import pytest
import torch
from helpers import needs_cuda, pixels, tiny_vit
from torch.testing import assert_close

from tersa.deploy import int8
from tersa.deploy.export import export, vit_computation
from tersa.deploy.graph import Graph
from tersa.deploy.modules import DeviceModule, RuntimeModule
from tersa.deploy.session import Session
from tersa.nn.reducers import REDUCERS

FORMS = [
    {"pooling": "two_tokens", "prefix": 2, "activation": "relu"},
    {"pooling": "mean", "final_norm": "after_pooling", "input_norm": True, "activation": "quick_gelu"},
    {"pooling": "class_and_mean", "prefix": 2, "gated_mlp": True, "activation": "silu"},
    {"pooling": "attention", "prefix": 0, "class_token": False, "outputs": None, "activation": "gelu_tanh"},
    {"pooling": "mean", "pool_prefix": True, "final_norm": "none", "patch_size": (5, 3)},
]


def assert_exports(vit, plain=True):
    """With the newest operators, and with the plain ones."""
    for model in [export(vit), vit_computation(vit).plain()] if plain else [export(vit)]:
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


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form["pooling"])
@pytest.mark.parametrize(
    "clca",
    [{"head": False}, {"cached": ["mean"], "register_token": False}, {"cached": ["register"], "late_fill": True}],
    ids=["cache", "mean", "late"],
)
def test_every_form_exports_with_each_part_of_clca(form, clca):
    assert_exports(tiny_vit("ward", (50, 50, 50), clca=clca, **form | {"outputs": 5}))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form["pooling"])
@pytest.mark.parametrize("schedule", [(), (50, 50, 29)])
def test_every_form_exports(form, schedule):
    assert_exports(tiny_vit("ward", schedule, **form))


def test_the_file_is_standard_onnx_whose_int8_cannot_saturate():
    vit = tiny_vit("ward", (50, 40, 30))
    content = vit_computation(vit, int8.quantize(vit, [pixels()])).onnx()
    graph = onnx.load_from_string(content).graph
    body = onnx.helper.get_node_attr_value(graph.node[0], "body")
    constants = [*graph.initializer, *body.initializer]
    weights = [onnx.numpy_helper.to_array(t).astype(int) for t in constants if t.data_type == onnx.TensorProto.INT8]
    assert len(weights) == 1 + 4 * 6
    assert 2 * 255 * max(np.abs(weight).max() for weight in weights) < 2**15
    assert {node.domain for node in (*graph.node, *body.node)} == {""}
    assert [entry.name for entry in (*graph.input, *graph.output)] == ["pixel_values", "logits"]
    assert b".py" not in content


def test_smoothing_outlier_channels_cuts_the_int8_error(monkeypatch):
    vit = tiny_vit(mlp_width=256)
    with torch.no_grad():
        for block in vit.blocks:
            block.mlp.up.weight[0] *= 60
            block.mlp.down.weight[:, 0] /= 60

    def error():
        model = RuntimeModule(vit.spec, Session(vit_computation(vit, int8.quantize(vit, [pixels(16, seed=1)])).onnx()))
        return (model(pixels(16)) - vit(pixels(16))).norm() / vit(pixels(16)).norm()

    smoothed = error()
    monkeypatch.setattr(int8, "OUTLIER_RATIO", np.inf)
    assert smoothed < 0.05
    assert smoothed < error() / 2


def test_the_bias_absorbs_the_mean_error():
    vit, x = tiny_vit(), pixels(4) + 1
    layer, patches = int8.quantize(vit, [x])["embed"], vit.patches(x)
    quantized = int8.round_activations(patches).numpy() @ (layer.weight * layer.scale) + layer.bias
    np.testing.assert_allclose(quantized.mean((0, 1)), vit.embed(patches).mean((0, 1)).detach(), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("reducer", REDUCERS)
def test_half_precision_follows_float32(device, reducer):
    vit = tiny_vit(reducer, (60, 56, 52))
    half = DeviceModule(vit, torch.device(device), "fp16")
    for x in pixels(7), pixels(3), pixels(7, seed=1):  # a graph is recorded per batch size, then replayed
        assert (half(x) - vit(x)).abs().amax(1).median() < 0.05


def test_indices_are_64_bits_where_numpys_default_is_32(monkeypatch):
    real, graph = np.asarray, Graph()
    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", lambda x, *a, **k: real(x, np.int32) if isinstance(x, list) else real(x, *a, **k))
        graph.op("Reshape", "x", [1, 2])
    assert graph.model.graph.initializer[0].data_type == onnx.TensorProto.INT64
