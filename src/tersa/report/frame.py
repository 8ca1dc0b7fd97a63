"""The one report frame: a single HTML file that needs no network. Only the review runs a script."""

import base64
import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

from tersa.deploy.atomic import check_writable, write_file
from tersa.errors import TersaError
from tersa.models.picture import in_three_colours

Report = dict[str, Any]  # report.json, as docs/format.md describes it

REPORT_VERSION = 1
BLUE, GREY, ORANGE = "#1f5fbf", "#8a919c", "#c2570c"
SUFFIXES = ".png", ".jpg", ".jpeg", ".svg", ".pdf"


def render_page(template: str, **values: Any) -> str:
    """Fills in a template, and escapes every value."""
    environment = Environment(
        loader=PackageLoader("tersa.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"photo": photo_url, "plot": _plot_url}
    # A file name that is not valid Unicode holds surrogates, which UTF-8 cannot carry.
    return environment.get_template(template).render(values).encode(errors="replace").decode()


def as_arrays(estimates: Iterable[dict[str, float]]) -> np.ndarray:
    """Three rows: the values, and the low and high ends of their intervals."""
    return np.array([[one["value"], one["low"], one["high"]] for one in estimates]).T


def figure_bytes(figure: Figure, form: str) -> bytes:
    """Saves a figure. In SVG the text stays text, so the viewer's fonts draw any script."""
    options = {"metadata": {"Date": None, "Creator": None}} if form == "svg" else {"dpi": 110}
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        if form == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        file = io.BytesIO()
        figure.savefig(file, format=form, **options)
    return file.getvalue()


def photo_url(picture: np.ndarray | Image.Image, side: int = 320) -> str:
    """Shrinks a picture to a JPEG that a page can hold."""
    image = Image.fromarray(in_three_colours(picture)) if isinstance(picture, np.ndarray) else picture.convert("RGB")
    image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=88)
    return _data_url("image/jpeg", file)


def _plot_url(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return _data_url("image/svg+xml", io.BytesIO(figure_bytes(figure, "svg")))


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def check_picture_path(target: Path, force: bool) -> None:
    """Refuses a file that a figure cannot or must not be saved to."""
    if target.suffix.lower() not in SUFFIXES:
        raise TersaError(f"The output's name must end in one of: {', '.join(SUFFIXES)}.")
    if target.is_dir():
        raise TersaError(f"{target} is a folder. Choose another name.")
    if target.exists() and not force:
        raise TersaError(f"{target} already exists. Choose another name, or replace it with --force.")
    check_writable(target)


def save_picture(figure: Figure, target: Path) -> None:
    """Saves a figure in the format of the file's ending."""
    write_file(target, figure_bytes(figure, target.suffix.lower()[1:]))
