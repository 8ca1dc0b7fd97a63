"""`tersa.study`: trains every variant with every seed, and compares them."""

import json
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.data.training import TrainingData
from tersa.deploy.atomic import locked
from tersa.errors import TersaError
from tersa.jobs.study.attention_error import Activations, ErrorProbe
from tersa.jobs.study.costs import COSTS
from tersa.jobs.study.design import Arm, Design, Task, read_design
from tersa.jobs.study.lines import EncodedLines
from tersa.jobs.study.questions import Questions, Seen
from tersa.jobs.study.reading import Reading
from tersa.jobs.study.recall import AssociativeRecall, Recall
from tersa.jobs.study.store import Store, current_run
from tersa.jobs.study.summary import Run, summarize
from tersa.kinds import resolve
from tersa.kinds.language import causal
from tersa.models.devices import torch_threads
from tersa.options import check_batch_and_threads
from tersa.progress import notice, showing_progress
from tersa.report.frame import Report
from tersa.report.study import as_csv, as_html, as_markdown
from tersa.report.tables import METRICS
from tersa.training.checkpoint import Checkpoint
from tersa.training.choice import choose_task
from tersa.training.cluster import Cluster
from tersa.training.experiment import Experiment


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
        report = summarize(design, work.metric, runs, costs, work.held_out, work.notes)
        texts = {"report.json": json.dumps(report, indent=1), "report.html": as_html(report)}
        for name, text in (texts | {"report.md": as_markdown(report), "report.csv": as_csv(report)}).items():
            work.store.write(name, text)
    return report


class _Work:
    def __init__(self, design: Design, store: Store, cluster: Cluster) -> None:
        self.design, self.store, self.cluster = design, store, cluster
        self.model = lru_cache(2)(resolve)
        self.data = cache(TrainingData)
        self.activations = lru_cache(1)(Activations)
        self.lines, self.seen = lru_cache(1)(EncodedLines), Seen()
        self.identities: dict[str, list[dict[str, Any]]] = {}
        self.held_out: dict[str, list[str]] = {}
        self.metric, self.left, self.notes = "", 0, list[str]()

    def task(self, arm: Arm) -> Experiment:
        return TASKS[self.design.task](self, arm)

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
            runs.append(current_run(self.store.once(identity, partial(self.run, arm, task, checkpoint))))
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
            "gradient_norms": progress.gradient_norms,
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


def _training(work: _Work, arm: Arm) -> Experiment:
    return choose_task(work.model(arm.model), work.data(arm.data), arm.options, work.cluster)


def _recall(kind: type[Recall], work: _Work, arm: Arm) -> Experiment:
    return kind(causal(work.model(arm.model)), arm.options, work.cluster)


def _attention_error(work: _Work, arm: Arm) -> Experiment:
    options = arm.options
    activations = work.activations(arm.model, arm.data, options.tokenizer, options.context, options.max_tokens)
    return ErrorProbe(activations, options, work.cluster)


def _reading(work: _Work, arm: Arm) -> Experiment:
    return Reading(work.lines(arm.model, arm.data, arm.options.max_images), arm.options, work.cluster)


def _questions(work: _Work, arm: Arm) -> Experiment:
    return Questions(causal(work.model(arm.model)), arm.data, arm.options, work.cluster, work.seen)


TASKS: dict[Task, Callable[[_Work, Arm], Experiment]] = {
    "train": _training,
    "recall": partial(_recall, Recall),
    "associative-recall": partial(_recall, AssociativeRecall),
    "attention-error": _attention_error,
    "reading": _reading,
    "questions": _questions,
}
