"""A user's ONNX file as a graph: for one image, in float32, with its channels first and every shape known."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import onnxruntime
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from tersa.errors import TersaError, first_line
from tersa.graph.from_module import TRACED_OPSET, foreign_graph, has_subgraph
from tersa.graph.nodes import PRODUCTS
from tersa.graph.onnx_file import OnnxFile, graphs, nodes, required_inputs, tensors
from tersa.graph.session import RUNTIME_ERRORS
from tersa.models.traced_spec import Signature

PIXELS, OUTPUT = "tersa/pixels", "tersa/output"
CPU, LEVELS = "CPUExecutionProvider", onnxruntime.GraphOptimizationLevel
LEAST_IR_VERSION = 9  # that opset 20 needs


def import_graph(file: OnnxFile, shape: tuple[int, ...]) -> ir.Graph:
    """Reads the file's graph for one image of this (channels, height, width)."""
    model, batch = file.load(), file.signature.batch or 1
    _widen_float16(model)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model = _upgraded(model, Path(scratch, "upgraded.onnx"))
            _adapt_ends(model.graph, file.signature, (batch, *shape))
            model = _simplified(model, Path(scratch, "adapted.onnx"))
            if batch > 1:
                _for_one_image(model.graph, batch)
                path = Path(scratch, "single.onnx")
                model = _simplified(_without_weights(model, path), path)
        except (*RUNTIME_ERRORS, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise not_imported(file, first_line(error)[:300]) from error
    if branching := next(filter(has_subgraph, model.graph.node), None):
        raise not_imported(file, f"its {branching.op_type} is control flow that depends on the image")
    return foreign_graph(model.graph, _opset(model))


def not_imported(file: OnnxFile, cause: str) -> TersaError:
    """Makes the error for a graph that cannot be rebuilt."""
    cure = "with a batch that is free or 1" if (file.signature.batch or 1) > 1 else f"with opset {TRACED_OPSET}"
    return TersaError(
        f"The graph of {file.path} cannot be rebuilt for one image: {cause}. Export it again {cure}, and with no "
        "branches or loops."
    )


def _opset(model: ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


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
    return onnx.version_converter.convert_version(model, TRACED_OPSET) if _opset(model) < TRACED_OPSET else model


def _adapt_ends(graph: GraphProto, signature: Signature, shape: tuple[int, ...]) -> None:
    """Makes it take and give float32, with the pixels' channels first. Steps that undo each other fold away later."""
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
    graph.node.append(helper.make_node("Cast", [signature.output], [OUTPUT], to=TensorProto.FLOAT))
    graph.input[0].CopyFrom(helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, shape))
    graph.output[0].CopyFrom(helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, None))
    graph.ClearField("value_info")


def _simplified(model: ModelProto, path: Path) -> ModelProto:
    """ONNX Runtime's basic level folds constants and normalisations, and writes only standard operators."""
    onnx.save(model, path)
    options, simplified = _options(LEVELS.ORT_ENABLE_BASIC), path.with_stem(f"{path.stem}-simplified")
    options.optimized_model_filepath = str(simplified)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{path.stem}.bin")
    # That fusion would put two Reshapes around each linear layer.
    onnxruntime.InferenceSession(path, options, [CPU], disabled_optimizers=["MatMulAddFusion"])
    model = onnx.load(simplified)
    model.graph.value_info.extend(_inferred(simplified))
    return model


def _inferred(path: Path) -> list[ValueInfoProto]:
    """Every value's shape, as ONNX Runtime infers it. ONNX's own inference stops at that runtime's operators."""
    model = onnx.load(path, load_external_data=False)
    names = {name for node in model.graph.node for name in node.output} - {"", OUTPUT}
    model.graph.output.extend(ValueInfoProto(name=name) for name in names)
    exposed = path.with_stem(f"{path.stem}-exposed")
    onnx.save(model, exposed)
    values = onnxruntime.InferenceSession(exposed, _options(LEVELS.ORT_DISABLE_ALL), [CPU]).get_outputs()
    kinds = {"tensor(float)": TensorProto.FLOAT}
    return [
        helper.make_tensor_value_info(value.name, kinds.get(value.type, TensorProto.UNDEFINED), value.shape)
        for value in values
        if value.shape
    ]


def _options(level: int) -> onnxruntime.SessionOptions:
    """For a session that never runs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level, options.intra_op_num_threads = level, 4, 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _for_one_image(graph: GraphProto, batch: int) -> None:
    """A fixed batch is written into shapes and repeated constants. The caller checks that all of them were found."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type not in PRODUCTS):
        for place, name in enumerate(node.input):
            if name in constants:
                constant = numpy_helper.to_array(constants[name])
                is_shape = (node.op_type, place) in (("Reshape", 1), ("Expand", 1), ("Resize", 3))
                single = _divided(constant, batch) if is_shape else _one_row(constant, batch)
                if single is not constant:
                    node.input[place] = f"tersa/{len(graph.initializer)}"
                    graph.initializer.append(numpy_helper.from_array(single, node.input[place]))
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph.output[0].type.tensor_type.ClearField("shape")
    graph.ClearField("value_info")


def _divided(shape: np.ndarray, batch: int) -> np.ndarray:
    """The batch is in the first axis that it divides, unless an earlier one is left for the operator to work out."""
    for axis, size in enumerate(shape):
        if size <= 0:
            break
        if size % batch == 0:
            return np.where(np.arange(len(shape)) == axis, size // batch, shape)
    return shape


def _one_row(constant: np.ndarray, batch: int) -> np.ndarray:
    """Such as a class token that was repeated for each image."""
    repeated = constant.ndim > 1 and len(constant) == batch and (constant == constant[0]).all()
    return constant[:1] if repeated else constant
