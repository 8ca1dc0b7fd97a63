"""A list of stages, each of which answers the images that it is sure of and passes on the rest."""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from tersa.models.draft import Draft, gaps
from tersa.models.spec import Reduction, Spec
from tersa.models.vit import ViT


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

    def route(self, pixel_values: Tensor, stage: int = 0) -> tuple[Tensor, Tensor]:
        """The logits, and whether a draft gave each row."""
        self.preprocess.check_batch(pixel_values.shape)
        if stage == len(self.drafts):
            return self.in_full(pixel_values), pixel_values.new_zeros(len(pixel_values), dtype=torch.bool)
        draft = self.drafts[stage]
        assert isinstance(draft, Draft)
        logits, features = draft(pixel_values)
        uncertainties = draft.uncertainties(pixel_values, logits, features)
        drafted = (uncertainties <= uncertainties.new_tensor(draft.spec.limits.values)).all(1)
        if drafted.all():
            return logits, drafted
        later, drafted_later = self.route(pixel_values[~drafted], stage + 1)
        return logits.index_put((~drafted,), later.to(logits.dtype)), drafted.index_put((~drafted,), drafted_later)

    def in_full(self, pixel_values: Tensor) -> Tensor:
        """The fallback's logits or, for a close call, those of the same weights with all of their tokens."""
        logits = self.fallback(pixel_values)
        if self.spec.close_call is None or self.spec.fitted:
            return logits
        close = ~(gaps(logits, self.spec.task == "multilabel") >= self.spec.close_call)
        if not close.any():
            return logits
        with torch.device("meta"):
            whole = ViT(self.fallback.spec.model_copy(update={"reduction": Reduction()})).eval()
        weights = dict(chain(self.fallback.named_parameters(), self.fallback.named_buffers()))
        weights = {name: weights[name] for name in whole.state_dict()}
        return logits.index_put((close,), torch.func.functional_call(whole, weights, pixel_values[close]))
