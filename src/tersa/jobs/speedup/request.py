"""The options of one call of `speedup`, and which of them go together."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

import torch

from tersa.adapt.usage import Usage
from tersa.certify.budget import Tolerance, named_limits
from tersa.certify.copies import check_reading
from tersa.data.label_options import LabelOptions
from tersa.deploy.atomic import check_destination, check_not_input, locked
from tersa.deploy.folder import MANIFEST, WEIGHTS
from tersa.deploy.resume import work_folder
from tersa.errors import TersaError
from tersa.kinds import Model
from tersa.models.bit_depth import read_pixel_range
from tersa.models.devices import find_device, torch_threads
from tersa.nn import Site
from tersa.nn.reducers import find_reducer
from tersa.options import check_batch_and_threads, check_ranges, refuse_options
from tersa.progress import showing_progress
from tersa.report.calls import Call
from tersa.resources import default_threads
from tersa.search.work import check_work_folder
from tersa.targets import find_target
from tersa.targets.base import Target
from tersa.tasks import check_task

MAX_RECOVER_MINUTES = MAX_SPEEDUP = 10_000


@dataclass(frozen=True)
class Request:
    call: Call
    limits: Tolerance  # that the user named
    target: Target
    device: torch.device  # where PyTorch works
    threads: int
    folder: Path | None  # to save to
    label_options: LabelOptions
    started: float = field(default_factory=time.monotonic)

    # These are as `speedup` got them.
    labels: str | os.PathLike[str] | None = field(kw_only=True)
    near_copies: str | None = field(kw_only=True)
    min_speedup: float | None = field(kw_only=True)
    batch: int = field(kw_only=True)
    reducer: str | None = field(kw_only=True)
    draft: "bool | Model" = field(kw_only=True)
    fallback: bool = field(kw_only=True)
    plain_int8: bool = field(kw_only=True)
    recover: float | None = field(kw_only=True)
    seed: int = field(kw_only=True)
    resume: bool = field(kw_only=True)
    force: bool = field(kw_only=True)

    @classmethod
    def of(cls, call: Call) -> Self:
        """Refuses all that can be refused without the model or the images."""
        given = call.arguments
        limits = named_limits(given)
        check_ranges(seed=(given["seed"], math.inf))
        check_reading(given["near_copies"])
        _check_method(given["reducer"], given["draft"], given["fallback"], given["recover"], given["images"])
        if given["plain_int8"]:
            others = {
                "draft": None if isinstance(given["draft"], bool) else True,
                "no_fallback": not given["fallback"] or None,
            }
            refuse_options(
                "--plain-int8 only rounds the model", reducer=given["reducer"], recover=given["recover"], **others
            )
        if given["min_score"] is not None and not 0 < given["min_score"] < 1:
            raise TersaError(f"min-score must be between 0 and 1, not {given['min_score']}.")
        _check_min_speedup(given["min_speedup"], bool(limits))
        check_batch_and_threads(given["batch"], given["threads"])
        check_task(Usage(**given["described"]).task)
        read_pixel_range(given["pixel_range"])
        folder = None if given["output"] is None or given["check"] else Path(given["output"])
        if given["resume"] and not folder and not given["check"]:
            raise TersaError("To resume, give the output folder of the earlier run.")
        target = find_target(given["target"])
        device, threads = find_device(target.prepare(given["device"])), given["threads"] or default_threads()
        as_given = {one.name: given[one.name] for one in fields(cls) if one.kw_only}
        return cls(call, limits, target, device, threads, folder, LabelOptions.among(given), **as_given)

    @property
    def replaces(self) -> bool:
        """Whether the folder may be replaced. To resume the job that made it is to ask for that."""
        return self.force or self.resume

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            locked(self.folder) if self.folder else nullcontext(),
            showing_progress(self.call.arguments["progress"]),
            torch_threads(self.threads),
        ):
            yield

    def check_output(self, inputs: tuple[Path, ...]) -> None:
        """Refuses a folder whose files, or whose work, would be lost."""
        if (folder := self.folder) is None:
            return
        check_not_input(folder, inputs)
        names = {MANIFEST, WEIGHTS, "report.json", "report.html", *self.target.files}
        check_destination(folder, self.replaces, names=names)
        has_work = check_work_folder(folder, self.replaces)
        if self.resume and not (has_work or self.force) and (folder / MANIFEST).exists():
            raise TersaError(f"{folder} has no {work_folder(folder)} to resume from. Restore that, or add --force.")


def _check_method(
    reducer: str | None, draft: "bool | Model", fallback: bool, recover: float | None, images: object
) -> None:
    """Refuses options for the reducer and the draft that contradict one another."""
    if not fallback and (draft is False or reducer):
        raise TersaError(
            f"--no-fallback ships only the draft, so leave out {'--reducer' if reducer else '--no-draft'}."
        )
    if reducer is not None and list(find_reducer(reducer)(Site(prefix=1, heads=2, width=64, keep=8)).parameters()):
        raise TersaError(f"The reducer {reducer} has weights to learn, so use it with `tersa train`.")
    check_ranges(recover=(recover or 0, MAX_RECOVER_MINUTES))
    if (recover or not fallback or not isinstance(draft, bool)) and images is None:
        raise TersaError("A draft is made from your own images. Pass a folder of them; they need no labels.")
    if recover and draft is False:
        raise TersaError("--recover sets the draft's training time, so it does not go with --no-draft.")


def _check_min_speedup(min_speedup: float | None, has_budget: bool) -> None:
    """Refuses a speed-up that is out of range, or that comes with a budget."""
    if min_speedup is not None and not 1 <= min_speedup <= MAX_SPEEDUP:
        raise TersaError(f"min-speedup must be from 1 to {MAX_SPEEDUP}, not {min_speedup}.")
    if min_speedup and has_budget:
        raise TersaError("--min-speedup takes the place of an accuracy budget. Give one or the other.")
