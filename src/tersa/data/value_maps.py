"""True maps of a quantity, such as depth."""

from pathlib import Path

import numpy as np
from PIL import Image

from tersa.data.masks import as_upright
from tersa.errors import TersaError, first_line
from tersa.models.picture import FORMATS, Picture


def read_value_map(file: Path, image: Picture, ignore: int | None) -> np.ndarray:
    """Upright, in float32, and NaN where it is left out. By default that is at 0, where a sensor saw nothing."""
    try:
        with Image.open(file, formats=FORMATS) as stored:
            if len(stored.getbands()) > 1 or stored.mode == "P":
                raise ValueError("it is in colour. Save the values themselves, as a 16-bit PNG or a float TIFF")
            values = np.asarray(stored).astype(np.float32)
    except Exception as error:  # each decoder has errors of its own
        raise TersaError(f"The map {file} cannot be read: {first_line(error)}.") from error
    return as_upright(np.where(np.isfinite(values) & (values != (ignore or 0)), values, np.float32("nan")), image)
