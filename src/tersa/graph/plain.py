"""Rewrites a graph for opset 17, which old runtimes read. Newer operators are spelt out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import AttributeProto, defs
from onnx_ir import Graph, Node, Value

from tersa.errors import TersaError
from tersa.graph.nodes import FOREIGN, options
from tersa.graph.writer import Writer, replace_value

PLAIN_OPSET = 17
REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"  # ReduceSum did not change
OWN_FORMS = "Attention", "RotaryEmbedding", "RMSNormalization"  # spelt out only as Tersa's ViT uses them
SAMPLING_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}


def spell_out(graph: Graph) -> Graph:
    """Changes the graph in place, and returns it."""
    for node in list(graph.all_nodes()):
        if node.domain or (node.op_type in OWN_FORMS and FOREIGN in node.meta):
            raise _too_new(f"the operator {node.op_type}")
        if node.op_type in SPELLINGS:
            results = SPELLINGS[node.op_type](Writer.before(node), *node.inputs, **options(node))
            for old, new in zip((node.outputs[0], node.outputs[-1]), results, strict=False):
                replace_value(old, new)
        else:
            ADJUSTMENTS.get(node.op_type, lambda _: None)(node)
            _as_of_plain_opset(node)
    graph.opset_imports.clear()
    graph.opset_imports[""] = PLAIN_OPSET
    return graph


def _too_new(what: str) -> TersaError:
    return TersaError(f"This model needs {what}, which opset {PLAIN_OPSET} lacks. Use --target onnxruntime.")


def _as_of_plain_opset(node: Node) -> None:
    """Most operators have since only gained types, or options whose defaults change nothing."""
    if not defs.has(node.op_type, PLAIN_OPSET):
        raise _too_new(f"the operator {node.op_type}")
    old, new = defs.get_schema(node.op_type, PLAIN_OPSET), defs.get_schema(node.op_type)
    for name in sorted(node.attributes.keys() - old.attributes.keys()):
        value, default = node.attributes.pop(name).value, new.attributes[name].default_value
        unchanged = default.type != AttributeProto.UNDEFINED and value == ir.serde.deserialize_attribute(default).value
        if not (unchanged or (name == "dilations" and set(value) == {1})):
            raise _too_new(f"{node.op_type} with {name}")
    if any(node.inputs[old.max_input :]) or any(value in ("max", "min", "wrap") for value in options(node).values()):
        raise _too_new(f"a newer form of {node.op_type}")


def _attention(
    writer: Writer, query: Value, key: Value, value: Value, bias: Value | None = None, **options: Any
) -> list[Value]:
    def by_head(x: Value, order: Sequence[int]) -> Value:
        return op("Transpose", op("Reshape", x, [0, 0, options["q_num_heads"], -1]), perm=order)

    op = writer.op
    queries = by_head(op("Mul", query, np.float32(options["scale"])), [0, 2, 1, 3])
    scores = op("MatMul", queries, by_head(key, [0, 2, 3, 1]))
    weights = op("Softmax", op("Add", scores, bias) if bias else scores, axis=3)
    mixed = op("Transpose", op("MatMul", weights, by_head(value, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return [op("Reshape", mixed, [0, 0, -1]), weights]


def _rotary(writer: Writer, x: Value, cos: Value, sin: Value, num_heads: int, interleaved: int) -> list[Value]:
    op, pair = writer.op, 4 if interleaved else 3
    pairs = op("Reshape", x, [0, 0, num_heads, -1, 2] if interleaved else [0, 0, num_heads, 2, -1])
    first, second = writer.multi_op("Split", 2, pairs, axis=pair)
    cos, sin = (op("Unsqueeze", table, [2, pair]) for table in (cos, sin))
    real = op("Sub", op("Mul", first, cos), op("Mul", second, sin))
    imaginary = op("Add", op("Mul", first, sin), op("Mul", second, cos))
    return [op("Reshape", op("Concat", real, imaginary, axis=pair), [0, 0, -1])]


def _gelu(writer: Writer, x: Value, approximate: str = "none") -> list[Value]:
    """In the forms that runtimes fuse again."""
    op = writer.op
    if approximate == "tanh":
        cubic = op("Add", x, op("Mul", op("Pow", x, np.float32(3)), np.float32(0.044715)))
        curve = op("Tanh", op("Mul", cubic, np.float32(math.sqrt(2 / math.pi))))
    else:
        curve = op("Erf", op("Div", x, np.float32(math.sqrt(2))))
    return [op("Mul", op("Mul", x, op("Add", curve, np.float32(1))), np.float32(0.5))]


def _rms_norm(writer: Writer, x: Value, gain: Value, epsilon: float) -> list[Value]:
    op = writer.op
    mean_square = op("ReduceMean", op("Pow", x, np.float32(2)), axes=[-1])
    return [op("Mul", op("Div", x, op("Sqrt", op("Add", mean_square, np.float32(epsilon)))), gain)]


def _mish(writer: Writer, x: Value) -> list[Value]:
    return [writer.op("Mul", x, writer.op("Tanh", writer.op("Softplus", x)))]


def _axes_as_option(node: Node) -> None:
    for axes in filter(None, node.inputs[1:]):
        if (known := ir.convenience.get_const_tensor(axes)) is None:
            raise _too_new("an operator whose axes are computed")
        node.attributes.add(ir.AttrInt64s("axes", known.numpy().ravel().tolist()))
    node.resize_inputs(1)


def _equal_parts(node: Node) -> None:
    """With no sizes, the parts are equal. A runtime refuses them if they cannot be."""
    node.attributes.pop("num_outputs", None)


def _old_sampling_mode(node: Node) -> None:
    if mode := options(node).get("mode"):
        node.attributes["mode"] = ir.AttrString("mode", SAMPLING_MODES[mode])


# Each gives what replaces the node's first output and, for Attention, its last.
SPELLINGS: dict[str, Callable[..., list[Value]]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "Gelu": _gelu,
    "RMSNormalization": _rms_norm,
    "Mish": _mish,
}
ADJUSTMENTS: dict[str, Callable[[Node], None]] = {
    "Split": _equal_parts,
    "GridSample": _old_sampling_mode,
    **{f"Reduce{kind}": _axes_as_option for kind in REDUCTIONS},
}
