"""A rewrite that every traced graph gets."""

from onnx_ir import Graph

from tersa.graph.nodes import array, is_constant, options, static_shape


def with_global_pooling(graph: Graph) -> Graph:
    """A mean over a whole map becomes a pooling, which ONNX Runtime does in its convolutions' own layout."""
    for node in graph:
        is_mean = node.op_type == "ReduceMean" and len(node.inputs) == 2 and is_constant(node.inputs[1])
        of_map = is_mean and len(static_shape(node.inputs[0])) == 4 and {*array(node.inputs[1]) % 4} == {2, 3}
        if of_map and options(node).get("keepdims", 1):
            node.op_type = "GlobalAveragePool"
            node.resize_inputs(1)
            node.attributes.clear()
    return graph
