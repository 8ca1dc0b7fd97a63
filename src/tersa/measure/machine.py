"""What a measurement ran on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

INT8_INSTRUCTIONS = "avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp"  # they decide what int8 gains


def describe_machine(device: torch.device, threads: int) -> dict[str, Any]:
    """Names the CPU, any GPU, and the libraries' versions."""
    cpuinfo = Path("/proc/cpuinfo")
    details = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", details)
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "instructions": [flag for flag in INT8_INSTRUCTIONS if flag in details.split()],
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "threads": threads,
        "system": platform.system(),
        "versions": {name: version(name) for name in ("tersa", "torch", "onnxruntime", "transformers", "timm")},
    }
