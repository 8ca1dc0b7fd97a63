"""Our layers in other people's ViTs, other people's layers in our comparisons, and a reduced model that one keeps."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import picture, pixels, randomized, training_task, write
from test_import import NAFLEX_PAIR, SIZES, VISION, pooled, timm_model, transformers_model
from test_layers import CLOSE, each_head_filtered, noise, offset_bias
from torch import nn
from torch.testing import assert_close

import tersa
from tersa.adapt.from_transformers import call
from tersa.models.attentions import ATTENTIONS
from tersa.nn import CompressedSensingAttention, ReuseAttention
from tersa.nn.reducers import BUILT_IN

LAYERS = [ReuseAttention, CompressedSensingAttention]
SQUARE = tersa.Preprocess(resize=(32, 32), crop=(32, 32), interpolation="bilinear", mean=(0.5,) * 3, std=(0.5,) * 3)


class Pooling(nn.Module):
    """Adds the mean token to each."""

    def __init__(self, dim, num_heads):
        super().__init__()
        self.proj, self.own = nn.Linear(dim, dim), nn.Parameter(torch.ones(dim))
        self.register_buffer("half_of", torch.tensor(0.5), persistent=False)

    def forward(self, x):
        return self.proj(self.half_of * x.mean(1, keepdim=True) + self.own * x)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr("tersa.training.attention_transfer.STEPS", 2)
    monkeypatch.setitem(ATTENTIONS, "pooling", ATTENTIONS["mha"])  # to be removed afterwards
    tersa.register_attention("pooling", Pooling)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A folder with a pretrained ViT of timm's."""
    folder, model = tmp_path_factory.mktemp("vit"), timm_model()
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model.pretrained_cfg["input_size"] = 3, 32, 32
    timm.models.save_for_hf(model, folder, model_args=sizes, safe_serialization=True)
    return str(folder)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_runs_in_a_block_of_timm_and_through_its_hook(layer):
    by_hook, by_hand = timm_model(attn_layer=layer, proj_drop_rate=0.5), timm_model()
    for block, other in zip(by_hand.blocks, by_hook.blocks, strict=True):
        assert type(other.attn) is layer and other.attn.dropout.p == 0.5
        block.attn = layer(32, 2).eval()
    by_hand.load_state_dict(by_hook.state_dict())
    assert_close(by_hand(pixels()), by_hook(pixels()))
    by_hook.train()(pixels()).square().sum().backward()
    assert next(by_hook.blocks[0].attn.query.parameters()).grad.any()
    with pytest.raises(tersa.TersaError, match="has no qk_norm"):
        timm_model(attn_layer=layer, qk_norm=True)
    with pytest.raises(tersa.TersaError, match="causal=True"):
        by_hand(pixels(), is_causal=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_every_form_of_a_padding_mask_means_the_same(layer):
    layer, x = randomized(layer(16, 2)), noise(2, 12, 16)
    real = torch.arange(12) < torch.tensor([[7], [12]])
    of_keys, expected = real[:, None, None], layer(x, mask=real.long())[real]
    of_pairs = of_keys & real[:, None, :, None]
    for mask in of_keys, of_pairs, torch.where(of_keys, 0.0, -math.inf), torch.where(of_pairs, 0, torch.finfo().min):
        assert_close(layer(x, attn_mask=mask)[real], expected)
    for mask in torch.ones(2, 1, 12, 12).tril().bool(), noise(2, 1, 1, 12), real:
        with pytest.raises(tersa.TersaError, match="only hide padding"):
            layer(x, attn_mask=mask)


@pytest.mark.parametrize("length", [9, 300])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_nothing_in_reuse_attention(length, causal, training):
    layer, x = randomized(ReuseAttention(16, 4, causal=causal)).train(training), noise(2, length, 16)
    real = F.pad(torch.ones(2, length, dtype=torch.bool), (3, 5))
    padded = F.pad(x, (0, 0, 3, 5), value=math.nan)
    with torch.set_grad_enabled(training):
        assert_close(layer(padded, real), F.pad(layer(x), (0, 0, 3, 5)), **CLOSE)


def test_a_map_can_be_padded_too():
    layer, x = randomized(ReuseAttention(16, 4)), noise(2, 16, 5, 4)
    real = F.pad(torch.ones(2, 5, 4), (0, 2, 0, 1))
    assert_close(layer(F.pad(x, (0, 2, 0, 1), value=9), real)[..., :5, :4], layer(x), **CLOSE)
    with pytest.raises(tersa.TersaError, match=r"needs the shape \(2, 5, 4\)"):
        layer(x, real)


def test_reuse_on_a_grid_with_a_prefix_follows_its_equations():
    layer, x = randomized(ReuseAttention(16, 4, prefix=2, grid=(5, 3))), noise(2, 17, 16)

    def filtered(row, filters):
        return torch.cat([row[:, :, 0, :2], filters(row[:, :, 0, 2:].unflatten(2, (5, 3))).flatten(2)], 2)

    row = x.mT[:, :, None]
    logits = filtered(layer.query(row), layer.query_filter).mT @ layer.key(row)[:, :, 0] / 2
    logits[:, 2:, 2:] += offset_bias(layer.bias[0], 5, 3)
    values = filtered(row, lambda grid: torch.cat([*each_head_filtered(grid, layer.value_filters.kernels, False)], 1))
    expected = layer.output((values @ logits.softmax(-1).mT).relu()[:, :, None])
    assert_close(layer(x), expected[:, :, 0].mT, **CLOSE)
    with pytest.raises(tersa.TersaError, match=r"\(batch, 17, 16\)"):
        layer(x[:, 1:])


@pytest.mark.parametrize(
    ("attention", "kept", "new"),
    [
        ("reuse", {}, "attention.bias, attention.query"),
        ("csat", {"query": "query", "value": "value", "output": "out"}, "These are new: attention.decoder."),
        ("pooling", {"proj": "out"}, "These are new: attention.own."),
        ("none", {}, ""),
    ],
)
def test_a_vit_gets_another_attention_and_keeps_what_fits(vit, tmp_path, capfd, attention, kept, new):
    original, model = (tersa.create_model(vit, attention=name, pretrained=True) for name in ("mha", attention))
    assert new in capfd.readouterr().err
    before, after = original.state_dict(), model.state_dict()
    assert all(torch.equal(weight, before[name]) for name, weight in after.items() if ".attention." not in name)
    for name, old in kept.items():
        assert torch.equal(after[f"blocks.1.attention.{name}.weight"], before[f"blocks.1.attention.{old}.weight"])
    tersa.save(randomized(model), tmp_path / "saved")
    assert not torch.allclose(*model(pixels())), "its answer depends on the picture"
    for runtime in "fastest", "torch":
        assert_close(tersa.load(tmp_path / "saved", runtime=runtime)(pixels(3)), model(pixels(3)), **CLOSE)
    with pytest.raises(tersa.TersaError, match="need the ViT's own attention"):
        tersa.reduce_tokens(tmp_path / "saved")


def test_csat_exports_with_ista_and_clusters(tmp_path):
    tersa.save(tersa.reduce_tokens(timm_model(depth=1), keep_rate=1, preprocess=SQUARE), tmp_path / "vit")
    options = {"attention": "csat", "measurements": 8, "decoder": "ista", "phi": "clusters"}
    model = randomized(tersa.create_model(str(tmp_path / "vit"), pretrained=True, **options))
    tersa.save(model, tmp_path / "saved")
    assert_close(tersa.load(tmp_path / "saved")(pixels(3)), model(pixels(3)), **CLOSE)


@pytest.mark.parametrize("layer", LAYERS)
def test_timms_model_exports_with_a_layer_in_it(layer):
    model = timm_model(attn_layer=layer, depth=1)
    expected = model(pixels())
    assert_close(torch.onnx.export(model, (pixels(),), verbose=False)(pixels())[0], expected, **CLOSE)


def test_a_name_of_timm_needs_no_download():
    model = tersa.create_model("test_vit", attention="csat", measurements=8, phi="segments", num_classes=3)
    assert model(pixels(size=160)).shape == (2, 3) and model.blocks[0].attention.layout.rows == 8
    with pytest.raises(tersa.TersaError, match=r"choose one of: reuse, .*csat, pooling"):
        tersa.create_model("test_vit", attention="se")


def test_a_swapped_vit_trains_and_goes_through_the_other_jobs(vit, colours, photos, tmp_path, quick_costs):
    result = tersa.train(vit, colours, tmp_path / "trained", attention="reuse", epochs=1, precision="fp32")
    assert result.report["attention"] == "reuse" and "These are new: attention.bias" in result.report["notes"][0]
    assert tersa.load(tmp_path / "trained", runtime="torch").blocks[0].attention.output.norm.weight.any()
    picture().save(tmp_path / "one.png")
    tersa.explain(tmp_path / "trained", tmp_path / "one.png", tmp_path / "map.png")
    fast = tersa.speedup(tmp_path / "trained", photos, max_drop=50, draft=False, folder_labels=False)
    assert fast.model.spec.architecture.mixing.attention == "reuse" and not fast.model.spec.reduction.schedule
    with pytest.raises(tersa.TersaError, match="Choose one or the other"):
        tersa.train(vit, colours, attention="reuse", keep_rate=0.5)


def test_attention_transfer_brings_a_new_layer_near_the_old(vit, colours, monkeypatch):
    monkeypatch.setattr("tersa.training.attention_transfer.STEPS", 60)
    task = training_task(vit, colours, attention="reuse", precision="fp32")
    model, original, x = task.model(0), task.trainable.base, next(task.train_inputs.batches([range(8)], 0))

    def error():
        tokens = [one.eval().advance(one.start(x), stop=1).x for one in (model, original)]
        return (tokens[0] - tokens[1]).norm()

    before = error()
    task.prepare(model, 0)
    assert error() < 0.8 * before


@pytest.mark.parametrize("name", ["test_resnet", "uniform_t"])
def test_your_own_layer_goes_into_a_cnn_and_into_uniform(name):
    model = tersa.create_model(name, attention="pooling", num_classes=3).eval()
    count = sum(isinstance(part, Pooling) for part in model.modules())
    assert count == (1 if name == "test_resnet" else 5) and model(pixels(size=64)).shape == (2, 3)


def test_your_own_layer_is_in_a_study(vit, colours, tmp_path, monkeypatch):
    monkeypatch.setattr("tersa.kinds.timing.resident_mb", lambda *_: 1.0)
    text = f'seeds = [0]\n[base]\nmodel = "{vit}"\ndata = "{colours}"\nepochs = 1\nprecision = "fp32"\n'
    file = write(tmp_path / "own.toml", text + '[variants]\nown = {}\nmine = { attention = "pooling" }\n')
    own, mine = tersa.study(file, tmp_path / "study")["rows"]
    assert mine["parameters"] < own["parameters"] and mine["difference"]["low"] < mine["difference"]["high"]


def test_a_layer_needs_a_free_name_and_a_class():
    for name, layer, message in ("reuse", Pooling, "Tersa's own"), ("mine", Pooling(4, 1), "not an instance"):
        with pytest.raises(tersa.TersaError, match=message):
            tersa.register_attention(name, layer)


def test_bench_takes_any_module_beside_a_layer():
    mine = Pooling(24, 2)
    others = [mine, Pooling, "pooling", nn.MultiheadAttention(24, 2), nn.Conv2d(24, 24, 1)]
    result = tersa.bench(["mha", *others], lengths="16", rounds=1)
    rows = result["layers"]
    assert [row["layer"] for row in rows] == ["mha", "Pooling", "Pooling", "pooling", "MultiheadAttention", "Conv2d"]
    assert result["width"] == 24 and mine.training and mine.own.requires_grad
    assert rows[4]["gmacs"] == rows[0]["gmacs"] and rows[5]["gmacs"] == rows[1]["gmacs"] == 16 * 24 * 24 / 1e9
    with pytest.raises(tersa.TersaError, match="runs neither on a sequence"):
        tersa.bench(["mha", mine], width=32, lengths="16")


def interpolated(model, x):
    return model(pixel_values=x, interpolate_pos_encoding=True).logits


ANY_SIZE = {
    "DINOv2": (lambda: transformers_model("Dinov2Model", SIZES | {"image_size": 72}), pooled),
    "registers": (lambda: transformers_model("Dinov2WithRegistersModel", SIZES | {"image_size": 72}), pooled),
    "DINOv3": (lambda: transformers_model("DINOv3ViTModel", VISION), pooled),
    "ViT": (lambda: transformers_model("ViTForImageClassification", VISION), interpolated),
    "SigLIP 2": (
        lambda: transformers_model("Siglip2ForImageClassification", NAFLEX_PAIR),
        lambda model, x: call(model, model, x).logits,
    ),
    "timm": (lambda: timm_model(dynamic_img_size=True), lambda model, x: model(x)),
    "timm's DINOv3": (lambda: timm_model("vit_small_plus_patch16_dinov3_qkvb"), lambda model, x: model(x)),
    "EVA-02": (lambda: timm_model("eva02_tiny_patch14_224", dynamic_img_size=True), lambda model, x: model(x)),
}


@pytest.mark.parametrize("family", ANY_SIZE)
def test_with_all_its_tokens_a_reduced_model_is_the_original_at_any_size(family):
    build, run = ANY_SIZE[family]
    original = build()
    model = tersa.reduce_tokens(original, keep_rate=1, preprocess=SQUARE.at_size(64))
    for size in (64, 64), (88, 88), (24, 48):
        x = noise(2, 3, *size)
        assert_close(model(x), run(original, x), **CLOSE)


@pytest.mark.parametrize("reducer", sorted(BUILT_IN))
def test_another_size_keeps_the_same_share_of_tokens(reducer):
    original = timm_model(depth=4)
    model, built_for_it = (tersa.reduce_tokens(original, reducer, 0.5, image_size=side) for side in (32, 64))
    if reducer not in ("patchmerger", "sit"):  # their weights fix how many tokens they leave
        built_for_it.load_state_dict(model.state_dict())
        assert_close(model(pixels(size=64)), built_for_it(pixels(size=64)))
    model(noise(2, 3, 8, 20)).sum().backward()
    assert model.positions.grad.any()


def test_a_relative_bias_follows_the_size():
    original = transformers_model("BeitForImageClassification", VISION | {"use_relative_position_bias": True})
    model = tersa.reduce_tokens(original, keep_rate=1)
    assert_close(model(pixels(size=48)), interpolated(original, pixels(size=48)), **CLOSE)


def test_a_reduced_model_saves_and_loads(tmp_path):
    original = transformers_model("Dinov2Model", SIZES | {"image_size": 72, "num_hidden_layers": 4})
    model = tersa.reduce_tokens(original, "tome", 0.5, preprocess=SQUARE)
    tersa.save(model, tmp_path / "kept")
    assert_close(tersa.load(tmp_path / "kept")(pixels()), model(pixels()), **CLOSE)
    assert_close(tersa.load(tmp_path / "kept", runtime="torch")(pixels(size=56)), model(pixels(size=56)))
    assert len(next(tersa.predict(tmp_path / "kept", [picture()]))["embedding"]) == 32
    torch.save(model, tmp_path / "whole.pt")
    assert_close(torch.load(tmp_path / "whole.pt", weights_only=False)(pixels()), model(pixels()))
    with pytest.raises(tersa.TersaError, match="force"):
        tersa.save(model, tmp_path / "kept")
    with pytest.raises(tersa.TersaError, match="save_pretrained"):
        tersa.save(original, tmp_path / "other")
