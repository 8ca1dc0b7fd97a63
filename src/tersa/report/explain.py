"""Panels side by side: pictures, some with a map laid over them."""

import io
import math

import numpy as np
from matplotlib.figure import Figure

Panel = tuple[np.ndarray, np.ndarray | None]  # a picture, and a map that covers it

COLUMNS, INCHES = 3, 3.6


def render(title: str, panels: dict[str, Panel], kind: str) -> bytes:
    """`kind` is a file suffix, without its dot."""
    height, width = next(iter(panels.values()))[0].shape[:2]
    columns = 2 if len(panels) in (2, 4) else min(len(panels), COLUMNS)
    rows, aspect = math.ceil(len(panels) / columns), min(max(height / width, 0.25), 4)
    figure = Figure(figsize=(INCHES * columns, 0.4 + rows * (0.4 + INCHES * aspect)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for place, (name, (picture, heat)) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=name)
        axes.set_axis_off()
        extent = (0, picture.shape[1], picture.shape[0], 0)
        axes.imshow(picture, extent=extent)
        if heat is not None:
            axes.imshow(heat, "inferno", extent=extent, interpolation="bilinear", alpha=0.6)
    figure.savefig(content := io.BytesIO(), format=kind, dpi=110)
    return content.getvalue()
