"""A study file: a base run, its variants, a grid to repeat them over, and the seeds."""

import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tersa.errors import TersaError
from tersa.models.checked import first_problem
from tersa.options import beside, path_from, read_toml
from tersa.training.recipe import Options, check_keys, with_folders_beside

STUDY_VERSION = 1
MAX_RUNS = 10_000
RUN_KEYS = ["model", "data", *(name for name in Options.model_fields if name != "seed")]

Task = Literal["train", "recall", "associative-recall", "attention-error", "reading", "questions"]
SYNTHETIC_TASKS: tuple[Task, ...] = "recall", "associative-recall"


class _File(BaseModel, strict=True):
    format_version: int = STUDY_VERSION
    title: str | None = None
    task: Task = "train"
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field([0, 1, 2], min_length=1)
    baseline: str | None = None
    data_root: str = "."
    base: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    variants: dict[str, dict[str, Any]] = Field(min_length=1)


@dataclass(frozen=True)
class Arm:
    """One variant at one point of the grid."""

    variant: str
    setting: str  # that point, in words; empty with no grid
    baseline: str  # the variant to compare with, at the same point
    control: bool  # it must differ from its baseline, or the study could show no effect
    changes: dict[str, Any]  # what the variant sets
    model: str
    data: Path
    options: Options

    @property
    def name(self) -> str:
        return f"{self.variant} ({self.setting})" if self.setting else self.variant


@dataclass(frozen=True)
class Design:
    title: str
    task: Task
    seeds: list[int]
    base: dict[str, Any]
    arms: list[Arm]

    def baseline_of(self, arm: Arm) -> Arm:
        for other in self.arms:
            if (other.variant, other.setting) == (arm.baseline, arm.setting):
                return other
        raise TersaError(
            f"The baseline of {arm.name} is {arm.baseline!r}, but there is no such variant to compare with."
        )


def read_design(path: Path, data_root: str | os.PathLike[str] | None = None) -> Design:
    """Reads and checks a study file."""
    if not path.is_file():
        raise TersaError(f"{path} is not a file. Pass a study's TOML file.")
    try:
        file = _parsed(path)
        if data_root is not None:
            file.data_root = str(path_from(Path.cwd(), os.fspath(data_root)))
        design = Design(file.title or path.stem, file.task, file.seeds, file.base, _arms(file, path.parent))
        for arm in design.arms:
            design.baseline_of(arm)
    except TersaError as error:
        raise TersaError(f"{path}: {error}") from error
    return design


def _parsed(path: Path) -> _File:
    fields = read_toml(path, STUDY_VERSION)
    if misplaced := [key for key in fields if key in RUN_KEYS]:
        raise TersaError(f"{misplaced[0]!r} belongs under [base].")
    check_keys(fields, _File.model_fields)
    try:
        file = _File(**fields)
    except ValidationError as error:
        raise TersaError(f"{first_problem(error)}.") from error
    for name, values in {"seeds": file.seeds, **file.grid}.items():
        if len(set(map(repr, values))) < len(values):
            raise TersaError(f"{name} holds a value twice.")
    if math.prod(map(len, [file.seeds, file.variants, *file.grid.values()])) > MAX_RUNS:
        raise TersaError(f"It has more than {MAX_RUNS:,} runs. Split it.")
    return file


def _arms(file: _File, folder: Path) -> list[Arm]:
    tables = {"base": file.base, "grid": file.grid} | {f"variants.{name}": own for name, own in file.variants.items()}
    for name, table in tables.items():
        try:
            if {"seed", "seeds"} & table.keys():
                raise TersaError("The seeds belong above every [table], as in: seeds = [0, 1, 2].")
            check_keys(table, [*RUN_KEYS, "baseline", "control"] if name.startswith("variants.") else RUN_KEYS)
        except TersaError as error:
            raise TersaError(f"Under [{name}]: {error}") from error
    arms = []
    for values in itertools.product(*file.grid.values()):
        point = dict(zip(file.grid, values, strict=True))
        for variant, own in file.variants.items():
            # A variant that sets one of the grid's options runs only where the grid has that value.
            if all(own.get(key, value) == value for key, value in point.items()):
                arms.append(_arm(file, variant, point, folder))
    if unused := file.variants.keys() - {arm.variant for arm in arms}:
        raise TersaError(f"The variant {min(unused)!r} sets an option of the grid to a value that the grid lacks.")
    return arms


def _arm(file: _File, variant: str, point: dict[str, Any], folder: Path) -> Arm:
    changes = dict(file.variants[variant])
    baseline = changes.pop("baseline", file.baseline or next(iter(file.variants)))
    control = changes.pop("control", False)
    options = file.base | point | changes
    model, data = options.pop("model", None), options.pop("data", None)
    try:
        if not isinstance(control, bool) or (control and baseline == variant):
            raise TersaError("control is true or false, and a control needs another variant as its baseline.")
        if file.task in SYNTHETIC_TASKS:
            if data is not None:
                raise TersaError("A study of recall makes its own data. Leave data out.")
            data = "."
        if not (isinstance(model, str) and isinstance(data, str) and model and data):
            raise TersaError("It needs a model and data, each in quotes. Set them under [base].")
        chosen = Options.checked(with_folders_beside(folder, options))
    except TersaError as error:
        raise TersaError(f"In the variant {variant!r}: {error}") from error
    setting = ", ".join(f"{key} = {value}" for key, value in point.items())
    model, source = beside(folder, model), path_from(path_from(folder, file.data_root), data)
    return Arm(variant, setting, str(baseline), control, changes, model, source, chosen)
