"""A figure as a file that the user names."""

from pathlib import Path

from matplotlib.figure import Figure

from tersa.deploy.atomic import check_writable, write_file
from tersa.errors import TersaError
from tersa.report.frame import figure_bytes

SUFFIXES = ".png", ".jpg", ".jpeg", ".svg", ".pdf"


def check_picture_path(target: Path, force: bool) -> None:
    if target.suffix.lower() not in SUFFIXES:
        raise TersaError(f"The output's name must end in one of: {', '.join(SUFFIXES)}.")
    if target.is_dir():
        raise TersaError(f"{target} is a folder. Choose another name.")
    if target.exists() and not force:
        raise TersaError(f"{target} already exists. Choose another name, or replace it with --force.")
    check_writable(target)


def save_picture(figure: Figure, target: Path) -> None:
    write_file(target, figure_bytes(figure, target.suffix.lower()[1:]))
