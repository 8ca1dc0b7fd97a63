"""What a target is asked to build: stages, each of which answers the images that it is sure of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from onnx_ir import Graph

from tersa.graph.from_vit import vit_graph
from tersa.graph.nodes import graph_gmacs
from tersa.measure.operations import count_gmacs
from tersa.models.any_spec import AnySpec
from tersa.models.draft import Draft
from tersa.models.networks.base import Network
from tersa.models.outputs import OutputActivation
from tersa.models.runtime import Precision
from tersa.models.vit import ViT


@dataclass(frozen=True, eq=False)
class Variant:
    """A model as some levers have left it. A target that is not ONNX reads the module, and never has it exported."""

    module: Any  # in PyTorch and float32: a ViT, a Network, a Draft, its Observer, or the user's Original
    export: Callable[[], Graph]
    precision: Precision = "fp32"
    derived_from: "Variant | None" = None  # one with the same layers, which int8 is calibrated on
    largest_inputs: dict[str, float] = field(default_factory=dict)  # of the layers that are to run in FP8

    @cached_property
    def graph(self) -> Graph:
        """It is shared, so a rewrite works on a copy."""
        return self.export()

    @property
    def root(self) -> "Variant":
        return self.derived_from or self

    @property
    def is_draft(self) -> bool:
        return isinstance(self.module, Draft)

    @property
    def gmacs(self) -> float:
        if self.is_draft and not self.module.spec.map:
            return count_gmacs(self.module.spec.trunk)
        is_ours = isinstance(self.module, ViT | Network)
        return count_gmacs(self.module.spec) if is_ours else graph_gmacs(self.root.graph)

    def with_vit(self, vit: ViT) -> Self:
        return replace(self, module=vit, export=lambda: vit_graph(vit), derived_from=self.root)

    def answering_from(self, margin: float) -> Self:
        """A draft with this threshold."""
        return replace(self, module=self.module.answering_from(margin), export=lambda: self.graph)

    def rounded(self, precision: Precision, rewrite: Callable[[Graph], Graph] = lambda graph: graph) -> Self:
        return replace(self, export=lambda: rewrite(self.graph), precision=precision, derived_from=self.root)


@dataclass(frozen=True)
class Design:
    spec: AnySpec  # of the whole: what it takes and gives, its final activation and its signature
    stages: tuple[Variant, ...]  # any drafts, a form of the whole model, and perhaps one more; or one draft alone
    close_call: float | None = None  # with a smaller gap between its two best logits, that last one answers
    undone: OutputActivation | None = None  # the activation that the stages lack, and the file applies

    @property
    def cascade(self) -> bool:
        return len(self.stages) > 1

    @property
    def drafts(self) -> list[Variant]:
        return [stage for stage in self.stages if stage.is_draft]

    @property
    def alone(self) -> bool:
        """Whether a draft answers every image."""
        return self.stages[-1].is_draft

    @property
    def precision(self) -> Precision:
        """That of the first stage after the drafts, or of a draft alone."""
        return self.stages[0 if self.alone else len(self.drafts)].precision

    def most_doubt(self, stage: int) -> float:
        """The most with which this stage answers. Doubt is the second logit minus the first."""
        if self.stages[stage].is_draft:
            return self.stages[stage].module.spec.limits.margin
        assert self.close_call is not None
        return -self.close_call
