"""What a saved folder says of the run that made it. Reports of earlier versions are brought to one form here."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from tersa.deploy.folder import Manifest, damaged, read_manifest
from tersa.errors import TersaError
from tersa.jobs.speedup.work import work_folder
from tersa.measure.drift import Profile
from tersa.models.checked import first_problem
from tersa.models.network_spec import NetworkSpec
from tersa.models.spec import Spec
from tersa.options import flag_of
from tersa.tasks.base import InferenceTask, Tolerance


class _Share(BaseModel):
    value: float = Field(ge=0, le=1)


class _Draft(BaseModel):
    share: _Share
    guarded: float = 0.0


class _Certificate(BaseModel):
    evidence: str
    images: int
    changed: int | None


class _Class(BaseModel):
    label: str
    images: PositiveInt


class FirstRun(BaseModel):
    """The parts of its report.json that `verify` reads."""

    budget: dict[str, float] = {}
    min_speedup: float | None = None
    chosen: dict[str, Any] | None = None
    certificate: _Certificate | None = None
    draft: _Draft | None = None
    classes: list[_Class] = []
    baseline: dict[str, Profile] | None = None
    original_folder: Path | None = None  # in the private report
    history: list[Any] | None = None  # in that of `train`

    @property
    def retrained(self) -> bool:
        """Whether `speedup` trained the weights further, as it could up to format 4."""
        return (self.chosen or {}).get("weights", "original") != "original"


@dataclass(frozen=True)
class Shipped:
    folder: Path
    manifest: Manifest
    first: FirstRun

    @classmethod
    def read(cls, folder: Path) -> "Shipped":
        manifest, first = read_manifest(folder), _report(folder)
        if first.history is not None or isinstance(manifest.spec, NetworkSpec):
            raise TersaError(f"{folder} is from `tersa train`, so it has no original. Score it with `tersa eval`.")
        return cls(folder, manifest, first)

    @property
    def holds_original(self) -> bool:
        """Whether its own float32 weights are the original's."""
        spec = self.manifest.spec
        if not isinstance(spec, Spec):
            return False
        return not self.first.retrained if self.first.chosen else not spec.fitted

    @property
    def original_folder(self) -> Path | None:
        return _report(work_folder(self.folder)).original_folder

    @property
    def used_labels(self) -> bool:
        return self.first.certificate is not None and self.first.certificate.evidence == "labels"

    def tolerance(self, task: InferenceTask, **given: float | None) -> Tolerance:
        """The folder's budget, but for what the user gives."""
        own = {} if self.first.min_speedup else self.first.budget
        limits = {name: own[name] for name in task.limits if name in own}
        limits |= {name: value for name, value in given.items() if value is not None}
        needed = task.limits[0]
        if unrecognised := limits.keys() - task.limits:
            raise TersaError(
                f"The budget of the task {task.name} has no {flag_of(min(unrecognised))}. Use {flag_of(needed)}."
            )
        if needed not in limits:
            cause = "was made with --min-speedup" if self.first.min_speedup else "has lost its report.json"
            raise TersaError(f"{self.folder} {cause}, so it states no budget. Give one with {flag_of(needed)}.")
        return Tolerance(**dict.fromkeys(given, 0.0) | limits)

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        """The profiles of the images that certified it, as far as its report tells."""
        first, labels = self.first, self.manifest.spec.labels or ()
        profiles, counts = dict[str, Profile](), {row.label: row.images for row in first.classes}
        if total := sum(counts.values()):
            profiles["answers"] = Profile.of_shares(total, [counts.get(label, 0) / total for label in labels])
        if (certificate := first.certificate) and certificate.changed is not None:
            total = certificate.images
            profiles["changed"] = Profile.of_shares(total, [certificate.changed / total])
        if first.draft and total:
            alone = getattr(self.manifest.spec, "draft_alone", False)
            passed_on = first.draft.guarded if alone else 1 - first.draft.share.value
            profiles["passed_on"] = Profile.of_shares(total, [passed_on])
        return profiles | (first.baseline or {})


def _report(folder: Path) -> FirstRun:
    if not (path := folder / "report.json").is_file():
        return FirstRun()
    try:
        return FirstRun.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise damaged(folder, f"report.json, {first_problem(error)}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(folder, "report.json is not valid JSON") from error
