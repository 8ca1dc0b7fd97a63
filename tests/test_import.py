"""Small random models of the real classes, against their own outputs."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from helpers import picture, pixels, randomized
from torch.testing import assert_close

import tersa
from tersa.adapt.from_timm import hub_id
from tersa.adapt.importer import describe, import_vit
from tersa.adapt.processors import own_preprocessing
from tersa.adapt.usage import Usage
from tersa.kinds import resolve
from tersa.models.rebuild import rebuilt
from tersa.training.recipe import ViTRecipe

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
VISION = SIZES | {"intermediate_size": 48}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
PAIR = {"vision_config": VISION, "text_config": TEXT}
NAFLEX_PAIR = {"vision_config": VISION | {"num_patches": 16}, "text_config": TEXT}


def logits(model, x):
    return model(pixel_values=x).logits


def pooled(model, x):
    return model(pixel_values=x).pooler_output


def first_token(model, x):
    return model(pixel_values=x).last_hidden_state[:, 0]


def features(model, x):
    return model.get_image_features(pixel_values=x).pooler_output


def naflex(x):
    return hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=20)(
        list(x), do_resize=False, do_rescale=False, do_normalize=False, return_tensors="pt"
    )


TRANSFORMERS = [
    ("ViTModel", VISION | {"qkv_bias": False}, first_token),
    ("ViTForImageClassification", VISION | {"hidden_act": "gelu_new"}, logits),
    ("DeiTModel", VISION, first_token),
    ("DeiTForImageClassification", VISION, logits),
    ("DeiTForImageClassificationWithTeacher", VISION, logits),
    ("Dinov2Model", SIZES | {"use_swiglu_ffn": True}, pooled),
    ("Dinov2ForImageClassification", SIZES, logits),
    ("Dinov2WithRegistersModel", SIZES, pooled),
    ("Dinov2WithRegistersForImageClassification", SIZES, logits),
    ("CLIPModel", PAIR, features),
    ("CLIPVisionModel", VISION, pooled),
    ("CLIPVisionModelWithProjection", VISION, lambda model, x: model(pixel_values=x).image_embeds),
    ("CLIPForImageClassification", PAIR, logits),
    ("SiglipModel", PAIR, features),
    ("SiglipVisionModel", VISION | {"image_size": 35}, pooled),
    ("SiglipForImageClassification", PAIR, logits),
    ("DINOv3ViTModel", VISION | {"num_register_tokens": 2, "use_gated_mlp": True, "hidden_act": "silu"}, pooled),
    ("BeitForImageClassification", VISION | {"use_relative_position_bias": True}, logits),
    ("BeitModel", VISION | {"use_shared_relative_position_bias": True, "use_mean_pooling": False}, pooled),
    ("ViTMAEModel", VISION | {"mask_ratio": 0.0}, first_token),
    ("IJepaModel", VISION, lambda model, x: model(pixel_values=x).last_hidden_state.mean(1)),
    ("IJepaForImageClassification", VISION, logits),
    ("Aimv2Model", PAIR, features),
    ("Aimv2VisionModel", VISION | {"is_native": True}, pooled),
    ("Siglip2VisionModel", VISION | {"num_patches": 16}, lambda model, x: model(**naflex(x)).pooler_output),
    ("Siglip2ForImageClassification", NAFLEX_PAIR, lambda model, x: model(**naflex(x)).logits),
]

TIMM = {
    "plain": {},
    "embedding": {"num_classes": 0},
    "layer scale and registers": {"init_values": 0.1, "reg_tokens": 4, "no_embed_class": True},
    "placed registers": {"reg_tokens": 2},
    "mean": {"global_pool": "avg"},
    "mean of all": {"global_pool": "avg", "fc_norm": False, "pool_include_prefix": True},
    "no class token": {"global_pool": "avg", "class_token": False, "pos_embed": "none"},
    "attention pooling": {"global_pool": "map", "class_token": False, "act_layer": "gelu_tanh"},
    "attention pooling with a register": {"global_pool": "map", "class_token": False, "reg_tokens": 1},
    "clip": {"pre_norm": True, "act_layer": "quick_gelu", "qkv_bias": False},
    "packed swiglu": {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU},
    "swiglu": {"mlp_layer": timm.layers.SwiGLU, "act_layer": torch.nn.SiLU},
    "dynamic size": {"dynamic_img_size": True},
    "qk norm": {"qk_norm": True},
    "inner norms": {"scale_attn_norm": True, "scale_mlp_norm": True},
    "distilled": {"name": "deit_tiny_distilled_patch16_224"},
    "eva-02": {"name": "eva02_tiny_patch14_224"},
    "eva-02 clip": {"name": "eva02_base_patch16_clip_224"},
    "dinov3": {"name": "vit_small_plus_patch16_dinov3_qkvb"},
    "perception encoder": {"name": "vit_pe_core_tiny_patch16_384"},
    "aimv2": {"name": "aimv2_large_patch14_224"},
    "beit": {"name": "beit_base_patch16_224"},
    "i-jepa": {"name": "vit_huge_patch14_gap_224"},
}


def transformers_model(kind, options):
    cls = getattr(hf, kind)
    return randomized(cls(cls.config_class(**options)))


def timm_model(name="vit_tiny_patch16_224", **options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 7}
    return randomized(timm.create_model(name, **sizes | options))


def assert_same(model, expected, size=32):
    assert_close(tersa.reduce_tokens(model, keep_rate=1)(pixels(size=size)), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize(
    ("kind", "options"), [case[:2] for case in TRANSFORMERS], ids=[case[0] for case in TRANSFORMERS]
)
def test_every_family_becomes_a_classifier_with_clca_at_another_size(kind, options, head):
    base = import_vit(describe(transformers_model(kind, options)))
    recipe = ViTRecipe(reducer="evit", keep_rate=0.2, clca=True, clca_head=head, image_size=64)
    vit, fresh = rebuilt(base, recipe.spec(base.spec, ("x", "y", "z")))
    assert {name.partition(".")[0] for name in fresh} == {"aggregation" if head else "head"}
    assert vit(torch.from_numpy(vit.preprocess(picture()))[None]).shape == (1, 3)


@pytest.mark.parametrize(("kind", "options", "output"), TRANSFORMERS, ids=[case[0] for case in TRANSFORMERS])
def test_transformers_live_and_from_a_folder(kind, options, output, tmp_path):
    model, size = transformers_model(kind, options), options.get("image_size", 32)
    model.save_pretrained(tmp_path)
    for source in model, tmp_path:
        assert_same(source, output(model, pixels(size=size)), size)
    assert "assumed" in resolve(tmp_path).source().notes[0]


@pytest.mark.parametrize("kind", ["Dinov2Model", "Dinov2WithRegistersModel"])
def test_dinov2_positions_are_resampled_to_the_crop(kind):
    model = transformers_model(kind, SIZES | {"image_size": 518, "patch_size": 14})
    assert_same(model, pooled(model, pixels(size=224)), 224)


@pytest.mark.parametrize("options", TIMM.values(), ids=TIMM)
def test_timm(options):
    model = timm_model(**options)
    assert_same(model, model(pixels()))


def test_timm_naflex_at_a_stated_size():
    model = randomized(timm.create_model("naflexvit_base_patch16_siglip", embed_dim=32, depth=2, num_heads=2))
    assert_close(import_vit(describe(model, Usage(image_size=48)))(pixels(size=48)), model(pixels(size=48)))


@pytest.mark.parametrize(("kind", "options"), [case[:2] for case in TRANSFORMERS if case[0] != "Aimv2Model"])
def test_every_family_gives_its_tokens_at_another_size(kind, options):
    """The import itself compares them with the original's."""
    vit = import_vit(describe(transformers_model(kind, options), Usage(image_size=48, task="features")))
    assert vit(pixels(size=48)).shape == (2, vit.spec.architecture.prefix + 36, 32)


