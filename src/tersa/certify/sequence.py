"""Learn then Test (arXiv 2110.01052): the candidates are tested in their order, up to the first that fails.

The order was fixed without the calibration set, so the bound holds for whichever of those that passed is shipped.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Generic, Protocol, TypeVar

import numpy as np

from tersa.certify.bounds import Certificate
from tersa.certify.budget import DecisionBudget
from tersa.certify.evidence import Disputes, Evidence
from tersa.certify.images import ImageSet


class Testable(Protocol):
    """A whole model, from the file's bytes to the answer."""

    @property
    def exact(self) -> bool:
        """Whether it is built to compute what the original does."""

    @property
    def mild(self) -> bool:
        """Whether it has no draft, and drops few tokens."""

    @property
    def has_fallback(self) -> bool: ...

    def answers(self, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and the stage that gave each."""


Model = TypeVar("Model", bound=Testable)


@dataclass(frozen=True)
class Tested(Generic[Model]):
    candidate: Model
    certificate: Certificate
    exact: bool  # as it was built to be
    route: np.ndarray  # the stage that answered each image
    changed: list[int]

    @property
    def holds(self) -> bool:
        """An exact model is within any budget, however few the images."""
        return self.exact or self.certificate.certified


@dataclass(frozen=True)
class Outcome(Generic[Model]):
    passed: list[Tested[Model]]  # any of which may ship
    beyond: list[Tested[Model]]  # from the first that failed, those that show what labels could give
    review: Disputes = field(default_factory=dict)  # whose labels could certify them, those needed first at the top

    @property
    def tested(self) -> list[Tested[Model]]:
        return self.passed + self.beyond


def judged(candidate: Model, outputs: np.ndarray, route: np.ndarray, evidence: Evidence) -> Tested[Model]:
    """Bounds the loss of a candidate's outputs."""
    exact = candidate.exact and evidence.is_exact(outputs)
    return Tested(candidate, evidence.certificate(outputs), exact, route, evidence.changed(outputs))


def run_test(candidate: Model, evidence: Evidence) -> Tested[Model]:
    """Runs a candidate on the calibration set, and bounds its loss."""
    return judged(candidate, *candidate.answers(evidence.images), evidence)


def certify(candidates: Sequence[Model], evidence: Evidence) -> Outcome[Model]:
    """Tests the candidates in their order, up to the first that fails.

    One that a small class rules out is tested all the same, or the calibration set would have a say in the order.
    """

    def allowed(some: list[Tested[Model]]) -> list[Tested[Model]]:
        return [tested for tested in some if evidence.allows(tested.candidate.mild)]

    last = max((number for number, one in enumerate(candidates) if evidence.allows(one.mild)), default=0)
    passed, results = list[Tested[Model]](), (run_test(one, evidence) for one in candidates[: last + 1])
    for tested in results:
        if not tested.holds:
            within, review = _within_a_review(tested, results, evidence)
            if not (worthwhile := allowed(within)):
                return Outcome(allowed(passed), [tested])
            return Outcome(allowed(passed), worthwhile, review)
        passed.append(tested)
    return Outcome(allowed(passed), [])


def passing(candidates: Sequence[Model], evidence: Evidence) -> list[Tested[Model]]:
    """Those that `certify` would pass."""
    passed = takewhile(lambda tested: tested.holds, (run_test(one, evidence) for one in candidates))
    return [tested for tested in passed if evidence.allows(tested.candidate.mild)]


def _within_a_review(
    failed: Tested[Model], rest: Iterator[Tested[Model]], evidence: Evidence
) -> tuple[list[Tested[Model]], Disputes]:
    """Those that the best labels would certify. Past so many changes, chance alone would fill the budget."""
    images, budget, within, review = evidence.images, evidence.budget, list[Tested[Model]](), Disputes()
    if not isinstance(budget, DecisionBudget):
        return within, review
    most = (len(images) * budget.allowed_changes(images.original)) ** 2 if failed.candidate.has_fallback else math.inf
    for tested in chain([failed], rest):
        outputs = tested.candidate.answers(images)[0]
        own = evidence.disputes(outputs)
        if not evidence.at_best(outputs).certified or len(review | own) > most:
            break
        within.append(tested)
        review |= {index: disputed | review.get(index, False) for index, disputed in own.items()}
    return within, review
