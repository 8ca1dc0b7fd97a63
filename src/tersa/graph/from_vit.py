"""Our ViT as an ONNX graph of standard operators.

It follows the PyTorch model step by step. Written directly, a candidate takes a moment to build rather than a trace of
the whole model, so the search can time and score the very file that it would ship.
"""

import numpy as np
from onnx_ir import Graph, Value
from torch import nn

from tersa.graph.nodes import LAYER, WIDE
from tersa.graph.positions import Placed, PositionWriter
from tersa.graph.saving import onnx_bytes
from tersa.graph.trace import layer_graph, reducer_graph
from tersa.graph.writer import BATCH, Operand, Writer
from tersa.models.layers import QUERY_STRIDE, Attention, AttentionPool, Block, Mlp, SwappedBlock
from tersa.models.spec import Spec, output_name
from tersa.models.vit import ViT, is_in_block
from tersa.nn.clca import AggregationHead, CacheStep

SUMMARIES = "summaries"  # the name of what a refitted head reads


def export(vit: ViT) -> bytes:
    """Writes a ViT as an ONNX file, in float32."""
    graph = vit_graph(vit)
    graph.outputs[0].name = output_name(vit.spec)
    return onnx_bytes(graph)


def vit_graph(vit: ViT) -> Graph:
    """It takes any batch, unless a part of it was traced."""
    spec = vit.spec
    batch = 1 if spec.wrapper else BATCH
    writer = Writer.new((batch, *spec.preprocess.shape))
    output = VitWriter(writer, vit).write(unwrapped(writer, spec, writer.input))
    return writer.finish(output, (batch, *spec.output_shape))


def unwrapped(writer: Writer, spec: Spec, pixels: Value) -> Value:
    """Writes what the user's module does to the pixels before its ViT gets them."""
    if spec.wrapper and spec.wrapper.before:
        return writer.inline("before/", spec.wrapper.before.traced, pixels)[0]
    return pixels


