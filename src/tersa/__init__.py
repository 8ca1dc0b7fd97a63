"""Tersa makes attention models cheaper to run, and shows by how much."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tersa import nn as nn
    from tersa.deploy.loading import load as load
    from tersa.errors import TersaError as TersaError
    from tersa.jobs.bench import bench as bench
    from tersa.jobs.compress import compress_attention as compress_attention
    from tersa.jobs.create import create_model as create_model
    from tersa.jobs.evaluate import evaluate as evaluate
    from tersa.jobs.explain import explain as explain
    from tersa.jobs.export import export as export
    from tersa.jobs.generate import generate as generate
    from tersa.jobs.predict.job import predict as predict
    from tersa.jobs.predict.predictor import Predictor as Predictor
    from tersa.jobs.reduce import reduce_tokens as reduce_tokens
    from tersa.jobs.save import save as save
    from tersa.jobs.speedup.job import speedup as speedup
    from tersa.jobs.study.job import study as study
    from tersa.jobs.train import train as train
    from tersa.jobs.verify.job import verify as verify
    from tersa.models.attentions import register_attention as register_attention
    from tersa.models.preprocess import Preprocess as Preprocess
    from tersa.nn.reducers import register_reducer as register_reducer


# Both report usage unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Our models join each library's registry whenever that is imported, be it before Tersa or after.
if find_spec("torch") and find_spec("wrapt"):  # a server may lack either
    from wrapt import register_post_import_hook

    register_post_import_hook(lambda _: import_module("tersa.models.uniform"), "timm")
    register_post_import_hook(lambda _: import_module("tersa.models.language.sizes"), "transformers")

# Imported on first use, so that `tersa --help` and `tersa predict` start without torch.
_HOMES = {
    "Predictor": "jobs.predict.predictor",
    "Preprocess": "models.preprocess",
    "TersaError": "errors",
    "bench": "jobs.bench",
    "compress_attention": "jobs.compress",
    "create_model": "jobs.create",
    "evaluate": "jobs.evaluate",
    "explain": "jobs.explain",
    "export": "jobs.export",
    "generate": "jobs.generate",
    "load": "deploy.loading",
    "predict": "jobs.predict.job",
    "reduce_tokens": "jobs.reduce",
    "register_attention": "models.attentions",
    "register_reducer": "nn.reducers",
    "save": "jobs.save",
    "speedup": "jobs.speedup.job",
    "study": "jobs.study.job",
    "train": "jobs.train",
    "verify": "jobs.verify.job",
}
__all__ = [*_HOMES, "nn"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tersa")
    if name == "nn":
        return import_module("tersa.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'tersa' has no attribute {name!r}")
    return getattr(import_module(f"tersa.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
