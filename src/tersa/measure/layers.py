"""Attention layers side by side, over a range of lengths."""

import copy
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
from tersa.measure.own_layers import own_copy, stated_sizes, takes_sequences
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

Layer = str | nn.Module | Build

MAX_WIDTH = 16_384
COPIES = 16  # of its input, that a layer may hold at once


def layers_by_name() -> dict[str, Build]:
    """Returns how to build each layer that can be timed."""
    return builders("block") | builders("layer")


def bench_layers(
    given: Sequence[Layer],
    batch: int,
    rounds: int,
    device: torch.device,
    threads: int,
    lengths: str | Sequence[int | str] = "256,1k,4k",
    width: int | None = None,
    heads: int | None = None,
    measurements: int | None = None,
    phi: str | None = None,
) -> dict[str, Any]:
    """Times every layer at every length in one interleaved run. The first module sets any size that is left out."""
    stated = next((stated_sizes(one) for one in given if isinstance(one, nn.Module)), {})
    width = stated.get("width", 512) if width is None else width
    heads = stated.get("heads", math.gcd(width, 8)) if heads is None else heads
    names = [one if isinstance(one, str) else getattr(one, "__name__", type(one).__name__) for one in given]
    sizes, csat = read_lengths(lengths), {"measurements": measurements, "phi": phi}
    if (csat := {key: value for key, value in csat.items() if value is not None}) and "csat" not in names:
        raise TersaError("measurements and phi are for the layer csat. Leave them out.")
    checked(Mixing, csat)
    check_heads(width, heads)
    if width > MAX_WIDTH:
        raise TersaError(f"Give a width of at most {MAX_WIDTH:,}.")
    tokens = [math.prod(size) for size in sizes]
    needed = 4 * batch * (width * len(names) * sum(tokens) + (COPIES * width + BLOCK) * max(tokens))
    check_room(
        needed + 40 * (measurements or 0) * max(tokens), device, "A run at these lengths", "Choose shorter ones."
    )
    with torch.random.fork_rng([]), torch_threads(threads), torch.no_grad():
        layers = [_built(one, width, heads, csat).eval() for one in given]
        on_maps = [_takes_maps(one, layer, sizes[0], width) for one, layer in zip(given, layers, strict=True)]
        layers = [layer.to(device) for layer in layers]
        cases = {f"{size} {n}": (size, n) for size in sizes for n in range(len(names))}
        inputs = {key: _input(on_maps[n], size, batch, width).to(device) for key, (size, n) in cases.items()}
        runs = {key: partial(_call, layers[n], inputs[key]) for key, (_, n) in cases.items()}
        timings, rows = time_interleaved(runs, rounds), []
        for key, (size, n) in cases.items():
            before, x = sizes.index(size) - 1, inputs[key]
            gmacs = _gmacs(layers[n], x[:1])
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


def _built(layer: Layer, width: int, heads: int, csat: dict[str, Any]) -> nn.Module:
    if isinstance(layer, str):
        return layers_by_name()[layer](width, heads, **(csat if layer == "csat" else {}))
    return own_copy(layer if isinstance(layer, nn.Module) else layer(width, heads))


def _takes_maps(given: Layer, layer: nn.Module, size: Size, width: int) -> bool | None:
    """None if it takes both."""
    if isinstance(layer, ReuseAttention | MultiHeadAttention) and isinstance(given, str):
        return None
    if isinstance(given, str):
        return given not in builders("layer")
    return not takes_sequences(layer, _input(False, size, 1, width), _input(True, size, 1, width))


def _input(is_map: bool | None, size: Size, batch: int, width: int) -> Tensor:
    """A layer that needs a map gets the squarest one of that many tokens."""
    size = (math.prod(size),) if is_map is False else size
    if len(size) == 1 and is_map:
        height = next(side for side in range(math.isqrt(size[0]), 0, -1) if size[0] % side == 0)
        size = height, size[0] // height
    x = torch.randn(batch, *size, width)
    return x if len(size) == 1 else x.permute(0, 3, 1, 2)


def _gmacs(layer: nn.Module, x: Tensor) -> float:
    """Counts on shapes alone where it can, as a count holds the whole attention map."""
    try:
        return gmacs_of(copy.deepcopy(layer).to("meta"), x.to("meta"))
    except (RuntimeError, NotImplementedError):  # its work depends on values
        return gmacs_of(layer, x)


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
