"""The one training loop: AdamW, warm-up and cosine decay, mixed precision, checkpoints.

The order of the data and all noise follow from the seed and the step, so a checkpoint needs no generator's state.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.progress import notice, track
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster, Precision

WARM_UP = 0.1  # of the steps
MAX_GRADIENT_NORM = 1.0
LOGGED_STEPS = 1000  # a longer run logs its gradient's norm at even intervals
CHECKPOINT_SECONDS = 300


class Task:
    """What the loop needs to train a model: data, a loss and a score."""

    size: int  # examples per epoch
    checkpoint_prefix = "model"  # of the weights' names

    def batches(self, indices: list[list[int]], epoch: int) -> Iterator[Any]:
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Tensor:
        raise NotImplementedError

    def parameter_groups(self, model: Any) -> list[dict[str, Any]]:
        """Returns AdamW's groups, each with its peak `lr` and its `weight_decay`."""
        raise NotImplementedError

    def update_batch_norm(self, model: Any) -> None:
        """Measures BatchNorm's statistics, before the model is validated or returned."""

    def validate(self, model: Any) -> dict[str, float]:
        raise NotImplementedError

    def selection_score(self, validated: dict[str, float]) -> tuple[float, ...]:
        """Highest for the best epoch."""
        return (-validated["validation_loss"],)

    def figures(self, model: Any) -> dict[str, float]:
        """What else to log after each epoch."""
        return {}


