"""Reduced decoding of large JPEGs. It changes the pixels, so it is a part of a candidate, and is certified with it."""

from dataclasses import replace
from itertools import takewhile

from tersa.jobs.speedup.candidates import Candidate
from tersa.search.scorer import Scorer

REDUCED_DECODING = "Reduced JPEG decoding"


def with_reduced_decoding(candidates: list[Candidate], scorer: Scorer) -> list[Candidate]:
    """Gives it to every candidate, from where in their order its own loss is no longer the larger."""
    images = scorer.images
    if not (candidates and images.reducible.any()):
        return candidates
    spent = scorer.scored(scorer.builder.exact, images.decoded(reduced=True), time=0).spent
    milder = [candidates[0], *takewhile(lambda candidate: candidate.spent <= spent, candidates[1:])]
    return milder + [replace(candidate, reduced_decoding=True) for candidate in candidates[len(milder) - 1 :]]
