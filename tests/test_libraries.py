"""For each way that a model comes in, Tersa's answer for a file is that of the model's own library."""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import open_clip
import peft
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers as hf
from helpers import SAVED, lively, picture, randomized, write
from PIL import Image
from torch import nn
from torchvision.datasets.folder import pil_loader

import tersa
from tersa.adapt.processors import probe_picture
from tersa.kinds import resolve

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "patch_size": 8}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A wide one, a tall one, and one with a hole."""
    folder, holed = tmp_path_factory.mktemp("files"), picture(2, (90, 90)).convert("RGBA")
    holed.putalpha(Image.fromarray(np.pad(np.zeros((40, 40), np.uint8), 25, constant_values=255)))
    return [
        write(folder / f"{n}.png", one) for n, one in enumerate([picture(0, (131, 77)), picture(1, (60, 97)), holed])
    ]


def assert_same(given, files, expected, **options):
    rows = list(tersa.predict(given, files, task="regression", **options))
    found, expected = torch.tensor([row["values"] for row in rows]), expected.detach()
    assert (found - expected).norm() < 0.03 * (expected - expected.mean(0)).norm()


def run(model, prepare, files):
    return model(torch.stack([prepare(pil_loader(file)) for file in files]))


@pytest.mark.parametrize(("size", "first"), [((32, 32), 0), ((48, 24), 1)])
def test_transformers(files, tmp_path, size, first):
    config = hf.ViTConfig(**SMALL, image_size=list(size), id2label=dict(enumerate(["ash", "elm", "oak"], first)))
    (model := randomized(hf.ViTForImageClassification(config))).save_pretrained(tmp_path)
    (processor := hf.ViTImageProcessor(size={"height": size[0], "width": size[1]})).save_pretrained(tmp_path)
    logits = model(**processor([hf.image_utils.load_image(str(file)) for file in files], return_tensors="pt")).logits
    assert_same(tmp_path, files, logits)
    assert tersa.reduce_tokens(tmp_path, keep_rate=1).labels == ("ash", "elm", "oak")


def test_a_trainers_checkpoint_has_the_processor_of_its_run(tmp_path):
    hf.ViTModel(hf.ViTConfig(**SMALL, image_size=32)).save_pretrained(tmp_path / "checkpoint-5")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.25] * 3).save_pretrained(tmp_path)
    assert resolve(tmp_path / "checkpoint-5").source().spec.preprocess.mean == (0.25,) * 3


@pytest.mark.parametrize("size", [(32, 32), (64, 32)])
def test_timm(files, tmp_path, size):
    model = randomized(timm.create_model("test_vit", img_size=size, num_classes=5))
    model.pretrained_cfg |= {"input_size": (3, *size), "crop_pct": 0.9}
    timm.models.save_for_hf(model, tmp_path, model_args={"img_size": size}, safe_serialization=True)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_same(tmp_path, files, run(model, prepare, files))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("test_resnet", {"gp": "max", "bn_eps": None}),
        ("test_resnet", {"mean": [0.7, 0.5, 0.7], "std": [0.15], "img_size": 40}),
        ("test_resnet", {"input_size": [3, 64, 32], "crop_pct": 0.7, "interpolation": "nearest"}),
        ("test_resnet", {"crop_mode": "squash", "model_kwargs": {"act_layer": "silu"}}),
        ("test_vit", {"img_size": 32, "model_kwargs": {"img_size": 32}}),
    ],
)
def test_a_checkpoint_of_timms_script(files, tmp_path, name, flags):
    args = {"model": name, "gp": None, "mean": None, "std": None, "model_kwargs": {}, "output": Path("out")} | flags
    model = lively(timm.create_model(name, num_classes=5, global_pool=args["gp"], **args["model_kwargs"]))
    saved = {"state_dict": model.state_dict(), "args": argparse.Namespace(**args), "metric": np.float64(71.5)}
    torch.save(saved, file := tmp_path / "best.pth.tar")
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(args, model=model))
    assert_same(name, files, run(model, prepare, files), weights=file)
    with pytest.raises(tersa.TersaError, match=f"trained as {name}, and not as resnet18"):
        resolve("resnet18", weights=file).original()


def test_a_checkpoints_flags_open_no_other_file(tmp_path):
    args = {"model_kwargs": {"checkpoint_path": "absent.pth", "pretrained": True}}
    torch.save({"model": timm.create_model("test_resnet").state_dict(), "args": args}, file := tmp_path / "a.pth")
    assert resolve("test_resnet", weights=file).original().spec.outputs == 1000


def fitted(model, prepare, files):
    """Its batch norms pass the images' differences on."""
    for part in model.modules():
        part.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.stack([prepare(image) for image in (probe_picture(), *map(pil_loader, files))]))
    return model.eval()


