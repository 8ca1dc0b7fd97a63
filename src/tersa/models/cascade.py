"""A list of stages, each of which answers the images that it is sure of and passes on the rest."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Self, cast

import torch
from torch import Tensor, nn

from tersa.models.draft import Draft, gaps
from tersa.models.spec import Reduction, Spec
from tersa.models.vit import ViT
from tersa.nn.precision import widened

# From pixels to float32 outputs and then, unless it answers every image, whether it is sure of each.
Stage = Callable[[Tensor], tuple[Tensor, ...]]


def routed(stages: Sequence[Stage], pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and, on the CPU, how many stages were unsure of each image. The last answers all that reach it."""
    first, *later = stages
    outputs, *sure = first(pixels)
    passed_on = ~sure[0].cpu() if sure else torch.zeros(len(pixels), dtype=torch.bool)  # the one wait for a GPU
    if not (later and len(rows := passed_on.nonzero()[:, 0])):
        return outputs, passed_on.long()
    if len(rows) == len(pixels):
        outputs, unsure = routed(later, pixels)
        return outputs, unsure + 1
    on_device = rows.to(outputs.device)
    others, unsure = routed(later, pixels[on_device])
    return outputs.index_copy(0, on_device, others), passed_on.long().index_add(0, rows, unsure)


class Guarded(nn.Module):
    """A draft as a stage."""

    limits: Tensor

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.draft = draft
        self.register_buffer("limits", draft.centre.new_tensor(draft.spec.limits.values), persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        raw, features = self.draft.read(self.draft.resized(pixels))
        sure = (self.draft.uncertainties(pixels, raw, features) <= self.limits).all(1)
        return self.draft.finished(widened(raw)), sure


class Whole(nn.Module):
    """Any other model as a stage. With a `close_call`, it is unsure where its two best logits are nearer than that."""

    def __init__(self, model: nn.Module, close_call: float | None = None, multilabel: bool = False) -> None:
        super().__init__()
        self.model, self.close_call, self.multilabel = model, close_call, multilabel

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        outputs = widened(self.model(pixels))
        return (outputs,) if self.close_call is None else (outputs, gaps(outputs, self.multilabel) >= self.close_call)


class Cascade(nn.Module):
    """(B, 3, H, W) pixels in, logits out. The drafts come first, then the fallback, and last the original."""

    def __init__(self, drafts: Sequence[Draft], fallback: ViT, close_call: float | None = None) -> None:
        super().__init__()
        self.drafts, self.fallback = nn.ModuleList(drafts), fallback
        stages = {"drafts": tuple(draft.spec for draft in drafts), "close_call": close_call}
        self.spec = fallback.spec.model_copy(update=stages)
        self.preprocess, self.labels = fallback.preprocess, fallback.labels
        self.eval()

    @classmethod
    def from_weights(cls, spec: Spec, weights: dict[str, Tensor]) -> Self:
        fallback = ViT.blank(spec.model_copy(update={"drafts": (), "close_call": None}))
        model = cls([Draft.blank(draft, spec.preprocess) for draft in spec.drafts], fallback, spec.close_call)
        model.load_state_dict(weights, assign=True)
        return model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.route(pixel_values)[0]

    def route(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and whether a draft gave each row."""
        self.preprocess.check_batch(pixel_values.shape)
        logits, unsure = routed(self.stages(), pixel_values)
        return logits, (unsure < len(self.drafts)).to(logits.device)

    def stages(self) -> list[Stage]:
        drafts: list[Stage] = [Guarded(cast(Draft, draft)) for draft in self.drafts]
        if self.spec.close_call is None or self.spec.fitted:
            return [*drafts, Whole(self.fallback)]
        return [*drafts, Whole(self.fallback, self.spec.close_call, self.spec.task == "multilabel"), self._unreduced]

    def _unreduced(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """The fallback's own weights, with all of their tokens."""
        with torch.device("meta"):
            whole = ViT(self.fallback.spec.model_copy(update={"reduction": Reduction()})).eval()
        weights = dict(chain(self.fallback.named_parameters(), self.fallback.named_buffers()))
        weights = {name: weights[name] for name in whole.state_dict()}
        return (widened(torch.func.functional_call(whole, weights, pixels)),)
