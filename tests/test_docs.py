"""The manual's examples, run as they are written. Tiny models and data stand in, in folders of the same names."""

import inspect
import re
import shlex
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers as hf
import typer
from helpers import (
    PAGES,
    blocks,
    picture,
    pixels,
    randomized,
    write,
    write_colours,
    write_mnist,
    write_shapes,
)
from torch.testing import assert_close

import tersa
from tersa.adapt.language import fetch_tokenizer
from tersa.cli.commands import app
from tersa.jobs.study.design import read_design
from tersa.models.attentions import ATTENTIONS
from tersa.nn.reducers import REDUCERS

# The later of two flags wins, so these shorten a command and leave the rest of it as written.
SHORTER = {
    r"^(speedup|train|explain|export)": "--force",
    r"^speedup (google|my-vit)": "--reducer topk --max-drop 50",
    r"^speedup cells": "--check",
    r"^verify": "--max-drop 90",
    r"^train": "--epochs 1 --precision fp32",
    r"^train (uniform|timm)": "--image-size 64",
    r"^train pixel": "--image-size 16",
    r"^train distilbert": "--max-tokens 2k",
    r"^eval .*--facts": "--max-tokens 1k",
    r"^bench": "--rounds 1",
    r"^bench .*--context": "--context 8",
    r"^bench .*--lengths": "--lengths 16",
    r"^generate": "--max-new-tokens 4",
}


def commands(text):
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^tersa ([^>\n]+)", text)]


def shortened(line):
    line = line.replace("_41m", "_tiny")
    return shlex.split(" ".join([line, *(flags for pattern, flags in SHORTER.items() if re.search(pattern, line))]))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("manual")
    sizes = {"hidden_size": 32, "num_attention_heads": 2}
    for name, model, side in (
        (
            "google/vit-base-patch16-224",
            hf.ViTForImageClassification(hf.ViTConfig(**sizes, intermediate_size=16, image_size=56, patch_size=4)),
            56,
        ),
        ("facebook/dinov2-small", hf.Dinov2Model(hf.Dinov2Config(**sizes, num_hidden_layers=2, image_size=56)), 56),
    ):
        randomized(model).save_pretrained(home / name)
        hf.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(home / name)
    timm.models.save_for_hf(timm.create_model("test_resnet"), home / "timm/resnet18.a1_in1k", safe_serialization=True)
    gpt = hf.GPT2Config(vocab_size=256, n_embd=16, n_head=2, n_layer=1, bos_token_id=None, eos_token_id=None)
    for part in randomized(hf.GPT2LMHeadModel(gpt)), fetch_tokenizer("bytes"):
        part.save_pretrained(home / "distilbert/distilgpt2")
    chat = shutil.copytree(home / "distilbert/distilgpt2", home / "HuggingFaceTB/SmolLM2-135M-Instruct")
    write(chat / "chat_template.jinja", "{% for message in messages %}{{ message.content }}{% endfor %}")

    for number in range(96):
        write(home / ("photos" if number < 48 else "more-photos") / f"{number}.png", picture(number))
    for name in "cat.jpg", "leaf.jpg", "smear.jpg":
        picture().save(home / name)
    write_colours(home / "data/leaves", 8, colours={"Late_blight": (170, 60, 60), "healthy": (60, 170, 60)})
    write_shapes(home / "data/cells", "voc")
    write_mnist(home / "fashion-mnist")
    for name in "train.txt", "val.txt":
        write(home / "data/text" / name, "The history of a word. " * 100)
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch, quick_costs):
    monkeypatch.chdir(home)
    monkeypatch.setattr("tersa.levers.tokens.SEARCHED_REDUCERS", ["topk"])
    monkeypatch.setattr("tersa.levers.schedules.MAX_PROBES", 2)
    monkeypatch.setattr("tersa.search.scorer.SAMPLED_DEPTHS", np.array([0.5, 1]))


def test_every_command_in_a_block_runs(cli, monkeypatch):
    """Each once, and first those that make a model. Results and studies take hours; serving has its own tests."""
    monkeypatch.setattr("tersa.text.bench.WARM_UP_TOKENS", 8)
    pages = PAGES.keys() - {"results", "tutorial", "serving", "gpus"}
    listed = [command for page in pages for command in commands("".join(blocks(page, "sh")))]
    listed.sort(key=lambda command: (command[0] != "train", command[0] != "speedup", command))
    lines = [line for line in dict.fromkeys(map(shlex.join, listed)) if not line.startswith("study")]
    assert len(lines) > 15
    for line in sorted(lines, key=lambda line: "--teacher" in line):
        code, out, err = cli(*shortened(line))
        assert code == 0 and out.strip(), f"{line}\n{err}"


