"""What the studies of a pretrained model's compression share. Only LISTA learns, and they run on the CPU."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tersa.adapt.compress.site import Compression
from tersa.errors import TersaError
from tersa.nn.csat import PHIS
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster
from tersa.training.experiment import Experiment
from tersa.training.loop import Loop, Plan, Progress
from tersa.training.recipe import Recipe


class DecoderFit(Experiment):
    checkpoint_prefix = "decoder"

    def __init__(self, recipe: Recipe, cluster: Cluster) -> None:
        if cluster.device.type != "cpu" or cluster.size > 1:
            raise TersaError("This study runs in one process on the CPU. Pass --device cpu.")
        super().__init__(recipe.with_defaults(learning_rate=1e-3, precision="fp32"), cluster)

    def fit_decoder(
        self, decoder: nn.Module, mixed: Tensor, exact: Tensor, seed: int, checkpoint: Checkpoint | None
    ) -> Progress:
        """Fits a decoder from compressed attention's outputs to the exact ones, both (B, heads, N, D)."""
        self.pairs = [x.transpose(0, 1).flatten(1, 2)[None] for x in (mixed, exact)]
        self.size = self.pairs[0].shape[2]
        with self.cluster.own_generators():
            plan = Plan(self.epochs, self.recipe.batch, self.precision, seed, select=False)
            return Loop(self, decoder, plan, self.cluster, checkpoint).run()

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[list[Tensor]]:
        return ([x[:, :, rows] for x in self.pairs] for rows in indices)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return relative_errors(model(batch[0])[0], batch[1]).mean()

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return [{"params": weights, "lr": self.recipe.learning_rate, "weight_decay": 0.0}]


def seeded(settings: Compression, seed: int) -> Compression:
    """Gives the seed only to a random Φ, so that what the others give is computed once."""
    return settings.model_copy(update={"seed": seed if PHIS[settings.phi].is_random else 0})


def relative_errors(actual: Tensor, exact: Tensor) -> Tensor:
    """Returns each output's error, as a share of its length."""
    return (actual - exact).norm(dim=-1) / exact.norm(dim=-1)
