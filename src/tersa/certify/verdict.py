"""Judges a finished model on new images: certified, exact, broken or undecided."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tersa.certify.bounds import Certificate, Condition
from tersa.certify.budget import labelled
from tersa.certify.copies import one_of_each_group, unstated_reading
from tersa.certify.evidence import Evidence

FEWEST_TO_BREAK = 10  # images, whose maps or values can show a ratio's spread


@dataclass(frozen=True)
class Standing:
    """What is known of a model from the run that made it."""

    exact: bool = False  # whether it was built to compute what the original does
    mild: bool = False  # whether it has no draft, and drops few tokens
    vouched: float = 0.0  # the share of changed answers that labels spoke for then, at most
    disagreement: float = 0.0  # the same for maps and values: its drop against the original's own, at most


def verdict(evidence: Evidence, outputs: np.ndarray, standing: Standing, near_copies: str | None) -> dict[str, Any]:
    """The certificate for a report. It stops only where the reading of many near-copies would decide it."""
    images = evidence.images
    question = None if near_copies else unstated_reading(images, len(evidence.independent))
    if not question:
        return _judged(evidence, outputs, standing, merged=near_copies == "merge")
    different = replace(evidence, independent=one_of_each_group(replace(images, groups=images.digests)))
    kept = _judged(different, outputs, standing, merged=False)
    merged = _judged(evidence, outputs, standing, merged=True) if len(evidence.independent) else None
    if not merged or merged["verdict"] != kept["verdict"]:
        raise question
    return merged


def _judged(evidence: Evidence, outputs: np.ndarray, standing: Standing, merged: bool) -> dict[str, Any]:
    certificate, changed = evidence.certificate(outputs), evidence.changed(outputs)
    allowed = evidence.allows(standing.mild)
    found = evidence.described(certificate, changed) | {"breach": None, "more_images": None}
    found["labels_could_certify"] = allowed and not certificate.certified and evidence.at_best(outputs).certified
    if standing.exact and evidence.is_exact(outputs):
        return found | {"verdict": "certified" if certificate.certified else "exact"}

    readings = evidence.readings[:1] if merged else evidence.readings
    suspects = [one for rows in readings for one in _suspects(evidence, outputs, rows, changed, standing)]
    if suspects and (breach := Certificate(suspects).breach()):
        condition, least = breach
        return found | condition.described() | {"verdict": "broken", "breach": condition.shown(least)}
    if certificate.certified and allowed:
        return found | {"verdict": "certified"}
    count = len(evidence.independent)
    needed = None if certificate.certified else certificate.images_needed(count, in_one_go=True)
    more = needed - count if needed and needed <= evidence.task.most_images else None
    return found | {"verdict": "undecided", "more_images": more}


def _suspects(
    evidence: Evidence, outputs: np.ndarray, rows: np.ndarray, changed: list[int], standing: Standing
) -> list[Condition]:
    """The conditions on these rows, without the changes that the first labels spoke for."""
    if not standing.disagreement:
        unexcused = _without_vouched(evidence, outputs, changed, standing.vouched)
        return [one for one in evidence.conditions(unexcused, rows, evidence.coverage.suspects) if len(one.losses)]
    known, suspects = labelled(evidence.images.labels[rows]), []
    if known.sum() >= FEWEST_TO_BREAK:
        suspects += evidence.conditions(outputs, rows[known], evidence.coverage.suspects if known.all() else [])
    if (~known).sum() >= FEWEST_TO_BREAK:
        drop = evidence.conditions(outputs, rows[~known], [])[0]
        suspects.append(replace(drop, losses=drop.losses - standing.disagreement))
    return suspects


def _without_vouched(evidence: Evidence, outputs: np.ndarray, changed: list[int], vouched: float) -> np.ndarray:
    """Undoes as many changes as the first labels spoke for. The others count as lost until they are labelled."""
    images, unexcused = evidence.images, outputs.copy()
    count = math.ceil(vouched * len(images)) - int(labelled(images.labels[changed]).sum())
    excused = list(evidence.disputes(outputs))[: max(count, 0)]
    unexcused[excused] = images.original[excused]
    return unexcused
