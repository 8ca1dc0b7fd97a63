import csv
import io
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import picture, tiny_vit, write, write_pictures
from PIL import Image

import tersa
from tersa.adapt import hub


def test_speedup_prints_one_json_document(cli, checkpoint, tmp_path, quick_costs):
    code, out, err = cli("speedup", checkpoint, "-o", tmp_path / "out", "--reducer", "topk", "--batch", 8, "--json")
    assert code == 0
    assert (report := json.loads(out)) == json.loads((tmp_path / "out.work/report.json").read_text())
    assert "Running the original" in err and report["verdict"].startswith("Exact")
    assert report["quality"]["expected_drop"] is report["budget_met"] is None
    assert "Expected drop" not in (tmp_path / "out/report.html").read_text()
    assert (report["chosen"]["precision"], report["chosen"]["schedule"]) == ("fp32", [])


def test_speedup_again_from_a_saved_folder(cli, saved, photos, tmp_path, quick_costs):
    mine = shutil.copytree(photos, shutil.copytree(saved, tmp_path / "out") / "mine")
    code, out, err = cli("speedup", saved, mine, "-o", tmp_path / "out", "--force", "--reducer", "topk")
    assert code == 0 and len(list(mine.rglob("*.png"))) == 220
    assert "Labels: 220 of 220 images got one, from class folders" in err
    assert out.startswith(("Certified", "Exact")) and "Last-block shortcut" in out


