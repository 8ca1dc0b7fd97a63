"""Checkpoints, adapters and lists of classes, as people have them."""

import argparse
import json
import re
from contextlib import nullcontext

import peft
import pytest
import safetensors.torch
import timm
import tokenizers
import torch
import torchvision
import transformers as hf
from helpers import picture, pixels, randomized
from test_import import PAIR, TEXT, transformers_model
from torch.testing import assert_close

import tersa
from tersa.adapt.class_lists import read_names, read_prompts
from tersa.adapt.importer import import_vit
from tersa.kinds import resolve


def prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def from_file(name, file, **options):
    return resolve(name, weights=file, **options).original()


SAVERS = {
    "plain.pth": lambda weights: weights,
    "parallel and compiled.bin": lambda weights: prefixed("module._orig_mod.", weights),
    "script.pt": lambda weights: {
        "model": weights,
        "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 2)}}},
        "args": argparse.Namespace(rate=0.1),
        "loss": torch.tensor(0.5),
    },
    "lightning.ckpt": lambda weights: {"state_dict": prefixed("net._orig_mod.", weights), "epoch": 3},
    "lone.safetensors": lambda weights: weights,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_sets_the_classes_and_the_channels(name, tmp_path):
    model, x = randomized(timm.create_model("test_resnet", num_classes=3, in_chans=1)), pixels(size=64)[:, :1]
    (safetensors.torch.save_file if "safe" in name else torch.save)(SAVERS[name](model.state_dict()), tmp_path / name)
    original = from_file("test_resnet", tmp_path / name, image_size=64)
    assert original.spec.preprocess.shape == (1, 64, 64) and "of test_resnet is assumed" in original.notes[-1]
    assert_close(original(x), model(x))


def test_torchvision_and_transformers_name_architectures_too(checkpoint, tmp_path):
    model = randomized(torchvision.models.shufflenet_v2_x0_5(num_classes=3))
    torch.save(model.state_dict(), file := tmp_path / "weights.pth")
    assert_close(from_file("torchvision/shufflenet_v2_x0_5", file)(pixels()), model(pixels()))
    model = randomized(hf.ViTForImageClassification(hf.AutoConfig.from_pretrained(checkpoint, num_labels=7)), seed=1)
    model.save_pretrained(tmp_path)  # which writes the names of earlier versions
    torch.save(
        prefixed("model.", safetensors.torch.load_file(tmp_path / "model.safetensors")), earlier := tmp_path / "a.pt"
    )
    torch.save(prefixed("model.", model.state_dict()), file)
    for weights in file, earlier:
        assert_close(from_file(checkpoint, weights)(pixels()), model(pixels()).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {name: x for name, x in w.items() if name != "bn1.bias"}, r"lacks bn1\.bias"),
        (lambda w: prefixed("net.", w) | {"neck.weight": torch.ones(2)}, r"has neck\.weight, which the model has not"),
        (lambda w: w | {"bn1.bias": torch.ones(2)}, r"has bn1\.bias of shape \(2,\)"),
        (lambda w: {"model": w, "model_ema": w}, "'model' and 'model_ema'. Choose one"),
        (lambda w: torch.nn.Linear(2, 2), "holds a Python object, torch.nn.modules.linear.Linear"),
        (lambda w: [1, 2], "holds no weights by name"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_cause(change, message, tmp_path):
    torch.save(change(timm.create_model("test_resnet").state_dict()), tmp_path / "w.pth")
    with pytest.raises(tersa.TersaError, match=message):
        from_file("test_resnet", tmp_path / "w.pth")


def test_one_of_several_sets_of_weights_can_be_named_and_a_pickle_needs_the_flag(cli, tmp_path):
    models = [randomized(timm.create_model("test_vit", num_classes=3, img_size=32), seed) for seed in (0, 1)]
    torch.save({"model": models[0].state_dict(), "ema": {"module": models[1].state_dict()}}, file := tmp_path / "w.pth")
    assert_close(from_file("test_vit", f"{file}:ema.module", image_size=32)(pixels()), models[1](pixels()))
    code, _, error = cli("speedup", "--check", file)
    assert code == 2 and "--weights" in error
    file.write_bytes(file.read_bytes()[:500])
    assert "damaged" in cli("speedup", "--check", "test_vit", "--weights", file)[2]


@pytest.fixture
def adapted(checkpoint, tmp_path):
    """With a head of its own, for other classes."""
    base = hf.AutoModelForImageClassification.from_pretrained(checkpoint, num_labels=3, ignore_mismatched_sizes=True)
    config = peft.LoraConfig(
        r=2, target_modules=r".*\.(q_proj|query)", modules_to_save=["classifier"], init_lora_weights=False
    )
    (model := peft.get_peft_model(base, config).eval()).save_pretrained(tmp_path)
    return model


def test_an_adapter_is_merged_from_its_folder_or_live(adapted, tmp_path):
    for given in tmp_path, adapted:
        vit = tersa.reduce_tokens(given, keep_rate=1)
        assert vit.labels == ("0", "1", "2")
        assert_close(vit(pixels()), adapted(pixels()).logits, atol=2e-5, rtol=1e-4)
    assert any("lora" in name for name in adapted.state_dict())


def test_an_adapter_with_the_names_of_transformers_4(adapted, tmp_path):
    def earlier(name):
        return re.sub(r"\.layers\.(\d+)\.attention\.q_proj", r".encoder.layer.\1.attention.attention.query", name)

    file, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    safetensors.torch.save_file(
        {earlier(name): x.clone() for name, x in safetensors.torch.load_file(file).items()}, file
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["query"]}))
    assert_close(resolve(tmp_path).original()(pixels()), adapted(pixels()).logits, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("extra", [True, False])
def test_no_weight_of_an_adapter_goes_unused_or_unset(adapted, tmp_path, extra):
    weights = safetensors.torch.load((file := tmp_path / "adapter_model.safetensors").read_bytes())
    name = min(name for name in weights if "lora_B" in name)
    weights |= {name.replace(".0.", ".9."): weights[name].clone()} if extra else {}
    safetensors.torch.save_file({key: x for key, x in weights.items() if extra or key != name}, file)
    with pytest.raises(tersa.TersaError, match=r"does not fit its base model at .*lora_B"):
        resolve(tmp_path).original()


@pytest.mark.parametrize("kind", ["CLIPModel", "SiglipModel"])
def test_zero_shot_gives_the_models_own_logits_and_reads_the_text_once(kind, tmp_path, cli):
    words = ["pad", "a", "photo", "of", "cat", "hot", "dog", "café", ".", "end"]
    text = TEXT | {
        "vocab_size": 10,
        "max_position_embeddings": 8,
        "eos_token_id": 9,
        "bos_token_id": 0,
        "pad_token_id": 0,
    }
    text |= {"projection_size": 32} if "Siglip" in kind else {}
    (model := transformers_model(kind, PAIR | {"text_config": text})).save_pretrained(tmp_path)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "pad"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="$A end", special_tokens=[("end", 9)])
    hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="pad").save_pretrained(tmp_path)
    (file := tmp_path / "classes.txt").write_bytes(
        "\ufeffcat\r\n\r\nhot_dog \r\n=bar\t{}\r\n".format("Café" if "Siglip" in kind else "café").encode()
    )
    ids = torch.tensor([[1, 2, 3, 1, 4, 8, 9, 0], [1, 2, 3, 1, 5, 6, 8, 9], [7, 9, 0, 0, 0, 0, 0, 0]])
    expected, found = model(input_ids=ids, pixel_values=pixels()).logits_per_image, resolve(tmp_path, classes=file)
    source, traced = found.source(), found.original()
    found.loaded.text_model = None
    for run in import_vit(source), source, traced:
        assert_close(run(pixels()), expected, atol=1e-4, rtol=1e-4)
        assert (run.spec.labels, run.spec.task) == (("cat", "hot_dog", "=bar"), "classify")
    picture().save(tmp_path / "a.png")
    assert "hot_dog" in cli("predict", tmp_path, tmp_path / "a.png", "--classes", file, "--top", 3)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat, dog", "one class or several"),
        (b"{0: 'a', 2: 'b'}", "numbers that have no gap"),
        (b"\n \n", "Give 1 to"),
        ("cat\ndog".encode("utf-16-le"), "not UTF-8"),
        (b"a\nb", "has 4 outputs, but --classes lists 2"),
    ],
)
def test_a_list_of_classes_that_is_unclear_is_refused(content, message, checkpoint, tmp_path):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(tersa.TersaError, match=message):
        resolve(checkpoint, classes=tmp_path / "classes.txt").source()


