"""The commands on text, and on images as sequences of pixels."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import SAVED, randomized
from torch.testing import assert_close

import tersa
from tersa.adapt.compress.model import compression_of
from tersa.adapt.language import fetch_tokenizer
from tersa.data.recall import NAMES, VALUES, VOCABULARY, planted_pairs
from tersa.jobs.study.recall import Recall
from tersa.training import loop

WORDS = ["alpha", "bravo", "charlie", "delta", "echo"]
SMALL = {"width": 24, "context": 32, "batch": 16, "precision": "fp32", "device": "cpu"}
TLINFORMER = SMALL | {"window": 8, "summary": 4}


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("texts"), np.random.default_rng(0)
    for name, count in ("train.txt", 800), ("val.txt", 100):
        (folder / name).write_text(" ".join(random.choice(WORDS, count)))
    return folder


@pytest.fixture(scope="module")
def writer(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("writer") / "model"
    tersa.train("tlinformer_tiny", texts, output=folder, epochs=8, learning_rate=2e-2, **TLINFORMER)
    return folder


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    """A pretrained model's folder, with random weights."""
    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 64, "bos_token_id": None, "eos_token_id": None}
    folder = tmp_path_factory.mktemp("gpt")
    randomized(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, **sizes))).save_pretrained(folder)
    fetch_tokenizer("bytes").save_pretrained(folder)
    return folder


def test_it_learns_and_reports_the_model_that_it_saved(cli, writer, texts):
    report, scored = (
        json.loads((writer / "report.json").read_text()),
        json.loads(cli("eval", writer, texts, "--json")[1]),
    )
    assert scored["perplexity"] == pytest.approx(report["perplexity"]) and scored["split"] == "validation"
    assert scored["perplexity_interval"][0] < scored["perplexity"] < 3  # the letters' frequencies alone give 11
    assert str(texts.parent) not in "".join(path.read_text() for path in writer.glob("*.[jh]*"))


