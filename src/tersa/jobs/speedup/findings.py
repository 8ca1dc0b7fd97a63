"""Gathers what a search found into the report's figures and pictures."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from tersa.adapt.source import Source
from tersa.data.dataset import UNLABELLED
from tersa.jobs.speedup.backends import Plan
from tersa.jobs.speedup.budget import Quality
from tersa.jobs.speedup.sample import FEWEST_TO_JUDGE, Sample
from tersa.jobs.speedup.search import Search, Trial
from tersa.jobs.speedup.verify import ORIGINAL, Verified
from tersa.measure.fidelity import cosine
from tersa.measure.machine import describe_machine
from tersa.measure.operations import count_gmacs
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.pictures import token_groups, token_picture
from tersa.report.speedup import Pictures, verdict

TOKEN_PICTURES, CHANGED_PICTURES = 4, 24


@dataclass(frozen=True)
class Findings:
    source: Source
    sample: Sample
    search: Search
    verified: Verified
    original_outputs: np.ndarray  # on the check's images
    recovery: dict[str, Any] | None

    def report(
        self, name: str, notes: list[str], device: torch.device, threads: int, seed: int, seconds: float
    ) -> Report:
        verified, sample, levers = self.verified, self.sample, self.levers()
        spec = self.source.spec
        report = {
            "format_version": REPORT_VERSION,
            "model": name,
            "library": self.source.library,
            "task": "embedding" if spec.labels is None else "classification",
            "budget": asdict(self.search.budget),  # type: ignore[call-overload]
            "batch": self.search.batch,
            "speedup": levers[-1]["speedup"],
            "quality": _plain(verified.quality),
            "indicative": not sample.own or len(sample.check) < FEWEST_TO_JUDGE,
            "chosen": self.plan(verified.trial.plan) | {"patches": spec.architecture.patches},
            "steps_back": verified.steps_back,
            "recovery": self.recovery,
            "notes": notes,
            "levers": levers,
            "frontier": [self.trial(trial) for trial in self.search.frontier if np.isfinite(trial.spent)],
            "reducers": [self.trial(trial) for trial in self.search.reducers if np.isfinite(trial.spent)],
            "changed": [self.change(index) for index in self.changed()],
            "images": {
                "own": sample.own,
                "labelled": int((sample.check.labels != UNLABELLED).sum()),
                "search": sample.search.names,
                "check": sample.check.names,
                "skipped": sample.skipped,
            },
            "machine": describe_machine(device, threads),
            "timing_rounds": verified.timings.rounds,
            "seed": seed,
            "seconds": round(seconds),
        }
        return {"verdict": verdict(report), **report}

    def pictures(self) -> Pictures:
        check, reduction = self.sample.check, self.verified.trial.plan.reduction
        tokens = []
        if reduction.schedule:
            vit, shown = self.search.backend.model(self.verified.trial.plan), check[:TOKEN_PICTURES]
            stages = token_groups(vit, shown.batch(len(shown)))
            blocks = sorted({[*stages][len(stages) // 2], [*stages][-1]})
            for index, picture in enumerate(shown.pictures):
                tokens.append(
                    {"Input": picture}
                    | {
                        f"{reduction.schedule[block - 1]} after block {block}": token_picture(
                            picture, stages[block][index], vit.spec.architecture
                        )
                        for block in blocks
                    }
                )
        return Pictures(tokens, [check.pictures[index] for index in self.changed()[:CHANGED_PICTURES]])

    def levers(self) -> list[dict[str, Any]]:
        timings, rows, previous = self.verified.timings, [], ORIGINAL
        levers = self.verified.levers
        # The first lever changes only the runtime, so its plan is also the original's.
        for name, plan in ({ORIGINAL: levers[self.search.backend.name]} | levers).items():
            figures = {
                "milliseconds": timings.milliseconds(name),
                "gain": timings.speedup(name, over=previous),
                "speedup": timings.speedup(name, over=ORIGINAL),
            }
            rows.append({"name": name, "gmacs": self.plan(plan)["gmacs"]} | _plain(figures))
            previous = name
        return rows

    def plan(self, plan: Plan) -> dict[str, Any]:
        gmacs, reduction = count_gmacs(self.search.backend.model(plan).spec), plan.reduction.model_dump(mode="json")
        return {"precision": plan.precision, **reduction, "weights": plan.weights, "gmacs": gmacs}

    def trial(self, trial: Trial) -> dict[str, Any]:
        """Its speed-up is carried over from its time against the chosen model's."""
        count, chosen, search = len(trial.outputs), self.verified.trial, self.search
        return self.plan(trial.plan) | {
            "speedup": self.verified.speedup.value * chosen.time / trial.time,
            "budget_spent": trial.spent,
            "chosen": trial is chosen,
            "images": count,
            "quality": _plain(
                search.budget.quality(search.original[:count], trial.outputs, search.images.labels[:count])
            ),
        }

    def changed(self) -> list[int]:
        return self.search.budget.changed(self.original_outputs, self.verified.outputs)

    def change(self, index: int) -> dict[str, Any]:
        before, after = self.original_outputs[index], self.verified.outputs[index]
        labels, file, label = self.source.spec.labels, self.sample.check.names[index], self.sample.check.labels[index]
        if labels is None:
            return {"file": file, "cosine": float(cosine(before, after))}
        answers = {
            name: {"label": labels[logits.argmax()], "score": float(softmax(logits).max())}
            for name, logits in (("before", before), ("after", after))
        }
        return {"file": file, "label": None if label == UNLABELLED else labels[label], **answers}


def _plain(figures: Quality) -> dict[str, Any]:
    return {name: asdict(estimate) for name, estimate in figures.items()}
