"""Our ViT as an ONNX file of standard operators.

It follows the PyTorch model step by step. Written directly, a candidate takes a moment to build rather than a trace of
the whole model, so the search can time and score the very file that it would ship.
"""

from collections.abc import Mapping

import numpy as np
from torch import nn

from tersa.deploy.computation import Computation
from tersa.deploy.export_positions import Placed, PositionWriter
from tersa.deploy.graph import Graph, Operand
from tersa.deploy.int8 import Int8Linear, Int8Writer
from tersa.deploy.trace import reducer_graph
from tersa.deploy.traced import Copier
from tersa.models.layers import QUERY_STRIDE, Attention, AttentionPool, Block, Mlp
from tersa.models.spec import Spec, output_name
from tersa.models.vit import ViT
from tersa.nn.clca import AggregationHead, CacheStep


def export(vit: ViT) -> bytes:
    """Writes a ViT as an ONNX file, in float32."""
    return vit_computation(vit).onnx()


def vit_computation(vit: ViT, int8: Mapping[str, Int8Linear] | None = None) -> Computation:
    """States what a ViT computes, with the layers named in `int8` quantised."""

    def write(graph: Graph, pixels: str) -> str:
        return VitWriter(graph, vit, int8).write(unwrapped(graph, spec, pixels))

    # Dynamic int8 takes one scale per call, so an answer would depend on its batch. A wrapper was traced for one image.
    spec, dynamic = vit.spec, any(layer.range is None for layer in (int8 or {}).values())
    return Computation(
        write, spec.preprocess.shape, output_name(spec), spec.output_shape, dynamic or bool(spec.wrapper)
    )


def unwrapped(graph: Graph, spec: Spec, pixels: str) -> str:
    """Writes what the user's module does to the pixels before its ViT gets them."""
    return Copier(graph, spec.wrapper.before.traced).write(pixels) if spec.wrapper and spec.wrapper.before else pixels


