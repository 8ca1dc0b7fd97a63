"""UniForm, blocks in timm's CNNs, and training them as classifiers."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import COLOURS, SAVED, export_once, lively, pixels, randomized, tiny_vit, training_task
from timm.utils import reparameterize_model
from torch.testing import assert_close

import tersa
from tersa.adapt.from_cnn import import_network, untrained_spec
from tersa.data.augment import PictureViews
from tersa.graph.checks import check_export
from tersa.graph.from_network import export_network
from tersa.graph.session import Session
from tersa.models.attentions import builders
from tersa.models.build import new_network
from tersa.models.networks.base import carry_over
from tersa.training import loop
from tersa.training.checkpoint import Checkpoint
from tersa.training.recipe import Options, read_recipe
from tersa.training.regularize import RandAugmented, mixed

QUICK = {"image_size": 32, "epochs": 4, "batch": 8, "precision": "fp32"}


def cnn():
    return lively(timm.create_model("test_resnet", num_classes=5))


def task_of(model, data, **options):
    return training_task(model, data, **QUICK | options)


@pytest.mark.parametrize("imports", ["tersa, timm", "timm, tersa"])
def test_importing_tersa_registers_uniform_with_timm(imports):
    script = f"import {imports}; print(*timm.list_models('uniform_?'))"
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert listed.stdout.split() == ["uniform_l", "uniform_m", "uniform_s", "uniform_t"]


@pytest.mark.parametrize(
    ("size", "widths", "heads"),
    [
        ("t", [64, 128, 192], [4, 4, 4, 4, 4]),
        ("s", [128, 144, 192], [4, 4, 4, 4, 4]),
        ("m", [128, 240, 320], [4, 3, 3, 4, 4, 4]),
        ("l", [192, 288, 384], [3, 3, 3, 4, 4, 4]),
    ],
)
def test_each_size_gives_features_at_odd_sizes(size, widths, heads):
    model = timm.create_model(f"uniform_{size}", features_only=True).eval()
    maps = model(torch.zeros(1, 3, 131, 250))
    assert [tuple(x.shape[1:]) for x in maps] == list(zip(widths, (9, 5, 3), (16, 8, 4), strict=True))
    assert model.feature_info.reduction() == [16, 32, 64]
    layers = [layer for layer in model.modules() if isinstance(layer, tersa.nn.ReuseAttention)]
    assert [len(layer.value_filters.kernels) for layer in layers] == heads


def test_mha_changes_only_the_attention_layers():
    """They start with a gain of zero, so with the other weights shared the two models agree until that is raised."""
    reuse, mha = (tersa.create_model("uniform_t", attention=name).eval() for name in ("reuse", "mha"))
    places = [name for name, layer in reuse.named_modules() if isinstance(layer, tersa.nn.ReuseAttention)]
    assert [len(mha.get_submodule(name).bias) for name in places] == [4] * 5  # a map for each head
    shared = {
        name: weight for name, weight in lively(copy.deepcopy(reuse)).state_dict().items() if ".attention." not in name
    }
    for model in reuse, mha:
        assert all(".attention." in name for name in model.load_state_dict(shared, strict=False).missing_keys)
    assert_close(mha(pixels(size=64)), expected := reuse(pixels(size=64)))
    randomized(mha.get_submodule(places[-1]))
    assert not torch.allclose(mha(pixels(size=64)), expected, rtol=0.01)


@pytest.mark.parametrize("attention", ["reuse", "mha"])
def test_folding_leaves_no_batch_norm_and_the_same_output(attention):
    """In float64, as random weights make a deep network magnify rounding."""
    model, x = lively(tersa.create_model("uniform_t", attention=attention)).double(), pixels(2, 150)[..., :121].double()
    folded = reparameterize_model(model)
    assert not any("BatchNorm" in type(layer).__name__ for layer in folded.modules())
    assert (folded(x) - model(x)).norm() < 1e-8 * model(x).norm()


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_050"])
def test_every_block_goes_in_without_changing_the_output(backbone):
    original, x = lively(timm.create_model(backbone, num_classes=4)), pixels(size=65)
    base = import_network(original)
    for name in builders("block"):
        network = new_network(base.spec.model_copy(update={"attention": name}))
        assert all(weight.startswith("attention.") for weight in carry_over(base, network))
        assert torch.equal(network(x), base(x))
        network.attention.gate.data.fill_(0.5)
        assert not torch.allclose(network(x), base(x))
    assert_close(base(x), original(x), atol=1e-3, rtol=1e-3)


def test_create_model_puts_a_block_in_a_pretrained_cnn(tmp_path):
    original = lively(timm.create_model("test_resnet"))
    timm.models._hub.save_for_hf(original, tmp_path, safe_serialization=True)
    model = tersa.create_model(str(tmp_path), pretrained=True, attention="local-global").eval()
    assert_close(model(pixels()), original(pixels()), atol=1e-4, rtol=1e-4)
    assert tersa.create_model("test_resnet", num_classes=2, attention="se")(pixels()).shape == (2, 2)


@pytest.mark.parametrize(
    "backbone", ["densenet121", "efficientnet_b0", "convnext_atto", "regnetx_002", "mobilenetv3_small_050"]
)
def test_other_cnns_make_a_pyramid_with_no_idle_weights(backbone):
    spec = untrained_spec(backbone)
    preprocess = spec.preprocess.model_copy(update={"resize": (64, 96), "crop": (64, 96)})
    detector = new_network(spec.model_copy(update={"head": "fcos", "labels": ("a",), "preprocess": preprocess})).train()
    target = {"boxes": torch.tensor([[5.0, 5, 40, 40]]), "labels": torch.tensor([0])}
    detector.loss(detector.features(torch.randn(2, 3, 64, 96)), [target] * 2).backward()
    assert detector.strides == [8, 16, 32]
    assert [name for name, weight in detector.named_parameters() if weight.grad is None] == []


def test_local_global_exports_with_padded_windows_and_pooled_keys():
    spec = untrained_spec("test_resnet")
    preprocess = spec.preprocess.model_copy(update={"resize": (340, 540), "crop": (340, 540)})
    network = lively(new_network(spec.model_copy(update={"attention": "local-global", "preprocess": preprocess})))
    check_export(network, Session(onnx := export_network(network)), torch.randn(3, 3, 340, 540).numpy())
    assert b"tersa/" not in onnx


def test_uniform_trains_from_nothing_and_leaves_as_onnx(cli, colours, tmp_path, monkeypatch):
    export_once(monkeypatch)
    (tmp_path / "recipe.toml").write_text('epochs = 1\nbatch = 8\nprecision = "fp32"\nimage_size = 130')
    out = tmp_path / "edge"
    assert cli("train", "uniform_t", colours, "--recipe", tmp_path / "recipe.toml", "--epochs=3", "-o", out)[0] == 0
    report = json.loads((out / "report.json").read_text())
    assert report["top1"]["value"] == tersa.evaluate(out, colours)["top1"] == 1
    assert (len(report["history"]), report["options"]["batch"], report["options"]["learning_rate"]) == (3, 8, 3e-3)
    assert b"BatchNormalization" not in (out / "model.onnx").read_bytes()
    assert_close(
        tersa.load(out)(pixels(3, 130)), tersa.load(out, runtime="torch")(pixels(3, 130)), atol=1e-2, rtol=1e-3
    )
    assert "gets tier 3, and the task classify." in cli("speedup", out, "--check")[1]


def test_pretrained_weights_without_batch_norm_learn_slowly_unless_they_are_frozen(colours):
    convnext = timm.create_model("test_convnext", num_classes=3)
    tasks = task_of(cnn(), colours), task_of(convnext, colours), task_of(convnext, colours, freeze=True)
    assert [task.recipe.learning_rate for task in tasks] == [1e-3, 1e-4, 1e-3]


def test_alpha_is_logged_and_learns_unless_it_is_fixed(colours):
    learned, fixed = (
        task_of(cnn(), colours, attention=name).fit(0, None)[1].history
        for name in ("local-global", "local-global-fixed")
    )
    assert learned[-1]["alpha_local"] != 0.5 != learned[-1]["alpha_global"] and learned[-1]["gate"] > 0
    assert {row[key] for row in fixed for key in ("alpha_local", "alpha_global")} == {0.5}


def test_a_gate_starts_where_it_is_told_and_needs_a_block(colours):
    assert task_of(cnn(), colours, attention="global", gate=0.5).model(0).attention.gate.unique().tolist() == [0.5]
    with pytest.raises(tersa.TersaError, match="gate does not apply"):
        task_of(cnn(), colours, gate=1)


@pytest.mark.parametrize("name", ["reuse-unshared-unfiltered", "reuse-no-map"])
def test_an_ablation_of_uniform_keeps_its_name_and_lends_no_weights_to_another(name):
    network = import_network(lively(tersa.create_model("uniform_t", attention=name, num_classes=2)))
    fresh = carry_over(network, new_network(network.spec.model_copy(update={"attention": None})))
    assert network.spec.attention == name and fresh and all(".attention." in weight for weight in fresh)
    assert any(".query." in weight for weight in fresh)


def test_a_frozen_backbone_stays_as_it_was_and_is_computed_once(colours, monkeypatch):
    stored = task_of(cnn(), colours, attention="se", freeze=True)
    network, once = stored.fit(0, None)
    start = stored.trainable.model(0)[0].state_dict()
    changed = {
        name.split(".")[1] for name, weight in network.state_dict().items() if not torch.equal(weight, start[name])
    }
    assert changed == {"fc", "gate", "block"} and stored.views == 4
    monkeypatch.setattr("tersa.training.images.MAX_FROZEN_BYTES", 0)
    each_time = task_of(cnn(), colours, attention="se", freeze=True).fit(0, None)[1]
    assert once.history == [pytest.approx(row, rel=1e-3) for row in each_time.history]


def test_a_network_resumes_bit_for_bit(colours, tmp_path, monkeypatch):
    task = task_of(cnn(), colours, attention="local", mixup=0.5, randaugment=5)
    whole, step = task.fit(0, None)[0].state_dict(), loop.Loop.step

    def stop(self, *arguments):
        if self.progress.step == 12:
            raise KeyboardInterrupt
        step(self, *arguments)

    checkpoint = Checkpoint(tmp_path, task.identity(0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "step", stop)
        task.fit(0, checkpoint)
    assert checkpoint.progress()["step"] == 10
    assert_close(task.fit(0, checkpoint)[0].state_dict(), whole, atol=0, rtol=0)


def test_the_teacher_sees_the_students_view_and_is_matched_by_name(trained, colours, tmp_path):
    for name in list(COLOURS)[1:]:
        shutil.copytree(colours / "train" / name, tmp_path / name.upper())
    task = task_of(cnn(), tmp_path, teacher=trained, image_size=48)
    data = task.examples.train
    _, targets = next(task.batches([list(range(len(data)))], 0))
    logits = tersa.load(trained)(torch.from_numpy(np.stack([tersa.load(trained).preprocess(p) for p in data.pictures])))
    assert_close(2 * targets - torch.eye(2)[data.labels], logits[:, 1:].softmax(-1), atol=0.1, rtol=0)
    alone, taught = (
        task_of(tiny_vit(), colours, teacher=teacher).fit(0, None)[1].history for teacher in (None, trained)
    )
    assert alone[0]["loss"] != taught[0]["loss"] > taught[-1]["loss"]
    with pytest.raises(tersa.TersaError, match=r"does not classify .* Train it on this data"):
        task_of(cnn(), colours, teacher=SAVED / "format-1")


@pytest.mark.parametrize("seed", range(6))
def test_a_mixed_label_is_the_share_of_each_image(seed):
    images, labels = mixed(
        torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 9, 7), torch.eye(2), np.random.default_rng(seed)
    )
    assert_close(images.mean((1, 2, 3)), labels[:, 1])
    assert 0 < labels[0, 1] <= 1


def test_randaugment_is_repeatable_and_spares_the_plain_view(colours):
    parts = sorted(colours.rglob("*.png"))[:4], tiny_vit().preprocess, "none"
    plain, changed = PictureViews(*parts), RandAugmented(*parts, 20)
    assert np.array_equal(changed.picture(0, 0), plain.picture(0, 0))
    assert np.array_equal(changed.picture(1, 3), changed.picture(1, 3))
    assert any(not np.array_equal(changed.picture(index, 3), plain.picture(index, 3)) for index in range(4))


def test_the_imagenet_recipe_is_valid():
    assert Options.checked(read_recipe(Path(__file__).parents[1] / "recipes/imagenet.toml")).epochs == 300


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("uniform_t", "--attention=local_global", "no attention named 'local_global'"),
        ("uniform_t", "--reducer=tome", "reducer does not apply to uniform_t"),
        ("uniform_t", "--freeze", "no trained weights to freeze"),
        ("uniform_t", "--batch=1", "BatchNorm needs two images"),
        ("uniform_t", "--image-size=5000", "from 16 to 4096"),
        ("uniform_t", "--head=fcos", "has no boxes"),
        ("uniform_t", "--recipe=none.toml", "none.toml is not a file"),
        ("resnet18", "--no-pretrained --attention=reuse", "UniForm's own attention"),
        ("swin_tiny_patch4_window7_224", "--no-pretrained", "neither a plain vision transformer nor a CNN"),
        ("vit_tiny_patch16_224", "--no-pretrained", "pretrained does not apply to a vision transformer"),
        (SAVED / "format-1", "--attention=se", "can be a block at a CNN's end"),
    ],
)
def test_mistakes_are_refused_before_training(cli, colours, tmp_path, model, options, message):
    code, out, error = cli("train", model, colours, *options.split(), "-o", tmp_path / "out")
    assert (code, out) == (2, "") and message in error and not any(tmp_path.iterdir())


def test_a_changed_cnn_is_refused():
    with pytest.raises(tersa.TersaError, match="not the one that timm builds"):
        import_network(lively(timm.create_model("test_resnet", act_layer="gelu")))


def test_bench_measures_a_cnn_by_name_as_it_would_be_deployed():
    (row,) = tersa.bench(["test_resnet"], rounds=1)["models"]
    assert row["runtime"] == "ONNX Runtime fp32" and row["memory_mb"] > 0
    assert row["parameters"] == sum(weight.numel() for weight in timm.create_model("test_resnet").parameters())
