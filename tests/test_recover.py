import numpy as np
import pytest
import torch
from helpers import picture, pixels, tiny_vit
from torch.testing import assert_close

import tersa
from tersa.deploy.devices import as_run
from tersa.deploy.export import export
from tersa.deploy.modules import OnnxModule
from tersa.jobs.speedup import sample
from tersa.jobs.speedup.budget import EmbeddingBudget, TopOneBudget
from tersa.jobs.speedup.recovery import distil
from tersa.jobs.speedup.recovery.narrow import Narrowing
from tersa.jobs.train import loop
from tersa.jobs.train.cluster import Cluster
from tersa.models.spec import Reduction

FLOAT32 = torch.autocast("cpu", enabled=False)


def squeeze(layer, heads=2, rank=8):
    """Confines each head's outputs to `rank` directions, around a mean that is not zero."""
    for rows in layer.weight.data.chunk(heads):
        basis = torch.linalg.qr(torch.randn(len(rows), rank)).Q
        rows.copy_(basis @ basis.T @ rows)


@pytest.mark.parametrize("outputs", [5, None])
def test_narrowing_first_drops_what_carries_nothing(outputs):
    torch.manual_seed(0)
    vit = tiny_vit("topk", (64, 50, 50), width=48, outputs=outputs)
    squeeze(vit.blocks[0].attention.key), squeeze(vit.blocks[2].attention.value, rank=16)
    squeeze(vit.blocks[1].attention.query, rank=16)  # keys vary in these directions, but no query looks
    vit.blocks[1].attention.query.bias.data.zero_()
    narrowing = Narrowing(vit, [pixels(128, seed=1)], FLOAT32)
    narrow = narrowing.applied(vit, 4)
    assert narrow.spec.architecture.head_widths == ((8, 24), (16, 24), (24, 16), (24, 24))
    assert_close(narrow(pixels()), vit(pixels()), atol=1e-3, rtol=1e-3)
    assert_close(OnnxModule(narrow.spec, export(narrow))(pixels()), narrow(pixels()), atol=1e-4, rtol=1e-4)
    assert (narrowing.applied(vit, 12)(pixels()) - vit(pixels())).abs().max() > 0.01
    assert all(weight.requires_grad and weight.grad is None for weight in vit.parameters())


def test_the_loss_is_the_budgets_distortion():
    original, new = torch.randn(2, 6, 5)
    for budget, classifier in (TopOneBudget(1), True), (EmbeddingBudget(1, 1), False):
        expected = budget.distortion(original.numpy(), new.numpy())
        assert distil.distortion(original, new, classifier).item() == pytest.approx(expected, rel=1e-4)


def test_adapters_fold_into_the_layer():
    layer, x = torch.nn.Linear(6, 4), torch.randn(3, 6)
    adapted = distil.Adapted(layer, torch.float32)
    assert_close(adapted(x), layer(x))
    adapted.up.data.normal_(), adapted.shift.data.normal_()
    change = adapted.changes()
    assert_close(adapted(x), x @ (layer.weight + change["weight"]).T + layer.bias + change["bias"])


def test_distillation_helps_on_unseen_images_and_leaves_the_teacher_alone(monkeypatch):
    monkeypatch.setattr(distil, "MOST_VIEWS", 16)
    teacher, cut = tiny_vit(outputs=None), Reduction(reducer="topk", schedule=(8, 8, 8))
    before = {name: weight.clone() for name, weight in teacher.state_dict().items()}
    drawn = sample.draw_sample([picture(seed) for seed in range(120)], teacher.spec, seed=0)
    judges = drawn.search[:20], drawn.search[:20].outputs(as_run(teacher), 20, "")
    lesson = distil.Lesson(teacher, teacher, [cut], drawn.search.pictures[20:], *judges)
    student, views = distil.distil(lesson, Cluster("cpu"), seconds=1e9, seed=0)
    original, plain, new = (
        drawn.check.outputs(as_run(vit), 20, "") for vit in (teacher, teacher.reduced(cut), student.reduced(cut))
    )
    distortion = EmbeddingBudget(1, 1).distortion
    assert views == 640 and distortion(original, new) < 0.7 * distortion(original, plain)
    assert_close(teacher.state_dict(), before, atol=0, rtol=0)


def test_a_timed_run_follows_the_clock(monkeypatch):
    """On a fake clock, where a step takes a second."""
    rates = []

    class Line(loop.Task):
        size = 40

        def batches(self, indices, epoch):
            return iter(indices)

        def forward(self, batch):
            rates.append(run.optimizer.param_groups[0]["lr"])
            return self.weight.square().sum()

        def parameter_groups(self):
            self.weight = torch.nn.Parameter(torch.ones(1))
            return [{"params": [self.weight], "lr": 0.1, "weight_decay": 0}]

    monkeypatch.setattr(loop.time, "monotonic", lambda: len(rates))
    run = loop.Loop(Line(), loop.Plan(100, 1, "fp32", 0, select=False, seconds=50), Cluster("cpu"))
    assert run.run().step == 50
    assert np.argmax(rates) == 5 and rates[-1] < 0.001


def test_spare_images_are_in_neither_part(monkeypatch):
    monkeypatch.setattr(sample, "MAX_SEARCH", 24)
    monkeypatch.setattr(sample, "MAX_CHECK", 24)
    spec = tiny_vit().spec
    drawn = sample.draw_sample([picture(seed) for seed in range(70)] * 2, spec, seed=0, with_spare=True)
    used = {one.tobytes() for one in drawn.search.pictures + drawn.check.pictures}
    spare = {spec.preprocess.fit(one).tobytes() for one in drawn.spare}
    assert (len(used), len(spare), len(used | spare)) == (48, 22, 70)


def test_recovery_buys_a_deeper_cut(checkpoint, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(distil, "MOST_VIEWS", 24)
    report = tersa.speedup(checkpoint, photos, max_drop=2, reducer="topk", recover=600, output=tmp_path / "out").report
    plain = [trial for trial in report["frontier"] if trial["weights"] == "original" and trial["budget_spent"] <= 1]
    assert report["chosen"]["weights"] == "distilled"
    assert report["chosen"]["gmacs"] < min(trial["gmacs"] for trial in plain)
    assert report["quality"]["expected_drop"]["value"] <= 2
    assert report["recovery"]["images"] + report["recovery"]["judges"] == len(report["images"]["search"])
    fast, weights = tersa.load(tmp_path / "out"), tersa.load(tmp_path / "out", runtime="torch")
    assert (
        weights.spec.fitted and (weights(pixels(16)) - fast(pixels(16))).abs().median() < 0.2 * fast(pixels(16)).std()
    )


def test_a_failed_recovery_still_ships_what_the_search_found(checkpoint, photos, monkeypatch):
    monkeypatch.setattr(distil, "LEARNING_RATE", 1e30)
    report = tersa.speedup(checkpoint, photos, max_drop=2, reducer="topk", recover=600).report
    assert report["chosen"]["weights"] == "original"
    assert any(note.startswith("Recovery stopped. The loss turned NaN") for note in report["notes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recover": 5}, "distils on your own images"),
        ({"recover": 5, "images": [picture()]}, "at least 48 different images"),
        ({"recover": -1}, "recover must be from 0"),
        ({"reducer": "sit"}, "use it with `tersa train`"),
    ],
)
def test_what_cannot_be_recovered_is_refused(options, message):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(tiny_vit(), **options)
