"""The original model under each of the usual tools that make one faster, with no token reduction."""

# ruff: noqa: E402

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF report usage unless this import fails

import nncf
import onnx
import openvino
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static
from onnxruntime.transformers.optimizer import optimize_model

from tersa.adapt.detectors.detr import query_rows
from tersa.adapt.source import FunctionModule
from tersa.graph.session import Session
from tersa.models.networks.detectors import Fcos

FCOS_OUTPUTS = "cls_logits", "bbox_regression", "bbox_ctrness"


class Reader(CalibrationDataReader):
    def __init__(self, images):
        self.batches = ({"x": pixels} for pixels in images.batches(1, "Calibrating"))

    def get_next(self):
        return next(self.batches, None)


def before_decoding(original):
    """A peer gets only a detector's network. The function that decodes its boxes is not timed, which favours it."""

    def of_fcos(raw):
        parts = torch.from_numpy(raw).split([module.classes, 4, 1], 2)
        return module.decoded(dict(zip(FCOS_OUTPUTS, parts, strict=True))).numpy()

    def of_detr(raw):
        logits, boxes = torch.from_numpy(raw).split([raw.shape[2] - 4, 4], 2)
        return query_rows(
            logits, boxes, original.spec.preprocess.crop, logits.shape[2] > len(original.spec.labels)
        ).numpy()

    def joined(outputs, names):
        return torch.cat([outputs[name] for name in names], 2)

    module = original.module
    if not original.spec.detects:
        return original, lambda outputs: outputs
    if isinstance(module, Fcos):
        return replace(original, forward=lambda fcos, x: joined(fcos.outputs(fcos.features(x)), FCOS_OUTPUTS)), of_fcos
    return replace(original, forward=lambda detr, x: joined(detr(x), ["logits", "pred_boxes"])), of_detr


def exported_peers(source, calibration, threads):
    module, example = FunctionModule(source.module, source.forward).eval(), torch.from_numpy(calibration.batch(2))
    attends = any("attention" in type(part).__name__.lower() for part in module.modules())
    arguments = module, example, calibration, attends, threads
    return in_onnx_runtime(*arguments) | in_openvino(*arguments)


def in_onnx_runtime(module, example, calibration, attends, threads):
    """Float32, static int8, and dynamic int8 by each usual route."""
    with tempfile.TemporaryDirectory() as scratch:
        traced, fused, legacy = (Path(scratch, f"{name}.onnx") for name in ("traced", "fused", "legacy"))
        inputs = module, (example,)
        torch.onnx.export(
            *inputs, traced, dynamic_shapes=({0: "batch"},), opset_version=23, external_data=False, verbose=False
        )
        torch.onnx.export(
            *inputs, legacy, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, opset_version=17, dynamo=False
        )
        # The older operators have ONNX Runtime's fastest convolutions, and the newer its fused attention.
        runs = {"ONNX Runtime fp32": Session((traced if attends else legacy).read_bytes(), threads)}
        quantize_static(
            legacy,
            static := Path(scratch, "static.onnx"),
            Reader(calibration),
            op_types_to_quantize=["MatMul"] if attends else None,
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
        )
        runs["ONNX Runtime int8, static"] = Session(static.read_bytes(), threads)
        routes = {"opset 17": legacy}
        if attends:
            arch = getattr(module.module, "config", None)
            sizes = getattr(arch, "num_attention_heads", 0), getattr(arch, "hidden_size", 0)
            optimize_model(str(legacy), "vit", *sizes, opt_level=0).save_model_to_file(str(fused))
            routes |= {"opset 23": traced, "transformer optimiser": fused}
        for name, path in routes.items():
            model, quantized = onnx.load(path), path.with_suffix(".int8")
            del model.graph.value_info[:]  # stale once the quantiser transposes a weight
            quantize_dynamic(
                model,
                quantized,
                op_types_to_quantize=["MatMul", "Attention"] if path == fused else ["MatMul", "Gemm"],
                per_channel=True,
                reduce_range=True,
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
            runs[f"ONNX Runtime int8, {name}"] = Session(quantized.read_bytes(), threads)
        return runs


def in_openvino(module, example, calibration, attends, threads):
    """At the precision that OpenVINO picks for this CPU, and in static int8 by NNCF's recipe for its kind."""
    model = openvino.convert_model(module, example_input=example, input=[-1, *example.shape[1:]])
    images = nncf.Dataset(list(calibration.batches(1, "")))
    quantized = nncf.quantize(model.clone(), images, model_type=nncf.ModelType.TRANSFORMER if attends else None)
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
