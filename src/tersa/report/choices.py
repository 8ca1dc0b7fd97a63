"""A run's plan, and the choices that it leaves, in words."""

from tersa.options import flag_of
from tersa.report.verdict import BOUNDS, Report

SWITCHES = {("plain_int8", True): "--plain-int8", ("fallback", False): "--no-fallback"}


def plan_lines(plan: Report) -> list[str]:
    """Says what `speedup` will try, what the images can certify, and how long that takes."""
    *others, last = plan["tries"] or ["only an exact export"]
    images, minutes = plan["images"], max(round(plan["minutes"]), 1)
    tries = f"{', '.join(others)} and {last}" if others else last
    lines = [f"Plan: Tersa will try {tries}. That should take about {minutes:,} minute{'s' * (minutes > 1)}."]
    if not images["calibration"]:
        return [*lines, "With no images, nothing can be certified."]
    enough = "are enough for this budget" if plan["supported"] else "are too few for this budget"
    text = f"About {images['calibration']:,} images will certify the model, and they {enough}."
    if plan["narrowest"]:
        text += f" The narrowest that they support is about {flags_of(plan['narrowest'])}."
    gain = " With your labels, a draft that beats the original can meet a narrower one." * plan["could_gain"]
    return [*lines, text + gain]


def flags_of(options: Report) -> str:
    """The flags for some limits and switches. Options that are only set back to their defaults have none."""
    limits = (f"{flag_of(name)} {value:g}" for name, value in options.items() if type(value) in (int, float))
    return " ".join([*(SWITCHES[one] for one in options.items() if one in SWITCHES), *limits])


def choice_table(report: Report) -> list[list[str]]:
    """The first row holds the headers."""
    bounded = BOUNDS[report["choices"]["figure"]]
    rows = (
        [
            row["name"],
            f"{row['speedup']:.{int(row['speedup'] < 10)}f}×{' or more' * row['at_least']}",
            f"{row['file_mb']:,.{int(row['file_mb'] < 10)}f} MB",
            "exact" if row["bound"] is None else f"{row['bound']:{bounded.form}}",
            flags_of(row["options"] or {}),
        ]
        for row in report["choices"]["rows"]
    )
    return [["Model", "Speed", "Size", f"{bounded.title}, at {'least' if bounded.kept else 'most'}", "Options"], *rows]
