"""Panels side by side: pictures, some with a map laid over them, and sparse coefficients."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

Panel = tuple[np.ndarray, np.ndarray | None] | np.ndarray  # a picture and a map that covers it, or (tokens, atoms)

COLUMNS, INCHES = 3, 3.6


def coefficient_panels(by_decoder: dict[int, np.ndarray]) -> dict[str, Panel]:
    """The first head of the first decoder and of the last."""
    shown = {number: by_decoder[number][0] for number in (min(by_decoder), max(by_decoder))}
    return {f"Coefficients, layer {number}: {(own != 0).mean():.0%} in use": own for number, own in shown.items()}


def render(title: str, panels: dict[str, Panel], font: str | None = None) -> Figure:
    """Lays the panels out in one figure."""
    first = next(iter(panels.values()))
    height, width = first[0].shape[:2] if isinstance(first, tuple) else (1, 1)
    columns = 2 if len(panels) in (2, 4) else min(len(panels), COLUMNS)
    rows, aspect = math.ceil(len(panels) / columns), min(max(height / width, 0.25), 4)
    figure = Figure(figsize=(INCHES * columns, 0.4 + rows * (0.4 + INCHES * aspect)), layout="constrained")
    figure.suptitle(title, parse_math=False, fontproperties=FontProperties(fname=font, size="large"))
    for place, (name, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=name)
        if isinstance(panel, tuple):
            _draw_picture(axes, *panel)
        else:
            reach = float(np.quantile(np.abs(panel), 0.99)) or 1.0
            in_use = np.ma.masked_equal(panel, 0)
            axes.imshow(in_use, "coolwarm", vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest")
            axes.set(xlabel="Atom", ylabel="Token")
            axes.title.set_fontsize(10)
    return figure


def _draw_picture(axes: Any, picture: np.ndarray, heat: np.ndarray | None) -> None:
    axes.set_axis_off()
    extent = (0, picture.shape[1], picture.shape[0], 0)
    axes.imshow(picture, extent=extent)
    if heat is not None:
        axes.imshow(heat, "inferno", extent=extent, interpolation="bilinear", alpha=0.6)