class _WithLoss(nn.Module):
    """Processes synchronise the gradients of what one `forward` uses, so the loss has to be inside it."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.add_module(task.checkpoint_prefix, model)
        self.loss = partial(task.loss, model)

    def forward(self, batch: Any) -> Tensor:
        return self.loss(batch)


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch: int  # over all processes
    precision: Precision
    seed: int
    select: bool = True  # validate and save as it goes, and end with the best epoch; or else end with the last
    validate_every: int = 1  # epochs, counted back from the last
    seconds: float = math.inf  # with a limit, the learning rate follows the clock wherever that is ahead


@dataclass
class Progress:
    step: int = 0
    losses: float = 0.0  # summed over this epoch so far
    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)
    gradient_norms: list[list[float]] = field(default_factory=list)  # a step, and the norm before clipping
    seconds: float = 0.0  # spent so far, if the plan has a time limit


class Loop:
    def __init__(
        self, task: Task, model: nn.Module, plan: Plan, cluster: Cluster, checkpoint: Checkpoint | None = None
    ) -> None:
        self.task, self.plan, self.cluster, self.checkpoint = task, plan, cluster, checkpoint
        self.model, self.with_loss = model, _WithLoss(task, model)
        self.optimizer = torch.optim.AdamW(task.parameter_groups(model), eps=1e-6, fused=True)
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(cluster.device.type, enabled=plan.precision == "fp16")
        self.trained = {name: weight for name, weight in self.with_loss.named_parameters() if weight.requires_grad}
        self.progress, self.best = Progress(), dict[str, Tensor]()
        self.batch = min(plan.batch, math.ceil(task.size / cluster.size) * cluster.size)
        self.steps_per_epoch = math.ceil(task.size / self.batch)
        self.steps = plan.epochs * self.steps_per_epoch
        self.started = self.saved_at = time.monotonic()

    def run(self) -> Progress:
        """Goes on from the checkpoint, if there is one, and leaves the final weights in the model."""
        self.restore()
        model = self.cluster.synchronized(self.with_loss)
        for epoch in range(self.progress.step // self.steps_per_epoch, self.plan.epochs):
            indices = self.order(epoch)[self.progress.step % self.steps_per_epoch :]
            batches = self.task.batches([list(self.cluster.share(batch)) for batch in indices], epoch)
            model.train()
            for left in self.countdown(len(indices), epoch + 1):
                self.step(model, next(batches))
                if left and self.position() >= self.steps:
                    break
                if left and time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
                    self.save()
            model.eval()
            self.end_epoch(epoch + 1)
            if self.position() >= self.steps:
                break
        self.with_loss.eval().load_state_dict(self.best, strict=False)
        return self.progress

    def position(self) -> int:
        """How far along the schedule the run is, in steps."""
        return max(self.progress.step, int(self.steps * (time.monotonic() - self.started) / self.plan.seconds))

    def title(self, epoch: int) -> str:
        return f"Epoch {epoch} of {self.plan.epochs}"

    def countdown(self, steps: int, epoch: int) -> Iterator[int]:
        """The steps that are left in the epoch, with a progress bar."""
        return track(range(steps)[::-1], self.title(epoch))

    def order(self, epoch: int) -> list[list[int]]:
        """The last batch is filled from the first, so BatchNorm never meets a batch of one and all shares are equal."""
        shuffled = np.random.default_rng([self.plan.seed, epoch]).permutation(self.task.size)
        return np.resize(shuffled, (self.steps_per_epoch, self.batch)).tolist()

    def step(self, model: nn.Module, batch: Any) -> None:
        step = self.progress.step
        torch.manual_seed(int(np.random.default_rng([self.plan.seed, step, self.cluster.rank]).integers(2**62)))
        share = rate(min(self.position(), self.steps - 1), self.steps)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * share
        with self.cluster.autocast(self.plan.precision):
            loss = model(batch)
        mean = float(self.cluster.total(loss.detach())) / self.cluster.size
        self.check_finite(mean)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = float(nn.utils.clip_grad_norm_(self.trained.values(), MAX_GRADIENT_NORM))
        if not self.scaler.is_enabled():  # the scaler expects overflows, and skips their steps
            self.check_finite(norm)
        if step % math.ceil(self.steps / LOGGED_STEPS) == 0 and 0 < norm < math.inf:
            self.progress.gradient_norms.append([step + 1, norm])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.progress.step += 1
        self.progress.losses += mean

    def end_epoch(self, number: int) -> None:
        progress = self.progress
        row = {"epoch": number, "loss": progress.losses / (progress.step - (number - 1) * self.steps_per_epoch)}
        validates = self.plan.select and (self.plan.epochs - number) % self.plan.validate_every == 0
        if validates or number == self.plan.epochs:
            self.task.update_batch_norm(self.model)
        if validates:
            row |= self.task.validate(self.model)
            self.check_finite(sum(row.values()))
            score = self.task.selection_score
            if not self.best or score(row) > score(progress.history[progress.best_epoch - 1]):
                self.best = {name: weight.to("cpu", copy=True) for name, weight in self.weights().items()}
                progress.best_epoch = number
        row |= self.task.figures(self.model)
        progress.history.append(row)
        progress.losses = 0.0
        if validates or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            self.save()
        figures = (f"{name.replace('_', ' ')} {value:.4g}" for name, value in row.items() if name != "epoch")
        notice(f"{self.title(number)}: {', '.join(figures)}")

    def check_finite(self, value: float) -> None:
        if math.isfinite(value):
            return
        cure = "Try a lower learning rate, or the precision fp32."
        if self.plan.select and self.checkpoint and self.checkpoint.exists():
            cure += f" The last good checkpoint is in {self.checkpoint.folder}: add --resume to go on from it."
        raise TersaError(f"The loss turned NaN or infinite after {self.progress.step} steps. {cure}")

    def weights(self) -> dict[str, Tensor]:
        """What training changes."""
        changing = self.trained | dict(self.with_loss.named_buffers())
        return {name: weight.detach() for name, weight in changing.items()}

    def save(self) -> None:
        if self.checkpoint and self.cluster.leads:
            tensors = {f"weights/{name}": weight for name, weight in self.weights().items()}
            tensors |= {f"best/{name}": weight for name, weight in self.best.items()}
            for number, state in self.optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{number}/{name}": value for name, value in state.items()}
            self.progress.scaler = self.scaler.state_dict()
            if math.isfinite(self.plan.seconds):
                self.progress.seconds = time.monotonic() - self.started
            self.checkpoint.save(tensors, asdict(self.progress))
            self.checkpoint.log(self.progress.history)
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        if self.checkpoint and self.checkpoint.exists():
            self.progress = Progress(**self.checkpoint.progress())
            self.started = time.monotonic() - self.progress.seconds
            parts: dict[str, dict[str, Tensor]] = {"weights": {}, "best": {}}
            for key, tensor in self.checkpoint.tensors().items():
                part, _, name = key.rpartition("/")
                parts.setdefault(part, {})[name] = tensor
            self.with_loss.load_state_dict(parts.pop("weights"), strict=False)
            self.best = parts.pop("best")
            moments = {int(part.removeprefix("optimizer/")): state for part, state in parts.items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
            if self.progress.scaler:
                self.scaler.load_state_dict(self.progress.scaler)
            notice(f"Resuming after {self.progress.step} of {self.steps} steps")
        self.cluster.check_same(self.progress.step)


def decays(name: str, weight: Tensor) -> bool:
    """Weight decay is for matrices and kernels."""
    return weight.ndim > 1 and name.endswith("weight")


def rate(step: int, steps: int) -> float:
    """The learning rate, as a share of its peak."""
    warm_up = math.ceil(WARM_UP * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
