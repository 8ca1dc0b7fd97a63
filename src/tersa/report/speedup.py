"""The speed-up report in words and plots."""

import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tersa.report.frame import BLUE, GREY, ORANGE, Report, as_arrays, render_page
from tersa.report.tables import budget_text

# Each quality figure's title, number format and meaning.
FIGURES = {
    "expected_drop": (
        "Expected drop, points",
        ".2f",
        "What the changed answers cost, by the original's own probabilities. An estimate.",
    ),
    "calibrated_drop": (
        "Calibrated drop, points",
        ".2f",
        "The same estimate, with those probabilities scaled by a temperature.",
    ),
    "measured_drop": (
        "Measured drop, points",
        ".1f",
        "Top-1 before minus top-1 after, on the labels. Direct, but noisy.",
    ),
    "flips": ("Flips per 100 positives", ".2f", "Labels that were gained or lost, at a score of 0.5."),
    "expected_flips": (
        "Expected flips per 100 positives",
        ".2f",
        "The same, as a mean over thresholds from 0.2 to 0.8.",
    ),
    "r2_drop": ("Drop in R², points", ".2f", "The worst output's squared error, over its variance."),
    "mean_error": ("Mean error", ".3g", "Between the old and new outputs, in their own unit."),
    "same_answer": ("Same answer", ".1%", "Images on which both models give the same answer."),
    "original_top1": ("Top-1 before", ".1%", "The original, on the labels."),
    "top1": ("Top-1 after", ".1%", "The new model, on the labels."),
    "kl": ("KL divergence, nats", ".4f", "How far the whole output moved."),
    "cosine": ("Mean cosine", ".3f", "Between each image's old and new embedding."),
    "neighbours": ("Neighbours kept", ".1%", "Images whose nearest neighbour is still among their five nearest."),
    "recall": ("Recall@10", ".1%", "Of each image's ten nearest by the original, among the other unseen images."),
    "index_recall": ("Recall@10 in the original's index", ".1%", "The same, with new queries and the old vectors."),
    "patch_cosine": (
        "Mean cosine per patch",
        ".3f",
        "Between old and new, on a random sample of each image's patches.",
    ),
    "far_patches": ("Patches that moved far", ".1%", "Those with a cosine below 0.8."),
    "same_channel": ("Same largest channel", ".1%", "If the channels are classes, the patches that keep their class."),
}
# How the verdict quotes the figure that decides.
COSTS = {
    "expected_drop": "an expected drop of {expected_drop[value]:.2f} points of top-1",
    "calibrated_drop": "a calibrated expected drop of {calibrated_drop[value]:.2f} points of top-1",
    "measured_drop": "a measured drop of {measured_drop[value]:.1f} points of top-1",
    "flips": "{flips[value]:.2f} flipped decisions per 100 positives",
    "expected_flips": "an expected {expected_flips[value]:.2f} flipped decisions per 100 positives",
    "r2_drop": "a drop of {r2_drop[value]:.2f} points of R²",
    "cosine": "a mean cosine of {cosine[value]:.3f} with {neighbours[value]:.1%} of nearest neighbours kept and a "
    "recall@10 of {recall[value]:.1%} in a gallery of {gallery}",
    "patch_cosine": "a mean cosine per patch of {patch_cosine[value]:.3f}",
}
# By task: its budget in words, and the figures to compare candidates by.
BUDGETS = {
    "classification": (
        "A drop in top-1, in points, of at most {max_drop}. The expected drop is an estimate, not a guarantee.",
        ("calibrated_drop", "expected_drop", "kl"),
    ),
    "multilabel": (
        "At most {max_drop} flipped decisions per 100 of the original's positives.",
        ("expected_flips", "flips"),
    ),
    "regression": ("A drop in R² against the original, in points, of at most {max_drop}.", ("r2_drop", "mean_error")),
    "embedding": (
        "A mean cosine of at least {min_cosine}, at least {min_neighbours:.0%} of neighbours kept, and a recall@10 "
        "of at least {min_recall:.0%}.",
        ("cosine", "recall"),
    ),
    "features": ("A mean cosine per patch of at least {min_cosine}.", ("patch_cosine", "far_patches")),
}


@dataclass(frozen=True)
class Pictures:
    tokens: list[dict[str, np.ndarray]]  # per image, by caption
    changed: list[np.ndarray]  # for the first of the report's changed images
    easy: list[np.ndarray]  # that the draft answered
    hard: list[np.ndarray]  # that fell back


