"""Attention layers side by side, over a range of lengths."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.measure.machine import describe_machine
from tersa.measure.memory import attention_traffic, peak_bytes
from tersa.measure.operations import gmacs_of
from tersa.measure.timer import time_interleaved
from tersa.models.attentions import Build, builders
from tersa.models.checked import checked
from tersa.models.devices import torch_threads
from tersa.models.room import check_room
from tersa.models.sequence.spec import Mixing
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.maps import check_heads
from tersa.nn.multi_head import MultiHeadAttention
from tersa.nn.reuse import BLOCK, ReuseAttention
from tersa.options import Size, read_lengths

MAX_WIDTH = 16_384
COPIES = 16  # of its input, that a layer may hold at once


def layers_by_name() -> dict[str, Build]:
    """Returns how to build each layer that can be timed."""
    return builders("layer") | builders("block")


def bench_layers(
    names: Sequence[str],
    batch: int,
    rounds: int,
    device: torch.device,
    threads: int,
    lengths: str | Sequence[int | str] = "256,1k,4k",
    width: int = 512,
    heads: int = 8,
    measurements: int | None = None,
    phi: str | None = None,
) -> dict[str, Any]:
    """Every layer at every length is timed in one interleaved run."""
    sizes, csat = read_lengths(lengths), {"measurements": measurements, "phi": phi}
    if (csat := {key: value for key, value in csat.items() if value is not None}) and "csat" not in names:
        raise TersaError("measurements and phi are for the layer csat. Leave them out.")
    checked(Mixing, csat)
    builds = [partial(layers_by_name()[name], width, heads, **(csat if name == "csat" else {})) for name in names]
    check_heads(width, heads)
    if width > MAX_WIDTH:
        raise TersaError(f"Give a width of at most {MAX_WIDTH:,}.")
    tokens = [math.prod(size) for size in sizes]
    needed = 4 * batch * (width * len(names) * sum(tokens) + (COPIES * width + BLOCK) * max(tokens))
    check_room(
        needed + 40 * (measurements or 0) * max(tokens), device, "A run at these lengths", "Choose shorter ones."
    )
    with torch.random.fork_rng([]), torch_threads(threads), torch.no_grad():
        layers = [build().eval().to(device) for build in builds]
        cases = {f"{size} {n}": (size, n) for size in sizes for n in range(len(names))}
        inputs = {key: _input(names[n], size, batch, width).to(device) for key, (size, n) in cases.items()}
        runs = {key: partial(_call, layers[n], inputs[key]) for key, (_, n) in cases.items()}
        timings, rows = time_interleaved(runs, rounds), []
        for key, (size, n) in cases.items():
            before, x = sizes.index(size) - 1, inputs[key]
            with torch.device("meta"):
                gmacs = gmacs_of(builds[n](), x[:1].to("meta"))
            traffic = _traffic(layers[n], x, math.prod(size), width, heads)
            rows.append(
                {
                    "length": "x".join(map(str, size)),
                    "layer": names[n],
                    "milliseconds": asdict(timings.milliseconds(key)),
                    "speedup": asdict(timings.speedup(key, over=f"{size} 0")),
                    "growth": asdict(timings.speedup(f"{sizes[before]} {n}", over=key)) if before >= 0 else None,
                    "gmacs": gmacs,
                    "parameters": sum(weight.numel() for weight in layers[n].parameters()),
                    "peak_mb": peak_bytes(runs[key], device) / 1e6,
                    "traffic_mb": traffic and 4 * batch * traffic / 1e6,
                }
            )
    machine = describe_machine(device, threads)
    return {
        "batch": batch,
        "width": width,
        "heads": heads,
        "rounds": timings.rounds,
        "machine": machine,
        "layers": rows,
    }


def _input(name: str, size: Size, batch: int, width: int) -> Tensor:
    """A layer that needs a map gets the squarest one of that many tokens."""
    size = (math.prod(size),) if name == "csat" else size
    if len(size) == 1 and name not in builders("layer"):
        height = next(side for side in range(math.isqrt(size[0]), 0, -1) if size[0] % side == 0)
        size = height, size[0] // height
    x = torch.randn(batch, *size, width)
    return x if len(size) == 1 else x.permute(0, 3, 1, 2)


def _call(layer: nn.Module, x: Tensor) -> None:
    layer(x)
    if x.is_cuda:
        torch.cuda.synchronize(x.device)


def _traffic(layer: nn.Module, x: Tensor, tokens: int, width: int, heads: int) -> int | None:
    if isinstance(layer, LocalGlobalAttention):
        return sum(attention_traffic(tokens, keys, width, heads) for keys in layer.keys_seen(*x.shape[2:]))
    if isinstance(layer, ReuseAttention | MultiHeadAttention):
        return attention_traffic(tokens, tokens, width, 1 if isinstance(layer, ReuseAttention) else heads)
    return None
