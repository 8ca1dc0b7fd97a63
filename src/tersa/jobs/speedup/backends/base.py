"""What `speedup` asks of a backend, and how any backend joins stages into one file."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import nn

from tersa.certify.images import ImageSet
from tersa.deploy.computation import Computation, DraftAlone
from tersa.deploy.export_draft import ExportedDraft
from tersa.deploy.folder import MANIFEST, Files, Precision, manifest_bytes
from tersa.deploy.modules import RuntimeModule
from tersa.deploy.session import Runtime
from tersa.deploy.targets import as_signed, find_target
from tersa.deploy.targets.base import Target
from tersa.kinds.footprint import resident_mb
from tersa.measure.operations import count_gmacs
from tersa.models.any_spec import AnySpec
from tersa.models.outputs import OutputActivation
from tersa.models.spec import Reduction
from tersa.models.traced_spec import Signature, TracedSpec

INT8_IMAGES = 24  # that set int8's ranges
SHORTCUT, TOKEN_REDUCTION, RESOLUTION = "Last-block shortcut", "Token reduction", "Lower resolution"


@dataclass(frozen=True)
class Plan:
    """One form of the whole model."""

    precision: Precision
    reduction: Reduction = field(default_factory=Reduction)
    layers: frozenset[int] = frozenset()  # of a traced model, those in int8
    size: tuple[int, int] | None = None  # to which the file shrinks each picture

    @property
    def key(self) -> str:
        parts = self.precision, self.reduction.reducer, *self.reduction.schedule, *sorted(self.layers)
        return " ".join(map(str, parts)) + self.at

    @property
    def at(self) -> str:
        return f", at {self.size[0]}×{self.size[1]} px" if self.size else ""


@dataclass(frozen=True)
class Design:
    """A whole file: the drafts, then the plan, and then the original if the plan's answer is a close call."""

    plan: Plan
    drafts: Sequence[ExportedDraft] = ()
    close_call: float | None = None
    activation: OutputActivation | None = None  # of each stage's logits
    alone: bool = False  # whether its one draft answers every image, so that the plan is left out
    signature: Signature | None = None  # of the file that it replaces
    reduced_decoding: bool = False  # which only its spec records

    @property
    def cascade(self) -> bool:
        return (bool(self.drafts) and not self.alone) or self.close_call is not None


class Backend:
    def __init__(self, threads: int, target: Target | None = None) -> None:
        self.threads, self.target = threads, target or find_target()
        self.name, self.low_precision = self.target.runtime, self.target.low_precision

    @property
    def exact(self) -> Plan:
        """The original, up to rounding."""
        return Plan("fp32")

    @property
    def reproduces(self) -> bool:
        """Whether that rounding is so slight that the original's outputs can stand for the exact plan's."""
        return True

    @property
    def baseline(self) -> Plan:
        """The plan that every candidate is timed against."""
        return self.exact

    def run(self, computation: Computation) -> Runtime:
        """Any float32 in it stays so."""
        return self.target.open(self.target.build(computation, "fp32"), self.threads)

    def build(self, plan: Plan) -> Runtime:
        return self.ship(Design(plan))[0].session

    def ship(self, design: Design) -> tuple[RuntimeModule, Files]:
        """The model as it is served, and its target's files."""
        spec, whole = self._draft_alone(design.drafts[0]) if design.alone else self._routed(design)
        if design.activation:
            whole, spec = whole.ending_in(design.activation), spec.model_copy(update={"activation": design.activation})
        if design.reduced_decoding:
            spec = spec.model_copy(update={"preprocess": spec.preprocess.with_reduced_decoding()})
        if isinstance(spec, TracedSpec):
            whole = replace(whole, signature=design.signature)
            spec = spec.model_copy(update={"signature": design.signature})
        files = self.target.build(whole, design.plan.precision)
        return RuntimeModule(spec, as_signed(self.target.open(files, self.threads, design.cascade), spec)), files

    def _routed(self, design: Design) -> tuple[AnySpec, Computation]:
        spec = self.spec(design)
        last, gates = self.computation(design.plan), [draft.gate() for draft in design.drafts]
        if design.close_call is not None:
            gates.append(last.unless_close(design.close_call, spec.task == "multilabel"))
            last = self.computation(self.exact)
        return spec, last.behind(gates)

    def _draft_alone(self, draft: ExportedDraft) -> tuple[AnySpec, Computation]:
        whole, own = self.spec(Design(self.exact)), draft.model.spec
        spec = TracedSpec(
            traced="draft",
            preprocess=whole.preprocess,
            output_shape=(own.classes,),
            labels=whole.labels,
            task=whole.task,
            parameters=sum(weight.numel() for weight in draft.model.parameters()),
            gmacs=count_gmacs(own.trunk),
            draft_alone=True,
        )
        return spec, DraftAlone.of(draft.gate(), whole.preprocess.shape, own.classes)

    def computation(self, plan: Plan) -> Computation:
        raise NotImplementedError

    def spec(self, design: Design) -> AnySpec:
        raise NotImplementedError

    def to_save(self, design: Design, shipped: RuntimeModule) -> nn.Module:
        """The module whose spec and weights go beside those files."""
        return shipped

    def check(self, plan: Plan, pixels: np.ndarray) -> None:
        """Checks that the plan's export, in float32, agrees with PyTorch."""

    def levers(self, plan: Plan) -> dict[str, Plan]:
        """Each adds to the one before. The first changes only the runtime, and the last is the plan."""
        raise NotImplementedError

    def smaller_sizes(self) -> Iterator[tuple[int, int]]:
        """Yields the smaller pictures that the model can work on, from the largest down."""
        raise NotImplementedError

    def inapplicable(self) -> dict[str, str]:
        """The levers that this model cannot have, each with the reason."""
        raise NotImplementedError

    def described(self, plan: Plan) -> dict[str, Any]:
        """Describes a plan for the report, with its `gmacs`."""
        raise NotImplementedError

    def in_words(self, plan: Plan) -> str:
        raise NotImplementedError

    def token_pictures(self, plan: Plan, images: ImageSet) -> list[dict[str, np.ndarray]]:
        """Per image, by caption."""
        return []

    def memory_mb(self, shipped: Any, plan: Plan, files: Files, batch: int) -> float | None:
        """What a process that serves the model holds, where that can be measured."""
        if self.target.device != "cpu":
            return None
        with tempfile.TemporaryDirectory() as folder:
            manifest = manifest_bytes(shipped.spec, self.target.name, plan.precision, batch, files)
            for name, content in (files | {MANIFEST: manifest}).items():
                Path(folder, name).write_bytes(content)
            return resident_mb(folder, batch, "cpu", self.threads)


def digest(parts: Iterable[bytes | np.ndarray]) -> str:
    """Hashes these bytes and arrays."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(cast(bytes, part))
    return whole.hexdigest()
