"""A layer's memory: as measured, and as the formula of the Reuse Attention paper has it."""

import json
import os
import tempfile
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes to stderr at each start and stop


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that PyTorch's allocator holds during the call, over what it held before. Kernels' buffers count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event["name"] == "[memory]"]
    return max(accumulate((event["args"]["Bytes"] for event in sorted(events, key=lambda e: e["ts"])), initial=0))


def attention_traffic(queries: int, keys: int, width: int, maps: int) -> int:
    """Numbers moved by unfused attention: Q, K, V and the output once each, and every map written and read twice."""
    return 4 * queries * width + 4 * maps * queries * keys
