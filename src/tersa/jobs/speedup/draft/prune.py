"""Structured pruning of a draft's MLPs. A task of few classes needs few of their hidden channels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from tersa.jobs.speedup.draft.shapes import rebuilt, with_mlp_width
from tersa.models.cascade import Draft, as_choices

PROBE_TEMPERATURE = 2.0
RIDGE = 0.02  # of the refit, so that it stays near the old weights where the images say little


@dataclass
class _Seen:
    """One MLP's hidden channels, over all tokens of the calibration images."""

    hidden: list[Tensor] = field(default_factory=list)
    importance: Tensor | float = 0.0

    def watch(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self.hidden.append(hidden := inputs[0].detach().flatten(0, 1).bfloat16())
        inputs[0].register_hook(partial(self.weigh, hidden))

    def weigh(self, hidden: Tensor, gradient: Tensor) -> None:
        """By the Fisher information: what the output would lose if a channel stood at its mean."""
        deviation = hidden.float() - hidden.float().mean(0)
        self.importance += (gradient.flatten(0, 1).float() * deviation).square().sum(0)


def pruned(draft: Draft, width: int, batches: Iterable[Tensor], autocast: torch.autocast) -> Draft:
    """Each MLP keeps its `width` most important channels, which take over from the others by least squares."""
    watched = rebuilt(draft, {}).requires_grad_(False)  # new modules, to take the hooks
    seen = {f"trunk.blocks.{block}.mlp": _Seen() for block in range(len(draft.trunk.blocks))}
    for name, one in seen.items():
        watched.get_submodule(f"{name}.down").register_forward_pre_hook(one.watch)
    noise = torch.Generator().manual_seed(0)
    for pixels in batches:
        with torch.enable_grad(), autocast:
            logits = as_choices(watched(pixels.requires_grad_())[0].float(), draft.spec.multilabel)
        # A random direction whose covariance is the curvature of the KL divergence.
        belief = (logits.detach() / PROBE_TEMPERATURE).softmax(-1)
        direction = belief.sqrt() * torch.randn(logits.shape, generator=noise)
        logits.backward(direction - belief * direction.sum(-1, keepdim=True))

    old, new = draft.state_dict(), dict[str, Tensor]()
    for name, one in seen.items():
        kept = torch.as_tensor(one.importance).topk(width).indices.sort().values
        new |= {key: old[key][kept] for key in old if key.startswith((f"{name}.up.", f"{name}.gate."))}
        down = _refitted(torch.cat(one.hidden).float(), kept, old[f"{name}.down.weight"], old[f"{name}.down.bias"])
        new[f"{name}.down.weight"], new[f"{name}.down.bias"] = down
    return with_mlp_width(draft, width, new)


def _refitted(hidden: Tensor, kept: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    mean = hidden.mean(0)
    hidden = hidden - mean
    covariance = hidden[:, kept].T @ hidden
    own, lost = covariance[:, kept], covariance @ weight.index_fill(1, kept, 0).T
    ridge = (RIDGE + len(kept) / len(hidden)) * own.diag() + 1e-3 * own.diag().mean() + 1e-12
    refitted = weight[:, kept] + torch.linalg.solve(own + ridge.diag(), lost).T
    return refitted.contiguous(), bias + weight @ mean - refitted @ mean[kept]
