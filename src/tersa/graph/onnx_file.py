"""An ONNX file from any framework: what it takes and gives, its weights, and how it runs."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from torch import Tensor, nn

from tersa.adapt.detectors import refuse_detector
from tersa.errors import TersaError, first_line
from tersa.graph.session import RUNTIME_ERRORS, Session
from tersa.models.runtime import Signed
from tersa.models.traced_spec import InputType, OutputType, Signature

LIBRARY = "ONNX Runtime"
DOMAINS = "", "ai.onnx", "ai.onnx.ml", "com.microsoft"  # whose operators come with ONNX Runtime
# They leave a probability what it is.
PASSING = "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize"
ROUNDING = "QuantizeLinear", "DequantizeLinear"
MAX_FIXED_BATCH = 1024

Axes = tuple[int | None, ...]  # None for one that is free


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    data: tuple[Path, ...]  # the files of its external weights
    signature: Signature
    shape: Axes  # (channels, height, width)
    parameters: int
    operators: frozenset[str]
    last_operator: str  # that gives the output its values
    half: bool  # whether it has float16 weights

    @classmethod
    def read(cls, path: Path) -> Self:
        model = _parsed(path)
        graph, metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
        refuse_detector(path.name, [value.name for value in graph.output], metadata=metadata)
        _check_operators(path, model)
        weights = list(tensors(model))
        data = {_data_file(path, tensor) for tensor in weights if uses_external_data(tensor)}
        pixels, output = _only_input(path, graph), _only_output(path, graph)
        batch, *axes = _axes(pixels)
        if (batch or 1) > MAX_FIXED_BATCH:
            raise TersaError(f"{path} takes {batch:,} images at once, and the limit is {MAX_FIXED_BATCH:,}.")
        channels_last = _has_channels_last(*axes)
        signature = Signature(
            input=pixels.name,
            input_type=_type_of(path, pixels, InputType),
            channels_last=channels_last,
            batch=batch,
            output=output.name,
            output_type=_type_of(path, output, OutputType),
            metadata=metadata,
        )
        return cls(
            path,
            tuple(sorted(data)),
            signature,
            (axes[2], *axes[:2]) if channels_last else tuple(axes),
            sum(math.prod(tensor.dims) for tensor in weights if tensor.data_type != TensorProto.INT64),
            frozenset(node.op_type for node in nodes(model)),
            _last_operator(graph),
            any(tensor.data_type == TensorProto.FLOAT16 for tensor in weights),
        )

    @property
    def quantized(self) -> bool:
        return any("quantize" in name.lower() or name == "MatMulNBits" for name in self.operators)

    def load(self) -> ModelProto:
        """Reads the model with all of its weights."""
        model = _parsed(self.path)
        for tensor in filter(uses_external_data, tensors(model)):
            place = ExternalDataInfo(tensor)
            with _data_file(self.path, tensor).open("rb") as file:
                file.seek(place.offset or 0)
                tensor.raw_data = file.read(place.length or -1)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return model

    def checksum(self) -> str:
        whole = hashlib.sha256()
        for path in self.path, *self.data:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()


class OnnxModule(nn.Module):
    """The file itself, in ONNX Runtime on the CPU, with as many threads as PyTorch has."""

    def __init__(self, file: OnnxFile) -> None:
        super().__init__()
        try:
            session = Session(file.path, torch.get_num_threads())
        except RUNTIME_ERRORS as error:
            raise TersaError(f"ONNX Runtime cannot open {file.path}: {first_line(error)[:400]}") from error
        if any(name.startswith("DynamicQuantize") for name in file.operators):  # it takes one scale for a whole call
            session.fixed_batch = session.fixed_batch or 1
        self.file, self.run = file, Signed(session, file.signature)

    def forward(self, pixels: Tensor) -> Tensor:
        try:
            return torch.from_numpy(self.run(pixels.cpu().numpy())).to(pixels.device)
        except RUNTIME_ERRORS as error:
            size = "×".join(map(str, pixels.shape[2:]))
            raise TersaError(f"{self.file.path} does not run at {size} pixels: {first_line(error)[:400]}") from error

    def __deepcopy__(self, memo: object) -> Self:
        return self


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yields the graph, and those nested in it."""
    yield graph
    for node in graph.node:
        yield from _subgraphs(node)


def nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yields every node, in functions and subgraphs too."""
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield node
        yield from (inner for graph in _subgraphs(node) for inner in graph.node)


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """The weights, and the constants in its nodes."""
    attributes = [attribute for node in nodes(model) for attribute in node.attribute]
    for graph in model.graph, *(attribute.g for attribute in attributes):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values, attribute.sparse_tensor.indices)


def required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Some exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs(attribute.g))


def _parsed(path: Path) -> ModelProto:
    if not path.is_file():
        raise TersaError(f"{path} does not exist. Pass the path of an ONNX file on this machine.")
    try:
        if (model := onnx.load(path, "protobuf", load_external_data=False)).graph.node:
            return model
    except DecodeError:
        pass
    raise TersaError(f"{path} is not an ONNX model, or not a whole one. Export or download it again.")


def _check_operators(path: Path, model: ModelProto) -> None:
    functions = {(function.domain, function.name) for function in model.functions}
    for node in nodes(model):
        if node.domain not in DOMAINS and (node.domain, node.op_type) not in functions:
            raise TersaError(
                f"{path} uses the custom operator {node.domain}::{node.op_type}, whose code is not in ONNX Runtime. "
                "Export the model again with standard operators."
            )


def _data_file(path: Path, tensor: TensorProto) -> Path:
    """In the Hugging Face cache, a model and its weights are both links into one other folder."""
    location = ExternalDataInfo(tensor).location
    file = (path.parent / location).resolve()
    if not (file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent):
        raise TersaError(
            f"{path} has external data outside its own folder, in {location}. Tersa reads no such file. Save the "
            "model again with its weights beside it."
        )
    if not file.is_file():
        raise TersaError(f"{path} has its weights in {location}, which is missing. Put that file beside it.")
    return file


def _only_input(path: Path, graph: GraphProto) -> ValueInfoProto:
    inputs = required_inputs(graph)
    if len(inputs) != 1 or len(_axes(inputs[0])) != 4:
        takes = " and ".join(f"{value.name} of {len(_axes(value))} axes" for value in inputs[:4]) or "nothing"
        raise TersaError(f"{path} takes {takes}. Export it with one input of 4 axes: a batch of images.")
    return inputs[0]


def _only_output(path: Path, graph: GraphProto) -> ValueInfoProto:
    if len(graph.output) != 1:
        raise TersaError(
            f"{path} gives the outputs {', '.join(value.name for value in graph.output[:6])}, and Tersa checks one. "
            "Export the model with that one, or cut it out with onnx.utils.extract_model."
        )
    return graph.output[0]


def _axes(value: ValueInfoProto) -> Axes:
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim)


def _has_channels_last(first: int | None, middle: int | None, last: int | None) -> bool:
    """Two equal axes are a square picture's. Otherwise the channels are the fewest."""
    if middle in (first, last):
        return middle != last
    return (last or math.inf) < (first or math.inf)


def _type_of(path: Path, value: ValueInfoProto, allowed: Any) -> Any:
    kind = value.type.tensor_type.elem_type
    name = helper.tensor_dtype_to_np_dtype(kind).name if kind else "no tensor"
    if name not in get_args(allowed):
        raise TersaError(
            f"In {path}, {value.name} is {name}, and Tersa needs {' or '.join(get_args(allowed))}. Export the model "
            "from pixels to scores, with no final argmax or rounding."
        )
    return name


def _last_operator(graph: GraphProto) -> str:
    name = graph.output[0].name
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in (*PASSING, *ROUNDING):
                return node.op_type.removeprefix("QLinear")
            name = node.input[0]
    return ""
