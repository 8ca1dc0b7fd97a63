"""The original model under each of the usual tools that make one faster, with no token reduction."""

# ruff: noqa: E402

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF report usage unless this import fails

import nncf
import onnx
import openvino
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from tersa.deploy.devices import as_run
from tersa.deploy.session import Session


class Wrapped(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.module, self.call = source.module, source.forward

    def forward(self, pixel_values):
        return self.call(self.module, pixel_values)


def peers(source, calibration, threads):
    module, example = Wrapped(source).eval(), torch.from_numpy(calibration.batch(2))
    return {
        "torch.compile fp32": as_run(torch.compile(module, dynamic=False, options={"freezing": True})),
        **in_onnx_runtime(module, example, source.spec.architecture, threads),
        **in_openvino(module, example, calibration, threads),
    }


def in_onnx_runtime(module, example, arch, threads):
    """Float32, and dynamic int8 by each usual route."""
    with tempfile.TemporaryDirectory() as scratch:
        traced, fused, legacy = (Path(scratch, f"{name}.onnx") for name in ("traced", "fused", "legacy"))
        inputs = module, (example,)
        torch.onnx.export(
            *inputs, traced, dynamic_shapes=({0: "batch"},), opset_version=23, external_data=False, verbose=False
        )
        torch.onnx.export(
            *inputs, legacy, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, opset_version=17, dynamo=False
        )
        optimize_model(str(legacy), "vit", arch.heads, arch.width, opt_level=0).save_model_to_file(str(fused))
        runs = {"ONNX Runtime fp32": Session(traced.read_bytes(), threads)}
        for name, path in {"opset 23": traced, "opset 17": legacy, "transformer optimiser": fused}.items():
            model, quantized = onnx.load(path), path.with_suffix(".int8")
            del model.graph.value_info[:]  # stale once the quantiser transposes a weight
            quantize_dynamic(
                model,
                quantized,
                op_types_to_quantize=["MatMul", "Attention"] if path == fused else ["MatMul"],
                per_channel=True,
                reduce_range=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            runs[f"ONNX Runtime int8, {name}"] = Session(quantized.read_bytes(), threads)
        return runs


def in_openvino(module, example, calibration, threads):
    """At the precision that OpenVINO picks for this CPU, and in static int8 by NNCF's recipe for transformers."""
    model = openvino.convert_model(module, example_input=example, input=[-1, *example.shape[1:]])
    images = nncf.Dataset([calibration.batch(1, start) for start in range(len(calibration))])
    quantized = nncf.quantize(model.clone(), images, model_type=nncf.ModelType.TRANSFORMER)
    return {"OpenVINO": compiled(model, threads), "OpenVINO int8, NNCF": compiled(quantized, threads)}


def compiled(model, threads):
    """Once for each batch size, as fixed shapes are faster."""
    settings, by_shape = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}, {}

    def run(pixels):
        if pixels.shape not in by_shape:
            fixed = model.clone()
            fixed.reshape(list(pixels.shape))
            by_shape[pixels.shape] = openvino.compile_model(fixed, "CPU", settings)
        return by_shape[pixels.shape](pixels)[0]

    return run