@pytest.mark.parametrize(
    ("classes", "message"),
    [(["cat", "dog", "cat"], "'cat' is listed 2 times"), (["1\tdog", "0\tcat"], "its name or its index")],
)
def test_prompts_that_are_unclear_are_refused(classes, message):
    with pytest.raises(tersa.TersaError, match=message):
        read_prompts(classes)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "0 cat\r\n1 hot dog\r\n2 owl\r\n"),
        (".txt", "2: owl\n0: cat\n1: hot dog"),
        (".txt", "1\tcat\n2\thot dog\n3\towl"),
        (".csv", '1,cat\n2,"hot dog"\n3,owl'),
        (".txt", "n02123045 cat\nn07697537 hot dog\nn01622779 owl"),
        (".txt", "{0: 'cat',\n 1: 'hot dog',\n 2: 'owl'}"),
        (".csv", "id;name\n0;cat\n1;hot dog\n2;owl"),
        (".csv", 'Our classes,,\n"name","id","note"\n"cat","0.0",x\n"hot dog",1,\nowl,2,\n,,'),
        (".yaml", "path: data\nnames:\n  0: cat\n  1: hot dog\n  2: owl"),
        (".json", '[{"id": 1, "name": "cat"}, {"id": 3, "name": "owl"}, {"id": 2, "name": "hot dog"}]'),
        (".json", '["cat", "hot dog", "owl"]'),
        (".json", '{"2": "owl", "0": "cat", "1": "hot dog"}'),
        (".json", '{"owl": 2, "cat": 0, "hot dog": 1}'),
        (".json", '{"0": ["n02123045", "cat"], "1": ["n07697537", "hot dog"], "2": ["n01622779", "owl"]}'),
        (".json", '{"model_type": "vit", "id2label": {"0": "cat", "1": "hot dog", "2": "owl"}}'),
    ],
)
def test_classes_are_read_as_people_keep_them(suffix, text, tmp_path):
    (file := tmp_path / f"classes{suffix}").write_bytes(text.encode())
    assert read_names(file) == ("cat", "hot dog", "owl")