def test_predict_matches_the_original_and_keeps_text_as_text(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(write_pictures(tmp_path, names := ["=cmd.png", 'é, "猫".png']))
    (tmp_path / "broken.jpg").write_text("no")
    code, out, err = cli("predict", checkpoint, ".", "--top", 4, "--batch", 2)
    rows = list(csv.DictReader(io.StringIO(out)))
    assert code == 0 and out.startswith("file,label,score,label_2")
    assert [row["file"] for row in rows] == ["'=cmd.png", names[1]]
    assert {"'=1+1", "chien, café"} < set(rows[0].values())
    assert "broken.jpg" in err and "Skipped 1 of 3" in err
    inputs = transformers.AutoImageProcessor.from_pretrained(checkpoint)(Image.open(names[1]), return_tensors="pt")
    scores = transformers.AutoModelForImageClassification.from_pretrained(checkpoint)(**inputs).logits.softmax(-1)
    assert float(rows[1]["score"]) == pytest.approx(scores.max().item(), abs=0.02)


@pytest.mark.parametrize("command", ["predict", "eval", "generate"])
def test_the_trainers_folder_is_answered_with_its_last_checkpoint(cli, command, checkpoint, photos, tmp_path):
    for step in 500, 1000:
        shutil.copytree(checkpoint, tmp_path / f"checkpoint-{step}")
    code, _, err = cli(command, tmp_path, photos)
    assert code == 2 and f"the last is {tmp_path / 'checkpoint-1000'}." in err


@pytest.mark.parametrize("error", [RuntimeError("can't start new thread"), Exception("std::bad_alloc"), MemoryError()])
def test_every_librarys_lack_of_memory_is_one_message(cli, error, monkeypatch):
    monkeypatch.setattr(tersa, "evaluate", Mock(side_effect=error))
    code, _, err = cli("eval", "model", "data")
    assert code == 2 and err.startswith("Error: Out of memory.")


def test_a_silent_hub_is_asked_once_and_the_cache_is_used(checkpoint, photos, tmp_path, monkeypatch):
    shutil.copytree(checkpoint, tmp_path / "models--some--vit/snapshots" / ("0" * 40))
    write(tmp_path / "models--some--vit/refs/main", "0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("tersa.adapt.hub.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("socket.getaddrinfo", lookup := Mock(side_effect=OSError("no network")))
    assert list(tersa.predict("some/vit", photos / "0")) == list(tersa.predict(checkpoint, photos / "0"))
    assert lookup.call_count <= 1
    write(tmp_path / "models--some--vit/refs/main", "1" * 40)
    write(tmp_path / "models--some--vit/refs/v2", "0" * 40)
    assert list(tersa.predict("hf-hub:some/vit@v2", photos / "0")) == list(tersa.predict(checkpoint, photos / "0"))


def test_transformers_is_never_let_fetch_kernels(checkpoint, tmp_path, monkeypatch):
    def built(model, *arguments):
        allowed.append(os.environ["USE_HUB_KERNELS"])
        build(model, *arguments)

    allowed, build = [], transformers.PreTrainedModel.__init__
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=16, n_head=2, n_layer=1, bos_token_id=None, eos_token_id=None
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(transformers.PreTrainedModel, "__init__", built)
    for weights in None, checkpoint / "model.safetensors":
        next(tersa.predict(checkpoint, picture(), weights=weights))
    assert not tersa.load(tmp_path).use_kernels
    assert len(allowed) > 3 and set(allowed) == {"NO"} and os.environ["USE_HUB_KERNELS"] == "YES"


def test_the_hub_is_never_asked_to_convert_a_pickle(checkpoint, monkeypatch):
    def only_a_pickle(_, name, **__):
        return None if "safetensors" in name else str(checkpoint / name)

    monkeypatch.setattr("tersa.adapt.hub.offline", lambda _: False)
    monkeypatch.setattr("transformers.modeling_utils.cached_file", only_a_pickle)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", convert := Mock(return_value=(None, "", False)))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    options = {"config": transformers.AutoConfig.from_pretrained(checkpoint), "use_safetensors": True}
    monkeypatch.setattr("transformers.modeling_utils.maybe_load_adapters", lambda name, *_, **__: (None, name, {}))
    for load, requests in (hub.from_pretrained, 0), (lambda kind, *a, **k: kind.from_pretrained(*a, **k), 1):
        with pytest.raises(OSError, match="safetensors"):
            load(transformers.ViTModel, "some/vit", **options)
        assert convert.call_count == requests


def test_predict_as_json(cli, saved, photos):
    assert json.loads(cli("predict", saved, photos / "0", "--json")[1]) == list(tersa.predict(saved, photos / "0"))


def test_eval_takes_the_test_split_then_validation_then_all(cli, checkpoint, photos, tmp_path):
    assert tersa.evaluate(checkpoint, photos)["top1"] == pytest.approx(0.9, abs=0.02)
    for folder, label, split in ("train", "0", "all"), ("val", "1", "validation"), ("test", "2", "test"):
        shutil.copytree(photos / label, tmp_path / folder / label)
        result = json.loads(cli("eval", checkpoint, tmp_path, "--json")[1])
        assert (result["split"], result["images"]) == (split, len(list((photos / label).iterdir())))
    assert "On the test split" in cli("eval", checkpoint, tmp_path)[1]


def test_bench(cli, checkpoint, saved):
    original, fast = json.loads(cli("bench", checkpoint, saved, "--rounds", 3, "--json")[1])["models"]
    assert original["speedup"]["value"] == 1
    assert fast["gmacs"] < original["gmacs"] and fast["parameters"] == original["parameters"]
    assert 0 < fast["memory_mb"] < original["memory_mb"]


def test_bench_prints_a_table(cli, saved, quick_costs):
    assert "ONNX Runtime int8" in cli("bench", saved, "--rounds", 1)[1]


def test_list(cli):
    assert list(json.loads(cli("list", "--json")[1])["reducers"]) == [
        *("peaks", "ward", "tome", "evit", "topk", "ats", "dpcknn", "dynamicvit", "patchmerger", "sit")
    ]
    assert "SigLIP" in cli("list")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("speedup {model} missing -o out", "missing does not exist"),
        ("speedup {model} empty -o out", "holds no images"),
        ("speedup {model} broken -o out", "a.jpg is not a readable"),
        ("speedup ./no/such/model -o out", "Could not find the model"),
        ("speedup cnn -o out", "Could not load cnn"),
        ("speedup {model}", "Name the folder to save"),
        ("speedup empty -o out", "has no config.json"),
        ("speedup {model} -o {saved}", "already exists"),
        ("speedup {model} -o broken --force", "not a Tersa folder"),
        ("speedup {model} -o broken/a.jpg/out", "Cannot create"),
        ("speedup {model} -o out --max-drop -1", "max-drop must be"),
        ("speedup {model} -o out --max-drop nan", "max-drop must be"),
        ("speedup {model} -o out --batch 0", "batch must be"),
        ("speedup {model} -o out --reducer best", "no reducer named"),
        ("speedup {model} -o out --device cuda:99", "no cuda:99"),
        ("predict {saved} broken/a.jpg --json", "a.jpg is not a readable"),
        ("predict {saved} {photos} --device tpu", "not supported"),
        ("eval {saved} flat", "has no labels"),
    ],
)
def test_a_mistake_gets_one_message(cli, checkpoint, saved, photos, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(write_pictures(tmp_path, ["flat/a.png", "broken/a.jpg"]))
    (tmp_path / "broken/a.jpg").write_text("no")
    (tmp_path / "empty").mkdir()
    transformers.ResNetConfig().save_pretrained("cnn")
    code, out, err = cli(*(word.format(model=checkpoint, saved=saved, photos=photos) for word in command.split()))
    assert (code, out) == (2, "")
    assert err.count("Error: ") == 1 and message in err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_full_disk_is_found_before_the_search(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    code, _, err = cli("speedup", checkpoint, "-o", tmp_path / "out")
    assert code == 2 and "Not enough disk space" in err and "Running the original" not in err


def test_an_embedding_model_needs_labels_to_be_scored(many_photos):
    with pytest.raises(tersa.TersaError, match="has no labels"):
        tersa.evaluate(tiny_vit(outputs=None), many_photos)


@pytest.mark.parametrize("command", ["--help", "speedup --help", "predict {saved} {photos}"])
def test_help_and_predict_do_not_import_torch(saved, photos, command):
    arguments = [word.format(saved=saved, photos=photos) for word in command.split()]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tersa", *arguments], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and torch.__name__ not in imported
