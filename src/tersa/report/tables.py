"""Tables as text, for the terminal and for the reports. Nothing heavy is imported."""

from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def spreadsheet_cell(value: str | float | None) -> str | None:
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    # A spreadsheet would run such a name as a formula; the apostrophe keeps it text.
    return f"'{value}" if value and value.lstrip(" ").startswith(FORMULA_STARTS) else value


def study_table(report: dict[str, Any]) -> list[list[str]]:
    """The headers, then a row per variant and setting."""
    rows = [
        {
            "Setting": row["setting"],
            "Variant": row["variant"],
            "Top-1, %": _points(row["top1"], ".1f"),
            "Against": row["baseline"] if row["difference"] else "",
            "Difference": _points(row["difference"], "+.1f") if row["difference"] else "",
            "Finding": row["finding"],
            "ms": f"{row['milliseconds']['value']:.1f}",
            "GFLOPs": f"{2 * row['gmacs']:.2f}",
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
