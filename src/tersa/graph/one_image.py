"""Rewrites a graph of a fixed batch for one image. That batch is written into its shapes and repeated constants."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from tersa.graph.nodes import PRODUCTS

SHAPES = ("Reshape", 1), ("Expand", 1), ("Resize", 3)  # the inputs that give an operator's output its shape

# Adds these nodes to the graph for a moment, and gives their named outputs for each batch of pixels.
Probe = Callable[[Sequence[NodeProto], Sequence[str], Sequence[np.ndarray]], list[list[np.ndarray]]]


class Share(NamedTuple):
    """Where the first image lies in a value."""

    axis: int  # from the end
    length: int  # of that axis
    places: np.ndarray


def for_one_image(graph: GraphProto, shape: tuple[int, ...], probe: Probe) -> None:
    """`shape` is the input's, with the batch. The caller checks that the new graph gives the same outputs."""
    constants, batch = {tensor.name: tensor for tensor in graph.initializer}, shape[0]
    sites = [
        (node, place)
        for node in graph.node
        for place, name in enumerate(node.input)
        if name in constants and _may_hold_the_batch(node, place, constants[name], batch)
    ]
    shares = _first_image_in({node.output[0] for node, _ in sites}, shape, probe)
    for node, place in sites:
        constant, share = numpy_helper.to_array(constants[node.input[place]]).copy(), shares[node.output[0]]
        is_shape = (node.op_type, place) in SHAPES
        sizes = constant if is_shape else constant.shape
        if is_shape and len(constant) == 1 and constant[0] > 0:  # flat, so the sum has hidden it
            constant //= batch
        elif not (share and len(sizes) >= -share.axis and sizes[share.axis] == share.length):
            continue
        elif is_shape:
            constant[share.axis] //= batch
        else:
            constant = constant.take(share.places, share.axis)
        node.input[place] = f"tersa/{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(constant, node.input[place]))
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph.ClearField("value_info")


def _may_hold_the_batch(node: NodeProto, place: int, constant: TensorProto, batch: int) -> bool:
    is_weight = PRODUCTS.get(node.op_type) == place
    return (node.op_type, place) in SHAPES or (not is_weight and any(size % batch == 0 for size in constant.dims[:-1]))


def _first_image_in(names: set[str], shape: tuple[int, ...], probe: Probe) -> dict[str, Share | None]:
    """Changes that image alone, and sees what moves. Each value's last axis is summed, which bounds the memory."""
    nodes = [helper.make_node("Constant", [], ["tersa/last"], value_ints=[-1])]
    for name in names:
        nodes.append(helper.make_node("Cast", [name], [f"tersa/float {name}"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("ReduceL1", [f"tersa/float {name}", "tersa/last"], [f"tersa/sum {name}"]))
    first, second = np.random.default_rng(0).uniform(0, 4, (2, *shape)).astype(np.float32)
    second[1:] = first[1:]
    before, after = probe(nodes, [f"tersa/sum {name}" for name in names], [first, second])
    return {name: _share(one != other, shape[0]) for name, one, other in zip(names, before, after, strict=True)}


def _share(moved: np.ndarray, batch: int) -> Share | None:
    for axis, length in enumerate(moved.shape):
        places = np.flatnonzero(np.moveaxis(moved, axis, 0).reshape(length, -1).any(1))
        if length % batch == 0 and 0 < len(places) <= length // batch:
            return Share(axis - moved.ndim, length, places)
    return None
