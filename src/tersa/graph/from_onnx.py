"""A user's ONNX file as a graph: for one image, in float32, with its channels first and every shape known."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tersa.errors import TersaError, first_line
from tersa.graph.from_module import TRACED_OPSET, foreign_graph
from tersa.graph.one_image import for_one_image
from tersa.graph.onnx_file import OnnxFile, graphs, nodes, required_inputs, tensors
from tersa.graph.session import RUNTIME_ERRORS
from tersa.graph.writer import BATCH

PIXELS, OUTPUT = "tersa/pixels", "tersa/output"
CPU, LEVELS = "CPUExecutionProvider", onnxruntime.GraphOptimizationLevel
LEAST_IR_VERSION = 9  # that opset 20 needs
HIDDEN = "tersa.hidden"  # the domain of the operators that ONNX's converter must not see


def import_graph(file: OnnxFile, shape: tuple[int, ...], output: tuple[int, ...], free_batch: bool = False) -> ir.Graph:
    """Reads the file's graph for one image of this (channels, height, width), whose `output` has that shape.

    With `free_batch`, no shape is folded into a constant, so the same operators take more images.
    """
    model, batch = file.load(), file.signature.batch or 1
    _widen_float16(model)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = _upgraded(model, Path(scratch, "upgraded.onnx"))
            _adapt_ends(model.graph, file, (BATCH if free_batch else batch, *shape), output)
            path = _simplified(model, Path(scratch, "adapted.onnx"))
            if batch > 1:
                for_one_image((model := onnx.load(path)).graph, (batch, *shape), partial(_probed, path))
                path = _simplified(_without_weights(model, single := Path(scratch, "single.onnx")), single)
            model = _with_shapes(path, (1, *shape))
        except (*RUNTIME_ERRORS, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise not_imported(file, first_line(error)[:300]) from error
    return foreign_graph(model.graph, _opsets(model))


def not_imported(file: OnnxFile, cause: str) -> TersaError:
    """Makes the error for a graph that cannot be rebuilt."""
    cure = "with a batch that is free or 1" if (file.signature.batch or 1) > 1 else f"with opset {TRACED_OPSET}"
    return TersaError(f"The graph of {file.path} cannot be rebuilt for one image: {cause}. Export it again {cure}.")


def _opsets(model: ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def _widen_float16(model: ModelProto) -> None:
    """A CPU computes float16 in float32 anyway, between two casts."""
    for tensor in tensors(model):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in (one for node in nodes(model) if node.op_type == "Cast" for one in node.attribute):
        if (attribute.name, attribute.i) == ("to", TensorProto.FLOAT16):
            attribute.i = TensorProto.FLOAT
    for graph in graphs(model.graph):
        graph.ClearField("value_info")
        for value in *graph.input, *graph.output:
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _without_weights(model: ModelProto, path: Path) -> ModelProto:
    """They move to a file beside `path`, as the libraries take no model of over 2 GB in one piece."""
    onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data")
    return model


def _upgraded(model: ModelProto, path: Path) -> ModelProto:
    """To the drafts' opset, as one file can have only one."""
    inputs = required_inputs(model.graph)  # or a weight could not be folded
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, LEAST_IR_VERSION)
    model = onnx.inliner.inline_local_functions(_without_weights(model, path))
    if (opset := _opsets(model)[""]) >= TRACED_OPSET:
        return model
    # ONNX Runtime has some operators earlier than the standard does, or beside it. They stay as they are.
    model.opset_import.add(domain=HIDDEN, version=1)
    for node in nodes(model):
        node.domain = node.domain if node.domain or onnx.defs.has(node.op_type, opset) else HIDDEN
    model = onnx.version_converter.convert_version(model, TRACED_OPSET)
    for node in nodes(model):
        node.domain = "" if node.domain == HIDDEN else node.domain
    return model


def _adapt_ends(graph: GraphProto, file: OnnxFile, shape: tuple[int | str, ...], output: tuple[int, ...]) -> None:
    """Makes it take and give float32, with the pixels' channels first. Steps that undo each other fold away later."""
    signature = file.signature
    layout = helper.make_node("Identity", ["tersa/cast"], [signature.input])
    if signature.channels_last:
        layout = helper.make_node("Transpose", ["tersa/cast"], [signature.input], perm=(0, 2, 3, 1))
    first = [
        helper.make_node("Round" if signature.input_type == "uint8" else "Identity", [PIXELS], ["tersa/rounded"]),
        helper.make_node("Cast", ["tersa/rounded"], ["tersa/cast"], to=graph.input[0].type.tensor_type.elem_type),
        layout,
    ]
    for node in reversed(first):
        graph.node.insert(0, node)
    graph.initializer.append(numpy_helper.from_array(np.array([-1, *output], np.int64), "tersa/shape"))
    graph.node.append(helper.make_node("Reshape", [file.scores, "tersa/shape"], ["tersa/rows"]))
    graph.node.append(helper.make_node("Cast", ["tersa/rows"], [OUTPUT], to=TensorProto.FLOAT))
    graph.input[0].CopyFrom(helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, shape))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, None))
    graph.ClearField("value_info")


def _simplified(model: ModelProto, path: Path) -> Path:
    """ONNX Runtime's basic level folds constants and normalisations, and adds only standard operators."""
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    options, simplified = _options(LEVELS.ORT_ENABLE_BASIC), path.with_stem(f"{path.stem}-simplified")
    options.optimized_model_filepath = str(simplified)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{path.stem}.bin")
    # That fusion would put two Reshapes around each linear layer.
    onnxruntime.InferenceSession(path, options, [CPU], disabled_optimizers=["MatMulAddFusion"])
    return simplified


def _with_shapes(path: Path, shape: tuple[int, ...]) -> ModelProto:
    """Reads a model, with every value's shape as a run shows it. Inference stops at branches and unknown operators."""
    graph = (model := onnx.load(path)).graph
    names = [name for node in graph.node for name in node.output if name]
    [values] = _probed(path, [], names, [pixels := np.zeros(shape, np.float32)])
    found = {
        name: helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in zip([PIXELS, *names], [pixels, *values], strict=True)
        if isinstance(value, np.ndarray)
    }
    graph.input[0].CopyFrom(found.pop(PIXELS))
    graph.output[0].CopyFrom(found.pop(OUTPUT))
    graph.ClearField("value_info")
    graph.value_info.extend(found.values())
    return model


def _probed(path: Path, added: Sequence[NodeProto], names: Sequence[str], batches: Sequence[np.ndarray]) -> list[Any]:
    """The named values, for each batch of pixels."""
    model, exposed = onnx.load(path, load_external_data=False), path.with_stem(f"{path.stem}-exposed")
    model.graph.node.extend(added)
    model.graph.output.extend(ValueInfoProto(name=name) for name in names if name != OUTPUT)
    onnx.save(model, exposed)
    session = onnxruntime.InferenceSession(exposed, _options(LEVELS.ORT_DISABLE_ALL), [CPU])
    return [session.run([*names], {PIXELS: pixels}) if names else [] for pixels in batches]


def _options(level: int) -> onnxruntime.SessionOptions:
    """For a session that runs once or twice at most."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 4, 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options