def test_torchvision_has_the_size_of_the_architecture(files, tmp_path):
    prepare = torchvision.models.EfficientNet_B1_Weights.IMAGENET1K_V1.transforms()
    model = fitted(torchvision.models.efficientnet_b1(num_classes=5, stochastic_depth_prob=0), prepare, files)
    torch.save(model.state_dict(), file := tmp_path / "a.pth")
    assert_same("torchvision/efficientnet_b1", files, run(model, prepare, files), weights=file)
    assert resolve(nn.Sequential(model, nn.Identity())).original().spec.preprocess.crop == (240, 240)


@pytest.mark.parametrize("flags", [None, {"weights": None, "val_resize_size": 80, "val_crop_size": 64}])
def test_torchvision_has_the_switches_of_the_pretrained_form_or_of_its_script(files, tmp_path, flags):
    preset = torchvision.models.GoogLeNet_Weights.DEFAULT.transforms
    prepare = preset(crop_size=64, resize_size=80) if flags else preset()
    model = torchvision.models.googlenet(num_classes=5, transform_input=not flags, init_weights=False)
    torch.save({"model": fitted(model, prepare, files).state_dict(), "args": flags}, file := tmp_path / "a.pth")
    assert_same("torchvision/googlenet", files, run(model, prepare, files), weights=file)


@pytest.mark.parametrize("mode", ["shortest", "squash"])
def test_open_clip(files, mode):
    towers = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}, {"width": 8, "heads": 1, "vocab_size": 9}
    model = randomized(open_clip.CLIP(16, towers[0], towers[1] | {"layers": 1}))
    stated = open_clip.transform.PreprocessCfg(size=32, mean=(0.2, 0.5, 0.6), resize_mode=mode)
    open_clip.set_model_preprocess_cfg(model, vars(stated))
    prepare = open_clip.transform.image_transform_v2(stated, is_train=False)
    expected = model.encode_image(torch.stack([prepare(Image.open(file)) for file in files])).detach()
    for given in model, model.visual:
        found = torch.tensor([row["embedding"] for row in tersa.predict(given, files)])
        errors = (found - expected).norm(dim=1) / (expected - expected.mean(0)).norm(dim=1)
        assert errors[:2].max() < 0.01 and errors[2] < 0.3  # at the rim of the hole, it keeps more of the colour


def earlier_name(name):
    """As transformers 4 had it."""
    for new, old in {"q_proj": "attention.query", "v_proj": "attention.value", "k_proj": "attention.key"}.items():
        name = name.replace(f"attention.{new}", f"attention.{old}")
    renames = {"attention.o_proj": "attention.output.dense", "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
    for new, old in renames.items():
        name = name.replace(new, old)
    return re.sub(r"\blayers\.", "encoder.layer.", name)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all"},
        {"bias": "lora_only", "use_dora": True},
        {"alpha_pattern": {"attention.v_proj": 64}, "rank_pattern": {"layers.1.attention.q_proj": 5}},
    ],
)
def test_peft(files, tmp_path, options, earlier):
    randomized(hf.ViTModel(hf.ViTConfig(**SMALL, image_size=32))).save_pretrained(base := tmp_path / "base")
    (processor := hf.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(base)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"], **options)
    model = peft.get_peft_model(hf.ViTForImageClassification.from_pretrained(base, num_labels=3), config).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data += 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path)
    if earlier:
        weights = safetensors.torch.load((file := tmp_path / "adapter_model.safetensors").read_bytes())
        safetensors.torch.save_file({earlier_name(name): x for name, x in weights.items()}, file)
        stated = json.loads(earlier_name((file := tmp_path / "adapter_config.json").read_text()))
        file.write_text(json.dumps(stated | {"target_modules": ["query", "value"]}))
    assert_same(tmp_path, files, model(**processor(list(map(pil_loader, files)), return_tensors="pt")).logits)


def test_mean_and_std_are_for_a_model_that_states_none(files, cli, checkpoint):
    model = randomized(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()))
    prepare = torchvision.models.AlexNet_Weights.DEFAULT.transforms(mean=(0.1, 0.2, 0.3), std=(0.5,) * 3)
    assert_same(model, files, run(model, prepare, files), mean="0.1, 0.2, 0.3", std=0.5)
    assert cli("predict", checkpoint, files[0], "--mean", "0")[1] != cli("predict", checkpoint, files[0])[1]
    for given, flag, value, message in (
        (checkpoint, "--mean", "123.7,116.3,103.5", "by 255"),
        (checkpoint, "--std", "0.5,0.5", "takes 3 channels"),
        (SAVED / "format-1", "--mean", "0.5", "as it was saved"),
    ):
        assert message in cli("predict", given, files[0], flag, value)[2]


def test_a_module_that_may_normalise_its_own_input_must_say_so(files):
    inner = randomized(timm.create_model("test_vit", img_size=32, num_classes=3))
    model = nn.Sequential(torchvision.transforms.Normalize([0.5] * 3, [0.5] * 3), inner)
    with pytest.raises(tersa.TersaError, match="or normalise them itself"):
        next(tersa.predict(model, files))
    assert_same(
        model,
        files,
        torch.tensor([row["values"] for row in tersa.predict(inner, files, task="regression")]),
        mean=0,
        std=1,
    )
