"""The search for a segmenter's resolution."""

from dataclasses import replace

from tersa.jobs.speedup.search.scorer import FASTER, Aim, Found, Scorer


def with_lower_resolutions(found: Found, scorer: Scorer, aim: Aim) -> Found:
    """The exact model, and the rounded one if it pays, each on ever smaller pictures until the aim is passed."""
    exact, rounded, trials = found.trials[0], found.rounded, list(found.trials)
    pays = rounded and rounded.time <= FASTER * exact.time and aim.allows(rounded)
    for start in [exact, rounded] if rounded and pays else [exact]:
        for size in scorer.backend.smaller_sizes():
            trials.append(scorer.trial(replace(start.plan, size=size)))
            if not aim.allows(trials[-1]):
                break
    return replace(found, trials=trials)
