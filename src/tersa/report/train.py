"""The training report in words, curves and a confusion matrix."""

from collections import Counter
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tersa.report.frame import BLUE, GREY, ORANGE, Report, render_page
from tersa.report.tables import interval_text, precision_table

MATRIX_CLASSES = 20  # with more, the matrix shows the most confused
CURVES = {
    "Loss": [("loss", "Training", GREY), ("validation_loss", "Validation", BLUE)],
    "Validation": [
        ("validation_top1", "Top-1", BLUE),
        ("validation_map50", "mAP50", BLUE),
        ("validation_map50_95", "mAP50-95", GREY),
    ],
    "Attention block": [("alpha_local", "α local", BLUE), ("alpha_global", "α global", ORANGE), ("gate", "Gate", GREY)],
}


def verdict(report: Report) -> str:
    """Says in one sentence what the trained model scores."""
    if report["task"] == "text":
        return _text_verdict(report)
    if report["task"] == "detection":
        low, high = report["map50_interval"]
        score = f"an mAP50 of {report['map50']:.3f} (95% interval {low:.3f} to {high:.3f})"
    else:
        score = "{value:.1%} top-1 (95% interval {low:.1%} to {high:.1%})".format(**report["top1"])
    unreduced = f" ({report['unreduced_gmacs']:.2f} unreduced)" if "unreduced_gmacs" in report else ""
    return (
        f"{report['model']} reaches {score} on {report['images'][report['split']]} {report['split']} images of "
        f"{report['data']}, at {report['gmacs']:.2f} GMAC{unreduced}."
    )


def _text_verdict(report: Report) -> str:
    scored = f"{report['tokens']['scored']:,} {report['split']} tokens of {report['data']}"
    if "ratio_second_half" not in report:
        score = f"{interval_text(report, 'perplexity', '.2f')} on {scored}"
        return f"{report['model']} reaches a perplexity of {score}, with {report['parameters'] / 1e6:.1f}M parameters."
    return (
        f"With {report['kv_budget']} keys, {report['model']} has {interval_text(report, 'ratio_second_half', '.3f')} "
        f"times the original's perplexity, and {report['unfitted_ratio_second_half']:.3f} with no fit, on the second "
        f"halves of the windows in {scored}."
    )


def render(report: Report) -> str:
    """Writes the training report's page."""
    detects = report["task"] == "detection"
    tables = {"matrix": "confusion" in report and _matrix(report), "precisions": detects and precision_table(report)}
    return render_page("train.html", report=report, curves=_curves(report), **tables)


def _curves(report: Report) -> Figure:
    history, figure = report["history"], Figure(figsize=(8, 3), layout="constrained")
    panels = {
        title: own for title, lines in CURVES.items() if (own := [line for line in lines if line[0] in history[-1]])
    }
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label, colour in lines:
            epochs, values = zip(*((row["epoch"], row[key]) for row in history if key in row), strict=True)
            axes.plot(epochs, values, ".-", color=colour, label=label)
        if title == ("Validation" if "Validation" in panels else "Loss"):
            axes.axvline(report["best_epoch"], linestyle="--", color=ORANGE, label="Saved")
        if title == "Validation":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="Epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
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
