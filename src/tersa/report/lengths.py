"""Language models' costs, plotted by length."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from tersa.report.frame import as_arrays

PANELS = {"first_token_ms": "Time to the first token, ms", "token_ms": "Time per token, ms", "cache_mb": "Cache, MB"}


def plot_by_length(rows: list[dict[str, Any]], models: int) -> Figure:
    """The rows go through the `models` in turn, for one length after another."""
    figure, lengths = Figure(figsize=(10, 3.6), layout="constrained"), sorted({row["context"] for row in rows})
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for number in range(models):
            own = sorted(rows[number::models], key=lambda row: row["context"])
            if key == "cache_mb":
                axes.plot(lengths, [row[key] for row in own], "o-")
            else:
                value, low, high = as_arrays(row[key] for row in own)
                axes.plot(lengths, value, "o-")
                axes.fill_between(lengths, low, high, alpha=0.2)
        axes.set(xscale="log", yscale="log", xlabel="Tokens of context", ylabel=title)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set_xticks([], minor=True)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}", minor_locator=NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
    names = [row["model"][-60:] for row in rows[:models]]
    for text in figure.legend(axes.lines, names, loc="outside lower center", ncols=3, frameon=False).get_texts():
        text.set(parse_math=False)
    return figure
