"""Quantities in a table's cells, as spreadsheets of any country save them."""

import math
import re
from collections.abc import Sequence

import numpy as np

from tersa.errors import TersaError

WITH_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def number(cell: str) -> float:
    """NaN if it is none. A comma is a decimal comma."""
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return math.nan


def column_of_numbers(cells: Sequence[str]) -> np.ndarray:
    """It refuses commas that could as well set off thousands."""
    commas = [cell for cell in cells if WITH_COMMA.fullmatch(cell)]
    if commas and all(map(THOUSANDS.fullmatch, commas)):
        raise TersaError(
            f"The label {commas[0]!r} could be {commas[0].replace(',', '.')} or {commas[0].replace(',', '')}. Save the "
            "table with decimal points, and with no separators of thousands."
        )
    return np.array(list(map(number, cells)))
