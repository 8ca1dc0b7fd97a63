"""What a certificate asks of a task, beside its budget. `InferenceTask` explains each part."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tersa.data.dataset import Dataset
from tersa.data.listing import Listing
from tersa.models.any_spec import AnySpec


class Task(Protocol):
    spec: AnySpec
    drafts: bool
    most_images: int

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> Sequence[str] | None: ...

    @property
    def classes(self) -> Sequence[str] | None: ...

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray: ...

    def same_up_to_rounding(self, before: np.ndarray, now: np.ndarray) -> bool: ...

    def mix(self, outputs: np.ndarray) -> np.ndarray: ...

    def unlabelled(self, images: int) -> np.ndarray: ...

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]: ...

    def change(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]: ...

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray: ...
