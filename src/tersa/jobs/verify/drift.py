"""How the new images differ from those that certified the folder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tersa.errors import TersaError
from tersa.jobs.tasks.base import InferenceTask
from tersa.measure.drift import LOOKS, Profile, mix_moved, moved

MOST_NAMED = 4


def drift(before: dict[str, Profile], now: dict[str, Profile], task: InferenceTask) -> dict[str, Any]:
    """For each aspect: whether it has drifted, and the figures that moved most. It is null if there is no telling."""
    names = {"looks": LOOKS, "answers": task.labels, "passed_on": ["share"], "changed": ["share"]}
    aspects: dict[str, Any] = dict.fromkeys(names)
    for aspect in before.keys() & now.keys():
        old, new = before[aspect], now[aspect]
        if not len(old.means) == len(old.variances) == len(new.means):
            raise TersaError("The folder's report.json is not that of its model. Copy the whole folder again.")
        figures = moved(old, new)
        if aspect == "answers" and task.classes and not figures and mix_moved(old, new):
            figures = np.argsort(-abs(np.subtract(new.means, old.means))).tolist()
        if aspect in ("passed_on", "changed") and new.means < old.means:  # fewer of these is no harm
            figures = []
        aspects[aspect] = {"drifted": bool(figures), "moved": _rows(figures, names[aspect], old, new)}
    return {"drifted": any(one["drifted"] for one in aspects.values() if one)} | aspects


def _rows(figures: list[int], names: Sequence[str] | None, old: Profile, new: Profile) -> list[dict[str, Any]]:
    return [
        {"name": names[index] if names else f"output {index}", "before": old.means[index], "now": new.means[index]}
        for index in figures[:MOST_NAMED]
    ]
