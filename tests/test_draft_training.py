"""How a draft is made: the head, pruning, distillation and the guards."""

import numpy as np
import pytest
import torch
from helpers import picture, pixels, randomized, tiny_vit
from torch.testing import assert_close

from tersa.deploy.devices import as_run
from tersa.jobs.speedup.coverage import Coverage
from tersa.jobs.speedup.draft import distil, ridge, shapes
from tersa.jobs.speedup.draft.prune import pruned
from tersa.jobs.speedup.sample import draw_sample
from tersa.jobs.train import loop
from tersa.jobs.train.checkpoint import Checkpoint
from tersa.jobs.train.cluster import Cluster
from tersa.measure.fidelity import kl_divergence

FLOAT32 = torch.autocast("cpu", enabled=False)


def test_a_draft_of_full_size_is_the_model():
    vit = tiny_vit()
    assert_close(shapes.with_own_head(vit, 1.0, "peaks", (64, 64, 64))(pixels())[0], vit(pixels()))


def test_ridge_and_its_left_out_logits_against_refitting(monkeypatch):
    monkeypatch.setattr(ridge, "STRENGTHS", np.array([0.3]))
    random = np.random.default_rng(0)
    x, y = 3 + random.normal(size=(12, 20)) * random.uniform(1, 3, 20), 5 + random.normal(size=(12, 3))
    design = np.c_[(x - x.mean(0)) / x.std(0, ddof=1), np.ones(12)]

    def refitted(rows):
        penalty = np.diag([0.3 * 20] * 20 + [0])
        return design @ np.linalg.solve(design[rows].T @ design[rows] + penalty, design[rows].T @ y[rows])

    fit = ridge.fit_ridge(x, y)
    np.testing.assert_allclose(x @ fit.weight.numpy().T + fit.bias.numpy(), refitted(np.arange(12)), atol=1e-4)
    np.testing.assert_allclose(fit.left_out, [refitted(np.arange(12) != row)[row] for row in range(12)], atol=1e-4)


def test_ridge_is_strong_on_noise_and_weak_on_a_clean_signal():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(200, 10)), random.normal(size=(200, 2))
    assert abs(ridge.fit_ridge(x, x[:, :2]).weight[0, 0] - 1) < 0.01
    assert ridge.fit_ridge(x, noise).weight.norm() < 0.8 * np.linalg.norm(np.linalg.lstsq(x, noise, rcond=None)[0])


@pytest.mark.parametrize("gated", [False, True])
def test_pruning_drops_the_channels_that_carry_nothing(gated):
    vit = tiny_vit(gated_mlp=gated)
    with torch.no_grad():
        for block in vit.blocks:
            block.mlp.down.weight[:, 0::4] = 0  # unread
            for layer in filter(None, [block.mlp.up, block.mlp.gate]):
                layer.weight[1::4] = 0  # constant
    draft = shapes.with_new_head(vit, 0.5, "peaks", (16, 16))
    randomized(draft.head)
    half, less = (pruned(draft, width, [pixels(32, seed=1)], FLOAT32) for width in (32, 16))
    assert half.trunk.blocks[0].mlp.up.out_features == 32
    assert_close(half(pixels())[0], draft(pixels())[0], atol=1e-3, rtol=1e-3)
    assert (less(pixels())[0] - draft(pixels())[0]).abs().max() > 0.01
    assert all(weight.requires_grad and weight.grad is None for weight in vit.parameters())


def test_adapters_merge_into_their_layers():
    layer, x = torch.nn.Linear(6, 4), 2 + 3 * torch.randn(5, 6)
    lora, head = distil.LoRA(layer, torch.float32), distil.HeadChange(x, 4)
    assert_close(lora(x), layer(x))
    assert not head(x).any()
    for adapter, adapted in (lora, lora), (head, lambda x: layer(x) + head(x)):
        change = randomized(adapter).changes()
        assert_close(adapted(x), x @ (layer.weight + change["weight"]).T + layer.bias + change["bias"])


