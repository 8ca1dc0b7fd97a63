"""The training report in words, curves and a confusion matrix."""

from collections import Counter
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tersa.report.frame import BLUE, GREY, ORANGE, Report, render_page

MATRIX_CLASSES = 20  # with more, the matrix shows the most confused


def verdict(report: Report) -> str:
    top1, split = report["top1"], report["split"]
    return (
        f"{report['model']} reaches {top1['value']:.1%} top-1 (95% interval {top1['low']:.1%} to {top1['high']:.1%}) "
        f"on {report['images'][split]} {split} images of {report['data']}, at {report['gmacs']:.2f} GMAC "
        f"({report['unreduced_gmacs']:.2f} unreduced)."
    )


def render(report: Report) -> str:
    return render_page("train.html", report=report, curves=_curves(report), matrix=_matrix(report))


def _curves(report: Report) -> Figure:
    figure, history = Figure(figsize=(8, 3), layout="constrained"), report["history"]
    loss, top1 = figure.subplots(1, 2)
    lines = (
        (loss, "loss", "Training, with smoothed labels", GREY),
        (loss, "validation_loss", "Validation", BLUE),
        (top1, "validation_top1", "Validation", BLUE),
    )
    for axes, key, label, colour in lines:
        axes.plot([row["epoch"] for row in history], [row[key] for row in history], ".-", color=colour, label=label)
    top1.axvline(report["best_epoch"], linestyle="--", color=ORANGE, label="Saved")
    top1.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, title in (loss, "Loss"), (top1, "Top-1"):
        axes.set(xlabel="Epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9)
    return figure


def _matrix(report: Report) -> list[dict[str, Any]]:
    counts = {(label, answer): count for label, answer, count in report["confusion"]}
    totals, mistakes = Counter[int](), Counter[int]()
    for (label, answer), count in counts.items():
        totals[label] += count
        if label != answer:
            mistakes.update({label: count, answer: count})
    shown = sorted(sorted(range(len(report["classes"])), key=lambda index: -mistakes[index])[:MATRIX_CLASSES])
    return [
        {
            "index": label,
            "name": report["classes"][label],
            "total": totals[label],
            "counts": [counts.get((label, answer), 0) for answer in shown],
        }
        for label in shown
    ]
