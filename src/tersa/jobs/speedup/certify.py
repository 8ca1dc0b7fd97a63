"""Learn then Test (arXiv 2110.01052): the candidates are tested in their order, up to the first that fails.

The order was fixed without the calibration set, so the bound holds for whichever of those that passed is shipped.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from tersa.data.dataset import UNLABELLED
from tersa.jobs.speedup.candidates import Candidate
from tersa.jobs.speedup.images import Part
from tersa.jobs.speedup.labels import labelled
from tersa.measure.certificate import Certificate
from tersa.models.outputs import is_finite
from tersa.tasks.base import Budget, DecisionBudget

WIDER = 1.5  # times the least bound that the images support: the wider budget to suggest

Disputes = dict[int, np.ndarray]  # by image: for each output, whether a label must decide it


@dataclass(frozen=True)
class Tested:
    candidate: Candidate
    certificate: Certificate
    route: np.ndarray  # the stage that answered each image
    changed: list[int]

    @property
    def time(self) -> float:
        return self.candidate.mean_time(self.route)


@dataclass(frozen=True)
class Outcome:
    passed: list[Tested]
    beyond: list[Tested]  # from the first that failed, those that show what labels or a wider budget could give
    review: Disputes = field(default_factory=dict)  # whose labels could certify them, those needed first at the top

    @property
    def tested(self) -> list[Tested]:
        return self.passed + self.beyond


def test(candidate: Candidate, images: Part, budget: Budget) -> Tested:
    """Runs a candidate on the calibration set, and bounds its loss."""
    outputs, route = candidate.answers(images)
    return Tested(candidate, certificate_of(outputs, images, budget), route, budget.changed(images.original, outputs))


def certificate_of(outputs: np.ndarray, images: Part, budget: Budget) -> Certificate:
    """Bounds the loss of these outputs. If one is not finite, no budget holds."""
    if is_finite(outputs):
        return Certificate(budget.conditions(images.original, outputs, images.labels))
    conditions = budget.conditions(images.original, images.original, images.labels)
    return Certificate([replace(one, losses=np.full(len(images), math.inf)) for one in conditions])


def at_best(outputs: np.ndarray, images: Part, budget: DecisionBudget) -> Certificate:
    """Returns the certificate that there would be if every missing label sided with these outputs."""
    labels = np.where(images.labels == UNLABELLED, budget.decisions(outputs), images.labels)
    return certificate_of(outputs, replace(images, labels=labels), budget)


def disputes(outputs: np.ndarray, images: Part, budget: DecisionBudget) -> Disputes:
    """Finds the changed answers that no label decides."""
    disputed = budget.disputed(images.original, outputs, images.labels)
    return {int(index): disputed[index] for index in np.flatnonzero(disputed.any(1))}


def evidence(certificate: Certificate, images: Part, changed: list[int]) -> dict[str, Any]:
    """Describes a certificate for a report, without its verdict."""
    count = int(labelled(images.labels[changed]).sum())
    counts = {"images": len(images), "changed": len(changed), "changed_labelled": count}
    return certificate.described() | {"evidence": "labels" if count else "outputs"} | counts


def certify(candidates: Sequence[Candidate], images: Part, budget: Budget) -> Outcome:
    """Tests the candidates in their order, up to the first that fails."""
    passed, results = list[Tested](), (test(candidate, images, budget) for candidate in candidates)
    for tested in results:
        if tested.certificate.certified:
            passed.append(tested)
        elif not (passed or tested.changed):
            return Outcome([], _within_a_wider_budget(tested, results))
        elif isinstance(budget, DecisionBudget):
            return Outcome(passed, *_within_a_review(tested, results, images, budget))
        else:
            return Outcome(passed, [tested])
    return Outcome(passed, [])


def _within_a_wider_budget(first: Tested, rest: Iterator[Tested]) -> list[Tested]:
    within = [first]
    for tested in rest:
        if tested.certificate.excess > WIDER * first.certificate.excess:
            break
        within.append(tested)
    return within


def _within_a_review(
    failed: Tested, rest: Iterator[Tested], images: Part, budget: DecisionBudget
) -> tuple[list[Tested], Disputes]:
    """Those that the best labels would certify. Past so many changes, chance alone would fill the budget."""
    most = (len(images) * budget.allowed_changes(images.original)) ** 2 if failed.candidate.has_fallback else math.inf
    within, review = list[Tested](), Disputes()
    for tested in chain([failed], rest):
        outputs = tested.candidate.answers(images)[0]
        own = disputes(outputs, images, budget)
        if not at_best(outputs, images, budget).certified or len(review | own) > most:
            break
        within.append(tested)
        review |= {index: disputed | review.get(index, False) for index, disputed in own.items()}
    return within or [failed], review
