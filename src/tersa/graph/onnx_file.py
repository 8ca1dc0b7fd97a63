"""An ONNX file from any framework: what it takes, the output that is meant, and its weights."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self, get_args

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from tersa.adapt.sidecars import as_yolov5, ultralytics_task
from tersa.errors import TersaError, first_line, more_than_boxes
from tersa.graph.files import SCORES
from tersa.graph.session import Session
from tersa.models.traced_spec import InputType, Signature

AFTER_ARGMAX = "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"  # they leave its numbers as they are
PACKING = "ZipMap", "QuantizeLinear"  # they turn scores into a table, or into bytes, and are left out
MAX_FIXED_BATCH = 1024

Axes = tuple[int | None, ...]  # None for one that is free


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    data: dict[str, Path]  # the files of its external weights, by the names that it gives them
    signature: Signature  # of which only a run can complete the output
    shape: Axes  # (channels, height, width)
    scores: str  # the name of that output or, if an argmax gives it, of what that reads
    argmax_axis: int | None
    other_outputs: tuple[str, ...]
    parameters: int
    quantized: bool
    half: bool  # whether it has float16 weights

    @classmethod
    def read(cls, path: Path, output: str | None = None, any_output: bool = False) -> Self:
        """`output` may name an inner value too."""
        if not path.is_file():
            raise TersaError(f"{path} does not exist. Pass the path of an ONNX file on this machine.")
        try:
            return cls._of(path, _parsed(path), output, any_output)
        except TersaError:
            raise
        except (DecodeError, ValueError, TypeError, LookupError) as error:  # a damaged name comes as bytes
            raise TersaError(
                f"{path} is not an ONNX model, or not a whole one ({first_line(error)[:100]}). Export or download it "
                "again."
            ) from error

    @classmethod
    def _of(cls, path: Path, model: ModelProto, output: str | None, any_output: bool) -> Self:
        graph, outputs = model.graph, [value.name for value in model.graph.output]
        if ultralytics_task(metadata := _metadata(path, model)) in ("segment", "pose", "obb"):
            raise more_than_boxes(path.name)
        if not (output or any_output) and len(outputs) > 1 and any("box" in str(name).lower() for name in outputs):
            raise TersaError(
                f"{path.name} is a detector whose outputs, {', '.join(outputs[:6])}, Tersa cannot read. Pass the model "
                "that it was exported from."
            )
        output = _chosen_output(path, graph, outputs[0] if any_output else output)
        pixels, weights, argmax = _only_input(path, graph), list(tensors(model)), _argmax_before(graph, output)
        batch, *axes = _axes(pixels)
        if (batch or 1) > MAX_FIXED_BATCH:
            raise TersaError(f"{path} takes {batch:,} images at once, and the limit is {MAX_FIXED_BATCH:,}.")
        last = pixels.type.tensor_type.shape.dim[3].denotation
        channels_last = last == "DATA_CHANNEL" if last else _has_channels_last(*axes)
        input_type = helper.tensor_dtype_to_np_dtype(pixels.type.tensor_type.elem_type).name
        if input_type not in get_args(InputType):
            raise TersaError(f"{path} takes {input_type}, and Tersa gives {' or '.join(get_args(InputType))}.")
        ends: dict[str, Any] = {"input": pixels.name, "input_type": input_type, "output": output}
        locations = {ExternalDataInfo(tensor).location for tensor in weights if uses_external_data(tensor)}
        return cls(
            path,
            {location: _data_file(path, location) for location in sorted(locations)},
            Signature(**ends, channels_last=channels_last, batch=batch, metadata=metadata),
            (axes[2], *axes[:2]) if channels_last else tuple(axes),
            argmax.input[0] if argmax else output,
            next((one.i for one in argmax.attribute if one.name == "axis"), 0) if argmax else None,
            tuple(str(name) for name in outputs if name != output),
            sum(math.prod(tensor.dims) for tensor in weights if tensor.data_type != TensorProto.INT64),
            any("quantize" in node.op_type.lower() or node.op_type == "MatMulNBits" for node in nodes(model)),
            any(tensor.data_type == TensorProto.FLOAT16 for tensor in weights),
        )

    def load(self) -> ModelProto:
        """Reads the model with all of its weights. Its one output is the scores."""
        model = _giving(_parsed(self.path), self.scores)
        self._read_into(tensors(model))
        return model

    def session(self, threads: int) -> Session:
        """Opens it for its one output. Its weights are mapped, as the runtime refuses the links of a cache."""
        model = _giving(_parsed(self.path), self.signature.output)
        if self.argmax_axis is not None:
            model.graph.node.append(helper.make_node("Identity", [self.scores], [SCORES]))
        self._read_into(tensors(model, but_initializers=True))
        data = {name: np.memmap(file, mode="r") for name, file in self.data.items()}
        return Session(model.SerializeToString(), threads, data=data)

    def _read_into(self, weights: Iterable[TensorProto]) -> None:
        for tensor in filter(uses_external_data, weights):
            place = ExternalDataInfo(tensor)
            with self.data[place.location].open("rb") as file:
                file.seek(place.offset or 0)
                tensor.raw_data = file.read(place.length or -1)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def checksum(self) -> str:
        whole = hashlib.sha256()
        for path in self.path, *sorted(set(self.data.values())):
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()


def _metadata(path: Path, model: ModelProto) -> dict[str, str]:
    """YOLOv5 states only a stride and its classes. A table for each image tells its detectors from its classifiers."""
    stated, outputs = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}, model.graph.output
    if stated.keys() != {"stride", "names"} or len(_axes(outputs[0])) != 3:
        return stated
    return stated | as_yolov5(_axes(_only_input(path, model.graph))[2:], has_masks=len(outputs) > 1)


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


def tensors(model: ModelProto, but_initializers: bool = False) -> Iterator[TensorProto]:
    """The weights, and the constants in its nodes. It can leave out the main graph's plain weights."""
    attributes = [attribute for node in nodes(model) for attribute in node.attribute]
    main = model.graph
    for graph in main, *(attribute.g for attribute in attributes):
        yield from () if but_initializers and graph is main else graph.initializer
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
    if not (model := onnx.load(path, "protobuf", load_external_data=False)).graph.node:
        raise ValueError("it has no operators")
    return model


