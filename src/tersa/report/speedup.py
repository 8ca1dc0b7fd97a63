"""The speed-up report in words and plots."""

import shlex
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tersa.report.choices import choice_table
from tersa.report.frame import BLUE, GREY, ORANGE, Report, render_page
from tersa.report.verdict import BOUNDS, accuracy_text, advice, changes_text, speed_text

# Each quality figure's title, number format and meaning.
FIGURES = {
    "expected_drop": (
        "Expected drop, points",
        ".2f",
        "What the changed answers cost, if the original's own probabilities are right. It decides nothing.",
    ),
    "measured_drop": (
        "Measured drop, points",
        ".1f",
        "Top-1 before minus top-1 after, on the labels.",
    ),
    "flips": ("Flips per 100 positives", ".2f", "Labels that were gained or lost, at a score of 0.5."),
    "expected_flips": (
        "Expected flips per 100 positives",
        ".2f",
        "The same, as a mean over thresholds from 0.2 to 0.8.",
    ),
    "r2_drop": ("Drop in R², points", ".2f", "The worst output's squared change, over its variance."),
    "true_r2_drop": ("Drop in true R², points", ".1f", "Before minus after, on the true values, for the worst output."),
    "original_true_r2": ("True R² before", ".3f", "The original, on the true values of that output."),
    "true_r2": ("True R² after", ".3f", "The new model, on the true values of that output."),
    "true_iou_drop": ("Drop in true mean IoU, points", ".1f", "Before minus after, on the true masks."),
    "original_true_iou": ("True mean IoU before", ".1%", "The original, on the true masks, on a grid of pixels."),
    "true_iou": ("True mean IoU after", ".1%", "The new model, on the true masks."),
    "map_drop": ("Drop in mAP50, points", ".1f", "With the original's confident boxes as the truth."),
    "lost_boxes": ("Boxes lost per image", ".2f", "Those of them that the new model does not find, at any score."),
    "added_boxes": ("Boxes added per image", ".2f", "Its confident boxes where the original saw nothing."),
    "true_map_drop": ("Drop in true mAP50, points", ".1f", "Before minus after, on the true boxes."),
    "original_true_map": ("True mAP50 before", ".1%", "The original, on the true boxes."),
    "true_map": ("True mAP50 after", ".1%", "The new model, on the true boxes."),
    "mean_error": ("Mean error", ".3g", "Between the old and new outputs, in their own unit."),
    "same_answer": ("Same answer", ".1%", "Images on which both models give the same answer."),
    "original_top1": ("Top-1 before", ".1%", "The original, on the labels."),
    "top1": ("Top-1 after", ".1%", "The new model, on the labels."),
    "kl": ("KL divergence, nats", ".4f", "How far the whole output moved."),
    "median_distance": ("Median distance", ".2g", "The cosine distance between an image's old and new embedding."),
    "p99_distance": ("99th percentile of the distances", ".2g", "One image in a hundred moved further."),
    "noise_distance": (
        "Distance under one grey level of noise",
        ".2g",
        "The median, between the original's own embeddings of a picture with and without that noise.",
    ),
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
    "mean_iou": ("Mean IoU", ".1%", "With the original's masks, over the classes in them, on a grid of pixels."),
    "same_pixels": ("Same class", ".2%", "Pixels to which both models give the same class."),
    "same_channel": ("Same largest channel", ".1%", "If the channels are classes, the patches that keep their class."),
}
EMBEDDING_LIMITS = {
    "max_distance": "95% of the vectors stay within a cosine distance of {}.",
    "min_cosine": "The mean cosine is at least {}.",
    "min_neighbours": "At least {:.0%} of the nearest neighbours stay among the five nearest.",
    "min_recall": "The recall@10 is at least {:.0%}.",
}
# By task: its budget in words, and the figures to compare candidates by.
BUDGETS = {
    "classification": ("A drop in top-1, in points, of at most {max_drop}.", ("same_answer", "kl")),
    "multilabel": (
        "At most {max_drop} flipped decisions per 100 of the original's positives.",
        ("expected_flips", "flips"),
    ),
    "regression": ("A drop in R², in points, of at most {max_drop}.", ("r2_drop", "mean_error")),
    "embedding": ("", ("median_distance", "recall")),
    "segmentation": (
        "A drop in mean IoU, in points, of at most {max_drop}.",
        ("mean_iou", "same_pixels"),
    ),
    "detection": (
        "A drop in mAP50, in points, of at most {max_drop}. Where there are no labels, the original's boxes that score "
        "{min_score} or more are the truth, and a class in under one image in twenty counts for less.",
        ("map_drop", "lost_boxes"),
    ),
    "features": ("A mean cosine per patch of at least {min_cosine}.", ("patch_cosine", "far_patches")),
}