class VitWriter:
    def __init__(self, graph: Graph, vit: ViT, int8: Mapping[str, Int8Linear] | None) -> None:
        self.op, self.multi_op, self.slice, self.inline = graph.op, graph.multi_op, graph.slice, graph.inline
        self.graph, self.vit, self.arch = graph, vit, vit.spec.architecture
        self.positions = PositionWriter(graph, vit)
        self.int8 = {vit.get_submodule(name): layer for name, layer in (int8 or {}).items()}
        self.int8_writer = Int8Writer(graph)
        self.after_blocks: list[tuple[str, str | None]] = []  # the tokens and their sizes

    def write(self, pixels: str) -> str:
        vit, arch = self.vit, self.arch
        self.batch = self.op("Shape", pixels, end=1)
        x = self.op("Add", self.norm(vit.patch_norm, self.linear(vit.embed, self.patches(pixels))), vit.positions)
        leading = vit.leading()
        if leading.numel():
            x = self.op("Concat", self.per_image(leading, *leading.shape[1:]), x, axis=1)
        x, sizes, length = self.norm(vit.input_norm, x), None, leading.shape[1] + arch.patches
        cache: list[str] = []
        summaries = []
        for index, block in enumerate(vit.blocks):
            assert isinstance(block, Block)
            protected = vit.spec.protected[index]
            # Stating the length matters: ONNX infers an attention map of unknown length to be empty.
            x = self.op("Reshape", x, [-1, length, arch.width])
            x, sizes = self.block(block, x, sizes, protected, length)
            length -= block.remove
            self.after_blocks.append((x, sizes))
            if index in vit.summarized:
                summaries.append(self.slice(x, stop=1) if arch.class_token else self.patch_mean(x, sizes, protected))
            if step := vit.cache_steps.get(index):
                x, sizes, cache = self.cache_step(step, x, sizes, cache)
                length += step.release
        if vit.aggregation is not None:
            return self.aggregation(vit.aggregation, self.op("Concat", *summaries, axis=1))
        return self.finish(x, sizes)

    def finish(self, x: str, sizes: str | None) -> str:
        vit, arch, wrapper = self.vit, self.arch, self.vit.spec.wrapper
        if not arch.pools:
            x = self.positions.in_place(self.norm(vit.norm, x))
            if wrapper and wrapper.after:
                spread = self.op("Gather", x, wrapper.spread(arch), axis=1)
                return Copier(self.graph, wrapper.after.traced).write(spread)
            return x
        if arch.final_norm == "before_pooling":
            x = self.pool(self.norm(vit.norm, x), sizes)
        else:
            x = self.norm(vit.norm, self.pool(x, sizes))
        x = x if vit.projection is None else self.linear(vit.projection, x)
        x = self.op("Div", x, self.op("Max", self.op("ReduceL2", x, [1]), np.float32(1e-12))) if arch.cosine_head else x
        return x if vit.head is None else self.linear(vit.head, x)

    def patches(self, pixels: str) -> str:
        (rows, columns), (height, width) = self.arch.grid, self.arch.patch_size
        if (rows * height, columns * width) != self.arch.image_size:
            pixels = self.op("Slice", pixels, [0, 0], [rows * height, columns * width], [2, 3])
        cells = self.op("Reshape", pixels, [0, 0, rows, height, columns, width])
        cells = self.op("Transpose", cells, perm=[0, 2, 4, 1, 3, 5])
        return self.op("Reshape", cells, [0, rows * columns, self.arch.channels * height * width])

    def block(self, block: Block, x: str, sizes: str | None, protected: int, length: int) -> tuple[str, str | None]:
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
                reducer_graph(block.reducer, length, *widths, one=block.remove == 1 and not self.graph.takes_empty),
                x,
                keys,
                contents,
                sizes or self.per_image(np.float32(1), length),
                self.op("Gather", rows, 0, axis=1) if block.class_token else mean,
                mean,
                np.zeros(block.remove, np.float32),
                np.zeros((1, length), np.float32),
            )
            self.positions.follow(destinations, protected)
        return self.op("Add", x, self.mlp(block.mlp, self.norm(block.norm2, x))), sizes

    def attention(
        self,
        layer: Attention,
        readers: str,
        queries: int,
        x: str,
        sizes: str | None,
        at: Placed,
        with_map: bool = False,
    ) -> list[str]:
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
        mixed, *maps = self.multi_op(
            "Attention",
            [True, False, False, True] if with_map else 1,
            *operands,
            q_num_heads=layer.heads,
            kv_num_heads=layer.heads,
            scale=(layer.key.out_features // layer.heads) ** -0.5,
            qk_matmul_output_mode=3 if with_map else None,  # after the softmax
        )
        return [self.linear(layer.out, self.norm(layer.norm, mixed)), keys, values, *maps]

    def placed(self, layer: Attention, x: str, norm: nn.LayerNorm | nn.RMSNorm | None, rotation: str | None) -> str:
        if norm is not None:
            x = self.op("Reshape", self.norm(norm, self.op("Reshape", x, [0, 0, layer.heads, -1])), [0, 0, -1])
        if rotation is None:
            return x
        tables = self.multi_op("Split", 2, self.per_image(rotation, 1, 1), axis=2, num_outputs=2)
        return self.op("RotaryEmbedding", x, *tables, num_heads=layer.heads, interleaved=int(layer.interleaved))

    def mlp(self, mlp: Mlp, x: str) -> str:
        hidden = self.linear(mlp.up, x)
        if mlp.gate is None:
            hidden = self.activate(hidden)
        else:
            hidden = self.op("Mul", self.activate(self.linear(mlp.gate, x)), hidden)
        return self.linear(mlp.down, self.norm(mlp.norm, hidden))

    def activate(self, x: str) -> str:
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

    def pool(self, x: str, sizes: str | None) -> str:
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

    def patch_mean(self, x: str, sizes: str | None, start: int) -> str:
        if sizes is None:
            return self.op("ReduceMean", self.slice(x, start), [1])
        sizes = self.op("Unsqueeze", self.slice(sizes, start), [1])
        total = self.op("Max", self.op("ReduceSum", sizes, [2]), np.float32(1))
        return self.op("MatMul", self.op("Div", sizes, total), self.slice(x, start))

    def cache_step(
        self, step: CacheStep, x: str, sizes: str | None, cache: list[str]
    ) -> tuple[str, str | None, list[str]]:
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

        def insert(sequence: str, *tokens: str) -> str:
            before, after = self.slice(sequence, stop=step.protected), self.slice(sequence, step.protected)
            return self.op("Concat", before, *tokens, after, axis=1)

        return insert(x, *cache), sizes and insert(sizes, self.per_image(np.float32(1), step.release)), fresh

    def aggregation(self, head: AggregationHead, stacked: str) -> str:
        channels = self.batch_norm(head.norm1, self.op("Transpose", stacked, perm=[0, 2, 1]))
        # As a product and a sum: ONNX Runtime takes a one-dimensional convolution one group at a time.
        filters = head.depthwise.weight.view(self.arch.width, 2, -1)
        mixed = self.op("ReduceSum", self.op("Mul", self.op("Unsqueeze", channels, [2]), filters), [3], keepdims=0)
        return self.linear(head.pointwise, self.op("Gelu", self.batch_norm(head.norm2, self.op("Flatten", mixed))))

    def attention_pool(self, pool: AttentionPool, x: str, sizes: str | None) -> str:
        probe = self.per_image(pool.probe, 1, self.arch.width)
        pooled, *_ = self.attention(pool.attention, probe, 1, x, sizes, Placed())
        if pool.mlp is not None:
            pooled = self.op("Add", pooled, self.mlp(pool.mlp, self.norm(pool.norm, pooled)))
        return self.op("Flatten", pooled)

    def linear(self, layer: nn.Linear, x: str) -> str:
        int8 = self.int8.get(layer)
        if int8 is None:
            return self.op("Add", self.op("MatMul", x, layer.weight.T), layer.bias)
        return self.int8_writer.linear(int8, x)

    def norm(self, norm: nn.LayerNorm | nn.RMSNorm | None, x: str) -> str:
        if norm is None:
            return x
        kind = "RMSNormalization" if self.arch.norm == "rms" else "LayerNormalization"
        return self.op(kind, x, *norm.parameters(), epsilon=norm.eps)

    def batch_norm(self, norm: nn.BatchNorm1d, x: str) -> str:
        assert norm.running_mean is not None and norm.running_var is not None
        return self.op(
            "BatchNormalization", x, norm.weight, norm.bias, norm.running_mean, norm.running_var, epsilon=norm.eps
        )

    def per_image(self, constant: Operand, *shape: int) -> str:
        return self.op("Expand", constant, self.op("Concat", self.batch, shape, axis=0))
