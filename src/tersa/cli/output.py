"""Results on stdout: text, CSV or JSON."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tersa.progress import printable
from tersa.report.tables import spreadsheet_cell, study_table

Result = dict[str, Any]


def show(result: Result, as_json: bool, as_text: Callable[[Result], None]) -> None:
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:  # one of several that train together
        return
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        as_text(result)


def speedup(report: Result, folder: Path) -> None:
    _say(report["verdict"], *report["notes"])
    _table(
        ["Lever", "GMAC", "ms", "Speed-up (95% interval)"],
        (
            [row["name"], f"{row['gmacs']:.2f}", f"{row['milliseconds']['value']:.1f}", _ratio(row["speedup"])]
            for row in report["levers"]
        ),
    )
    _say_saved(folder)


def training(report: Result, folder: Path) -> None:
    _say(report["verdict"], *report["notes"])
    _say_saved(folder)


def study(report: Result, folder: Path) -> None:
    headers, *rows = study_table(report)
    _say(report["title"], *report["notes"])
    _table(headers, rows)
    _say_saved(folder)


def evaluation(result: Result) -> None:
    low, high = result["top1_interval"]
    where = "all of the data" if result["split"] == "all" else f"the {result['split']} split"
    _say(
        f"top1 {result['top1']:.4f} (95% interval {low:.4f} to {high:.4f})",
        f"top5 {result['top5']:.4f}",
        f"On {where}: {result['images']} images ({result['unlabelled']} unlabelled, {result['skipped']} skipped).",
        *result["notes"],
    )


def bench(result: Result) -> None:
    rows = (
        [
            row["model"],
            row["runtime"],
            f"{row['milliseconds']['value']:.1f}",
            _ratio(row["speedup"]),
            f"{2 * row['gmacs']:.2f}",
            f"{row['parameters'] / 1e6:.1f}M",
            f"{row['memory_mb']:.0f} MB",
        ]
        for row in result["models"]
    )
    _table(["Model", "Runtime", "ms", "Speed-up (95% interval)", "GFLOPs", "Parameters", "Memory"], rows)
    machine = result["machine"]
    hardware = machine["gpu"] or machine["cpu"]
    _say(f"Batch {result['batch']}, {result['rounds']} rounds, {hardware}, {machine['threads']} threads.")


def catalogue(parts: Result) -> None:
    for kind, descriptions in parts.items():
        _table([kind.capitalize(), ""], descriptions.items())


def csv_rows(rows: Iterable[Result]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, row in enumerate(rows):
        row |= {f"e{index}": value for index, value in enumerate(row.pop("embedding", []))}
        if number == 0:
            writer.writerow(row)
        writer.writerow(map(spreadsheet_cell, row.values()))


def json_rows(rows: Iterable[Result]) -> None:
    opening = "["
    for row in rows:
        print(opening, json.dumps(row), sep="\n", end="")
        opening = ","
    print("\n]")


def _ratio(ratio: Result) -> str:
    return f"{ratio['value']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})"


def _say_saved(folder: Path) -> None:
    _say(f"Saved to {folder}. The report is {folder / 'report.html'}.")


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n")


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table, "")
