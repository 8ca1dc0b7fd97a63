"""Fast decoding of JPEGs. It changes the pixels, so it is a part of a candidate, and is certified with it."""

from dataclasses import replace
from itertools import takewhile

from tersa.jobs.speedup.candidates import Candidate
from tersa.search.scorer import Scorer


def with_fast_decoding(candidates: list[Candidate], scorer: Scorer) -> list[Candidate]:
    """Gives it to every candidate, from where in their order its own loss is no longer the larger."""
    images = scorer.images
    if not (candidates and images.has_fast.any()):
        return candidates
    spent = scorer.scored(scorer.builder.exact, images.decoded(fast=True), time=0).spent
    *ordered, first = candidates[0], *takewhile(lambda candidate: candidate.spent <= spent, candidates[1:])
    # If a caller's own pixels will not have it, a model must pass without it first.
    is_optional = not scorer.builder.target.decoding().in_preprocess
    for candidate in candidates[len(ordered) :]:
        ordered += [candidate] * (is_optional or candidate is first) + [replace(candidate, fast_decoding=True)]
    return ordered
