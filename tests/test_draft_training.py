"""How a draft is made, and how cascades are put in order."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from helpers import PREPROCESS, picture, pixels, randomized, tiny_vit
from torch.testing import assert_close

from tersa.adapt.from_cnn import import_network
from tersa.certify.images import ImageSet
from tersa.jobs.speedup.candidates import Candidate, Stage
from tersa.jobs.speedup.cascade import distil, guards, shapes, views
from tersa.jobs.speedup.cascade.order import FIRST_RISK, CascadeEstimate, ErrorModel, Option, _in_order
from tersa.kinds import resolve
from tersa.measure import ridge
from tersa.measure.fidelity import kl_divergence
from tersa.models.devices import as_run
from tersa.targets.design import Variant
from tersa.tasks import find_task
from tersa.tasks.classify import TopOneBudget
from tersa.tasks.heads import LogitHead
from tersa.training import loop
from tersa.training.checkpoint import Checkpoint
from tersa.training.cluster import Cluster

HEAD = LogitHead(5)


def answered(run, count):
    images = ImageSet.of([PREPROCESS.read(picture(seed)) for seed in range(count)], PREPROCESS)
    return replace(images, original=images.outputs(run, 20, ""))


def test_a_model_that_has_the_classes_is_a_draft_as_it_is():
    task = find_task((vit := tiny_vit()).spec)
    assert_close(shapes.as_it_is(vit, task)(pixels())[0], vit(pixels()))
    assert shapes.as_it_is(tiny_vit(outputs=None), task) is None


@pytest.mark.parametrize("model", ["uniform_t", "pixel_transformer", tiny_vit(clca={}), tiny_vit(outputs=None)])
def test_whatever_trains_can_be_a_draft_that_starts_from_a_head_of_zeros(model):
    logits, features = shapes.with_new_head(resolve(model).student(), find_task(tiny_vit().spec))(pixels())
    assert logits.shape == (2, 5) and not logits.any() and features.std() > 0


@pytest.mark.parametrize("kind", ["network", "vit"])
def test_a_smaller_draft_starts_from_a_copy_of_the_trained_weights(kind):
    task = find_task(tiny_vit().spec.model_copy(update={"preprocess": PREPROCESS.at_size(96)}))
    start = tiny_vit() if kind == "vit" else import_network(timm.create_model("test_resnet"))
    randomized((draft := shapes.with_new_head(start, task)).trunk)
    smaller = shapes.smaller(draft, task)
    assert (draft.spec.size[0], smaller.spec.size[0]) == {"vit": (32, 20), "network": (96, 67)}[kind]
    for name, weight in smaller.trunk.named_parameters():
        before = draft.trunk.get_parameter(name)
        assert name == "positions" or (torch.equal(weight, before) and weight.data_ptr() != before.data_ptr())


def test_ridge_against_the_normal_equations(monkeypatch):
    monkeypatch.setattr(ridge, "STRENGTHS", np.array([0.3]))
    random = np.random.default_rng(0)
    x, y = 3 + random.normal(size=(12, 20)) * random.uniform(1, 3, 20), 5 + random.normal(size=(12, 3))
    design = np.c_[(x - x.mean(0)) / x.std(0, ddof=1), np.ones(12)]
    expected = design @ np.linalg.solve(design.T @ design + np.diag([0.3 * 20] * 20 + [0]), design.T @ y)
    weight, bias = ridge.fit_ridge(x, y)
    np.testing.assert_allclose(x @ weight.numpy().T + bias.numpy(), expected, atol=1e-4)


def test_ridge_is_strong_on_noise_and_weak_on_a_clean_signal():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(200, 10)), random.normal(size=(200, 2))
    assert abs(ridge.fit_ridge(x, x[:, :2])[0][0, 0] - 1) < 0.01
    assert ridge.fit_ridge(x, noise)[0].norm() < 0.8 * np.linalg.norm(np.linalg.lstsq(x, noise, rcond=None)[0])


@pytest.mark.parametrize("kind", ["network", "vit"])
def test_distillation_helps_on_unseen_images_and_leaves_its_start_alone(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(distil, "MOST_VIEWS", 16)
    monkeypatch.setattr(distil, "RATE", 3e-3)
    teacher = tiny_vit()
    start = tiny_vit(depth=2) if kind == "vit" else import_network(timm.create_model("test_resnet"))
    before = {name: weight.clone() for name, weight in start.state_dict().items()}
    images, draft = answered(as_run(teacher), 120), shapes.with_new_head(start, find_task(teacher.spec))
    task = distil.Imitation(HEAD, images[:80], images[:0], [(False, 0)], distil.frozen_layers(draft), seed=0)
    seen, _ = distil.distil(draft, task, 1e9, Cluster("cpu"), Checkpoint(tmp_path, {}))
    original, new = images[80:].original, images[80:].outputs(as_run(lambda x: draft(x)[0]), 20, "")
    assert seen == 16 * 80 and kl_divergence(original, new).mean() < 0.5 * kl_divergence(original, 0 * new).mean()
    assert_close(start.state_dict(), before, atol=0, rtol=0)


def test_only_a_pretrained_networks_frozen_layers_stay_as_they_are(monkeypatch, tmp_path):
    monkeypatch.setattr(distil, "MOST_VIEWS", 2)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    start, task = import_network(timm.create_model("test_resnet")), find_task(tiny_vit().spec)
    assert not distil.frozen_layers(shapes.with_new_head(start, task))
    draft = shapes.with_new_head(randomized(start), task)
    imitation = distil.Imitation(
        HEAD, images := answered(as_run(tiny_vit()), 64), images[:0], [(False, 0)], distil.frozen_layers(draft), seed=0
    )
    distil.distil(draft, imitation, 1e9, Cluster("cpu"), Checkpoint(tmp_path, {}))
    before, after = start.backbone.state_dict(), draft.trunk.backbone.state_dict()
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"layer3", "layer4", "fc"}


@pytest.mark.parametrize(
    ("read", "count"),
    [
        (lambda x: x.mean((2, 3)), 8),
        (lambda x: x[:, :, :16].mean((2, 3)) - x[:, :, 16:].mean((2, 3)), 2),
        (lambda x: x[:, :, :8, :8].mean((2, 3)) - x.mean((2, 3)), 1),
    ],
    ids=["colour", "up and down", "one corner"],
)
def test_only_the_views_that_keep_the_originals_answers_are_used(read, count):
    assert (
        len(views.orientations(lambda images: read(images.pixels()), answered(read, 32), HEAD, TopOneBudget(1)))
        == count
    )


def test_mixed_views_have_the_teachers_own_logits_and_end_with_its_time(monkeypatch):
    def teacher(images):
        return images.outputs(run, 64, "")

    images, turns = answered(run := as_run(tiny_vit()), 40), [(False, 0), (False, 1)]
    mixed = views.mixed_views(images, turns, teacher, 1e9, seed=0)
    np.testing.assert_allclose(mixed.original, teacher(mixed), atol=1e-5)
    turned = {np.rot90(one).tobytes() for one in images.pictures}
    assert (
        len(mixed) >= views.MOST_MIXED * 40 and 0.1 < np.mean([one.tobytes() in turned for one in mixed.pictures]) < 0.3
    )
    assert len(views.mixed_views(images, turns, teacher, 0, seed=0)) == views.AT_ONCE


def test_a_mixed_view_is_not_turned_again(monkeypatch):
    monkeypatch.setattr(LogitHead, "smallest_crop", 1)
    images = answered(as_run(tiny_vit()), 2)
    task = distil.Imitation(HEAD, images[:1], images[1:], [(False, turns) for turns in range(4)], [], seed=0)
    [(x, targets)] = task.batches([list(range(32))], 0)
    is_mixed = (targets.numpy() == images.original[1]).all(1)
    assert is_mixed.mean() == distil.MIXED_SHARE and (x[is_mixed].numpy() == images[1:].pixels()).all()
    assert len(x[~is_mixed].unique(dim=0)) > 1


def test_each_guard_lets_its_stated_share_of_new_images_through():
    random = np.random.default_rng(0)
    limits = [guards.guard_limits(random.uniform(size=(300, 3))) for _ in range(400)]
    assert np.mean([one.values[1:3] for one in limits], 0) == pytest.approx([guards.FAMILIAR] * 2, abs=5e-4)


def test_a_stages_error_model_tells_how_often_it_changes_an_answer():
    random = np.random.default_rng(0)
    ours = random.uniform(0, 10, 20_000)
    theirs = 2 * ours + random.laplace(0, 1.5, len(ours))
    stage = Stage(Variant(None, None), "", 0.1, outputs=lambda _: np.c_[ours, 0 * ours], margins=lambda _: ours)
    errors = ErrorModel.fit(stage, SimpleNamespace(original=np.c_[theirs, 0 * ours]), TopOneBudget(1))
    assert errors.scale == pytest.approx(0.75, rel=0.05)
    assert errors.risks.mean() == pytest.approx((theirs < 0).mean(), rel=0.1)
    # Its threshold is the cheapest at that trade-off.
    exact = CascadeEstimate((Stage((), "", 1, None, None),), (), *np.zeros((2, len(errors.margins))))
    cascade = exact.behind(errors, trade_off=50)
    thresholds = np.linspace(0, 6, 61)
    costs = [np.where(errors.margins >= least, 50 * errors.risks, 1).mean() for least in thresholds]
    assert cascade.thresholds[0] == pytest.approx(thresholds[np.argmin(costs)], abs=0.1)


def test_a_greater_first_risk_leaves_out_the_cautious_drafts_but_not_the_mild_model():
    def option(spent, time, mild):
        return Option(time, Candidate((SimpleNamespace(mild=mild),), (), time, spent))

    options = [option(0, 1, True), option(0.01, 0.5, True), option(0.3, 0.4, True)]
    options += [option(spent, time, False) for spent, time in ((0.015, 0.3), (0.1, 0.2), (0.4, 0.1), (0.9, 0.05))]
    assert [one.time for one in _in_order(options, FIRST_RISK)] == [1, 0.5, 0.3, 0.2, 0.1, 0.05]
    assert [one.time for one in _in_order(options, 0.5)] == [1, 0.5, 0.1, 0.05]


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
