"""Tables as text, for the terminal and for the reports. Nothing heavy is imported."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str  # that a study is scored on
    lower_is_better: bool = False
    share: bool = True  # shown in percent, and compared in points; or else compared by the change in percent
    bounded: bool = True  # from 0 to 1
    counted: bool = False  # whether it is a share of items that are each right or wrong

    @property
    def title(self) -> str:
        return (self.name if self.name == "mAP50" else self.name.capitalize()) + (", %" if self.share else "")

    @property
    def highest(self) -> float:
        return 1 if self.bounded else math.inf

    def shown(self, value: Any) -> Any:
        return 100 * value if self.share else value


FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
RETYPED = re.compile(
    r"(?=.*\d)([\W\d]|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+|[ap]m|e)+", re.IGNORECASE
)
METRICS = {
    "top1": Metric("top-1", "images", counted=True),
    "map50": Metric("mAP50", "images"),
    "perplexity": Metric("perplexity", "runs of tokens", lower_is_better=True, share=False, bounded=False),
    "recall": Metric("recall", "groups of sequences"),
    "error": Metric("relative error", "windows", lower_is_better=True, bounded=False),
    "character_error": Metric("character error", "lines", lower_is_better=True, bounded=False),
    "answers": Metric("right answers", "questions", counted=True),
}
AP_NAMES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
}
COST_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "atoms_used": ("Atoms used", lambda share: f"{share:.0%}"),
    "milliseconds": ("ms", lambda figure: f"{figure['value']:.1f}"),
    "decoder_ms": ("Decoder ms", lambda figure: f"{figure['value']:.2f}"),
    "gmacs": ("GFLOPs", lambda gmacs: f"{2 * gmacs:#.3g}"),
    "parameters": ("Parameters", lambda count: f"{count / 1e6:.2f}M"),
    "memory_mb": ("Memory", lambda size: f"{size:.0f} MB"),
    "cache_mb": ("Cache", lambda size: f"{size:.2f} MB"),
}


def spreadsheet_cell(value: str | float | None) -> str | None:
    """Writes a value so that a spreadsheet runs none of it."""
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    # A spreadsheet would run such a name as a formula; the apostrophe keeps it text.
    return f"'{value}" if value and value.lstrip(" ").startswith(FORMULA_STARTS) else value


def survives_spreadsheet(text: str) -> bool:
    """Whether it stays as it is, and is not taken for a formula, a number, a date or a time."""
    if text.isascii() and text.isdecimal():
        return len(text) < 10 and text == str(int(text))
    return bool(text) and spreadsheet_cell(text) == text.strip() and not RETYPED.fullmatch(text)


def precision_table(figures: dict[str, Any]) -> list[list[str]]:
    """The headers, then a row for the boxes and, if there are any, one for the masks."""
    kinds = {"Boxes": ""} | ({"Masks": "mask_"} if "mask_map50" in figures else {})
    rows = ([kind, *(share_text(figures[prefix + key]) for key in AP_NAMES)] for kind, prefix in kinds.items())
    return [["", *AP_NAMES.values()], *rows]


def interval_text(figures: dict[str, Any], key: str, form: str) -> str:
    """Writes one of the figures with its interval."""
    low, high = figures[f"{key}_interval"]
    return f"{figures[key]:{form}} (95% interval {low:{form}} to {high:{form}})"


def share_text(value: float | None) -> str:
    """Writes a share, or a dash for none."""
    return "–" if value is None else f"{value:.3f}"


def study_table(report: dict[str, Any]) -> list[list[str]]:
    """The headers, then a row per variant and setting."""
    metric = METRICS[report["metric"]]
    score = partial(_points, form=".1f") if metric.share else partial(range_text, form=".2f")
    difference = "Difference" if metric.share else "Difference, %"
    rows = [
        {
            "Setting": row["setting"],
            "Variant": row["variant"] + " (control)" * row["control"],
            metric.title: score(row[report["metric"]]),
            "Against": row["baseline"] if row["difference"] else "",
            difference: _points(row["difference"], "+.1f") if row["difference"] else "",
            "Finding": row["finding"],
            **{AP_NAMES[key]: share_text(row.get(key)) for key in ("map50_95", "ap_small") if key in row},
            **{header: text(row[key]) for key, (header, text) in COST_COLUMNS.items() if row.get(key) is not None},
        }
        for row in report["rows"]
    ]
    every = max(rows, key=len) | {header: "" for row in rows for header in row}
    headers = [header for header in every if any(row.get(header) for row in rows)]
    return [headers, *([row.get(header, "") for header in headers] for row in rows)]


def parts_table(report: dict[str, Any]) -> list[list[str]]:
    """The score in each range of size, distance or the like. Empty if the study has none."""
    rows = [
        [name, arm_name(row), _points(part, ".1f"), _points(part["difference"], "+.1f") if part["difference"] else ""]
        for name in dict.fromkeys(name for row in report["rows"] for name in row["parts"])
        for row in report["rows"]
        if (part := row["parts"].get(name))
    ]
    return [["Part", "Variant", METRICS[report["metric"]].title, "Difference"], *rows] if rows else []


def gradients_table(report: dict[str, Any]) -> list[list[str]]:
    """Returns the rows on the gradients' norms. It is empty if nothing was trained."""
    rows = [
        [
            arm_name(row),
            *(range_text(gradients[key], ".3g") for key in ("median", "peak", "change")),
            range_text(gradients["change_ratio"], ".2f") if gradients["change_ratio"] else "",
        ]
        for row in report["rows"]
        if (gradients := row["gradients"])
    ]
    headers = ["Variant", "Median norm", "Largest over median", "Change per step, %", "Over its baseline's"]
    return [headers, *rows] if rows else []


def arm_name(row: dict[str, Any], longest: int | None = None) -> str:
    """Names a variant with its setting."""
    return ", ".join(filter(None, [row["variant"][:longest], row["setting"][:longest]]))


def _points(figure: dict[str, float], form: str) -> str:
    return range_text({key: 100 * figure[key] for key in ("value", "low", "high")}, form)


def range_text(figure: dict[str, float], form: str) -> str:
    """Writes an estimate with its range."""
    return f"{figure['value']:{form}} ({figure['low']:{form}} to {figure['high']:{form}})"
