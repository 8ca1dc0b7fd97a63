"""Tables as text, for the terminal and for the reports. Nothing heavy is imported."""

from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
METRICS = {"top1": "top-1", "map50": "mAP50"}
AP_NAMES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
}


def spreadsheet_cell(value: str | float | None) -> str | None:
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    # A spreadsheet would run such a name as a formula; the apostrophe keeps it text.
    return f"'{value}" if value and value.lstrip(" ").startswith(FORMULA_STARTS) else value


def precision_table(figures: dict[str, Any]) -> list[list[str]]:
    """The headers, then a row for the boxes and, if there are any, one for the masks."""
    kinds = {"Boxes": ""} | ({"Masks": "mask_"} if "mask_map50" in figures else {})
    rows = ([kind, *(share_text(figures[prefix + key]) for key in AP_NAMES)] for kind, prefix in kinds.items())
    return [["", *AP_NAMES.values()], *rows]


def metric_title(report: dict[str, Any]) -> str:
    """Of a study."""
    return "mAP50" if report["metric"] == "map50" else "Top-1"


def share_text(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def study_table(report: dict[str, Any]) -> list[list[str]]:
    """The headers, then a row per variant and setting."""
    rows = [
        {
            "Setting": row["setting"],
            "Variant": row["variant"],
            f"{metric_title(report)}, %": _points(row[report["metric"]], ".1f"),
            "Against": row["baseline"] if row["difference"] else "",
            "Difference": _points(row["difference"], "+.1f") if row["difference"] else "",
            "Finding": row["finding"],
            **{AP_NAMES[key]: share_text(row.get(key)) for key in ("map50_95", "ap_small") if key in row},
            "ms": f"{row['milliseconds']['value']:.1f}",
            "GFLOPs": f"{2 * row['gmacs']:#.3g}",
            "Parameters": f"{row['parameters'] / 1e6:.2f}M",
            "Memory": f"{row['memory_mb']:.0f} MB",
        }
        for row in report["rows"]
    ]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    return [headers, *([row[header] for header in headers] for row in rows)]


def _points(figure: dict[str, float], form: str) -> str:
    value, low, high = (f"{100 * figure[key]:{form}}" for key in ("value", "low", "high"))
    return f"{value} ({low} to {high})"
