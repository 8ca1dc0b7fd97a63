"""A convolutional network as an ONNX file of standard operators, with its BatchNorm folded."""

import torch
from onnx import TensorProto
from onnxscript import opset18 as op
from timm.utils import reparameterize_model
from torch.export import Dim

from tersa.errors import TersaError, first_line
from tersa.graph.files import INPUT
from tersa.graph.trace import traced
from tersa.models.networks.base import Network
from tersa.models.networks.detectors import CANDIDATES, LOWEST_SCORE, OVERLAP


def export_network(network: Network) -> bytes:
    """Traces a network to an ONNX file for any batch size."""
    spec = network.spec
    try:
        model = traced(
            reparameterize_model(network).eval(),
            (torch.zeros(2, 3, *spec.preprocess.crop),),
            dynamic_shapes=({0: Dim("batch")},),
            opset_version=op.version,  # an older one than the ViT's, for the runtimes of small devices
            input_names=[INPUT],
            output_names=["detections" if spec.detects else "logits" if spec.labels else "embedding"],
            custom_translation_table={torch.ops.tersa.survivors.default: _survivors},
        )
    except torch.onnx.OnnxExporterError as error:
        raise TersaError(
            f"{spec.backbone} does not export to ONNX ({first_line(error.__cause__ or error)}). Choose another model."
        ) from error
    return model.SerializeToString()


def _survivors(boxes, scores):  # type: ignore[no-untyped-def]  # the exporter would read annotations as ONNX types
    limits = op.Constant(value_ints=[CANDIDATES]), *(op.Constant(value_floats=[x]) for x in (OVERLAP, LOWEST_SCORE))
    kept = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), *limits)  # rows of image, class and box
    places = op.Gather(kept, op.Constant(value_ints=[0, 2]), axis=1)
    only_kept = op.ScatterND(op.ConstantOfShape(op.Shape(scores)), places, op.GatherND(scores, places))
    return op.Cast(op.Greater(only_kept, op.Constant(value_float=0.0)), to=TensorProto.FLOAT)