@pytest.mark.parametrize("name", ["plain", "eva-02", "dinov3", "perception encoder"])
def test_timm_gives_its_tokens_at_another_size(name):
    model = timm_model(**TIMM[name])
    vit = import_vit(describe(model, Usage(image_size=48, task="features")))
    assert model.patch_embed.img_size == (32, 32)
    model.set_input_size(img_size=(48, 48))
    assert_close(vit(pixels(size=48)), model.forward_features(pixels(size=48)), atol=2e-5, rtol=1e-4)


def test_mae_sees_every_patch_and_says_so():
    model = transformers_model("ViTMAEModel", VISION)
    assert_same(model, first_token(transformers_model("ViTMAEModel", VISION | {"mask_ratio": 0.0}), pixels()))
    assert model.config.mask_ratio == 0.75 and "sees them all" in describe(model).notes[-1]


@pytest.mark.parametrize("channels", [1, 4, 6])
def test_other_numbers_of_channels(channels):
    x, layers = pixels(channels).flatten(0, 1).view(3, channels, 32, 32), np.asarray(picture())[..., [0] * channels]
    ours = transformers_model("ViTForImageClassification", VISION | {"num_channels": channels})
    for model, expected in (theirs := timm_model(in_chans=channels), theirs(x)), (ours, logits(ours, x)):
        assert_close((vit := tersa.reduce_tokens(model, keep_rate=1))(x), expected, atol=2e-5, rtol=1e-4)
        assert vit.preprocess(layers).shape == (channels, 32, 32)


