"""A convolutional network as an ONNX file of standard operators, with its BatchNorm folded."""

import torch
from timm.utils import reparameterize_model
from torch.export import Dim

from tersa.errors import TersaError, first_line
from tersa.graph.files import INPUT
from tersa.graph.trace import traced
from tersa.models.networks.base import Network
from tersa.models.spec import output_name

OPSET = 18  # an older one than the ViT's, for the runtimes of small devices


def export_network(network: Network) -> bytes:
    """Traces a network to an ONNX file for any batch size."""
    spec = network.spec
    try:
        model = traced(
            reparameterize_model(network).eval(),
            (torch.zeros(2, 3, *spec.preprocess.crop),),
            dynamic_shapes=({0: Dim("batch")},),
            opset_version=OPSET,
            input_names=[INPUT],
            output_names=[output_name(spec)],
        )
    except torch.onnx.OnnxExporterError as error:
        raise TersaError(
            f"{spec.backbone} does not export to ONNX ({first_line(error.__cause__ or error)}). Choose another model."
        ) from error
    return model.SerializeToString()
