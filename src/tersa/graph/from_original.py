"""The user's model as a graph for one image, whether it is a module or a file, checked against the model itself."""

import numpy as np
import torch
from onnx_ir import Graph
from torch import nn

from tersa.adapt.source import FunctionModule, Original
from tersa.errors import TersaError, first_line
from tersa.graph.checks import EXPORT_TOLERANCE, check_export, export_error
from tersa.graph.from_module import trace_module
from tersa.graph.from_onnx import import_graph, not_imported
from tersa.graph.layers import with_float_decoder
from tersa.graph.onnx_file import OnnxFile
from tersa.graph.onnx_module import OnnxModule
from tersa.graph.saving import session_of
from tersa.graph.session import RUNTIME_ERRORS
from tersa.graph.writer import chained

ROUNDED_TOLERANCE = 0.05  # in float16 or int8, the order of the operations changes the result


def file_of(original: Original) -> OnnxFile | None:
    """Returns the model's ONNX file, if it is one."""
    return original.module.file if isinstance(original.module, OnnxModule) else None


def original_graph(original: Original, pixels: np.ndarray, threads: int | None, free_batch: bool = False) -> Graph:
    """It is for pictures of this size. With `free_batch`, a file that takes batches gives operators that do."""
    try:
        if file := file_of(original):
            graph = _of_file(
                original,
                file,
                pixels,
                threads,
                free_batch and file.signature.takes_batches and not original.spec.detects,
            )
        else:
            graph = trace_module(FunctionModule(original.module, original.forward), torch.from_numpy(pixels[:1]))
            check_export(original, session_of(graph, threads), pixels)
    except RUNTIME_ERRORS as error:
        raise TersaError(
            f"ONNX Runtime cannot run this model's export: {first_line(error)[:300]}. Replace that operator."
        ) from error
    return with_float_decoder(graph) if original.spec.detects else graph


def _of_file(original: Original, file: OnnxFile, pixels: np.ndarray, threads: int | None, free_batch: bool) -> Graph:
    """The file's graph, and then what Tersa does to its output, such as undoing a softmax."""
    expected = original.module(torch.from_numpy(pixels))
    graph = import_graph(file, pixels.shape[1:], expected.shape[1:], free_batch)
    error = export_error(session_of(graph, threads)(pixels), expected.numpy())
    if not error <= (ROUNDED_TOLERANCE if file.half or file.quantized else EXPORT_TOLERANCE):
        raise not_imported(file, f"its output moves by {error:.1%}")
    return chained(graph, trace_module(FunctionModule(nn.Identity(), original.forward), expected[:1]))
