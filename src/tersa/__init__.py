"""Tersa makes attention models cheaper to run, and shows by how much."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tersa.deploy.modules import load
    from tersa.errors import TersaError
    from tersa.jobs.bench import bench
    from tersa.jobs.evaluate import evaluate
    from tersa.jobs.predict import predict
    from tersa.jobs.reduce import reduce_tokens
    from tersa.jobs.speedup.job import speedup
    from tersa.models.preprocess import Preprocess

__all__ = ["Preprocess", "TersaError", "bench", "evaluate", "load", "predict", "reduce_tokens", "speedup"]

# Both report usage unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `tersa --help` and `tersa predict` start without torch.
_HOMES = {
    "Preprocess": "models.preprocess",
    "TersaError": "errors",
    "bench": "jobs.bench",
    "evaluate": "jobs.evaluate",
    "load": "deploy.modules",
    "predict": "jobs.predict",
    "reduce_tokens": "jobs.reduce",
    "speedup": "jobs.speedup.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tersa' has no attribute {name!r}")
    return getattr(import_module(f"tersa.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
