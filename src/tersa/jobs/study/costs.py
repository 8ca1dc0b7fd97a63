"""What each variant costs, all timed in one run. No cost depends on training, so each is measured as it starts out."""

import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tersa.jobs.study.attention_error import ErrorProbe, attend
from tersa.jobs.study.questions import Questions
from tersa.jobs.study.reading import Reading
from tersa.kinds import resolve
from tersa.kinds.timing import time_kinds
from tersa.measure.machine import describe_machine
from tersa.measure.timer import time_interleaved
from tersa.text.bench import time_models
from tersa.training.cluster import Cluster
from tersa.training.experiment import Experiment
from tersa.training.text import TokenTask

IMAGE_ROUNDS, ROUNDS, DECODED_TOKENS = 20, 6, 32


def image_costs(tasks: Iterable[Experiment], cluster: Cluster, folder: Path) -> dict[str, Any]:
    """Saves each variant, and measures it as `bench` does."""
    with tempfile.TemporaryDirectory(prefix=".costs-", dir=folder) as scratch:
        folders = list[Path]()
        for task in tasks:
            folders.append(Path(scratch, str(len(folders))))
            resolve(task.model(0)).save(folders[-1])
        kinds = [resolve(one, for_inference=True, only_timed=True) for one in folders]
        measured = time_kinds(kinds, [], 1, IMAGE_ROUNDS, str(cluster.device), cluster.threads)
    return measured | {"models": [row | {"model": None} for row in measured["models"]]}


def token_costs(tasks: Iterable[TokenTask], cluster: Cluster, _: Path) -> dict[str, Any]:
    """Times a generated token, after a prompt of the longest context in the study."""
    with cluster.own_generators():
        models, contexts = zip(*((one.model(0).to(cluster.device), one.context) for one in tasks), strict=True)
    rows = time_models([("", model) for model in models], max(contexts), 1, ROUNDS)
    costs = [
        {"milliseconds": row["token_ms"], "cache_mb": row["cache_mb"], "parameters": row["parameters"]} for row in rows
    ]
    return _costs(costs, rows[0]["rounds"][1], cluster)


@torch.no_grad()
def probe_costs(probes: Iterable[ErrorProbe], cluster: Cluster, _: Path) -> dict[str, Any]:
    """Times one layer: attention over a window, and the decoder on a few tokens of it."""
    runs, count = dict[str, Any](), 0
    for count, probe in enumerate(probes, 1):
        (heads, key_heads, _width), whole = probe.activations.sizes, probe.activations.windows(True)[0]
        keys, values = whole.keys[:, -key_heads:].clone(), whole.values[:, -key_heads:].clone()
        layer = replace(whole, queries=whole.queries[:, -heads:].clone(), keys=keys, values=values)
        runs[f"milliseconds {count}"] = partial(attend, layer, probe.settings)
        if decoder := probe.decoder(heads):
            runs[f"decoder_ms {count}"] = partial(
                decoder, attend(layer, probe.settings)[:, :, -DECODED_TOKENS:].contiguous()
            )
    timings = time_interleaved(runs, ROUNDS, warm_ups=1)
    costs = [
        {
            key: asdict(timings.milliseconds(f"{key} {n}"))
            for key in ("milliseconds", "decoder_ms")
            if f"{key} {n}" in runs
        }
        for n in range(1, count + 1)
    ]
    return _costs(costs, timings.rounds, cluster)


@torch.no_grad()
def reading_costs(readings: Iterable[Reading], cluster: Cluster, _: Path) -> dict[str, Any]:
    """Times one line, after the encoder."""
    runs = {str(number): reading.timed_line() for number, reading in enumerate(readings)}
    timings = time_interleaved(runs, ROUNDS, warm_ups=1)
    return _costs([{"milliseconds": asdict(timings.milliseconds(key))} for key in runs], timings.rounds, cluster)


def question_costs(tasks: Iterable[Questions], cluster: Cluster, _: Path) -> dict[str, Any]:
    """Times the first token. A round takes minutes on a CPU, so there is no warm-up there."""
    runs = {str(number): task.first_token() for number, task in enumerate(tasks)}
    timings = time_interleaved(runs, ROUNDS, warm_ups=int(cluster.device.type != "cpu"))
    return _costs([{"milliseconds": asdict(timings.milliseconds(key))} for key in runs], timings.rounds, cluster)


def _costs(rows: list[dict[str, Any]], rounds: int, cluster: Cluster) -> dict[str, Any]:
    models = [row | {"runtime": "PyTorch fp32"} for row in rows]
    return {"models": models, "rounds": rounds, "machine": describe_machine(cluster.device, cluster.threads)}


COSTS: dict[str, Any] = {
    "top1": image_costs,
    "map50": image_costs,
    "perplexity": token_costs,
    "recall": token_costs,
    "error": probe_costs,
    "character_error": reading_costs,
    "answers": question_costs,
}
