"""What a model's outputs can mean."""

from typing import Literal

TaskName = Literal["classify", "multilabel", "regression", "embedding", "features", "segment"]
