"""Turns a plan into a target's files."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

import numpy as np
import torch
from onnx_ir import Graph

from tersa.adapt.running import original_run
from tersa.adapt.source import Original, sharing_weights
from tersa.certify.images import ImageSet
from tersa.graph.checks import CHECKED_BATCH
from tersa.graph.files import Files
from tersa.graph.from_original import file_of, original_graph
from tersa.graph.from_vit import vit_graph
from tersa.models.networks.base import Network
from tersa.models.runtime import Precision, Runtime, as_signed
from tersa.models.vit import ViT
from tersa.progress import notice
from tersa.search.plan import Lever, Plan
from tersa.search.work import Work
from tersa.targets.base import Target
from tersa.targets.design import Design, Variant
from tersa.tasks.base import InferenceTask

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Built:
    """A design's files. They are written, and opened, only once they are needed."""

    design: Design
    target: Target
    threads: int

    @cached_property
    def files(self) -> Files:
        return self.target.build(self.design)

    @cached_property
    def digest(self) -> str:
        return digest(self.files.values())

    @cached_property
    def runtime(self) -> Runtime:
        return as_signed(self.target.open(self.files, self.threads, self.design.cascade), self.design.spec)


@dataclass(frozen=True, eq=False)
class Unsaved(Built):
    """A model of its own code, for a target that takes only its draft. It is there to be compared with."""

    @cached_property
    def digest(self) -> str:
        return "the original, as it is"

    @cached_property
    def runtime(self) -> Runtime:
        return cast(Runtime, original_run(self.design.stages[0].module, torch.device(self.target.device)))


class Builder:
    """All that a lever may know of the job. `images` are the held-back ones."""

    def __init__(
        self,
        original: Original,
        vit: ViT | None,
        task: InferenceTask,
        target: Target,
        images: ImageSet,
        threads: int,
        work: Work,
        network: Network | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        """`vit` or `network` is the original as a model of ours. `device` is for the work that needs no timing."""
        self.own, self.device = vit or network, torch.device(device)
        self.ships_whole = target.takes_traced or self.own is not None
        self.original, self.vit, self.task, self.target = original, vit, task, target
        self.images, self.threads, self.work = images, threads, work
        self.training = images[:0]  # once some are set aside
        self.kept_open = set[Plan]()  # that others are timed beside
        self._remembered, self._built = dict[object, Any](), dict[Plan, Built]()
        file = file_of(original)
        # Whether the exact plan's rounding is so slight that the original's outputs can stand for its own.
        self.reproduces = not (file and (file.half or file.quantized))
        self.spec = original.stated(signature=None).spec if file else original.spec
        precision: Precision = "int8" if file and file.quantized else "fp32"
        self.root = Variant(self.own or original, partial(vit_graph, vit) if vit else self._traced, precision)

    def _traced(self) -> Graph:
        notice("Exporting the model")
        return original_graph(self.original, self.images.batch(CHECKED_BATCH), self.threads, not self.target.branches)

    @cached_property
    def obstacles(self) -> dict[type[Lever], str | None]:
        """The target's levers that concern this job, each with the reason, if the model cannot have it."""
        levers = map(resolve_name, self.target.levers)
        return {lever: lever.obstacle(self) for lever in levers if lever.concerns(self)}

    @property
    def levers(self) -> list[type[Lever]]:
        """Those that it can have."""
        return [lever for lever, obstacle in self.obstacles.items() if not obstacle]

    @property
    def exact(self) -> Plan:
        """The original, up to rounding."""
        return tuple(lever() for lever in self.levers if lever.lossless)

    def variant(self, plan: Plan, start: Variant | None = None) -> Variant:
        variant = start or self.root
        for lever in plan:
            variant = lever.apply(variant, self)
        return variant

    def build(self, design: Design) -> Built:
        return Built(design, self.target, self.threads)

    def built(self, plan: Plan) -> Built:
        """It keeps the last one, the exact one, and those in `kept_open`."""
        if plan not in self._built:
            kept = {self.exact, *self.kept_open}
            self._built = {one: built for one, built in self._built.items() if kept & {plan, one}}
            design = Design(self.spec, (self.variant(plan),))
            self._built[plan] = self.build(design) if self.ships_whole else Unsaved(design, self.target, self.threads)
        return self._built[plan]

    def runtime(self, plan: Plan) -> Runtime:
        built = self.built(plan)
        runtime = built.runtime
        if plan == self.exact:  # which stays open, and whose files are the largest
            vars(built).pop("files", None)
        return runtime

    def on_device(self, plan: Plan) -> ViT:
        """Our ViT under a plan, in PyTorch and with no rounding, on the device for the work."""
        model = self.variant(tuple(lever for lever in plan if not lever.precision)).module
        return sharing_weights(model).to(self.device)

    @property
    def works_on_gpu(self) -> bool:
        """Whether `on_device` is the faster way to run a plan."""
        return self.device.type != "cpu" and self.vit is not None and not self.vit.spec.wrapper

    def free_memory(self) -> None:
        self._built.clear()

    def remembered(self, key: object, compute: Callable[[], Result]) -> Result:
        """For a lever's slow steps, which serve many plans."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def precision(self, plan: Plan) -> Precision:
        return next((lever.precision for lever in plan if lever.precision), self.root.precision)

    def in_words(self, plan: Plan) -> str:
        rounding = [lever.words(self) for lever in plan if lever.precision] or [f"in {self.root.precision}"]
        others = [lever.words(self) for lever in plan if not lever.precision]
        return "the model " + ", ".join(filter(None, rounding + others))


def digest(parts: Iterable[bytes | np.ndarray]) -> str:
    """Hashes these bytes and arrays."""
    whole = hashlib.sha256()
    for part in parts:
        whole.update(cast(bytes, part))
    return whole.hexdigest()
