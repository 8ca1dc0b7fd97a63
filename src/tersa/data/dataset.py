"""Images with their splits and labels."""

from collections.abc import Iterable
from dataclasses import dataclass

from tersa.models.picture import Picture

UNLABELLED = -1


@dataclass(frozen=True)
class Dataset:
    names: list[str]
    pictures: list[Picture]
    splits: list[str | None]
    labels: list[int]  # a class index per picture, or UNLABELLED
    notes: list[str]
    source: str = ""  # a sentence on where the labels came from
    by_position: bool = False  # whether they are numbers, which were taken as the positions of a model's outputs

    def __len__(self) -> int:
        return len(self.names)

    def subset(self, indices: Iterable[int]) -> "Dataset":
        chosen = list(indices)
        return Dataset(
            [self.names[index] for index in chosen],
            [self.pictures[index] for index in chosen],
            [self.splits[index] for index in chosen],
            [self.labels[index] for index in chosen],
            self.notes,
            self.source,
            self.by_position,
        )

    def split(self, name: str | None) -> "Dataset":
        """Returns that split, which may be empty."""
        return self.subset(index for index, split in enumerate(self.splits) if split == name)

    def labelled(self) -> "Dataset":
        return self.subset(index for index, label in enumerate(self.labels) if label != UNLABELLED)

    def held_out(self) -> tuple[str, "Dataset"] | None:
        """The test split, else the validation split, else all: the first that has labels."""
        splits = {"test": self.split("test"), "validation": self.split("validation"), "all": self}
        return next(((name, split) for name, split in splits.items() if split.labelled()), None)