def test_generate_is_the_librarys_and_prints_the_prompt(cli, writer, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(writer)
    expected = bytes(model.generate(torch.tensor([list(b"charl")]), max_new_tokens=20)[0].tolist()).decode()
    assert cli("generate", writer, "charl", "--temperature", 0, "--max-new-tokens", 20)[:2] == (0, expected + "\n")
    (tmp_path / "prompt.txt").write_text("charl")
    assert (
        tersa.generate(writer, file=tmp_path / "prompt.txt", temperature=0, max_new_tokens=20)["text"] == expected[5:]
    )
    first, same, other = (tersa.generate(writer, "a", seed=seed, max_new_tokens=40)["text"] for seed in (1, 1, 2))
    assert first == same != other


def test_a_stopped_run_resumes_to_the_very_same_weights(texts, tmp_path, monkeypatch):
    options = SMALL | {"epochs": 2, "max_tokens": 1024, "attention": "csat", "measurements": 4, "dropout": 0.1}

    def rate(step, steps, real=loop.rate):
        if step == 3:
            raise KeyboardInterrupt
        return real(step, steps)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "rate", rate)
        tersa.train("transformer_tiny", texts, output=tmp_path / "out", **options)
    assert (tmp_path / "out.checkpoint/state.safetensors").exists()
    tersa.train("transformer_tiny", texts, output=tmp_path / "out", resume=True, **options)
    whole = tersa.train("transformer_tiny", texts, **options).model
    assert_close(tersa.load(tmp_path / "out").state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert len(tersa.explain(tmp_path / "out", texts / "val.txt", tmp_path / "why.png")["panels"]) == 2


def test_a_budget_is_compared_with_the_original(cli, gpt, texts):
    plain, covered, tight = (tersa.evaluate(gpt, texts, kv_budget=budget) for budget in (None, 64, 16))
    assert covered["ratio"] == pytest.approx(1) and "nothing was compressed" in covered["notes"][0]
    assert tight["original_perplexity"] == plain["perplexity"] != tight["perplexity"]
    assert tight["ratio"] == pytest.approx(tight["perplexity"] / plain["perplexity"])
    assert "ratio, second halves" in cli("eval", gpt, texts, "--kv-budget", 16)[1]
    whole, bounded = (tersa.generate(gpt, "alpha", kv_budget=budget)["cache_mb"] for budget in (None, 16))
    assert bounded < 0.6 * whole


def test_a_text_shorter_than_a_window_is_scored(gpt, tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    result = tersa.evaluate(gpt, tmp_path / "a.txt")
    assert result["tokens"] == 5 and "fewer than one window" in result["notes"][0]


@pytest.mark.parametrize("named", [{}, {"prefill": "streaming"}])
def test_a_fit_nears_the_original_and_changes_none_of_its_weights(gpt, texts, tmp_path, named):
    options = {"kv_budget": 8, "batch": 4, "epochs": 2, "learning_rate": 5e-4, "precision": "fp32", "device": "cpu"}
    report = tersa.train(gpt, texts, output=tmp_path / "fit", **options, **named).report
    original, fitted = hf.AutoModelForCausalLM.from_pretrained(gpt), tersa.load(tmp_path / "fit")
    assert all(torch.equal(fitted.state_dict()[name], weight) for name, weight in original.state_dict().items())
    ids = torch.tensor(list((texts / "val.txt").read_bytes()[:512])).view(-1, 64)
    assert compression_of(fitted).prefill == named.get("prefill", "exact")
    assert len(tersa.explain(tmp_path / "fit", texts / "val.txt", tmp_path / "why.png")["panels"]) == 2

    @torch.no_grad()
    def written(model):
        cache = model(ids[:, :48]).cache
        return torch.cat([model(ids[:, n, None], cache=cache).logits for n in range(48, 64)], 1).log_softmax(-1)

    expected, before, after = map(written, (original, tersa.compress_attention(original, 8, **named), fitted))
    assert (expected.exp() * (expected - after)).sum() < 0.97 * (expected.exp() * (expected - before)).sum()
    assert tersa.evaluate(tmp_path / "fit", texts)["perplexity"] == pytest.approx(report["perplexity"])


def test_bench_by_length(cli, writer, gpt, tmp_path):
    command = ["bench", writer, "transformer_tiny", "--context", "64,512", "--rounds", 1]
    rows = json.loads(cli(*command, "--json", "-o", tmp_path / "plot.svg")[1])["language_models"]
    assert [row["prompt_tokens"] for row in rows] == [64, 64, 512, 512] and (tmp_path / "plot.svg").exists()
    assert rows[3]["cache_mb"] - rows[1]["cache_mb"] == pytest.approx((512 - 64) * 6 * 2 * 96 * 4 / 1e6)
    assert "already exists" in cli(*command, "-o", tmp_path / "plot.svg")[2]
    assert "budget 16" in cli("bench", gpt, "--kv-budget", 16, "--rounds", 1)[1]


@pytest.mark.parametrize("attention", ["mha", "reuse", "csat", "linformer", "performer"])
def test_the_pixel_classifier_learns_with_every_attention(colours, tmp_path, attention):
    options = {"image_size": 16, "epochs": 5, "batch": 8, "augment": "none", "precision": "fp32", "device": "cpu"}
    report = tersa.train("pixel_transformer", colours, output=tmp_path / "out", attention=attention, **options).report
    assert report["history"][-1]["loss"] < report["history"][0]["loss"]
    assert tersa.evaluate(tmp_path / "out", colours)["top1"] == report["top1"]["value"]
    panels = tersa.explain(tmp_path / "out", next(colours.rglob("*.png")), tmp_path / "why.png")["panels"]
    assert any("Coefficients" in panel for panel in panels) == (attention == "csat")


STUDIES = {
    "train": """model = "transformer_tiny"\ndata = '{texts}'\nwidth = 12\ncontext = 32\nepochs = 1\nmax_tokens = 512
        [variants.a]\n[variants.b]\nattention = "performer" """,
    "recall": """model = "transformer_tiny"\nwidth = 12\ncontext = 32\nepochs = 1\nbatch = 512
        [variants.a]\n[variants.b]\nmodel = "tlinformer_tiny"\nwindow = 16\nsummary = 2""",
    "attention-error": """model = '{gpt}'\ndata = '{texts}'\nmax_tokens = 128\nkv_budget = 8
        [variants.a]\nkv_budget = 64\n[variants.b]\n[variants.c]\ndecoder = "basis-pursuit"
        [variants.d]\ndecoder = "lista" """,
}


def studied(task, folder, **names):
    base = f'task = "{task}"\nseeds = [0]\n[base]\nprecision = "fp32"\n'
    (folder / "s.toml").write_text(base + STUDIES[task].format(**names))
    return tersa.study(folder / "s.toml", folder / "out", device="cpu")["rows"]


def test_a_study_of_perplexity_gives_differences_as_shares(texts, tmp_path):
    first, second = studied("train", tmp_path, texts=texts)
    ratio = second["perplexity"]["value"] / first["perplexity"]["value"]
    assert second["difference"]["value"] == pytest.approx(ratio - 1) and ratio != 1


def short_memory(tokens, use_cache):
    """Answers a question if its key is at most 8 tokens back, and otherwise gives a token that is no value."""
    answers = torch.full_like(tokens, VALUES)
    for back in range(1, 9):
        keys = F.pad(tokens, (back, 0))[:, :-back] - VALUES - NAMES
        answers = torch.where((keys >= 0) & (keys // VALUES == tokens - VALUES), keys % VALUES, answers)
    return SimpleNamespace(logits=F.one_hot(answers))


def test_a_study_of_recall_goes_by_distance(tmp_path, monkeypatch):
    fit = Recall.fit
    monkeypatch.setattr(Recall, "fit", lambda *given, **more: (short_memory, fit(*given, **more)[1]))
    for row in studied("recall", tmp_path):
        parts = {name: part["value"] for name, part in row["parts"].items()}
        assert parts == {"1 to 4 back": 1, "5 to 8 back": 1, "9 to 16 back": 0, "17 to 32 back": 0}
        near = 1 - 24 * 23 / (32 * 31)  # the share of pairs of places that are at most 8 apart
        assert row["recall"]["value"] == pytest.approx(near, abs=0.02)
        assert row["history"][0]["loss"] == pytest.approx(np.log(VOCABULARY), rel=0.1)
    assert "17 to 32 back" in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize("seed", range(3))
def test_a_pairs_answer_is_the_token_after_its_names_first_place(seed):
    tokens, answers, distances = planted_pairs(80, [seed])
    for name in range(VALUES, VALUES + NAMES):
        key, asked = np.flatnonzero(tokens == name)
        assert (answers[asked], distances[asked], distances[key + 1]) == (tokens[key + 1], asked - key, 0)
    assert np.count_nonzero(distances) == NAMES


def test_a_study_of_error_finds_none_within_the_budget(gpt, texts, tmp_path):
    covered, tight, pursued, learned = (
        row["error"]["value"] for row in studied("attention-error", tmp_path, texts=texts, gpt=gpt)
    )
    assert covered < 1e-5 < tight == pytest.approx(pursued, rel=1e-4) and learned != tight


@pytest.mark.parametrize("kind", ["tlinformer", "csat", "compressed", "pixels"])
def test_sequence_models_of_format_4_keep_opening(kind, tmp_path):
    """Never regenerate the archive."""
    shutil.unpack_archive(SAVED / "format-4.tar.xz", tmp_path, filter="data")
    model, expected = tersa.load(tmp_path / kind), json.loads((tmp_path / kind / "expected.json").read_text())
    if kind == "pixels":
        actual = model(torch.linspace(0, 300, 3 * 16 * 16).sin().view(1, 3, 16, 16))[0]
    else:
        actual = model(model.tokenizer("alpha bravo charlie delta echo", return_tensors="pt").input_ids).logits[0, -1]
    np.testing.assert_allclose(actual[:8].detach(), expected, atol=1e-3)


def test_a_changed_folder_is_refused(writer, tmp_path):
    folder = shutil.copytree(writer, tmp_path / "copy")
    (folder / "model.safetensors").write_bytes((writer / "model.safetensors").read_bytes()[:-4] + b"1234")
    with pytest.raises(tersa.TersaError, match=r"model\.safetensors does not match"):
        tersa.load(folder)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate {writer} ''", "prompt is empty"),
        ("generate {writer}", "Give a prompt"),
        ("generate {writer} --file empty.txt", "prompt is empty"),
        ("generate {writer} --file latin.txt", "not UTF-8"),
        ("generate {writer} caf\udce9", "not UTF-8"),
        ("generate {writer} a --temperature -1", "temperature"),
        ("generate {writer} a --chat", "no chat template"),
        ("generate {writer} a --kv-budget 16", "for pretrained models"),
        ("generate {gpt} a --max-new-tokens 64", "reads 64 at most"),
        ("generate {gpt} --file {texts}/val.txt", "longer than the 64 tokens"),
        ("generate tlinformer_tiny a", "no pretrained weights"),
        ("generate {checkpoint} a", "not a causal language model"),
        ("generate bert a", "not a causal language model"),
        ("eval {gpt} empty.txt", "holds no text"),
        ("eval {gpt} {colours}", "holds no text"),
        ("eval {gpt} {texts} --kv-budget 7", "8"),
        ("eval {gpt} {texts} --context 1k", "reads 64 at most"),
        ("eval {gpt} {texts} --phi latest", "Give --kv-budget too"),
        ("eval opt {texts} --kv-budget 16", "cannot be compressed in a opt model"),
        ("eval {checkpoint} {colours} --kv-budget 16", "no language model"),
        ("predict {writer} {colours}", "language model"),
        ("speedup {writer} -o out", "language model"),
        ("explain {writer} {texts}/val.txt -o out.png", "No sparse decoder"),
        ("train tlinformer_tiny short.txt -o out", "Add text"),
        ("train tlinformer_tiny {texts} -o out --attention csat", "attention of its own"),
        ("train transformer_tiny {texts} -o out --attention linformer", "Linformer"),
        ("train transformer_tiny {texts} -o out --clca", "clca does not apply"),
        ("train transformer_tiny {texts} -o out --context 4k --batch 4096", "memory"),
        ("train {gpt} {texts} -o out --kv-budget 64", "nothing to fit"),
        ("train {checkpoint} {colours} -o out --context 8", "context does not apply"),
        ("train pixel_transformer {colours} -o out --image-size 129", "128"),
        ("bench transformer_tiny --context 4000k --batch 64", "memory"),
        ("bench transformer_tiny {checkpoint}", "not a causal language model"),
    ],
)
def test_a_mistake_gets_one_message(
    cli, writer, gpt, texts, checkpoint, colours, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty": b"", "latin": b"caf\xe9", "short": b"too short"}.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    hf.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained("bert")
    hf.OPTConfig().save_pretrained("opt")
    names = {"writer": writer, "gpt": gpt, "texts": texts, "checkpoint": checkpoint, "colours": colours}
    code, out, err = cli(*(word.strip("'").format(**names) for word in command.split()))
    assert (code, out) == (2, "")
    assert err.count("Error: ") == 1 and message in err.splitlines()[-1]
    assert not list(tmp_path.glob("out*"))
