"""How the new images differ from those that certified the folder."""

from collections.abc import Sequence
from typing import Any

from tersa.errors import TersaError
from tersa.measure.drift import LOOKS, Profile, moved_classes, moved_means, moved_shares
from tersa.tasks.base import InferenceTask

MOST_NAMED = 4


def drift(before: dict[str, Profile], now: dict[str, Profile], task: InferenceTask) -> dict[str, Any]:
    """Says for each aspect whether it has drifted, and which figures moved most. It is null if there is no telling."""
    of_answers = moved_classes if task.classes else moved_shares if task.decides else moved_means
    tests = {"looks": moved_means, "answers": of_answers, "passed_on": _risen, "changed": _risen}
    names = {"looks": LOOKS, "answers": task.labels, "passed_on": ["share"], "changed": ["share"]}
    aspects: dict[str, Any] = dict.fromkeys(names)
    for aspect in before.keys() & now.keys():
        old, new = before[aspect], now[aspect]
        if not len(old.means) == len(old.variances) == len(new.means):
            raise TersaError("The folder's report.json is not that of its model. Copy the whole folder again.")
        figures = tests[aspect](old, new)
        aspects[aspect] = {"drifted": bool(figures), "moved": _rows(figures, names[aspect], old, new)}
    return {"drifted": any(one["drifted"] for one in aspects.values() if one)} | aspects


def _risen(old: Profile, new: Profile) -> list[int]:
    return moved_shares(old, new) if new.means > old.means else []


def _rows(figures: list[int], names: Sequence[str] | None, old: Profile, new: Profile) -> list[dict[str, Any]]:
    return [
        {"name": names[index] if names else f"output {index}", "before": old.means[index], "now": new.means[index]}
        for index in figures[:MOST_NAMED]
    ]