def _text(field: str | bytes) -> str:
    """One that is not UTF-8 comes as bytes."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _giving(model: ModelProto, name: str) -> ModelProto:
    kept = next((value for value in model.graph.output if value.name == name), ValueInfoProto(name=name))
    model.graph.ClearField("output")
    model.graph.output.append(kept)
    return model


def _data_file(path: Path, location: str) -> Path:
    """A link may lead to the model's own folder or, in the Hugging Face cache, to any of its blobs."""
    file, homes = (path.parent / location).resolve(), [path.parent.resolve()]
    if path.is_symlink() and ".." not in PurePosixPath(location).parts:
        repositories = [folder.parent for folder in path.absolute().parents if folder.name == "snapshots"]
        homes += [(home / "blobs").resolve() for one in repositories for home in (one, one.parent)]
    if not (any(map(file.is_relative_to, homes)) or file.parent == path.resolve().parent):
        raise TersaError(
            f"{path} has external data outside its own folder, in {location}. Tersa reads no such file. Save the "
            "model again with its weights beside it."
        )
    if not (file.is_file() and file.stat().st_size):
        raise TersaError(f"{path} has its weights in {location}, which is missing or empty. Put that file beside it.")
    return file


def _only_input(path: Path, graph: GraphProto) -> ValueInfoProto:
    inputs = required_inputs(graph)
    if len(inputs) != 1 or len(_axes(inputs[0])) != 4:
        takes = " and ".join(f"{value.name} of {len(_axes(value))} axes" for value in inputs[:4]) or "nothing"
        raise TersaError(f"{path} takes {takes}. Export it with one input of 4 axes: a batch of images.")
    return inputs[0]


def _chosen_output(path: Path, graph: GraphProto, named: str | None) -> str:
    outputs = [value.name for value in graph.output]
    named = outputs[0] if named is None and len(outputs) == 1 else named
    if (producer := next((node for node in graph.node if named in node.output), None)) is None or named is None:
        lacking = f"has no output {named!r}. It " if named else ""
        raise TersaError(f"{path} {lacking}gives {', '.join(outputs[:12])}. Pick one with --output-name.")
    return producer.input[0] if producer.op_type in PACKING else named


def _argmax_before(graph: GraphProto, name: str) -> NodeProto | None:
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in AFTER_ARGMAX:
                return node if node.op_type == "ArgMax" else None
            name = node.input[0]
    return None


def _axes(value: ValueInfoProto) -> Axes:
    return tuple(axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim)


def _has_channels_last(first: int | None, middle: int | None, last: int | None) -> bool:
    """Two equal axes are a square picture's. Otherwise the channels are the fewest."""
    if middle in (first, last):
        return middle != last
    return (last or math.inf) < (first or math.inf)
