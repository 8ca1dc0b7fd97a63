"""What the user has said of a folder's labels."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class LabelOptions:
    folder_labels: bool = True  # whether they are read at all
    masks: str | os.PathLike[str] | None = None  # the folder of the true ones, where the data has several
    ignore: int | None = None  # the value of the pixels to leave out
    reduce_labels: bool | None = None  # whether 0 is left out, and the classes count from 1; None for the model's own

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> Self:
        """Picks them from a job's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    @property
    def of_maps(self) -> dict[str, Any]:
        """Those that only a true mask or map can follow. Each is None unless it was given."""
        return {"masks": self.masks, "ignore": self.ignore, "reduce_labels": self.reduce_labels or None}
