"""`tersa.study`: trains every variant with every seed, and compares them."""

import json
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.deploy.modules import torch_threads
from tersa.errors import TersaError
from tersa.jobs.bench import bench
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import check_size, save_unchecked
from tersa.jobs.sources import public_name
from tersa.jobs.study.design import Arm, Design, read_design
from tersa.jobs.study.store import Store
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster
from tersa.jobs.train.trainer import Trainer
from tersa.jobs.train.workshop import Workshop
from tersa.measure.intervals import seeds_estimate
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.study import as_csv, as_html, as_markdown, finding
from tersa.report.tables import METRICS

Run = dict[str, Any]


def study(
    file: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    device: str | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Report:
    """Runs what `output` does not hold yet, writes the reports there, and returns report.json."""
    check_batch_and_threads(None, threads)
    design, cluster = read_design(Path(file)), Cluster(device, threads)
    with showing_progress(progress and cluster.leads), torch_threads(cluster.threads):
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
        self.workshop = Workshop(cluster)
        self.identities: dict[str, list[dict[str, Any]]] = {}
        self.held_out: dict[str, list[str]] = {}
        self.metric, self.left = "", 0

    def trainer(self, arm: Arm) -> Trainer[Any]:
        return self.workshop.trainer(arm.model, arm.data, arm.recipe)

    def check(self) -> None:
        """Opens every model and data set, so that a mistake shows before the first run."""
        for arm in self.design.arms:
            trainer = self.trainer(arm)
            check_size(trainer.spec, None, False)
            if self.metric not in ("", trainer.metric):
                raise TersaError("A study compares classifiers or detectors, not both. Split it.")
            self.metric, self.held_out[arm.name] = trainer.metric, trainer.held_out_names()
            self.identities[arm.name] = [trainer.identity(seed) for seed in self.design.seeds]
        for arm in self.design.arms:
            if self.held_out[arm.name] != self.held_out[self.design.baseline_of(arm).name]:
                raise TersaError(
                    f"{arm.name} and its baseline are scored on different images, so they cannot be paired. "
                    "Vary data and max_images under [grid]."
                )
        every = [identity for identities in self.identities.values() for identity in identities]
        self.left = len({self.store.place(identity) for identity in every if self.store.find(identity) is None})
        self.cluster.check_same(self.left)
        self.store.claim()
        for note in (*self.workshop.notes, f"{len(every)} runs, of which {self.left} are still to do"):
            notice(note)

    def runs(self, arm: Arm) -> list[Run]:
        trainer, runs = self.trainer(arm), []
        for identity in self.identities[arm.name]:
            checkpoint = Checkpoint(self.store.folder / f"{self.store.place(identity)}.checkpoint", identity)
            runs.append(self.store.once(identity, partial(self.run, arm, trainer, checkpoint)))
            if self.cluster.leads:
                checkpoint.remove()
            self.cluster.wait()
        return runs

    def run(self, arm: Arm, trainer: Trainer[Any], checkpoint: Checkpoint) -> Run:
        """Scores the last epoch, so that the held-out images choose nothing."""
        seed, started = checkpoint.run["seed"], time.monotonic()
        notice(f"{arm.name}, seed {seed}; runs to do: {self.left}")
        try:
            model, progress = trainer.fit(seed, checkpoint, select=False)
        except TersaError as error:
            raise TersaError(f"{arm.name}, seed {seed}: {error} Finished runs are kept.") from error
        outcome = trainer.outcome(model)
        self.left -= 1
        notice(f"{arm.name}, seed {seed}: {METRICS[self.metric]} {outcome.values.mean():.1%}")
        values = outcome.values.tolist()
        return {
            "split": trainer.examples.held_out[0],
            **({"hits": "".join("01"[hit] for hit in values)} if self.metric == "top1" else {"values": values}),
            "others": outcome.others,
            "history": progress.history,
            "seconds": time.monotonic() - started,
        }

    def costs(self) -> dict[str, Any]:
        """All arms in one race. No cost depends on training, so each is measured as it starts out."""

        def measure() -> dict[str, Any]:
            notice("Measuring latency and memory")
            with tempfile.TemporaryDirectory(prefix=".costs-", dir=self.store.folder) as scratch:
                folders = [Path(scratch, str(number)) for number in range(len(self.design.arms))]
                for folder, arm in zip(folders, self.design.arms, strict=True):
                    save_unchecked(self.trainer(arm).student.model(0)[0], folder)
                measured = bench(folders, device=str(self.cluster.device), threads=self.cluster.threads)
            return measured | {"models": [row | {"model": None} for row in measured["models"]]}

        models = [self.store.place(identities[0]) for identities in self.identities.values()]
        return self.store.once(
            {"costs": models, "device": self.cluster.device.type, "threads": self.cluster.threads}, measure
        )


def _report(work: _Work, runs: dict[str, list[Run]], costs: dict[str, Any]) -> Report:
    design, metric, notes, rows = work.design, work.metric, work.workshop.notes, []
    scores = {name: np.array([run.get("values") or [*run["hits"]] for run in own], float) for name, own in runs.items()}
    for arm, cost in zip(design.arms, costs["models"], strict=True):
        own, baseline = scores[arm.name], design.baseline_of(arm)
        difference = None if baseline is arm else seeds_estimate(own - scores[baseline.name])
        rows.append(
            {
                "variant": arm.variant,
                "setting": arm.setting,
                "changes": arm.changes,
                **_means([run.get("others", {}) for run in runs[arm.name]]),
                metric: asdict(seeds_estimate(own).within(0, 1)),
                f"{metric}_by_seed": own.mean(1).tolist(),
                "history": [_means(epoch) for epoch in zip(*(run["history"] for run in runs[arm.name]), strict=True)],
                "baseline": arm.baseline,
                "difference": difference and asdict(difference),
                "finding": finding(difference),
                "split": runs[arm.name][0]["split"],
                "images": len(work.held_out[arm.name]),
                **{key: cost[key] for key in ("runtime", "milliseconds", "gmacs", "parameters", "memory_mb")},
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


def _means(by_seed: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    return {
        key: None if first is None else float(np.mean([own[key] for own in by_seed]))
        for key, first in by_seed[0].items()
    }
