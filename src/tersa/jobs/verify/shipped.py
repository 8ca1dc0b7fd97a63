"""What a saved folder says of the run that made it. Reports of earlier versions are brought to one form here."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from tersa.certify.bounds import CONFIDENCE
from tersa.certify.budget import HIGHEST_LIMITS, Tolerance
from tersa.certify.verdict import Standing
from tersa.deploy.folder import WEIGHTS, Manifest, damaged, read_manifest
from tersa.deploy.resume import work_folder
from tersa.errors import TersaError
from tersa.measure.drift import Profile
from tersa.measure.paired import clopper_pearson_bound
from tersa.models.any_spec import AnySpec
from tersa.models.checked import first_problem
from tersa.models.network_spec import NetworkSpec
from tersa.models.spec import Spec
from tersa.options import flag_of
from tersa.tasks.base import InferenceTask


class _Share(BaseModel):
    value: float = Field(ge=0, le=1)


class _Draft(BaseModel):
    share: _Share
    guarded: float = 0.0


class _Certificate(BaseModel):
    evidence: str
    images: int
    changed: int | None
    exact: bool | None = None
    mild: bool | None = None
    disagreement: float | None = None


class _Masks(BaseModel):
    ignore: int | None = None
    reduce_labels: bool | None = None


class _Class(BaseModel):
    label: str
    images: PositiveInt


class FirstRun(BaseModel):
    """The parts of its report.json that `verify` reads."""

    budget: dict[str, float | None] = {}
    near_copies: Literal["keep", "merge"] | None = None
    masks: _Masks = _Masks()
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
        if not (isinstance(spec, Spec) and WEIGHTS in self.manifest.sha256):
            return False
        return not self.first.retrained if self.first.chosen else not spec.fitted

    @property
    def original_folder(self) -> Path | None:
        return _report(work_folder(self.folder)).original_folder

    @property
    def original_spec(self) -> AnySpec:
        """Its own spec, but with each picture decoded as the original's library does it."""
        spec, origin = self.manifest.spec, self.manifest.original
        preprocess = spec.preprocess.with_reduced_decoding(bool(origin and origin.reduced_decoding))
        return spec.model_copy(update={"preprocess": preprocess.without_device_decoding()})

    @property
    def standing(self) -> Standing:
        """Before format 12, a report does not say whether the model is exact or mild, but its parts do."""
        manifest, chosen, certificate = self.manifest, self.first.chosen or {}, self.first.certificate
        alone = getattr(manifest.spec, "draft_alone", False)
        levers = manifest.spec.cascade or alone or chosen.get("schedule") or chosen.get("size")
        standing = Standing(manifest.precision == "fp32" and not levers, not (self.first.draft or alone))
        if certificate and certificate.exact is not None and certificate.mild is not None:
            standing = Standing(certificate.exact, certificate.mild)
        if certificate and certificate.disagreement:
            return replace(standing, disagreement=certificate.disagreement)
        if certificate and certificate.evidence == "labels":
            return replace(
                standing, vouched=clopper_pearson_bound(certificate.changed or 0, certificate.images, CONFIDENCE)
            )
        return standing

    def tolerance(self, task: InferenceTask, named: Tolerance) -> Tolerance:
        """The folder's budget, but for the limits that the user names. One that neither gives is not tested."""
        stated = {} if self.first.min_speedup else self.first.budget
        own = {name: value for name, value in stated.items() if name in HIGHEST_LIMITS and value is not None}
        if not (named or own):
            cause = "was made with --min-speedup" if self.first.min_speedup else "has no report.json"
            needed = flag_of(next(iter(task.tolerance({}))))
            raise TersaError(f"{self.folder} {cause}, so it states no budget. Give one with {needed}.")
        return {name: value for name, value in (own | named).items() if name in task.tolerance(named or own)}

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
