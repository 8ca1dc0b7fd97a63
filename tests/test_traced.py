"""Models that are traced, in whole or in part."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as hf
from helpers import PREPROCESS, file_of, lively, picture, pixels, quick_draft, randomized, tiny_vit
from test_import import VISION, timm_model, transformers_model
from torch import nn
from torch.testing import assert_close

import tersa
from tersa.adapt.any_module import describe_module
from tersa.adapt.usage import Usage
from tersa.adapt.wrapped import split_around_backbone
from tersa.graph import saving
from tersa.graph.from_module import trace_module
from tersa.graph.session import Session
from tersa.measure.saliency import by_occlusion
from tersa.models.spec import Wrapper
from tersa.models.traced_spec import TracedSpec

PICTURES = [picture(seed) for seed in range(200)]


class Around(nn.Module):
    """A user's own module: `function` has the backbone, the head and the pixels."""

    def __init__(self, backbone, function, outputs=4):
        super().__init__()
        self.backbone, self.function = backbone, function
        self.head = randomized(nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, outputs)))

    def forward(self, x):
        return self.function(self.backbone, self.head, x)


class Hybrid(nn.Module):
    """Every kind of layer that the quantiser tells apart."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.grouped = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1, groups=4), nn.ReLU(), nn.Conv2d(32, 32, 1, bias=False))
        self.residual = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 1))
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32, bias=False))
        self.head = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5), nn.Linear(32, 4))

    def forward(self, x):
        x = self.grouped(self.stem(x))
        return self.head(self.mlp((x + self.residual(x)).relu().flatten(2).mT).mean(1))


def decisive(model, last, gain=3):
    """Its answer depends on the picture."""
    with torch.no_grad():
        logits = model.eval()(torch.from_numpy(np.stack([PREPROCESS(one) for one in PICTURES[:64]])))
        last.weight *= gain / logits.std(0)[:, None]
        last.bias.copy_((last.bias - logits.mean(0)) * gain / logits.std(0))
    return model


@pytest.fixture(scope="module")
def hybrid():
    return decisive(model := lively(Hybrid()), model.head[-1])


@pytest.fixture(scope="module")
def fast_hybrid(hybrid, many_photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced") / "fast"
    with pytest.MonkeyPatch.context() as patch:
        quick_draft(patch)
        patch.setattr("tersa.jobs.speedup.cascade.distil.RATE", 3e-3)
        patch.setattr("tersa.jobs.speedup.shipping.resident_mb", lambda *_: 1.0)
        draft = tiny_vit(outputs=None, depth=1, patch_size=(8, 8))
        options = {"preprocess": PREPROCESS, "classes": list("abcd"), "draft": draft}
        return folder, tersa.speedup(hybrid.train(), many_photos, max_drop=5, output=folder, **options)


def test_any_module_comes_back_certified_with_int8_and_a_draft(fast_hybrid, hybrid):
    folder, result = fast_hybrid
    report, x = result.report, torch.from_numpy(np.stack([PREPROCESS(picture(seed)) for seed in range(900, 1000)]))
    assert (report["tier"], report["budget_met"], report["chosen"]["precision"]) == (3, True, "int8")
    assert "distilled" in report["draft"]["description"] and 0 < report["draft"]["share"]["value"] < 1
    assert [lever["name"] for lever in report["unused_levers"]] == ["Last-block shortcut", "Token reduction"]
    assert "8 of its 8 layers run in int8" in (folder / "report.html").read_text()
    assert_close(outputs := tersa.load(folder)(x), result.model(x))
    assert (outputs.argmax(1) == hybrid.eval()(x).argmax(1)).float().mean() > 0.9


def test_a_traced_folder_serves_every_job_that_only_runs_it(fast_hybrid, cli, tmp_path):
    folder, rows = fast_hybrid[0], list(tersa.predict(fast_hybrid[0], PICTURES[:30], show_path=True))
    assert {row["path"] for row in rows} == {"draft", "fallback"}
    for number, row in enumerate(rows):
        (tmp_path / "data" / row["label"]).mkdir(parents=True, exist_ok=True)
        PICTURES[number].save(file := tmp_path / "data" / row["label"] / f"{number}.png")
    assert tersa.evaluate(folder, tmp_path / "data")["top1"] == 1
    explained = tersa.explain(folder, file, tmp_path / "seen.png")
    assert (explained["label"], explained["panels"][1]) == (rows[-1]["label"], "Effect of blanking a square")
    assert not (folder / "model.safetensors").exists()
    for job in ["speedup", folder], ["train", folder, tmp_path / "data"]:
        code, _, error = cli(*job, "-o", tmp_path / "out")
        assert code == 2 and "only an ONNX file" in error
    with pytest.raises(tersa.TersaError, match="only in the files of its target"):
        tersa.load(folder, runtime="torch")


def test_occlusion_finds_the_square_that_matters():
    seen = by_occlusion(lambda x: x[:, 0, 5, 10:12], np.ones((1, 3, 14, 14)), 0, True)
    assert np.argwhere(*seen.attention.values()).tolist() == [[2, 5]]


def dinov2():
    return transformers_model("Dinov2Model", VISION)


def replaced_head():
    (model := timm_model()).head = Around(None, None).head
    return model


WRAPPERS = {
    "pooled": (lambda: Around(dinov2(), lambda b, head, x: head(b(pixel_values=x).pooler_output)), "prefix"),
    "patches": (lambda: Around(timm_model(), lambda b, head, x: head(b.forward_features(x)[:, 1:].amax(1))), "tokens"),
    "sequential": (lambda: nn.Sequential(timm_model(num_classes=0), nn.Dropout(), nn.Linear(32, 3)), "prefix"),
    "replaced head": (replaced_head, "prefix"),
    "named timm_model": (
        lambda: nn.Sequential(type("Own", (nn.Module,), {"forward": lambda s, x: s.timm_model(x)})()),
        "prefix",
    ),
}


@pytest.mark.parametrize(("build", "pooling"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_backbone_is_found_with_what_the_module_reads_of_it(build, pooling):
    model, x = build(), pixels()
    if type(own := next(model.children())).__name__ == "Own":
        own.timm_model = timm_model()
    split = split_around_backbone(describe_module(model, Usage(preprocess=PREPROCESS)))
    arch = split.vit.spec.architecture
    assert (split.before, arch.pooling) == (None, pooling)
    assert_close(split.after(split.vit(x)[:, Wrapper(None, None).spread(arch)]), model.eval()(x), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, head, x: head(b(x, output_hidden_states=True).hidden_states[1][:, 0]),
        lambda b, head, x: head(b(x).pooler_output + b(x.flip(3)).pooler_output),
        lambda b, head, x: head(b(x).pooler_output) + x.mean((1, 2, 3))[:, None],
    ],
)
def test_a_module_that_needs_more_than_the_last_block_is_traced_whole(function):
    report = tersa.speedup(Around(dinov2(), function), check=True).report
    assert report["tier"] == 3 and "needs more than the last block of its Dinov2Model" in report["tier_explanation"]


def test_a_backbone_between_the_users_own_steps_gets_every_lever(many_photos, tmp_path, quick_costs, monkeypatch):
    def forward(backbone, head, x):
        return head(backbone(nn.functional.interpolate(2 * x - 0.1, 48, mode="bilinear")).last_hidden_state.mean(1))

    quick_draft(monkeypatch)
    model = decisive(model := Around(dinov2(), forward, outputs=3), model.head[-1], gain=6)
    model.head.append(nn.Sigmoid())
    with pytest.raises(tersa.TersaError, match="before its Dinov2Model gets"):
        tersa.speedup(model, check=True)
    options = {"preprocess": PREPROCESS, "reducer": "peaks"}
    report = tersa.speedup(model.train(), many_photos, max_drop=15, output=tmp_path / "fast", **options).report
    assert (report["tier"], report["task"]) == (2, "multilabel") and report["draft"]["share"]["value"] > 0
    assert any(trial["schedule"] for trial in report["frontier"])
    assert model.training and all(weight.grad is None for weight in model.parameters())
    x = torch.from_numpy(np.stack([PREPROCESS(picture(seed)) for seed in range(900, 1000)]))
    assert ((tersa.load(tmp_path / "fast")(x) >= 0.5) == (model.eval()(x) >= 0.5)).float().mean() > 0.85


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(32, 4)

    def forward(self, x):
        return self.function(self.layer(x.mean((1, 2))))


def branching(y):
    return y if y.sum() > -1e9 else -y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branching, r"`return y if y.sum\(\) > -1e9 else -y`, in line \d+ of test_traced.py"),
        (lambda y: y.lgamma(), "no operator for .*lgamma"),
        (lambda y: y.double().atan().float(), "ONNX Runtime cannot run .*Atan"),
        (lambda y: y + torch.rand_like(y), "changes from call to call"),
        (lambda y: y - y.mean(0), "with the rest of its batch"),
        (lambda y: (y, y), "gives the outputs 0, 1"),
        (lambda y: y.argmax(1), "Leave out any final argmax"),
        (lambda y: y @ y, r"does not run on pixels of shape \(2, 3, 32, 32\)"),
    ],
)
def test_a_model_that_cannot_be_served_gets_one_message_with_the_cause(function, message, capfd):
    with pytest.raises(tersa.TersaError, match=message):
        tersa.speedup(Function(function), PICTURES[:60], preprocess=PREPROCESS, progress=False)
    assert len("".join(capfd.readouterr()).splitlines()) <= 1


def in_windows(y):
    x = y.view(-1, 1, 1, 2, 2).repeat(1, 3, 2, 1, 1)
    return nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=torch.eye(2)).sum((1, 2)).flatten(1)


LOW, HIGH = torch.tensor(-0.1), torch.tensor(0.1)


@pytest.mark.parametrize(
    "function", [in_windows, lambda y: y.maximum(LOW).minimum(HIGH) + y.maximum(2 * LOW).minimum(3 * HIGH)]
)
def test_what_the_exporter_alone_gets_wrong_still_exports(function):
    model = Function(function)
    spec = TracedSpec(traced="Function", preprocess=PREPROCESS, output_shape=(4,))
    actual = Session(file_of(trace_module(model, pixels(1)), spec))(pixels().numpy())
    np.testing.assert_allclose(actual, model(pixels()).detach(), atol=1e-5)


def test_check_says_the_tier_and_the_task_and_writes_nothing(cli, checkpoint, tmp_path):
    swin = hf.SwinForImageClassification(hf.SwinConfig(embed_dim=8, depths=[1], num_heads=[1], image_size=56))
    swin.save_pretrained(tmp_path / "swin")
    for arguments, expected in (
        ([checkpoint], (1, "classification", [4])),
        ([checkpoint, "--task", "features", "--image-size", 16], (1, "features", [17, 32])),
        ([tmp_path / "swin"], (3, "classification", [2])),
        ([tmp_path / "swin", "--task", "features"], (3, "features", [196, 8])),
    ):
        report = json.loads(cli("speedup", "--check", "--json", "-o", tmp_path / "out", *arguments)[1])
        assert (report["tier"], report["task"], report["output_shape"]) == expected
    assert "gets tier 3" in cli("speedup", "--check", tmp_path / "swin")[1] and not (tmp_path / "out").exists()
    assert next(tersa.predict(tmp_path / "swin", picture()))["label"] in ("0", "1")
    macs = 196 * (48 * 8 + 12 * 8 * 8 + 2 * 49 * 8) + 8 * 2  # the patches, the block, its windows, and the head
    assert tersa.bench([swin], rounds=1)["models"][0]["gmacs"] == pytest.approx(macs / 1e9)


def test_weights_too_large_for_one_file_go_beside_it(checkpoint, tmp_path, monkeypatch, quick_costs):
    monkeypatch.setattr(saving, "LARGE_CONSTANT", 2000)
    monkeypatch.setattr(saving, "MAX_INLINE", 0)
    result = tersa.speedup(checkpoint, PICTURES[:60], max_drop=10, reducer="topk", output=(folder := tmp_path / "fast"))
    plain = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"pixel_values": pixels().numpy()})
    for outputs in result.model(pixels()), tersa.load(folder)(pixels()):
        assert_close(outputs, torch.from_numpy(plain[0]))
    (folder / "model.onnx.data").write_bytes(b"short")
    with pytest.raises(tersa.TersaError, match=r"model\.onnx\.data does not match"):
        tersa.load(folder)


def test_the_work_serves_another_task(many_photos, tmp_path, quick_costs, monkeypatch):
    model = randomized(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)))
    options = {"preprocess": PREPROCESS, "output": tmp_path / "fast", "resume": True}
    first = tersa.speedup(model, many_photos, task="regression", **options).report
    monkeypatch.setattr("tersa.jobs.speedup.reference.gives_the_same", pytest.fail)
    second = tersa.speedup(model, many_photos, task="multilabel", **options).report
    assert (
        first["images"] | {"label_source": ""} == second["images"] | {"label_source": ""}
        and "no layers" in first["unused_levers"][0]["why"]
    )
