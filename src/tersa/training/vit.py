"""Fine-tuning a ViT, with token reduction and CLCA."""

import hashlib
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tersa.data.examples import Examples
from tersa.data.stream import batched
from tersa.errors import TersaError
from tersa.kinds.vit import ViTKind
from tersa.measure.operations import count_gmacs
from tersa.models.networks.base import batch_norms
from tersa.models.rebuild import rebuilt, with_input
from tersa.models.schedules import stages
from tersa.models.spec import Reduction, Spec
from tersa.models.swapped import OWN_ATTENTION, SEPARATE, weights_note, with_attention
from tersa.models.vit import State, ViT
from tersa.nn.reducers import BUILT_IN
from tersa.training.attention_transfer import transfer_attention
from tersa.training.cluster import Cluster, Precision
from tersa.training.inputs import Batch, Fields, Pixels
from tersa.training.recipe import Options, ViTRecipe
from tersa.training.trainable import Sample, Trainable, measure_batch_norms

FRESH_BOOST = 10  # new weights learn this much faster than pretrained ones
TYPICAL_WEIGHT = 0.03  # as a standard deviation
BEFORE_BLOCKS = ("embed.", "patch_norm.", "positions", "prefix", "register", "input_norm.")
BATCH_NORM_IMAGES, BATCH_NORM_BATCH = 256, 16


class TrainableViT(Trainable[ViT]):
    spec: Spec

    def __init__(self, kind: ViTKind, options: Options, examples: Examples[Any], cluster: Cluster) -> None:
        self.recipe = recipe = ViTRecipe.of(options, "a vision transformer")
        base, self.notes = kind.to_train
        self.base, self.spec = base, recipe.spec(base.spec, examples.classes)
        if base.spec.fitted and base.spec.reduction.schedule and not self.spec.reduction.schedule:
            self.notes += ("The model was trained with token reduction, and now keeps all tokens. See --keep-rate.",)
        mixing = self.spec.architecture.mixing
        self.may_not_export = self.spec.reduction.reducer not in {None, *BUILT_IN} or mixing is not None
        self.swaps = mixing != base.spec.architecture.mixing
        if self.swaps and recipe.freeze:
            raise TersaError("A new attention changes every block, so none can be frozen. Leave freeze out.")
        self.freeze = cluster.device.type == "cpu" and not self.swaps if recipe.freeze is None else recipe.freeze
        if self.swaps:
            self.notes += (weights_note(*self.model(0)),)
        if self.freeze and self.spec.clca and self.spec.clca.register_token:
            self.notes += ("CLCA's register enters before the frozen blocks, so it does not train. See --no-freeze.",)
        # A large data set gives more steps in all, but in fewer passes.
        self.epochs = self.most_validations = recipe.epochs or min(max(round(400 / len(examples.train) ** 0.5), 3), 50)

    def model(self, seed: int) -> tuple[ViT, set[str]]:
        """Frozen, it trains only what follows the first reducing block, and that block's reducer."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            vit, fresh = rebuilt(self.base, self.spec)
        if self.freeze:
            blocks = range(min(stages(len(vit.blocks)), default=0))
            early = (*BEFORE_BLOCKS, *(f"blocks.{index}." for index in blocks))
            for name, weight in vit.named_parameters():
                weight.requires_grad = not name.startswith(early) or ".reducer." in name
        vit.prefix.requires_grad &= vit.prefix.numel() > 0  # processes would wait for its gradient
        return vit, fresh

    def prepare(self, model: ViT, pixels: Pixels, seed: int, precision: Precision) -> None:
        """Fits a new attention to the ViT's own."""
        if self.swaps and not self.base.spec.architecture.mixing and model.blocks[0].attention is not None:
            sized = with_input(self.base.spec, self.spec.preprocess)
            whole = sized.model_copy(update={"reduction": Reduction(shortcut=False), "clca": None})
            transfer_attention(model, rebuilt(self.base, whole)[0], pixels, seed, precision)

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.base.preprocess.crop, self.base.preprocess.mean)).encode())
        for name, weight in sorted(self.base.state_dict().items()):
            if name not in ("positions", "rotary"):  # an import may resample them, and CPUs round that differently
                digest.update(weight.contiguous().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def first_block(self) -> int:
        """The first with weights to train, where the frozen part ends."""
        blocks = self.model(0)[0].blocks
        return next(n for n, block in enumerate(blocks) if any(p.requires_grad for p in block.parameters()))

    def frozen_part(self, model: ViT, pixels: Tensor) -> Fields:
        return model.advance(model.start(pixels), stop=self.first_block)

    def state(self, vit: ViT, batch: Batch) -> State:
        """Runs a batch through the last block."""
        if isinstance(batch, Tensor):
            return vit.advance(vit.start(batch))
        return vit.advance(State._make(batch), self.first_block)

    def logits(self, model: ViT, batch: Batch) -> Tensor:
        return model.finish(self.state(model, batch))

    def training_logits(
        self, model: ViT, batch: Batch, targets: Tensor, cluster: Cluster
    ) -> tuple[Tensor, Tensor, Tensor]:
        state = self.state(model, batch)
        if model.aggregation is not None:
            state = state._replace(summaries=cluster.whole_batch(state.summaries))
            targets = cluster.whole_batch(targets)
        return model.finish(state), targets, state.loss.mean()

    def rate_multiple(self, model: ViT, name: str, fresh: bool) -> float:
        boost, layer = FRESH_BOOST if fresh else 1.0, name.rpartition(".")[0]
        if layer.endswith(("mlp.down", *(f"attention.{name}" for name in SEPARATE["out"]))) and not fresh:
            # A layer scale was folded into these, and Adam's steps would swamp weights that it made small.
            boost *= min(float(model.get_parameter(f"{layer}.weight").detach().std()) / TYPICAL_WEIGHT, 1)
        return boost

    def update_batch_norm(self, model: ViT, sample: Sample, size: int, cluster: Cluster, precision: Precision) -> None:
        if model.spec.architecture.mixing:
            measure_batch_norms(
                batch_norms(model), partial(self.logits, model), sample, size, self.recipe.batch, cluster, precision
            )
        if (head := model.aggregation) is None:
            return
        summaries = torch.zeros(min(size, BATCH_NORM_IMAGES), len(model.summarized), head.norm1.num_features)
        indices = list(batched(cluster.share(range(len(summaries))), BATCH_NORM_BATCH))
        for rows, batch in zip(indices, sample(indices), strict=True):
            with cluster.autocast(precision):
                summaries[rows] = self.state(model, batch).summaries.float().cpu()
        torch.optim.swa_utils.update_bn([cluster.total(summaries).to(cluster.device)], head)

    def described(self) -> dict[str, Any]:
        spec = self.spec
        own = with_attention(spec.architecture, {"attention": OWN_ATTENTION})
        unreduced = spec.model_copy(update={"architecture": own, "reduction": Reduction(shortcut=False), "clca": None})
        return {
            "reduction": spec.reduction.model_dump(mode="json") | {"patches": spec.architecture.patches},
            "attention": spec.architecture.mixing and spec.architecture.mixing.attention,
            "clca": spec.clca and spec.clca.model_dump(mode="json"),
            "unreduced_gmacs": count_gmacs(unreduced),
        }
