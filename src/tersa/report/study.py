"""A study's results as HTML, Markdown and CSV."""

import csv
import io
import re

import numpy as np
from matplotlib.figure import Figure

from tersa.measure.intervals import Estimate
from tersa.report.frame import BLUE, GREY, ORANGE, Report, render_page
from tersa.report.tables import AP_NAMES, metric_title, spreadsheet_cell, study_table

BASELINE, BETTER, WORSE, SAME = "baseline", "better", "worse", "no measurable difference"
METHOD = (
    "A score is that of the last epoch, on held-out images, as a mean over the seeds. A difference is paired by seed "
    "and by image. Ranges are 95% intervals, and cover both the choice of seeds and the choice of images; they are not "
    "corrected for the number of comparisons. Latency is in float32 at batch 1, with all variants taking turns. "
    "Memory is that of a fresh process that has run the model."
)


def finding(difference: Estimate | None) -> str:
    if difference is None:
        return BASELINE
    return BETTER if difference.low > 0 else WORSE if difference.high < 0 else SAME


def as_html(report: Report) -> str:
    headers, *rows = study_table(report)
    plots = {"plot": _forest(report), "alphas": _alphas(report)}
    return render_page("study.html", report=report, headers=headers, rows=rows, method=METHOD, **plots)


def as_markdown(report: Report) -> str:
    headers, *rows = ([_markdown_text(cell) for cell in row] for row in study_table(report))
    table = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows)]
    machine = report["machine"]
    base = ", ".join(f"{name} = {value}" for name, value in report["base"].items())
    setup = (
        f"Base run: {base}. Seeds: {', '.join(map(str, report['seeds']))}. "
        f"Measured on {machine['gpu'] or machine['cpu']}, {machine['threads']} threads."
    )
    paragraphs = map(_markdown_text, [*report["notes"], setup, METHOD])
    return "\n\n".join([f"# {_markdown_text(report['title'])}", "\n".join(table), *paragraphs]) + "\n"


def as_csv(report: Report) -> str:
    """Accuracies and their differences run from 0 to 1."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    metric = report["metric"]
    for number, row in enumerate(report["rows"]):
        cells = {name: row[name] for name in ("variant", "setting", "baseline", "finding")}
        for name in metric, "difference", "milliseconds":
            figure = row[name] or {}
            cells |= {name: figure.get("value"), f"{name}_low": figure.get("low"), f"{name}_high": figure.get("high")}
        cells |= {"gflops": 2 * row["gmacs"], "parameters": row["parameters"], "memory_mb": row["memory_mb"]}
        cells |= {key: row[key] for key in AP_NAMES if key in row and key != metric}
        cells |= {
            f"{metric}_seed_{n}": score for n, score in zip(report["seeds"], row[f"{metric}_by_seed"], strict=True)
        }
        if number == 0:
            writer.writerow(cells)
        writer.writerow(map(spreadsheet_cell, cells.values()))
    return text.getvalue()


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))


def _forest(report: Report) -> Figure:
    rows, metric = report["rows"], report["metric"]
    figure = Figure(figsize=(8, 0.8 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        value, low, high = (100 * row[metric][key] for key in ("value", "low", "high"))
        colour = {BETTER: BLUE, WORSE: ORANGE, BASELINE: "black"}.get(row["finding"], GREY)
        axes.errorbar(
            value, place, xerr=np.abs([[value - low], [high - value]]), marker="o", color=colour, elinewidth=1
        )
        axes.plot(100 * np.array(row[f"{metric}_by_seed"]), [place] * len(report["seeds"]), "|", color=colour)
    axes.set_yticks(range(len(rows)), [_name(row) for row in rows], fontsize=9, parse_math=False)
    axes.set(xlabel=f"{metric_title(report)}, %", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _alphas(report: Report) -> Figure | None:
    """Local-Global Attention's weights over training, and how far each block has faded in."""
    rows = [row for row in report["rows"] if "gate" in row["history"][0]]
    if not rows:
        return None
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = {"alpha_local": "α local", "alpha_global": "α global", "gate": "Mean gate"}
    for axes, (key, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for number, row in enumerate(rows):
            points = [(epoch["epoch"], epoch[key]) for epoch in row["history"] if key in epoch]
            axes.plot(*np.reshape(points, (-1, 2)).T, ".-", color=f"C{number}")
        axes.set(xlabel="Epoch", ylabel=title)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(axes.lines, [_name(row) for row in rows], loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize=9)
    return figure


def _name(row: Report) -> str:
    return ", ".join(filter(None, [row["variant"][:40], row["setting"][:40]]))
