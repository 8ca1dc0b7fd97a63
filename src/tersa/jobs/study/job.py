"""`tersa.study`: trains every variant with every seed, and compares them."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, astuple
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.training import TrainingData
from tersa.deploy.atomic import locked
from tersa.deploy.devices import torch_threads
from tersa.errors import TersaError
from tersa.jobs.kinds import resolve
from tersa.jobs.options import check_batch_and_threads, public_name
from tersa.jobs.study.attention_error import Activations, ErrorProbe
from tersa.jobs.study.costs import COSTS
from tersa.jobs.study.design import Arm, Design, read_design
from tersa.jobs.study.recall import Recall
from tersa.jobs.study.store import Store
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.experiment import Experiment
from tersa.jobs.train.job import choose_task
from tersa.measure.intervals import Estimate, seeds_estimate
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.study import as_csv, as_html, as_markdown, finding
from tersa.report.tables import COST_COLUMNS, METRICS

Run = dict[str, Any]


def study(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    data_root: str | os.PathLike[str] | None = None,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Report:
    """Runs what `output` does not hold yet, writes the reports there, and returns report.json."""
    check_batch_and_threads(None, threads)
    design, cluster = read_design(Path(file), data_root), Cluster(device, threads)
    lock = locked(Path(output)) if cluster.leads else nullcontext()
    with lock, showing_progress(progress and cluster.leads), torch_threads(cluster.threads):
        work = _Work(design, Store(Path(output), design.title, force, cluster.leads), cluster)
        work.check()
        # First, as it shows a model that does not export. The other processes would disturb the timer.
        costs = work.costs() if cluster.leads else {}
        cluster.wait()
        runs = {arm.name: work.runs(arm) for arm in design.arms}
        if not cluster.leads:
            return {}
        report = _report(work, runs, costs)
        texts = {"report.json": json.dumps(report, indent=1), "report.html": as_html(report)}
        for name, text in (texts | {"report.md": as_markdown(report), "report.csv": as_csv(report)}).items():
            work.store.write(name, text)
    return report


class _Work:
    def __init__(self, design: Design, store: Store, cluster: Cluster) -> None:
        self.design, self.store, self.cluster = design, store, cluster
        self.model, self.data, self.activations = lru_cache(2)(resolve), cache(TrainingData), lru_cache(1)(Activations)
        self.identities: dict[str, list[dict[str, Any]]] = {}
        self.held_out: dict[str, list[str]] = {}
        self.metric, self.left, self.notes = "", 0, list[str]()

    def task(self, arm: Arm) -> Experiment:
        options = arm.options
        if self.design.task == "recall":
            return Recall(self.model(arm.model).language(), options, self.cluster)
        if self.design.task == "attention-error":
            activations = self.activations(arm.model, arm.data, options.tokenizer, options.context, options.max_tokens)
            return ErrorProbe(activations, options, self.cluster)
        return choose_task(self.model(arm.model), self.data(arm.data), options, self.cluster)

    def check(self) -> None:
        """Opens every model and data set, so that a mistake shows before the first run."""
        for arm in self.design.arms:
            task = self.task(arm)
            self.notes += [note for note in task.notes if note not in self.notes]
            if self.metric not in ("", task.metric):
                raise TersaError("A study compares classifiers or detectors or language models, not several. Split it.")
            self.metric, self.held_out[arm.name] = task.metric, task.held_out_names()
            self.identities[arm.name] = [task.identity(seed) for seed in self.design.seeds]
        for arm in self.design.arms:
            if self.held_out[arm.name] != self.held_out[self.design.baseline_of(arm).name]:
                raise TersaError(
                    f"{arm.name} and its baseline are scored on different {METRICS[self.metric].unit}, so they cannot "
                    "be paired. Vary the data, and how it is cut, under [grid]."
                )
        every = [identity for identities in self.identities.values() for identity in identities]
        self.left = len({self.store.place(identity) for identity in every if self.store.find(identity) is None})
        self.cluster.check_same(self.left)
        self.store.claim()
        for note in (*self.notes, f"{len(every)} runs, of which {self.left} are still to do"):
            notice(note)

    def runs(self, arm: Arm) -> list[Run]:
        task, runs = self.task(arm), []
        for identity in self.identities[arm.name]:
            checkpoint = Checkpoint(self.store.folder / f"{self.store.place(identity)}.checkpoint", identity)
            runs.append(self.store.once(identity, partial(self.run, arm, task, checkpoint)))
            if self.cluster.leads:
                checkpoint.remove()
            self.cluster.wait()
        return runs

    def run(self, arm: Arm, task: Experiment, checkpoint: Checkpoint) -> Run:
        """Scores the last epoch, so that the held-out images choose nothing."""
        seed, started = checkpoint.run["seed"], time.monotonic()
        notice(f"{arm.name}, seed {seed}; runs to do: {self.left}")
        try:
            model, progress = task.fit(seed, checkpoint, select=False)
        except TersaError as error:
            raise TersaError(f"{arm.name}, seed {seed}: {error} Finished runs are kept.") from error
        outcome = task.outcome(model)
        mean = outcome.values.mean()
        self.left -= 1
        score = f"{np.exp(mean):.2f}" if not METRICS[self.metric].share else f"{mean:.1%}"
        notice(f"{arm.name}, seed {seed}: {METRICS[self.metric].name} {score}")
        values = outcome.values.tolist()
        return {
            "split": task.split,
            **({"hits": "".join("01"[hit] for hit in values)} if self.metric == "top1" else {"values": values}),
            "others": outcome.others,
            "parts": {name: own.tolist() for name, own in outcome.parts.items()},
            "history": progress.history,
            "seconds": time.monotonic() - started,
        }

    def costs(self) -> dict[str, Any]:
        def measure() -> dict[str, Any]:
            notice("Measuring latency and memory")
            return COSTS[self.metric](map(self.task, self.design.arms), self.cluster, self.store.folder)

        models = [self.store.place(identities[0]) for identities in self.identities.values()]
        return self.store.once(
            {"costs": models, "device": self.cluster.device.type, "threads": self.cluster.threads}, measure
        )


def _report(work: _Work, runs: dict[str, list[Run]], costs: dict[str, Any]) -> Report:
    design, metric, notes, rows = work.design, work.metric, work.notes, []
    scores = {name: np.array([run.get("values") or [*run["hits"]] for run in own], float) for name, own in runs.items()}
    for arm, cost in zip(design.arms, costs["models"], strict=True):
        own, baseline = scores[arm.name], design.baseline_of(arm)
        difference = None if baseline is arm else _difference(own - scores[baseline.name], metric)
        parts = {
            name: np.array([run["parts"][name] for run in runs[arm.name]])
            for name in runs[arm.name][0].get("parts", {})
        }
        rows.append(
            {
                "variant": arm.variant,
                "setting": arm.setting,
                "changes": arm.changes,
                **_means([run.get("others", {}) for run in runs[arm.name]]),
                metric: asdict(_score(own, metric)),
                f"{metric}_by_seed": (own.mean(1) if METRICS[metric].share else np.exp(own.mean(1))).tolist(),
                "parts": {name: asdict(_score(part, metric)) for name, part in parts.items()},
                "history": [_means(epoch) for epoch in zip(*(run["history"] for run in runs[arm.name]), strict=True)],
                "baseline": arm.baseline,
                "difference": difference and asdict(difference),
                "finding": finding(difference, METRICS[metric].lower_is_better),
                "split": runs[arm.name][0]["split"],
                "images": len(work.held_out[arm.name]) if METRICS[metric].unit == "images" else own.shape[1],
                **{key: cost[key] for key in ("runtime", *COST_COLUMNS) if key in cost},
            }
        )
    if len(design.seeds) < 3:
        notes = [*notes, "With fewer than three seeds, little or nothing is known of how much runs vary."]
    return {
        "format_version": REPORT_VERSION,
        "title": design.title,
        "metric": metric,
        "seeds": design.seeds,
        "base": design.base
        | {key: public_name(getattr(design.arms[0], key)) for key in ("model", "data") if key in design.base},
        "rows": rows,
        "notes": notes,
        "machine": costs["machine"],
        "timing_rounds": costs["rounds"],
        "seconds": round(sum(run["seconds"] for own in runs.values() for run in own)),
    }


def _score(values: np.ndarray, metric: str) -> Estimate:
    """From (seeds, items). A perplexity is averaged as its logarithm."""
    estimate = seeds_estimate(values, METRICS[metric].bounded)
    return estimate.within(0, 1 if METRICS[metric].bounded else np.inf) if METRICS[metric].share else estimate.exp()


def _difference(gaps: np.ndarray, metric: str) -> Estimate:
    """For a perplexity, as a share of the baseline's."""
    estimate = seeds_estimate(gaps, METRICS[metric].bounded)
    return estimate if METRICS[metric].share else Estimate(*np.expm1(astuple(estimate)).tolist())


def _means(by_seed: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    return {
        key: None if first is None else float(np.mean([own[key] for own in by_seed]))
        for key, first in by_seed[0].items()
    }
