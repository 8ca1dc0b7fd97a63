"""What a certificate asks of a task, beside its budget. `InferenceTask` explains each part."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from tersa.certify.budget import Budget
from tersa.certify.classes import Coverage
from tersa.certify.images import LabelReader
from tersa.certify.label_checks import LabelCheck
from tersa.data.dataset import Dataset
from tersa.data.listing import Listing
from tersa.models.any_spec import AnySpec


class Task(Protocol):
    spec: AnySpec
    drafts: bool
    decides: bool
    most_images: int

    @property
    def name(self) -> str: ...

    @property
    def reported(self) -> str: ...

    @property
    def labels(self) -> Sequence[str] | None: ...

    @property
    def classes(self) -> Sequence[str] | None: ...

    @property
    def table_form(self) -> str: ...

    def scored(self, pixels: np.ndarray, outputs: np.ndarray) -> np.ndarray: ...

    def same_up_to_rounding(self, before: np.ndarray, now: np.ndarray) -> bool: ...

    def mix(self, outputs: np.ndarray) -> np.ndarray: ...

    def unlabelled(self, images: int) -> np.ndarray: ...

    def known_labels(self, listing: Listing) -> tuple[Dataset, np.ndarray]: ...

    def folder_labels(self, listing: Listing) -> tuple[Dataset, LabelReader]: ...

    def label_check(
        self, original: np.ndarray, splits: np.ndarray, budget: Budget, where: str = "", cure: str = ""
    ) -> LabelCheck: ...

    def coverage(
        self, budget: Budget, original: np.ndarray, labels: np.ndarray, calibrating: int | None = None
    ) -> Coverage: ...

    def change(self, before: np.ndarray, after: np.ndarray) -> dict[str, Any]: ...

    def shown(self, picture: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray: ...
