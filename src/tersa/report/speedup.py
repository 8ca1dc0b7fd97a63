"""The speed-up report in words and plots."""

import json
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
        "The same estimate, with those probabilities fitted to the labels.",
    ),
    "measured_drop": (
        "Measured drop, points",
        ".1f",
        "Top-1 before minus top-1 after, on the labels. Direct, but noisy.",
    ),
    "same_answer": ("Same answer", ".1%", "Images on which both models name the same class."),
    "original_top1": ("Top-1 before", ".1%", "The original, on the labels."),
    "top1": ("Top-1 after", ".1%", "The new model, on the labels."),
    "kl": ("KL divergence, nats", ".4f", "How far the whole output moved."),
    "cosine": ("Mean cosine", ".3f", "Between each image's old and new embedding."),
    "neighbours": ("Neighbours kept", ".1%", "Images whose nearest neighbour is still among their five nearest."),
}


@dataclass(frozen=True)
class Pictures:
    tokens: list[dict[str, np.ndarray]]  # per image, by caption
    changed: list[np.ndarray]  # for the first of the report's changed images
    easy: list[np.ndarray]  # that the draft answered
    hard: list[np.ndarray]  # that fell back


def verdict(report: Report) -> str:
    quality, images = report["quality"], report["images"]
    if report["task"] == "embedding":
        cosine, neighbours = quality["cosine"]["value"], quality["neighbours"]["value"]
        cost = f"a mean cosine of {cosine:.3f} with {neighbours:.1%} of nearest neighbours kept"
    else:
        figure = _steering_figure(report)
        kind = "a calibrated" if figure == "calibrated_drop" else "an"
        cost = f"{kind} expected drop of {quality[figure]['value']:.2f} points of top-1"
        if measured := quality.get("measured_drop"):
            cost += (
                f" (measured: {measured['value']:.1f}, 95% interval {measured['low']:.1f} to {measured['high']:.1f})"
            )
    where = (
        f"{len(images['check'])} unseen images"
        if images["own"]
        else "crops of sample photos, so accuracy is only indicative"
    )
    caution = ", too few to judge accuracy" if images["own"] and report["indicative"] else ""
    gain = (
        f"{report['speedup']['value']:.1f}× faster{' on average' if report['draft'] else ''} at batch {report['batch']}"
    )
    return f"{report['model']} runs {gain}, at {cost} on {where}{caution}."


def render(report: Report, pictures: Pictures, folder: str) -> str:
    plots = {"frontier": _frontier(report), "schedule": _schedule(report["chosen"])}
    return render_page(
        "speedup.html",
        report=report,
        pictures=pictures,
        plots=plots,
        figures=FIGURES,
        budget=budget_text(report),
        folder=shlex.quote(folder),
        file=json.dumps(f"{folder}/model.onnx", ensure_ascii=False),
        steering=_steering_figure(report),
    )


def _steering_figure(report: Report) -> str:
    return next(name for name in ("calibrated_drop", "expected_drop", "cosine") if name in report["quality"])


def _frontier(report: Report) -> Figure:
    name, figure = _steering_figure(report), Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()

    def draw(points: list[Report], speeds: list[float], **style: Any) -> None:
        if points:
            value, low, high = as_arrays(point["quality"][name] for point in points)
            axes.errorbar(speeds, value, np.abs([value - low, high - value]), linestyle="none", elinewidth=0.8, **style)

    for within, label, colour in (True, "No draft, within the budget", BLUE), (False, "No draft, turned down", GREY):
        points = [point for point in report["frontier"] if (point["budget_spent"] <= 1) == within]
        draw(points, [point["speedup"] for point in points], marker="o", color=colour, label=label)
    chosen = next(point for point in report["frontier"] if point["chosen"])
    speed, drop = chosen["speedup"], chosen["quality"][name]["value"]
    label = "The fallback" if report["draft"] else "Chosen"
    axes.plot(speed, drop, "o", markersize=15, fillstyle="none", color=ORANGE, label=label)
    if draft := report["draft"]:
        speeds, drops = ([point[key] for point in draft["curve"]] for key in ("speedup", "drop"))
        axes.plot(speeds, drops, color=ORANGE, linewidth=1.2, label="With the draft, by threshold")
    draw([report], [report["speedup"]["value"]], marker="D", color=ORANGE, label="Shipped, on unseen images")
    axes.plot(1, float(name == "cosine"), "s", color="black", label="Original")
    if report["min_speedup"]:
        axes.axvline(report["min_speedup"], linestyle="--", color=GREY, label="Asked for")
    else:
        limit = report["budget"]["min_cosine" if name == "cosine" else "max_drop"]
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
