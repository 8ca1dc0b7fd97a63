"""A study's results as HTML, Markdown and CSV."""

import csv
import io
import re

import numpy as np
from matplotlib.figure import Figure

from tersa.measure.intervals import Estimate
from tersa.report.frame import BLUE, GREY, ORANGE, Report, render_page
from tersa.report.tables import spreadsheet_cell, study_table

BASELINE, BETTER, WORSE, SAME = "baseline", "better", "worse", "no measurable difference"
METHOD = (
    "Top-1 is that of the last epoch, on held-out images, as a mean over the seeds. A difference is paired by seed and "
    "by image. Ranges are 95% intervals, and cover both the choice of seeds and the choice of images; they are not "
    "corrected for the number of comparisons. Latency is in float32 at batch 1, with all variants taking turns. "
    "Memory is that of a fresh process that has run the model."
)


def finding(difference: Estimate | None) -> str:
    if difference is None:
        return BASELINE
    return BETTER if difference.low > 0 else WORSE if difference.high < 0 else SAME


def as_html(report: Report) -> str:
    headers, *rows = study_table(report)
    return render_page("study.html", report=report, headers=headers, rows=rows, plot=_forest(report), method=METHOD)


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
    for number, row in enumerate(report["rows"]):
        cells = {name: row[name] for name in ("variant", "setting", "baseline", "finding")}
        for name in "top1", "difference", "milliseconds":
            figure = row[name] or {}
            cells |= {name: figure.get("value"), f"{name}_low": figure.get("low"), f"{name}_high": figure.get("high")}
        cells |= {"gflops": 2 * row["gmacs"], "parameters": row["parameters"], "memory_mb": row["memory_mb"]}
        cells |= {f"top1_seed_{seed}": top1 for seed, top1 in zip(report["seeds"], row["top1_by_seed"], strict=True)}
        if number == 0:
            writer.writerow(cells)
        writer.writerow(map(spreadsheet_cell, cells.values()))
    return text.getvalue()


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))


def _forest(report: Report) -> Figure:
    rows = report["rows"]
    figure = Figure(figsize=(8, 0.8 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        value, low, high = (100 * row["top1"][key] for key in ("value", "low", "high"))
        colour = {BETTER: BLUE, WORSE: ORANGE, BASELINE: "black"}.get(row["finding"], GREY)
        axes.errorbar(
            value, place, xerr=np.abs([[value - low], [high - value]]), marker="o", color=colour, elinewidth=1
        )
        axes.plot(100 * np.array(row["top1_by_seed"]), [place] * len(row["top1_by_seed"]), "|", color=colour)
    names = [", ".join(filter(None, [row["variant"][:40], row["setting"][:40]])) for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=9, parse_math=False)
    axes.set(xlabel="Top-1, %", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
