"""From a study's finished runs to its report: each variant's score, and its difference from its baseline."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from tersa.jobs.study.design import Design
from tersa.measure.intervals import Estimate, count_estimate, gaps_estimate, geometric_estimate, seeds_estimate
from tersa.options import public_name
from tersa.report.frame import REPORT_VERSION, Report
from tersa.report.study import SAME, finding
from tersa.report.tables import COST_COLUMNS, METRICS

Run = dict[str, Any]


def summarize(
    design: Design,
    metric: str,
    runs: dict[str, list[Run]],
    costs: dict[str, Any],
    held_out: dict[str, list[str]],
    notes: list[str],
) -> Report:
    """Makes the study's report. `runs` and `held_out` are by each arm's name."""
    rows, notes = [], [*notes]
    for arm, cost in zip(design.arms, costs["models"], strict=True):
        own, baseline = runs[arm.name], design.baseline_of(arm)
        other, scores = [] if baseline is arm else runs[baseline.name], _scores(own)
        difference = _difference(scores - _scores(other), metric) if other else None
        verdict = finding(difference, METRICS[metric].lower_is_better)
        rows.append(
            {
                "variant": arm.variant,
                "setting": arm.setting,
                "changes": arm.changes,
                "control": arm.control,
                **_means([run["others"] for run in own]),
                metric: asdict(_score(scores, metric)),
                f"{metric}_by_seed": (scores.mean(1) if METRICS[metric].share else np.exp(scores.mean(1))).tolist(),
                "parts": _parts(own, other, metric),
                "history": [_means(epoch) for epoch in zip(*(run["history"] for run in own), strict=True)],
                "gradients": _gradients(own, other),
                "baseline": arm.baseline,
                "difference": difference and asdict(difference),
                "finding": verdict,
                "split": own[0]["split"],
                "images": len(held_out[arm.name]) if METRICS[metric].unit == "images" else scores.shape[1],
                **{key: cost[key] for key in ("runtime", *COST_COLUMNS) if key in cost},
            }
        )
        if arm.control and verdict == SAME:
            notes.append(
                f"The control {arm.name} showed no effect, so this study is too weak to show that others have none. "
                "Add seeds or data."
            )
    if len(design.seeds) < 3:
        notes.append("With fewer than three seeds, little or nothing is known of how much runs vary.")
    return {
        "format_version": REPORT_VERSION,
        "title": design.title,
        "metric": metric,
        "seeds": design.seeds,
        "base": design.base
        | {key: public_name(getattr(design.arms[0], key)) for key in ("model", "data") if key in design.base},
        "rows": rows,
        "notes": notes,
        "machine": costs["machine"],
        "timing_rounds": costs["rounds"],
        "seconds": round(sum(run["seconds"] for own in runs.values() for run in own)),
    }


def _scores(runs: list[Run]) -> np.ndarray:
    return np.array([run["values"] for run in runs], float)


def _score(values: np.ndarray, metric: str) -> Estimate:
    """From (seeds, items). A perplexity is averaged as its logarithm."""
    estimate = seeds_estimate(values, METRICS[metric].bounded)
    if METRICS[metric].counted:  # Student's interval is too narrow where few items are wrong, or few are right
        estimate = estimate.covering(count_estimate(values.sum() / len(values), values.shape[1]))
    return estimate.within(0, METRICS[metric].highest) if METRICS[metric].share else estimate.exp()


def _difference(gaps: np.ndarray, metric: str) -> Estimate:
    """For a perplexity, as a share of the baseline's."""
    highest = METRICS[metric].highest
    estimate = seeds_estimate(gaps, METRICS[metric].bounded).within(-highest, highest)
    if METRICS[metric].counted:  # and where few differ
        estimate = estimate.covering(gaps_estimate(gaps.mean(0)))
    return estimate if METRICS[metric].share else Estimate(*np.expm1(astuple(estimate)).tolist())


def _parts(runs: list[Run], baseline: list[Run], metric: str) -> dict[str, Any]:
    own, other = _by_part(runs), _by_part(baseline)
    return {
        name: asdict(_score(values, metric))
        | {"difference": asdict(_difference(values - other[name], metric)) if name in other else None}
        for name, values in own.items()
    }


def _by_part(runs: list[Run]) -> dict[str, np.ndarray]:
    """Returns the scores of each part that every run has."""
    parts = [run["parts"] for run in runs]
    names = [name for first in parts[:1] for name in first if all(name in own for own in parts)]
    return {name: np.array([own[name] for own in parts]) for name in names}


def _gradients(runs: list[Run], baseline: list[Run]) -> dict[str, Any] | None:
    if (own := _steadiness(runs)) is None:
        return None
    other = _steadiness(baseline)
    return {name: asdict(geometric_estimate(values)) for name, values in own.items()} | {
        "change_ratio": other and asdict(geometric_estimate(own["change"] / other["change"])),
        "norms_by_seed": [run["gradient_norms"] for run in runs],
    }


def _steadiness(runs: list[Run]) -> dict[str, np.ndarray] | None:
    """By seed: the median norm, the largest over that, and the typical change in percent from step to step."""
    norms = [np.array([norm for _, norm in run["gradient_norms"]]) for run in runs]
    if not norms or any(len(set(own)) < 2 for own in norms):
        return None
    figures = [(np.median(own), own.max() / np.median(own), np.abs(np.diff(np.log(own))).mean()) for own in norms]
    median, peak, change = np.transpose(figures)
    return {"median": median, "peak": peak, "change": 100 * np.expm1(change)}


def _means(by_seed: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    return {
        key: None if first is None else float(np.mean([own[key] for own in by_seed]))
        for key, first in by_seed[0].items()
    }