@pytest.mark.parametrize(
    "names",
    [
        ("1 star", "2 stars", "3 stars"),
        ("0 stars", "1 stars", "2 stars"),
        ("crane", "crane"),
        ("0", "1"),
        ("1.5", "2.5"),
    ],
)
def test_names_that_only_look_numbered_stay_whole(names):
    assert read_names(names) == names


@pytest.mark.parametrize(
    ("name", "tensor", "harmless"),
    [
        ("criterion.weight", torch.ones(3), True),
        ("loss_fn.centres", torch.ones(3, 8), True),
        ("class_weights", torch.ones(3), True),
        ("n_averaged", torch.tensor(7), True),
        ("best_val_acc", torch.tensor(0.9), True),
        ("temperature", torch.tensor(2.0), False),
        ("mean", torch.ones(3), False),
        ("score.weight", torch.ones(3, 8), False),
    ],
)
def test_only_what_serves_training_is_left_out_of_a_checkpoint(name, tensor, harmless, checkpoint, tmp_path):
    cnn, vit = timm.create_model("test_resnet"), hf.AutoModelForImageClassification.from_pretrained(checkpoint)
    for given, model in ("test_resnet", cnn), (checkpoint, vit):
        torch.save({"state_dict": prefixed("model.", model.state_dict()) | {name: tensor}}, file := tmp_path / "a.ckpt")
        with nullcontext() if harmless else pytest.raises(tersa.TersaError, match=f"has {name}, which the model has"):
            assert f"left out: {name}." in " ".join(from_file(given, file, image_size=32).notes)
