"""A graph of opset 17, which old runtimes read. Newer operators are spelt out as they are written."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs, helper, numpy_helper

from tersa.deploy.graph import Graph, Operand
from tersa.errors import TersaError

PLAIN_OPSET, PLAIN_IR_VERSION = 17, 8
MAX_AXES = 64
REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"  # ReduceSum did not change
OWN_FORMS = "Attention", "RotaryEmbedding", "RMSNormalization"  # spelt out only as Tersa's ViT uses them
SAMPLING_MODES = {b"linear": "bilinear", b"cubic": "bicubic", b"nearest": "nearest"}


class PlainGraph(Graph):
    takes_empty = False  # OpenVINO and OpenCV fail on them, or crash
    packs_int8 = False

    def __init__(self) -> None:
        super().__init__(PLAIN_OPSET)
        self.model.ir_version = PLAIN_IR_VERSION

    def emit(self, node: onnx.NodeProto) -> None:
        options = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        if node.op_type == "Constant" and "value" in options:  # so that it is known
            self.constants[node.output[0]] = numpy_helper.to_array(options["value"]).ravel()[:MAX_AXES]
        if results := REWRITES.get(node.op_type, lambda *_, **__: None)(self, node, *node.input, **options):
            for result, name in zip(results, filter(None, node.output), strict=False):
                super().emit(helper.make_node("Identity", [result], [name]))
        else:
            super().emit(_as_of_plain_opset(node))

    def like(self, node: onnx.NodeProto, *operands: Operand) -> list[str]:
        if node.domain or node.op_type in OWN_FORMS:
            raise _too_new(f"the operator {node.op_type}")
        return super().like(node, *operands)

    def known(self, name: str) -> list[int]:
        if name not in self.constants:
            raise _too_new("an operator whose axes are computed")
        return list(self.constants[name].ravel().tolist())


def _too_new(what: str) -> TersaError:
    return TersaError(f"This model needs {what}, which opset {PLAIN_OPSET} lacks. Use --target onnxruntime.")


def _as_of_plain_opset(node: onnx.NodeProto) -> onnx.NodeProto:
    """Most operators have since only gained types, or options whose defaults change nothing."""
    if not defs.has(node.op_type, PLAIN_OPSET):
        raise _too_new(f"the operator {node.op_type}")
    old, new = defs.get_schema(node.op_type, PLAIN_OPSET), defs.get_schema(node.op_type)
    for option in [one for one in node.attribute if one.name not in old.attributes]:
        value, default = helper.get_attribute_value(option), new.attributes[option.name].default_value
        unchanged = default.type != AttributeProto.UNDEFINED and value == helper.get_attribute_value(default)
        if not (unchanged or (option.name == "dilations" and set(value) == {1})):
            raise _too_new(f"{node.op_type} with {option.name}")
        node.attribute.remove(option)
    if any(node.input[old.max_input :]) or any(one.s in (b"max", b"min", b"wrap") for one in node.attribute):
        raise _too_new(f"a newer form of {node.op_type}")
    return node


def _attention(
    graph: PlainGraph, node: onnx.NodeProto, query: str, key: str, value: str, bias: str = "", **options: Any
) -> list[str]:
    def by_head(x: str, order: Sequence[int]) -> str:
        return op("Transpose", op("Reshape", x, [0, 0, options["q_num_heads"], -1]), perm=order)

    op = graph.op
    queries = by_head(op("Mul", query, np.float32(options["scale"])), [0, 2, 1, 3])
    scores = op("MatMul", queries, by_head(key, [0, 2, 3, 1]))
    weights = op("Softmax", op("Add", scores, bias) if bias else scores, axis=3)
    mixed = op("Transpose", op("MatMul", weights, by_head(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return [op("Reshape", mixed, [0, 0, -1]), weights]


def _rotary(
    graph: PlainGraph, node: onnx.NodeProto, x: str, cos: str, sin: str, num_heads: int, interleaved: int
) -> list[str]:
    op, pair = graph.op, 4 if interleaved else 3
    pairs = op("Reshape", x, [0, 0, num_heads, -1, 2] if interleaved else [0, 0, num_heads, 2, -1])
    first, second = graph.multi_op("Split", 2, pairs, axis=pair)
    cos, sin = (op("Unsqueeze", table, [2, pair]) for table in (cos, sin))
    real = op("Sub", op("Mul", first, cos), op("Mul", second, sin))
    imaginary = op("Add", op("Mul", first, sin), op("Mul", second, cos))
    return [op("Reshape", op("Concat", real, imaginary, axis=pair), [0, 0, -1])]


def _gelu(graph: PlainGraph, node: onnx.NodeProto, x: str, approximate: bytes = b"none") -> list[str]:
    """In the forms that runtimes fuse again."""
    op = graph.op
    if approximate == b"tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, np.float32(3)), np.float32(0.044715)))
        curve = op("Tanh", op("Mul", cubic, np.float32(math.sqrt(2 / math.pi))))
    else:
        curve = op("Erf", op("Div", x, np.float32(math.sqrt(2))))
    return [op("Mul", op("Mul", x, op("Add", curve, np.float32(1))), np.float32(0.5))]


def _rms_norm(graph: PlainGraph, node: onnx.NodeProto, x: str, gain: str, epsilon: float) -> list[str]:
    op = graph.op
    mean_square = op("ReduceMean", op("Pow", x, np.float32(2)), axes=[-1])
    return [op("Mul", op("Div", x, op("Sqrt", op("Add", mean_square, np.float32(epsilon)))), gain)]


def _mish(graph: PlainGraph, node: onnx.NodeProto, x: str) -> list[str]:
    return [graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))]


# These change a node where it stands.


def _reduce(graph: PlainGraph, node: onnx.NodeProto, x: str, axes: str = "", /, **options: Any) -> None:
    node.attribute.extend([helper.make_attribute("axes", graph.known(axes))] if axes else [])
    del node.input[1:]


def _split(graph: PlainGraph, node: onnx.NodeProto, *inputs: str, **options: Any) -> None:
    """With no sizes, the parts are equal. A runtime refuses them if they cannot be."""
    for option in [one for one in node.attribute if one.name == "num_outputs"]:
        node.attribute.remove(option)


def _grid_sample(graph: PlainGraph, node: onnx.NodeProto, *inputs: str, **options: Any) -> None:
    for option in [one for one in node.attribute if one.name == "mode"]:
        option.s = SAMPLING_MODES[option.s].encode()


REWRITES: dict[str, Callable[..., list[str] | None]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "Gelu": _gelu,
    "RMSNormalization": _rms_norm,
    "Mish": _mish,
    "Split": _split,
    "GridSample": _grid_sample,
    **{f"Reduce{kind}": _reduce for kind in REDUCTIONS},
}
