"""`tersa.study`: trains every variant with every seed, and compares them."""

import json
import os
import tempfile
import time
from dataclasses import asdict
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tersa.adapt.importer import import_vit
from tersa.data.examples import Examples, read_examples
from tersa.deploy.export import export
from tersa.deploy.modules import torch_threads
from tersa.errors import TersaError
from tersa.jobs.bench import bench
from tersa.jobs.options import check_batch_and_threads
from tersa.jobs.result import Saved, check_size
from tersa.jobs.sources import open_source, public_name
from tersa.jobs.study.design import Arm, Design, read_design
from tersa.jobs.study.store import Store
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.classify import Trainer
from tersa.jobs.train.cluster import Cluster
from tersa.measure.intervals import Estimate, seeds_estimate
from tersa.progress import notice, showing_progress
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.study import as_csv, as_html, as_markdown, finding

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
        runs = {arm.name: work.runs(arm) for arm in design.arms}
        # The other processes would disturb the timer, and have nothing to write.
        if not cluster.leads:
            return {}
        report = _report(design, runs, work.costs(), work.notes)
    texts = {"report.json": json.dumps(report, indent=1), "report.html": as_html(report)}
    for name, text in (texts | {"report.md": as_markdown(report), "report.csv": as_csv(report)}).items():
        work.store.write(name, text)
    return report


class _Work:
    def __init__(self, design: Design, store: Store, cluster: Cluster) -> None:
        self.design, self.store, self.cluster = design, store, cluster
        self.read_examples = cache(read_examples)
        self.base = lru_cache(2)(lambda model: import_vit(open_source(model)))
        self.identities: dict[str, list[dict[str, Any]]] = {}
        self.notes: list[str] = []
        self.left = 0

    def trainer(self, arm: Arm) -> Trainer:
        examples = self.examples(arm)  # before a download
        return Trainer(self.base(arm.model), examples, arm.recipe, self.cluster)

    def examples(self, arm: Arm) -> Examples:
        return self.read_examples(arm.data, arm.recipe.max_images)

    def check(self) -> None:
        """Opens every model and data set, so that a mistake shows before the first run."""
        for arm in self.design.arms:
            trainer, baseline = self.trainer(arm), self.design.baseline_of(arm)
            check_size(trainer.spec, None, False)
            trainer.check_reducer()
            if trainer.examples.held_out[1].names != self.examples(baseline).held_out[1].names:
                raise TersaError(
                    f"{arm.name} and its baseline are scored on different images, so they cannot be paired. "
                    "Vary data and max_images under [grid]."
                )
            self.identities[arm.name] = [trainer.identity(seed) for seed in self.design.seeds]
            self.notes += [note for note in trainer.examples.notes if note not in self.notes]
        every = [identity for identities in self.identities.values() for identity in identities]
        self.left = len({self.store.place(identity) for identity in every if self.store.find(identity) is None})
        self.cluster.check_same(self.left)
        self.store.claim()
        for note in (*self.notes, f"{len(every)} runs, of which {self.left} are still to do"):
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

    def run(self, arm: Arm, trainer: Trainer, checkpoint: Checkpoint) -> Run:
        """Scores the last epoch, so that the held-out images choose nothing."""
        seed, started = checkpoint.run["seed"], time.monotonic()
        notice(f"{arm.name}, seed {seed}; runs to do: {self.left}")
        try:
            vit, progress = trainer.fit(seed, checkpoint, select=False)
        except TersaError as error:
            raise TersaError(f"{arm.name}, seed {seed}: {error} Finished runs are kept.") from error
        split, data = trainer.examples.held_out
        hits = trainer.score(vit, data, trainer.held_out_inputs, trainer.precision).hits
        self.left -= 1
        notice(f"{arm.name}, seed {seed}: top-1 {hits.mean():.1%}")
        return {
            "split": split,
            "hits": "".join("01"[hit] for hit in hits.tolist()),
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
                    vit = self.trainer(arm).model(0)[0].cpu()
                    Saved(vit, export(vit), "fp32", 1, {}).write(folder)
                measured = bench(folders, device=str(self.cluster.device), threads=self.cluster.threads)
            return measured | {"models": [row | {"model": None} for row in measured["models"]]}

        models = [self.store.place(identities[0]) for identities in self.identities.values()]
        return self.store.once(
            {"costs": models, "device": self.cluster.device.type, "threads": self.cluster.threads}, measure
        )


def _report(design: Design, runs: dict[str, list[Run]], costs: dict[str, Any], notes: list[str]) -> Report:
    hits = {name: np.array([[hit == "1" for hit in run["hits"]] for run in own], float) for name, own in runs.items()}
    rows = []
    for arm, cost in zip(design.arms, costs["models"], strict=True):
        own, baseline = hits[arm.name], design.baseline_of(arm)
        top1 = seeds_estimate(own)
        difference = None if baseline is arm else seeds_estimate(own - hits[baseline.name])
        rows.append(
            {
                "variant": arm.variant,
                "setting": arm.setting,
                "changes": arm.changes,
                "top1": asdict(Estimate(top1.value, max(top1.low, 0), min(top1.high, 1))),
                "top1_by_seed": own.mean(1).tolist(),
                "baseline": arm.baseline,
                "difference": difference and asdict(difference),
                "finding": finding(difference),
                "split": runs[arm.name][0]["split"],
                "images": own.shape[1],
                **{key: cost[key] for key in ("runtime", "milliseconds", "gmacs", "parameters", "memory_mb")},
            }
        )
    if len(design.seeds) < 3:
        notes = [*notes, "With fewer than three seeds, little or nothing is known of how much runs vary."]
    return {
        "format_version": REPORT_VERSION,
        "title": design.title,
        "seeds": design.seeds,
        "base": design.base
        | {key: public_name(getattr(design.arms[0], key)) for key in ("model", "data") if key in design.base},
        "rows": rows,
        "notes": notes,
        "machine": costs["machine"],
        "timing_rounds": costs["rounds"],
        "seconds": round(sum(run["seconds"] for own in runs.values() for run in own)),
    }