@dataclass(frozen=True)
class Pictures:
    tokens: list[dict[str, np.ndarray]]  # per image, by caption
    changed: list[np.ndarray]  # for the first of the report's changed images
    easy: list[np.ndarray]  # that the draft answered
    hard: list[np.ndarray]  # that fell back


def render(report: Report, pictures: Pictures | None, folder: str, recipe: str) -> str:
    """Writes the page. With no pictures, it is the one that may be published."""
    plots = {
        "candidates": len(report["candidates"]) > 1 and _candidates(report),
        "schedule": report["chosen"] and report["chosen"]["schedule"] and _schedule(report["chosen"]),
    }
    return render_page(
        "speedup.html",
        report=report,
        pictures=pictures,
        plots=plots,
        figures=FIGURES,
        bounds=BOUNDS,
        accuracy=accuracy_text(report),
        speed=speed_text(report),
        advice=advice(report if pictures else report | {"review": None}, folder),  # the review is private
        choices=report["choices"] and choice_table(report),
        folder=shlex.quote(folder),
        recipe=recipe,
        terms=budget_text(report),
        changes=changes_text(report),
        compared=BUDGETS[report["task"]][1],
    )


def budget_text(report: Report) -> str:
    """Puts the budget into words. An embedding's has only the limits that apply."""
    limits = {name: value for name, value in report["budget"].items() if value is not None}
    of_embedding = (text.format(limits[name]) for name, text in EMBEDDING_LIMITS.items() if name in limits)
    return BUDGETS[report["task"]][0].format(**limits) or " ".join(of_embedding)


def _candidates(report: Report) -> Figure:
    """The bounds near the budget. Those far beyond it are off the chart."""
    certificate, rows, figure = report["certificate"], report["candidates"], Figure((8, 3.8), layout="constrained")
    axes, limit, title = figure.subplots(), certificate["limit"], BOUNDS[certificate["figure"]].title
    speeds, bounds, means = (np.array([row[key] for row in rows]) for key in ("speedup", "bound", "mean"))
    certified, chosen = (np.array([row[key] for row in rows]) for key in ("certified", "chosen"))
    axes.axhline(limit, linestyle="--", color="black", linewidth=1, label="Budget")
    axes.plot(np.sort(speeds), means[speeds.argsort()], color=GREY, linewidth=1, label="As measured")
    for shown, colour, label in (certified, BLUE, "Bound, certified"), (~certified, GREY, "Bound, not certified"):
        if shown.any():
            axes.plot(speeds[shown], bounds[shown], "o", markersize=4, color=colour, label=label)
    axes.plot(speeds[chosen], bounds[chosen], "o", markersize=13, fillstyle="none", color=ORANGE, label="Shipped")
    reach = 1.2 * max(abs(limit - means[0]), *abs(bounds[chosen] - limit), 1e-3)
    low, high = np.clip([min(*means, *bounds), max(*means, *bounds)], limit - 2 * reach, limit + 2 * reach)
    axes.set_ylim(min(low, limit) - reach / 8, max(high, limit) + reach / 8)
    axes.set(xlabel="Times as fast as the original", ylabel=title)
    if speeds.max() > 4 * speeds.min():
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 3, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    figure.legend(frameon=False, loc="outside right upper", fontsize=9)
    return figure


def _schedule(chosen: Report) -> Figure:
    figure = Figure(figsize=(8, 2), layout="constrained")
    axes, counts = figure.subplots(), [chosen["patches"], *chosen["schedule"]]
    axes.bar_label(axes.bar([str(block) for block in range(1, len(counts) + 1)], counts, color=BLUE), fontsize=8)
    axes.set(xlabel="Block", ylabel="Patch tokens in", yticks=[])
    axes.spines["left"].set_visible(False)
    return figure