def test_timm_folder(tmp_path):
    model = randomized(timm.create_model("test_vit", num_classes=3))
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["x", "y", "z"]}, safe_serialization=True)
    (tmp_path / "pytorch_model.bin").write_text("a pickle, which must not be opened")
    assert_same(tmp_path, model(pixels(size=160)), 160)
    assert resolve(tmp_path).source().spec.labels == ("x", "y", "z")


def test_a_timm_name_leads_to_its_hub_repository():
    assert hub_id("vit_base_patch16_224.augreg_in1k") == "timm/vit_base_patch16_224.augreg_in1k"
    assert hub_id("google/vit-base-patch16-224") is None


@pytest.mark.parametrize("head", ["linear", "none"])
def test_torchvision(head):
    model = randomized(torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=7))
    if head == "none":
        model.heads = torch.nn.Identity()
    assert_same(model, model(pixels()))


def test_torchvision_gives_its_tokens_as_features():
    model, seen = randomized(torchvision.models.VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=7)), []
    model.encoder.register_forward_hook(lambda _, __, tokens: seen.append(tokens))
    model(pixels())
    assert_close(import_vit(describe(model, Usage(task="features")))(pixels()), seen[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(640, 480), (301, 499), (20, 31), (3000, 40)])
def test_preprocessing_is_the_models_own(size):
    image = picture(size=(24, 24)).resize(size, 0)
    for model in timm_model(), transformers_model("CLIPVisionModel", VISION), transformers_model("ViTModel", VISION):
        source = describe(model)
        levels = (
            np.abs(source.spec.preprocess(image) - source.transform(image).numpy())
            * 255
            * max(source.spec.preprocess.std)
        )
        assert levels.max() < 2.1


def test_a_live_model_is_left_as_it_was():
    model = timm_model(drop_rate=0.5, init_values=0.1).train().half()
    model.blocks[0].eval()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for weight in tersa.reduce_tokens(model).parameters():
        weight.data.zero_()
    assert model.training and not model.blocks[0].training
    assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    "build",
    [
        torchvision.models.resnet18,
        lambda: hf.SwinModel(hf.SwinConfig(embed_dim=8, depths=[1], num_heads=[1])),
        lambda: timm_model(global_pool="max"),
        lambda: timm_model(block_fn=timm.models.vision_transformer.ResPostBlock),
    ],
)
def test_other_models_are_told_what_is_supported(build):
    with pytest.raises(tersa.TersaError, match="Tersa supports from transformers, ViT"):
        tersa.reduce_tokens(randomized(build()))


def test_a_changed_forward_pass_is_caught():
    model = timm_model()
    model.blocks[1].mlp.register_forward_hook(lambda _, __, output: 1.1 * output)
    with pytest.raises(tersa.TersaError, match="does not reproduce"):
        import_vit(describe(model))


def test_pickled_weights_are_not_loaded(checkpoint, tmp_path):
    shutil.copy(checkpoint / "config.json", tmp_path)
    torch.save(resolve(checkpoint).source().module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(tersa.TersaError, match="safetensors"):
        resolve(tmp_path).source()


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    transformers_model("ViTModel", VISION).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"architectures": ["ViTForImageClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tersa.TersaError, match="no weights for classifier"):
        resolve(tmp_path).source()


@pytest.mark.parametrize(
    "processor",
    [
        lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 40}, crop_size=32),  # which gives BGR
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 224}),
        lambda: hf.ConvNextImageProcessor(size={"shortest_edge": 384}),
        lambda: hf.PoolFormerImageProcessor(),
        lambda: hf.LevitImageProcessor(),
        lambda: hf.EfficientNetImageProcessor(rescale_offset=True, resample=2),
    ],
)
def test_each_processors_own_rule_is_found(processor, tmp_path):
    processor().save_pretrained(tmp_path)
    ours = own_preprocessing(hf.ResNetConfig(name_or_path=str(tmp_path)), Usage())[0]
    theirs = processor()(image := picture(size=(500, 375)), return_tensors="np").pixel_values[0]
    assert np.abs(ours(image) - theirs).max() * 255 * max(ours.std) < 2.1


def test_predict_refuses_preprocessing_that_it_cannot_reproduce(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    hf.DonutImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)  # which pads
    with pytest.raises(tersa.TersaError, match="cannot reproduce"):
        next(tersa.predict(tmp_path, picture()))