@pytest.mark.parametrize("make", [shapes.with_own_head, shapes.with_new_head])
def test_distillation_helps_on_unseen_images_and_leaves_the_teacher_alone(make, monkeypatch):
    monkeypatch.setattr(distil, "MOST_VIEWS", 16)
    monkeypatch.setattr(distil, "HEAD_RATE", 3e-4)  # as this head starts at zero
    teacher = tiny_vit()
    before = {name: weight.clone() for name, weight in teacher.state_dict().items()}
    drawn, run = draw_sample([picture(seed) for seed in range(120)], teacher.spec, seed=0), as_run(teacher)
    draft = make(teacher, 0.5, "topk", (8, 8, 8))
    features = drawn.search.outputs(as_run(lambda x: draft(x)[1]), 20, "")
    job = distil.Distillation(run, drawn.search, drawn.search.outputs(run, 20, ""), Cluster("cpu"), seed=0)
    trained, views = job.run(draft, features, seconds=1e9, checkpoint=None)
    original, plain, new = (
        drawn.check.outputs(as_run(model), 20, "")
        for model in (teacher, lambda x: draft(x)[0], lambda x: trained(x)[0])
    )
    assert views == 1024 and kl_divergence(original, new).mean() < 0.7 * kl_divergence(original, plain).mean()
    assert_close(teacher.state_dict(), before, atol=0, rtol=0)


def test_rates_that_do_harm_at_once_are_found_out():
    teacher = tiny_vit()
    images, run = draw_sample([picture(seed) for seed in range(60)], teacher.spec, seed=0).search, as_run(teacher)
    job, draft = (
        distil.Distillation(run, images, np.empty(0), Cluster("cpu"), 0),
        shapes.with_own_head(teacher, 1, "topk", (60,) * 3),
    )
    assert [job.task(draft, np.empty(0), scale).is_stable() for scale in (0.01, 300)] == [True, False]


@pytest.mark.parametrize(
    ("counts", "rare"),
    [([70, 70, 70], []), ([9, 9, 9], []), ([99, 99, 3], [2]), ([0, 99, 99], [0]), ([99, 99, 30], [2]), ([999, 40], [])],
)
def test_a_class_is_rare_by_its_count_and_its_share(counts, rare):
    assert Coverage(np.array(counts)).rare == rare


class Line(loop.Task):
    size = 40

    def __init__(self, on_step):
        self.on_step = on_step

    def batches(self, indices, epoch):
        return iter(indices)

    def loss(self, model, batch):
        self.on_step()
        return model.weight.square().sum()

    def parameter_groups(self, model):
        return [{"params": [model.weight], "lr": 0.1, "weight_decay": 0}]


def test_a_timed_run_follows_the_clock(monkeypatch):
    """On a fake clock, where a step takes a second."""
    rates = []
    monkeypatch.setattr(loop.time, "monotonic", lambda: len(rates))
    task = Line(lambda: rates.append(run.optimizer.param_groups[0]["lr"]))
    run = loop.Loop(task, torch.nn.Linear(1, 1), loop.Plan(100, 1, "fp32", 0, select=False, seconds=50), Cluster("cpu"))
    assert run.run().step == 50
    assert np.argmax(rates) == 5 and rates[-1] < 0.001


def test_a_timed_run_resumes_with_the_time_that_was_left(monkeypatch, tmp_path):
    steps = []

    def step():
        steps.append(None)
        if len(steps) == 35:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.time, "monotonic", lambda: len(steps))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 29)
    plan = loop.Plan(100, 1, "fp32", 0, select=False, seconds=50)
    arguments = torch.nn.Linear(1, 1), plan, Cluster("cpu"), Checkpoint(tmp_path, {})
    with pytest.raises(KeyboardInterrupt):
        loop.Loop(Line(step), *arguments).run()
    assert loop.Loop(Line(step), *arguments).run().step == 50 and len(steps) == 35 + 20