def test_the_tutorial_ends_with_the_answer_that_tersa_gives(cli, capfd, home):
    [serving] = blocks("tutorial", "python")
    write(home / "reviewed.csv", "file,label\n0.png,1\n")
    for command in commands("".join(blocks("tutorial", "sh"))):
        assert cli(*shortened(shlex.join(command)))[0] == 0
    exec(serving, {})
    assert capfd.readouterr().out.strip() == next(tersa.predict("fast-vit", "cat.jpg"))["label"]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_has_the_options_that_it_is_given(page):
    text, known = PAGES[page].read_text(), typer.main.get_command(app).commands
    quoted = "\n".join(re.findall(r"`(tersa [a-z][^`]*)`", text))
    for name, *arguments in commands("\n".join([*blocks(page, "sh"), quoted])):
        options = {flag for option in known[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {argument for argument in arguments if argument.startswith("-")} <= {"--help", *options}


def python_page(label, result, **_):
    assert label == next(tersa.predict("fast-vit", "cat.jpg"))["label"]
    assert result.report["verdict"].startswith("Exact")  # on so few stand-in photos


def models_page(result, **_):
    assert (result.report["tier"], result.report["output_shape"]) == (2, [2])


def reducers_page(by_rate, by_schedule, schedule, any_size, **_):
    assert_close(any_size(pixels(size=40)), by_rate(pixels(size=40)))
    assert by_rate.spec.reduction.schedule == (196, 196, 196, 137, 137, 137, 96, 96, 96, 67, 67)
    assert list(by_schedule.spec.reduction.schedule) == schedule


def extending_page(timings, model, Pooling, **_):
    assert timings["layers"][1]["layer"] == "Pooling" and isinstance(model.blocks[0].attention, Pooling)
    reduction = tersa.load("leaves").spec.reduction
    assert (reduction.reducer, reduction.schedule) == ("longest", (4,))


def reuse_page(model, backbone, folded, layer, theirs, ours, **_):
    assert theirs(pixels(size=224)).shape == ours(pixels(size=224)).shape == (2, 1000)
    assert type(theirs.blocks[0].attn) is type(ours.blocks[0].attention) is tersa.nn.ReuseAttention
    assert_close(folded(pixels(size=64)), model(pixels(size=64)), atol=1e-4, rtol=1e-4)
    assert backbone.feature_info.reduction() == [16, 32, 64] and layer(torch.randn(2, 9, 64)).shape == (2, 9, 64)


def csat_page(model, cache, messages, x, y, coefficients, vit, dino, **_):
    assert vit(pixels(size=224)).shape == (2, 1000) and dino(pixels(size=168)).last_hidden_state.shape == (2, 145, 32)
    assert tersa.load("small-cache").config.tersa_compression["budget"] == 256
    assert len(messages) == 4 and cache.get_seq_length() > 80
    assert y.shape == x.shape and coefficients.shape == (2, 4, 100, 2 * 16)


def tlinformer_page(model, prompt, written, **_):
    assert written.shape == (1, 64) and torch.equal(written, model.generate(prompt, max_new_tokens=50, use_cache=False))


# test_targets.py and test_serving.py run the page on serving, and test_cuda.py that on GPUs. local-global's example
# needs Ultralytics, which is under the AGPL and so no dependency of ours.
RUN_ELSEWHERE = "tutorial", "serving", "gpus", "local-global"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in RUN_ELSEWHERE])
def test_every_python_example_does_what_its_page_says(page, monkeypatch):
    monkeypatch.setitem(REDUCERS, "longest", REDUCERS["topk"])  # to be removed afterwards
    monkeypatch.setitem(ATTENTIONS, "pooling", ATTENTIONS["mha"])
    for earlier in "fast-vit", "fast-vit.work", "leaves", "small-cache":
        shutil.rmtree(earlier, ignore_errors=True)
    exec("\n".join(blocks(page, "python")), names := {})
    globals()[f"{page}_page"](**names)


def test_the_study_file_reads(home):
    (study,) = blocks("studies", "toml")
    assert len(read_design(write(home / "study.toml", study)).arms) > 1


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", PAGES[page].read_text())
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_every_public_name_is_documented():
    page = PAGES["python"].read_text()
    names = [name for name in tersa.__all__ if name != "nn"] + [f"nn.{name}" for name in tersa.nn.__all__]
    assert [name for name in names if f"`{name}" not in page] == []


def test_each_signature_can_be_called_as_it_is_shown():
    shown = re.findall(r"`(\w+)\(([^`]+)\)`", PAGES["python"].read_text().partition("## The public names")[2])
    assert len(shown) > 12
    for name, listed in shown:
        positional, _, keywords = (re.findall(r"(?:^|, )(\w+)", part) for part in listed.partition("*"))
        signature = inspect.signature(getattr(tersa, name))
        assert list(signature.bind_partial(*positional).arguments) == positional, name
        assert set(keywords) <= signature.parameters.keys(), name