def verdict(report: Report) -> str:
    quality, images, deciding = report["quality"], report["images"], report["deciding"]
    gain = f"{report['speedup']['value']:.1f}× faster{' on average' if report['draft'] else ''}"
    opening = f"{report['model']} runs {gain} at batch {report['batch']}"
    if not images["own"]:
        return f"{opening}. Its accuracy is unmeasured: no images were given, and sample photos are only indicative."
    cost = COSTS[deciding].format(**quality, gallery=len(images["check"]) - 1)
    caution = ", too few to judge accuracy" if report["indicative"] else ""
    if measured := quality.get("measured_drop"):
        figure = "" if deciding == "measured_drop" else f"measured: {measured['value']:.1f}, "
        cost += f" ({figure}95% interval {measured['low']:.1f} to {measured['high']:.1f})"
    if deciding == "measured_drop":
        estimate = quality[_steering_figure(report)]["value"]
        caution += f". The labels contradict the estimate of {estimate:.2f}, so they decide"
    return f"{opening}, at {cost} on {len(images['check'])} unseen images{caution}."


def render(report: Report, pictures: Pictures, folder: str, recipe: str) -> str:
    plots = {
        "frontier": report["images"]["own"] and _frontier(report),
        "schedule": pictures.tokens and _schedule(report["chosen"]),
    }
    return render_page(
        "speedup.html",
        report=report,
        pictures=pictures,
        plots=plots,
        figures=FIGURES,
        budget=budget_text(report),
        folder=shlex.quote(folder),
        recipe=recipe,
        terms=BUDGETS[report["task"]][0].format(**report["budget"]),
        steering=_steering_figure(report),
        second=BUDGETS[report["task"]][1][-1],
    )


def _steering_figure(report: Report) -> str:
    return next(name for name in BUDGETS[report["task"]][1] if name in report["quality"])


def _frontier(report: Report) -> Figure:
    name, figure = _steering_figure(report), Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()

    def draw(points: list[Report], speeds: list[float], **style: Any) -> None:
        if points:
            value, low, high = as_arrays(point["quality"][name] for point in points)
            axes.errorbar(speeds, value, np.abs([value - low, high - value]), linestyle="none", elinewidth=0.8, **style)

    for within, label, colour in (True, "No draft, within the budget", BLUE), (False, "No draft, turned down", GREY):
        points = [point for point in report["frontier"] if point["within_budget"] == within]
        draw(points, [point["speedup"] for point in points], marker="o", color=colour, label=label)
    chosen = next(point for point in report["frontier"] if point["chosen"])
    speed, drop = chosen["speedup"], chosen["quality"][name]["value"]
    label = "The fallback" if report["draft"] else "Chosen"
    axes.plot(speed, drop, "o", markersize=15, fillstyle="none", color=ORANGE, label=label)
    if draft := report["draft"]:
        speeds, drops = ([point[key] for point in draft["curve"]] for key in ("speedup", "drop"))
        axes.plot(speeds, drops, color=ORANGE, linewidth=1.2, label="With the draft, by threshold")
    draw([report], [report["speedup"]["value"]], marker="D", color=ORANGE, label="Shipped, on unseen images")
    axes.plot(1, float("cosine" in name), "s", color="black", label="Original")
    if report["min_speedup"]:
        axes.axvline(report["min_speedup"], linestyle="--", color=GREY, label="Asked for")
    else:
        limit = report["budget"]["min_cosine" if "cosine" in name else "max_drop"]
        axes.axhline(limit, linestyle="--", color=GREY, label="Budget")
    axes.set(xlabel="Times faster than the original", ylabel=FIGURES[name][0])
    figure.legend(frameon=False, loc="outside right upper", fontsize=9)
    return figure


def _schedule(chosen: Report) -> Figure:
    figure = Figure(figsize=(8, 2), layout="constrained")
    axes, counts = figure.subplots(), [chosen["patches"], *chosen["schedule"]]
    axes.bar_label(axes.bar([str(block) for block in range(1, len(counts) + 1)], counts, color=BLUE), fontsize=8)
    axes.set(xlabel="Block", ylabel="Patch tokens in", yticks=[])
    axes.spines["left"].set_visible(False)
    return figure
