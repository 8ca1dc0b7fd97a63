"""The study of TrOCR's character error."""

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import randomized, write
from hypothesis import given
from hypothesis import strategies as st

import tersa
from tersa.adapt.compress.site import Compression
from tersa.adapt.language import fetch_tokenizer
from tersa.data.lines import render
from tersa.jobs.study.lines import EncodedLines
from tersa.jobs.study.trocr import TrOcr
from tersa.measure.edits import character_errors, edit_distance

LISTA = {"budget": 8, "decoder": "lista"}


def slow_distance(first, second):
    if not (first and second):
        return len(first + second)
    replaced = slow_distance(first[1:], second[1:]) + (first[0] != second[0])
    return min(replaced, slow_distance(first[1:], second) + 1, slow_distance(first, second[1:]) + 1)


@given(st.text("abc", max_size=5), st.text("abc", max_size=5))
def test_the_edit_distance_follows_its_definition(first, second):
    assert edit_distance(first, second) == slow_distance(first, second)


def test_the_error_rate_is_edits_over_characters():
    assert character_errors([" KITTEN", "a"], ["sitting", "a"]).mean() == 3 / 8


@pytest.fixture(scope="module")
def trocr(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("trocr"), {"num_attention_heads": 2, "num_hidden_layers": 2}
    eyes = hf.ViTConfig(hidden_size=12, intermediate_size=8, image_size=32, patch_size=4, **sizes)
    writer = hf.TrOCRConfig(vocab_size=256, hidden_size=16, decoder_ffn_dim=8, **sizes)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, writer)
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    (model := randomized(hf.VisionEncoderDecoderModel(config))).encoder.pooler = None  # as in the published files
    for part in model, processor, fetch_tokenizer("bytes"):
        part.save_pretrained(folder)
    for name, word in ("train", "letters"), ("val", "words"):
        write(folder / f"text/{name}.txt", " . ".join(f"{number} printed {word}" for number in range(40)))
    return folder


@pytest.mark.parametrize("options", [None, {"budget": 8}, {"budget": 8, "phi": "gaussian", "seed": 1}, LISTA])
def test_cached_keys_read_as_the_compressed_model_does(trocr, options):
    reader, lines = TrOcr(str(trocr)), ["one line", "another", "and a third"]
    model = tersa.compress_attention(reader.model, layers=["*decoder*encoder_attn"], **options or {"budget": 99})
    decoders = [randomized(site.decoder) for site in model.tersa_sites if getattr(site, "decoder", None)]
    pixels = reader.processor([render(line) for line in lines], return_tensors="pt").pixel_values
    written = torch.full((3, 1), 2)
    for _ in range(4):
        written = torch.cat([written, model(pixels, decoder_input_ids=written).logits[:, -1:].argmax(-1)], 1)
    encoded = torch.stack([reader.keys_of(line) for line in lines])
    keys = list(reader.compress(encoded, options and Compression(**options)))
    assert torch.equal(reader.write(keys, decoders, steps=4), written)
    assert torch.equal(reader.write(keys, steps=4), written) == (options != LISTA)


def test_a_study_of_reading_fits_lista_and_times_every_variant(trocr, tmp_path):
    base = f"task = 'reading'\nseeds = [0]\n[base]\nmodel = '{trocr}'\ndata = '{trocr / 'text'}'\nmax_images = 3\n"
    variants = "[variants]\nexact = {}\nroomy = { kv_budget = 99 }\nfitted = { kv_budget = 8, decoder = 'lista' }"
    exact, roomy, fitted = tersa.study(write(tmp_path / "s.toml", base + variants), tmp_path / "out", device="cpu")[
        "rows"
    ]
    assert roomy["character_error"] == exact["character_error"] and exact["images"] == 3
    assert fitted["history"][-1]["loss"] < fitted["history"][0]["loss"] and fitted["milliseconds"]["value"] > 0
    with pytest.raises(tersa.TersaError, match="there is no kv_budget"):
        tersa.study(write(tmp_path / "s.toml", base + "[variants.a]\nphi = 'latest'"), tmp_path / "out", device="cpu")


def test_the_same_model_and_text_give_the_same_runs(trocr):
    first, second = (EncodedLines(str(trocr), trocr / "text", 3).digests for _ in range(2))
    assert first == second


def test_a_pooler_that_was_not_saved_gives_no_output(tmp_path):
    config = hf.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    hf.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    assert tersa.compress_attention(tmp_path, 8)(torch.tensor([[1, 2]])).pooler_output is None
    (classifier := hf.BertForSequenceClassification(config)).bert.pooler = None
    classifier.save_pretrained(tmp_path)
    with pytest.raises(tersa.TersaError, match=r"no weights for bert\.pooler"):
        tersa.compress_attention(tmp_path, 8)


def test_a_line_is_dark_on_light_and_always_the_same():
    page = np.asarray(render("three printed words"))
    assert page[:3].mean() > 230 and page.min() < 120 and np.array_equal(page, render("three printed words"))
