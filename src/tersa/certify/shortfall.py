"""Whether the images can support the budget at all, and how many would."""

from dataclasses import replace
from typing import Any

import numpy as np

from tersa.certify.bounds import Certificate
from tersa.certify.budget import Budget, presumed
from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet
from tersa.certify.splits import CalibrationSet, images_to_calibrate
from tersa.report.verdict import wider_budget


def shortfall(certificate: Certificate, calibration: CalibrationSet) -> dict[str, Any]:
    """For a report: the fewest further images that would do, enough to decide in one go, and a wider budget."""

    def further(needed: int) -> int:
        if calibration.beside_training:
            return needed - len(calibration)
        return images_to_calibrate(needed) - calibration.drawn

    room = calibration.task.most_images // (1 + calibration.beside_training) - calibration.drawn
    fewest, enough = (certificate.images_needed(len(calibration), in_one_go) for in_one_go in (False, True))
    wider = wider_budget(certificate.described()["conditions"]) if calibration.own else None
    found = {"given_images": calibration.drawn, "outside_training": calibration.beside_training, "wider": wider}
    found["labelled"] = calibration.labelled > 0 and not calibration.task.decides
    if fewest is None or further(fewest) > room:
        return found | {"fewest_more_images": None, "more_images": None}
    more = min(further(enough), room) if enough else room
    return found | {"fewest_more_images": max(further(fewest), 1), "more_images": max(more, 1)}


def expected_shortfall(held_back: ImageSet, calibration: CalibrationSet, budget: Budget) -> dict[str, Any] | None:
    """What a model that changes nothing would lack, if the calibration set is like the held-back images."""
    outputs = held_back.original
    conditions = budget.conditions(outputs, outputs, calibration.task.unlabelled(len(outputs)))
    certificate = Certificate([replace(one, losses=np.resize(one.losses, len(calibration))) for one in conditions])
    return None if certificate.certified else shortfall(certificate, calibration)


def could_gain_enough(calibration: CalibrationSet, budget: Budget) -> bool:
    """Whether a draft that beats the original's maps or values could be certified, with these labels or with more."""
    evidence = Evidence.of(calibration, budget)
    if calibration.task.decides or not calibration.task.drafts:
        return False
    if 2 * calibration.labelled <= len(calibration):
        return True
    return evidence.certificate(presumed(evidence.images.original, evidence.images.labels)).certified


def shortfall_of(calibration: CalibrationSet, budget: Budget) -> dict[str, Any] | None:
    """What a model that changes nothing does lack. Then no model can pass, so this can only end a search."""
    evidence = Evidence.of(calibration, budget)
    certificate = evidence.certificate(evidence.images.original)
    return None if certificate.certified and calibration.own else shortfall(certificate, calibration)