class VitWriter:
    def __init__(self, writer: Writer, vit: ViT) -> None:
        self.op, self.multi_op, self.slice, self.inline = writer.op, writer.multi_op, writer.slice, writer.inline
        self.writer, self.vit, self.arch = writer, vit, vit.spec.architecture
        self.positions = PositionWriter(writer, vit)
        self.layers = {part: name for name, part in vit.named_modules() if name == "embed" or is_in_block(name)}
        self.after_blocks: list[tuple[Value, Value | None]] = []  # the tokens and their sizes

    def write(self, pixels: Value) -> Value:
        vit, arch = self.vit, self.arch
        self.batch = self.op("Shape", pixels, end=1)
        x = self.op(
            "Add", self.norm(vit.patch_norm, self.linear(vit.embed, self.patches(pixels))), vit.patch_positions()
        )
        leading = vit.leading()
        if leading.numel():
            x = self.op("Concat", self.per_image(leading, *leading.shape[1:]), x, axis=1)
        x, sizes, length = self.norm(vit.input_norm, x), None, leading.shape[1] + arch.patches
        cache: list[Value] = []
        summaries = []
        for index, block in enumerate(vit.blocks):
            assert isinstance(block, Block | SwappedBlock)
            protected = vit.spec.protected[index]
            # Stating the length matters: ONNX infers an attention map of unknown length to be empty.
            x = self.op("Reshape", x, [-1, length, arch.width])
            if isinstance(block, SwappedBlock):
                x = self.swapped_block(block, x, length)
            else:
                x, sizes = self.block(block, x, sizes, protected, length, vit.removals[index])
            length -= vit.removals[index]
            self.after_blocks.append((x, sizes))
            if index in vit.summarized:
                summaries.append(self.slice(x, stop=1) if arch.class_token else self.patch_mean(x, sizes, protected))
            if step := vit.cache_steps.get(index):
                x, sizes, cache = self.cache_step(step, x, sizes, cache)
                length += step.release
        if vit.aggregation is not None:
            return self.aggregation(vit.aggregation, self.op("Concat", *summaries, axis=1))
        if vit.correction is None:
            return self.finish(x, sizes)
        read = self.op("Flatten", self.op("Concat", *summaries, axis=1))
        read.name = SUMMARIES
        return self.op("Add", self.finish(x, sizes), self.linear(vit.correction, read))

    def finish(self, x: Value, sizes: Value | None) -> Value:
        vit, arch, wrapper = self.vit, self.arch, self.vit.spec.wrapper
        if not arch.pools:
            x = self.positions.in_place(self.norm(vit.norm, x))
            if wrapper and wrapper.after:
                spread = self.op("Gather", x, wrapper.spread(arch), axis=1)
                return self.inline("after/", wrapper.after.traced, spread)[0]
            return x
        if arch.final_norm == "before_pooling":
            x = self.pool(self.norm(vit.norm, x), sizes)
        else:
            x = self.norm(vit.norm, self.pool(x, sizes))
        x = x if vit.projection is None else self.linear(vit.projection, x)
        x = self.op("Div", x, self.op("Max", self.op("ReduceL2", x, [1]), np.float32(1e-12))) if arch.cosine_head else x
        return x if vit.head is None else self.linear(vit.head, x)

    def patches(self, pixels: Value) -> Value:
        (rows, columns), (height, width) = self.arch.grid, self.arch.patch_size
        if (rows * height, columns * width) != self.arch.image_size:
            pixels = self.op("Slice", pixels, [0, 0], [rows * height, columns * width], [2, 3])
        cells = self.op("Reshape", pixels, [0, 0, rows, height, columns, width])
        cells = self.op("Transpose", cells, perm=[0, 2, 4, 1, 3, 5])
        return self.op("Reshape", cells, [0, rows * columns, self.arch.channels * height * width])

    def swapped_block(self, block: SwappedBlock, x: Value, length: int) -> Value:
        if block.attention is not None:
            graph = layer_graph(block.attention, length, self.arch.width)
            [attended] = self.inline(f"{self.layers[block.attention]}/", graph, self.norm(block.norm1, x))
            x = self.op("Add", x, attended)
        x = self.slice(x, stop=block.queries)
        return self.op("Add", x, self.mlp(block.mlp, self.norm(block.norm2, x)))

    def block(
        self, block: Block, x: Value, sizes: Value | None, protected: int, length: int, remove: int
    ) -> tuple[Value, Value | None]:
        normed = self.norm(block.norm1, x)
        readers = self.slice(normed, stop=block.queries)
        at = self.positions.placed(protected, length)
        attended, keys, contents, *maps = self.attention(
            block.attention, readers, block.queries or length, normed, sizes, at, with_map=block.reducer is not None
        )
        x = self.op("Add", self.slice(x, stop=block.queries), attended)
        if block.reducer is not None:
            rows = self.op("Gather", maps[0], range(0, length, QUERY_STRIDE), axis=2)
            rows = self.op("ReduceMean", rows, [1], keepdims=0)
            mean = self.op("ReduceMean", rows, [1], keepdims=0)
            widths = block.attention.key.out_features, block.attention.out.in_features
            x, sizes, destinations = self.inline(
                "reducer/",
                reducer_graph(block.reducer, length, *widths, one=remove == 1),
                x,
                keys,
                contents,
                sizes or self.per_image(np.float32(1), length),
                self.op("Gather", rows, 0, axis=1) if block.class_token else mean,
                mean,
                np.zeros(remove, np.float32),
                np.zeros((1, length), np.float32),
                mark=WIDE,
            )
            self.positions.follow(destinations, protected)
        return self.op("Add", x, self.mlp(block.mlp, self.norm(block.norm2, x))), sizes

    def attention(
        self,
        layer: Attention,
        readers: Value,
        queries: int,
        x: Value,
        sizes: Value | None,
        at: Placed,
        with_map: bool = False,
    ) -> list[Value]:
        """The output, the keys, the values and, on request, the attention map."""
        keys = self.placed(layer, self.linear(layer.key, x), layer.key_norm, at.rotation)
        values = self.linear(layer.value, x)
        rotation = at.rotation and self.slice(at.rotation, stop=queries)
        operands = [self.placed(layer, self.linear(layer.query, readers), layer.query_norm, rotation), keys, values]
        bias = sizes and self.op("Unsqueeze", self.op("Log", sizes), [1, 2])
        if layer.relative_bias is not None and at.offsets:
            relative = self.op("Gather", layer.relative_bias, self.slice(at.offsets, stop=queries))
            relative = self.op("Transpose", relative, perm=[0, 3, 1, 2])
            operands.append(self.op("Add", relative, bias) if bias else relative)
        elif bias:
            operands.append(self.op("Expand", bias, [1, 1, queries, 1]))
        mixed, *others = self.multi_op(
            "Attention",
            4 if with_map else 1,
            *operands,
            q_num_heads=layer.heads,
            kv_num_heads=layer.heads,
            scale=(layer.key.out_features // layer.heads) ** -0.5,
            qk_matmul_output_mode=3 if with_map else None,  # after the softmax
        )
        for cache in others[:2]:
            cache.name = ""  # left out
        return [self.linear(layer.out, self.norm(layer.norm, mixed)), keys, values, *others[2:]]

    def placed(
        self, layer: Attention, x: Value, norm: nn.LayerNorm | nn.RMSNorm | None, rotation: Value | None
    ) -> Value:
        if norm is not None:
            x = self.op("Reshape", self.norm(norm, self.op("Reshape", x, [0, 0, layer.heads, -1])), [0, 0, -1])
        if rotation is None:
            return x
        tables = self.multi_op("Split", 2, self.per_image(rotation, 1, 1), axis=2, num_outputs=2)
        return self.op("RotaryEmbedding", x, *tables, num_heads=layer.heads, interleaved=int(layer.interleaved))

    def mlp(self, mlp: Mlp, x: Value) -> Value:
        hidden = self.linear(mlp.up, x)
        if mlp.gate is None:
            hidden = self.activate(hidden)
        else:
            hidden = self.op("Mul", self.activate(self.linear(mlp.gate, x)), hidden)
        return self.linear(mlp.down, self.norm(mlp.norm, hidden))

    def activate(self, x: Value) -> Value:
        match self.arch.activation:
            case "gelu":
                return self.op("Gelu", x)
            case "gelu_tanh":
                return self.op("Gelu", x, approximate="tanh")
            case "quick_gelu":
                return self.op("Mul", x, self.op("Sigmoid", self.op("Mul", x, np.float32(1.702))))
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "relu":
                return self.op("Relu", x)

    def pool(self, x: Value, sizes: Value | None) -> Value:
        arch = self.arch
        if arch.tokens_read:
            return self.op("Flatten", self.slice(x, stop=arch.tokens_read))
        start = 0 if arch.pool_prefix else self.vit.spec.protected[-1]
        if self.vit.attention_pool is not None:
            return self.attention_pool(
                self.vit.attention_pool, self.slice(x, start), sizes and self.slice(sizes, start)
            )
        mean = self.op("Flatten", self.patch_mean(x, sizes, start))
        return mean if arch.pooling == "mean" else self.op("Concat", self.op("Gather", x, 0, axis=1), mean, axis=1)

    def patch_mean(self, x: Value, sizes: Value | None, start: int) -> Value:
        if sizes is None:
            return self.op("ReduceMean", self.slice(x, start), [1])
        sizes = self.op("Unsqueeze", self.slice(sizes, start), [1])
        total = self.op("Max", self.op("ReduceSum", sizes, [2]), np.float32(1))
        return self.op("MatMul", self.op("Div", sizes, total), self.slice(x, start))

    def cache_step(
        self, step: CacheStep, x: Value, sizes: Value | None, cache: list[Value]
    ) -> tuple[Value, Value | None, list[Value]]:
        fresh = [
            self.patch_mean(x, sizes, step.protected)
            if kind == "mean"
            else self.slice(x, step.register, step.register + 1)
            for kind in step.cached
        ]
        if not step.release:
            return x, sizes, cache + fresh
        if step.late_fill:
            cache = fresh * (step.release // len(fresh))

        def insert(sequence: Value, *tokens: Value) -> Value:
            before, after = self.slice(sequence, stop=step.protected), self.slice(sequence, step.protected)
            return self.op("Concat", before, *tokens, after, axis=1)

        return insert(x, *cache), sizes and insert(sizes, self.per_image(np.float32(1), step.release)), fresh

    def aggregation(self, head: AggregationHead, stacked: Value) -> Value:
        channels = self.batch_norm(head.norm1, self.op("Transpose", stacked, perm=[0, 2, 1]))
        # As a product and a sum: ONNX Runtime takes a one-dimensional convolution one group at a time.
        filters = head.depthwise.weight.view(self.arch.width, 2, -1)
        mixed = self.op("ReduceSum", self.op("Mul", self.op("Unsqueeze", channels, [2]), filters), [3], keepdims=0)
        return self.linear(head.pointwise, self.op("Gelu", self.batch_norm(head.norm2, self.op("Flatten", mixed))))

    def attention_pool(self, pool: AttentionPool, x: Value, sizes: Value | None) -> Value:
        probe = self.per_image(pool.probe, 1, self.arch.width)
        pooled, *_ = self.attention(pool.attention, probe, 1, x, sizes, Placed())
        if pool.mlp is not None:
            pooled = self.op("Add", pooled, self.mlp(pool.mlp, self.norm(pool.norm, pooled)))
        return self.op("Flatten", pooled)

    def linear(self, layer: nn.Linear, x: Value) -> Value:
        product = self.writer.node("MatMul", 1, x, layer.weight.T)
        if layer in self.layers:
            product.meta[LAYER], product.outputs[0].name = True, self.layers[layer]
        return self.op("Add", product.outputs[0], layer.bias)

    def norm(self, norm: nn.LayerNorm | nn.RMSNorm | None, x: Value) -> Value:
        if norm is None:
            return x
        kind = "RMSNormalization" if self.arch.norm == "rms" else "LayerNormalization"
        return self.op(kind, x, *norm.parameters(), epsilon=norm.eps)

    def batch_norm(self, norm: nn.BatchNorm1d, x: Value) -> Value:
        assert norm.running_mean is not None and norm.running_var is not None
        return self.op(
            "BatchNormalization", x, norm.weight, norm.bias, norm.running_mean, norm.running_var, epsilon=norm.eps
        )

    def per_image(self, constant: Operand, *shape: int) -> Value:
        return self.op("Expand", constant, self.op("Concat", self.batch, shape, axis=0))
