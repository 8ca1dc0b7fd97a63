"""True maps of a quantity, such as depth."""

from pathlib import Path

import numpy as np
from PIL import Image

from tersa.data.masks import as_upright
from tersa.errors import TersaError, first_line
from tersa.models.picture import FORMATS, Picture

FEW_ZEROS = 0.01  # of a map's pixels


def read_value_map(file: Path, image: Picture, ignore: int | None) -> np.ndarray:
    """Upright, in float32, and NaN where it is left out."""
    try:
        with Image.open(file, formats=FORMATS) as stored:
            if len(stored.getbands()) > 1 or stored.mode == "P":
                raise ValueError("it is in colour. Save the values themselves, as a 16-bit PNG or a float TIFF")
            values = np.asarray(stored).astype(np.float32)
    except Exception as error:  # each decoder has errors of its own
        raise TersaError(f"The map {file} cannot be read: {first_line(error)}.") from error
    if ignore is None and (values == 0).mean() > FEW_ZEROS:
        raise TersaError(
            f"{file} has many zeros. If they mark where nothing was measured, as in depth maps, pass --ignore 0. If "
            "they are true values, pass --ignore with a value that the maps do not have, such as -1."
        )
    return as_upright(np.where(np.isfinite(values) & (values != ignore), values, np.float32("nan")), image)
