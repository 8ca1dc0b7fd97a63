"""After a token cut, a head that reads several blocks mends much of the harm (CLCA, arXiv 2501.00243).

It is a ridge regression on what the cut changed, so it is shrunk towards the model's own head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tersa.adapt.running import GPU_BATCH
from tersa.graph.from_vit import SUMMARIES
from tersa.graph.saving import session_of
from tersa.levers.tokens import TokenReduction
from tersa.measure.ridge import fit_ridge
from tersa.models.vit import ViT
from tersa.search.builder import Builder, digest
from tersa.search.plan import Lever, Plan, lever_in, with_lever
from tersa.search.scorer import Aim, Found, Scorer, Trial
from tersa.search.work import Arrays, as_arrays, as_tensors
from tersa.targets.design import Variant

BLOCKS = 4  # that it reads
MOST_IMAGES = 500
WORTH_MENDING = 0.3  # of the budget


@dataclass(frozen=True)
class RefittedHead(Lever):
    title = "Refitted head"

    fitted_to: Plan | None  # with none, its weights are zero

    @classmethod
    def concerns(cls, builder: Builder) -> bool:
        return not TokenReduction.obstacle(builder) and len(builder.spec.output_shape) == 1

    @classmethod
    def search(cls, scorer: Scorer, found: Found, aim: Aim) -> Found:
        """It takes next to no time, so a plan with it replaces the one without, if it is nearer to the original."""

        def better(trial: Trial) -> Trial:
            if not (trial.plan in front and lever_in(trial.plan, TokenReduction) and trial.spent > WORTH_MENDING):
                return trial
            refitted = scorer.scored(with_lever(trial.plan, cls(trial.plan)), scorer.images, trial.time)
            return min(trial, refitted, key=lambda one: one.distortion)

        front = [trial.plan for trial in found.pareto_front]
        return replace(found, trials=tuple(map(better, found.trials))) if scorer.builder.training else found

    def apply(self, variant: Variant, builder: Builder) -> Variant:
        vit: ViT = variant.module
        blocks, arch = _blocks(vit), vit.spec.architecture
        if self.fitted_to is None:
            [outputs] = vit.spec.output_shape
            weights = {"weight": torch.zeros(outputs, len(blocks) * arch.width), "bias": torch.zeros(outputs)}
        else:
            weights = _fitted(self.fitted_to, builder)
        return variant.with_vit(vit.reduced(vit.spec.reduction.model_copy(update={"head_blocks": blocks}), weights))

    def words(self, builder: Builder) -> str:
        return "with a refitted head"


def _blocks(vit: ViT) -> tuple[int, ...]:
    """Evenly spread over the later two thirds, counted from 1."""
    arch = vit.spec.architecture
    last = arch.depth - bool(arch.tokens_read and not arch.class_token)  # the shortcut leaves no patch to read
    return tuple(np.unique(np.linspace(max(last // 3, 1), last, BLOCKS).round().astype(int)).tolist())


def _with_summaries(plan: Plan, builder: Builder) -> tuple[Callable[[np.ndarray], list[np.ndarray]], int]:
    """A model that gives the outputs and what the head reads, and the batch size to run it at."""

    @torch.no_grad()
    def on_gpu(pixels: np.ndarray) -> list[np.ndarray]:
        state = vit.advance(vit.start(torch.from_numpy(pixels).to(builder.device)))
        return [part.cpu().numpy() for part in (vit.finish(state), state.summaries.flatten(1))]

    if builder.works_on_gpu:
        vit = builder.on_device(plan)
        return on_gpu, GPU_BATCH
    graph = builder.variant(plan).graph
    return session_of(graph, builder.threads, [str(graph.outputs[0].name), SUMMARIES]).outputs, 1


def _fitted(plan: Plan, builder: Builder) -> dict[str, Tensor]:
    def fit() -> Arrays:
        run, batch = _with_summaries(with_lever(plan, RefittedHead(None)), builder)
        rows = [run(pixels) for pixels in images.batches(batch, "Refitting the head")]
        outputs, summaries = map(np.concatenate, zip(*rows, strict=True))
        weight, bias = fit_ridge(summaries, images.original - outputs)
        return as_arrays({"weight": weight, "bias": bias})

    images = builder.training[:MOST_IMAGES]
    key = f"head for {plan} in {builder.target.name} on {images.key}, to {digest([images.original])}"
    return as_tensors(builder.work.once(key, fit))
