"""A study's results as HTML, Markdown and CSV."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tersa.measure.intervals import Estimate
from tersa.report.frame import BLUE, GREY, ORANGE, Report, as_arrays, render_page
from tersa.report.tables import AP_NAMES, METRICS, arm_name, gradients_table, parts_table, spreadsheet_cell, study_table

BASELINE, BETTER, WORSE, SAME = "baseline", "better", "worse", "no measurable difference"
MOST_PANELS = 24
METHOD = (
    "A score is that of the last epoch, on held-out {unit}, as a mean over the seeds. A difference is paired by both. "
    "Ranges are 95% intervals, and cover both the choice of seeds and the choice of {unit}; they are not corrected "
    "for the number of comparisons. Times are in float32 at batch 1, with all variants interleaved. {costs}"
)
COSTS = {
    **dict.fromkeys(["top1", "map50"], "Memory is that of a fresh process that has run the model."),
    **dict.fromkeys(["perplexity", "recall"], "A time is per generated token after a full context, misses included."),
    "error": "They are for one layer: its attention over a window, and its decoder on 32 tokens.",
    "character_error": "They are for one line after the encoder: compressing its keys, and writing 12 tokens.",
    "answers": "They are to the first token of the first question, without the processor's own time.",
}


def finding(difference: Estimate | None, lower_is_better: bool = False) -> str:
    """Says whether a variant is better than its baseline, worse, or not measurably either."""
    if difference is None:
        return BASELINE
    if difference.low <= 0 <= difference.high:
        return SAME
    return BETTER if (difference.value < 0) == lower_is_better else WORSE


def _method(report: Report) -> str:
    return METHOD.format(unit=METRICS[report["metric"]].unit, costs=COSTS[report["metric"]])


def as_html(report: Report) -> str:
    """Writes the study's page."""
    tables = {"table": study_table(report), "by_part": parts_table(report), "gradients": gradients_table(report)}
    plots = {"plot": _forest(report), "alphas": _alphas(report), "parts": _parts(report), "norms": _norms(report)}
    texts = {"method": _method(report), "unit": METRICS[report["metric"]].unit}
    return render_page("study.html", report=report, **tables, **texts, **plots)


def as_markdown(report: Report) -> str:
    """Writes the study's tables in Markdown."""
    tables = filter(None, [study_table(report), parts_table(report), gradients_table(report)])
    machine = report["machine"]
    base = ", ".join(f"{name} = {value}" for name, value in report["base"].items())
    setup = (
        f"Base run: {base}. Seeds: {', '.join(map(str, report['seeds']))}. "
        f"Measured on {machine['gpu'] or machine['cpu']}, {machine['threads']} threads."
    )
    paragraphs = map(_markdown_text, [*report["notes"], setup, _method(report)])
    return "\n\n".join([f"# {_markdown_text(report['title'])}", *map(_markdown_table, tables), *paragraphs]) + "\n"


def as_csv(report: Report) -> str:
    """Accuracies and their differences run from 0 to 1."""
    metric, rows = report["metric"], []
    for row in report["rows"]:
        cells = {name: row[name] for name in ("variant", "setting", "baseline", "finding")}
        figures = {
            name: row[name] or {} for name in (metric, "difference", "milliseconds", "decoder_ms") if name in row
        }
        for name, figure in (figures | row["parts"]).items():
            cells |= {name: figure.get("value"), f"{name}_low": figure.get("low"), f"{name}_high": figure.get("high")}
        cells |= {"gflops": 2 * row["gmacs"]} if "gmacs" in row else {}
        others = "parameters", "memory_mb", "cache_mb", "atoms_used", *AP_NAMES
        cells |= {key: row[key] for key in others if key in row and key != metric}
        cells |= {
            f"{metric}_seed_{n}": score for n, score in zip(report["seeds"], row[f"{metric}_by_seed"], strict=True)
        }
        rows.append({name: spreadsheet_cell(value) for name, value in cells.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _markdown_table(table: list[list[str]]) -> str:
    headers, *rows = ([_markdown_text(cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))


def _forest(report: Report) -> Figure:
    rows, metric = report["rows"], report["metric"]
    figure = Figure(figsize=(8, 0.8 + 0.25 * len(rows)), layout="constrained")
    axes, shown = figure.subplots(), METRICS[metric].shown
    for place, row in enumerate(rows):
        value, low, high = shown(as_arrays([row[metric]]))
        colour = {BETTER: BLUE, WORSE: ORANGE, BASELINE: "black"}.get(row["finding"], GREY)
        axes.errorbar(value, place, xerr=np.abs([value - low, high - value]), marker="o", color=colour, elinewidth=1)
        axes.plot([*map(shown, row[f"{metric}_by_seed"])], [place] * len(report["seeds"]), "|", color=colour)
    axes.set_yticks(range(len(rows)), [_name(row) for row in rows], fontsize=9, parse_math=False)
    axes.set(xlabel=METRICS[metric].title, ylim=(len(rows) - 0.5, -0.5))
    return figure


def _alphas(report: Report) -> Figure | None:
    """Local-Global Attention's weights over training, and how far each block has faded in."""
    rows = [row for row in report["rows"] if any("gate" in epoch for epoch in row["history"])]
    if not rows:
        return None
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = {"alpha_local": "α local", "alpha_global": "α global", "gate": "Mean gate"}
    for axes, (key, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for number, row in enumerate(rows):
            points = [(epoch["epoch"], epoch[key]) for epoch in row["history"] if key in epoch]
            axes.plot(*np.reshape(points, (-1, 2)).T, ".-", color=f"C{number}")
        axes.set(xlabel="Epoch", ylabel=title)
    return _with_legend(figure, axes.lines, rows)


def _norms(report: Report) -> Figure | None:
    """The gradient's norm by step: a panel per variant, with a line per seed."""
    rows = [row for row in report["rows"] if row["gradients"]][:MOST_PANELS]
    if not rows:
        return None
    across = min(len(rows), 4)
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(8, 0.5 + 1.7 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for axes, row in zip(panels, rows, strict=False):
        for logged in row["gradients"]["norms_by_seed"]:
            axes.semilogy(*np.transpose(logged), linewidth=0.7)
        axes.set_title(_name(row), fontsize=9, parse_math=False)
    for axes in panels[len(rows) :]:
        axes.remove()
    figure.supxlabel("Step", fontsize=10)
    figure.supylabel("Gradient norm", fontsize=10)
    return figure


def _parts(report: Report) -> Figure | None:
    """The score by size, distance or entropy."""
    rows = [row for row in report["rows"] if row["parts"]]
    if not rows:
        return None
    figure = Figure(figsize=(8, 3.4 + 0.06 * len(rows)), layout="constrained")
    axes, names = figure.subplots(), list({name: None for row in rows for name in row["parts"]})
    for number, row in enumerate(rows):
        places = [names.index(name) for name in row["parts"]]
        value, low, high = 100 * as_arrays(row["parts"].values())
        axes.plot(places, value, color=f"C{number}", marker=".", linestyle=["-", "--", ":"][number // 10 % 3])
        axes.fill_between(places, low, high, color=f"C{number}", alpha=0.12)
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set(ylabel=METRICS[report["metric"]].title, yscale="log" if report["metric"] == "error" else "linear")
    return _with_legend(figure, axes.lines, rows)


def _with_legend(figure: Figure, lines: Sequence[Any], rows: list[Report]) -> Figure:
    legend = figure.legend(lines, [_name(row) for row in rows], loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize=9)
    return figure


def _name(row: Report) -> str:
    return arm_name(row, longest=40)
