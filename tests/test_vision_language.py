"""Vision-language models: a bounded cache, merged tokens in the tower, and the jobs that take them."""

import copy
import json

import pytest
import torch
import transformers as hf
from helpers import needs_cuda, picture, randomized, write, write_pictures
from test_compress import GROUPED, SEEING, WIDE
from torch.testing import assert_close

import tersa
from tersa.adapt.language import fetch_tokenizer
from tersa.adapt.towers import tower_blocks
from tersa.adapt.vision_language import on_model, question_inputs
from tersa.data.questions import LETTERS, about_pages, about_photos
from tersa.nn.merged_stream import BlockParts, Stream
from tersa.nn.reducers import REDUCERS
from tersa.nn.reducers.base import Site

MARKERS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<video>"]
TEXT = GROUPED | {"vocab_size": 270, "head_dim": 8, "hidden_size": 32}
TOWER = WIDE | {"image_size": 32, "patch_size": 4, "num_hidden_layers": 4}
OPTIONS = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def seeing(family):
    """A small random model, and its processor."""
    tokenizer = fetch_tokenizer("bytes")
    for special in {"additional_special_tokens": MARKERS}, {"pad_token": "<pad>"}:  # from 256 on
        tokenizer.add_special_tokens(special)
    fields = {"image_token_id": 256, "text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER}
    if family == "llava":
        fields |= {"vision_config": TOWER | {"model_type": "clip_vision_model"}}
        pictures = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        counting = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        processor = hf.LlavaProcessor(pictures, tokenizer, **counting)
    elif family == "qwen2_vl":
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}}
        tower = {"depth": 4, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        fields |= {"text_config": TEXT | rope, "vision_config": tower, "video_token_id": 260}
        tokenizer.image_token, tokenizer.video_token = "<image>", "<video>"
        tokenizer.image_token_id, tokenizer.video_token_id = 256, 260
        pictures = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600})
        processor = hf.Qwen2VLProcessor(pictures, tokenizer, hf.Qwen2VLVideoProcessor())
    else:
        pictures = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = hf.Idefics3Processor(pictures, tokenizer, image_seq_len=16)
    config = hf.AutoConfig.for_model(family, **copy.deepcopy(fields))
    return randomized(hf.AutoModelForImageTextToText.from_config(config)), processor


def asked(processor, pictures=1):
    return question_inputs(processor, [picture(seed, (48, 40 - 16 * seed)) for seed in range(pictures)], "Why?")


@pytest.mark.parametrize("family", SEEING)
def test_a_later_turn_may_add_a_picture(family):
    original, processor = seeing(family)
    model, shown = tersa.compress_attention(original, 16), [picture(0), picture(1)]
    first = model.generate(**question_inputs(processor, shown[:1], "Why?"), **OPTIONS)
    added, both = question_inputs(processor, shown[1:], "And?"), question_inputs(processor, shown, "")
    ids = torch.cat([first.sequences, added["input_ids"]], 1)
    chat = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    chat |= {"mm_token_type_ids": (ids == 256).int()} if "mm_token_type_ids" in added else {}
    expected = original.generate(**both | chat, **OPTIONS).logits[0]
    for pictures in both, added:
        options = pictures | chat | OPTIONS | {"cache": copy.deepcopy(first.cache)}
        if pictures is added and family == "qwen2_vl":
            with pytest.raises(tersa.TersaError, match="pass all of the chat's pictures"):
                model.generate(**options)
        else:
            assert_close(model.generate(**options).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", SEEING)
def test_the_cache_is_bounded_and_a_second_question_sees_the_picture(family):
    original, processor = seeing(family)
    model, inputs = tersa.compress_attention(original, 16), asked(processor)
    first = model.generate(**inputs, **OPTIONS)
    assert_close(first.logits[0], original.generate(**inputs, **OPTIONS).logits[0])
    assert first.cache.get_seq_length() > 24 and all(layer.keys.shape[2] < 16 for layer in first.cache.layers)

    ids = torch.cat([first.sequences, torch.tensor([[*b"And then?"]])], 1)
    whole = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    whole |= {"mm_token_type_ids": (ids == 256).int()} if "mm_token_type_ids" in inputs else {}
    second = model.generate(**whole, cache=first.cache, **OPTIONS)
    assert_close(second.logits[0], original.generate(**whole, **OPTIONS).logits[0], atol=1e-4, rtol=0)
    assert all(layer.keys.shape[2] < 16 for layer in second.cache.layers)


@pytest.mark.parametrize("family", SEEING)
@torch.no_grad()
def test_the_tower_merges_its_tokens_and_the_model_saves_and_loads(family, tmp_path):
    original, processor = seeing(family)
    expected = original(**(inputs := asked(processor, 2))).logits
    assert_close(tersa.reduce_tokens(original, keep_rate=1)(**inputs).logits, expected, atol=1e-4, rtol=0)

    model, lengths = tersa.reduce_tokens(original, keep_rate=0.5), []
    for block in tower_blocks(model):
        block.mlp.register_forward_pre_hook(lambda _, x: lengths.append(x[0].shape[1]))
    found = model(**inputs).logits
    assert lengths[-1] < lengths[0] / 3 and 0 < (found - expected).norm() < 0.7 * expected.norm()
    assert type(model) is type(original) and torch.equal(original(**inputs).logits, expected)

    (both := tersa.compress_attention(model, 16)).save_pretrained(tmp_path)
    assert_close(tersa.load(tmp_path).generate(**inputs, **OPTIONS).logits, both.generate(**inputs, **OPTIONS).logits)
    assert_close(tersa.load(tmp_path)(**inputs).logits, found, atol=1e-4, rtol=0)


@torch.no_grad()
def test_padded_patches_are_not_attended_to():
    original, _ = seeing("idefics3")
    x, real = torch.randn(1, 1, 3, 32, 32, generator=torch.manual_seed(0)), torch.arange(32).expand(1, 1, 32, 32) < 20
    expected, found = (
        model.get_image_features(x, real) for model in (original, tersa.reduce_tokens(original, "tome", 1))
    )
    assert_close(found.last_hidden_state, expected.last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reducer", ["ward", "peaks", "tome", "topk"])
def test_each_patch_gets_the_update_of_its_token(reducer):
    """Against attention over all patches, each of which is replaced by its token."""
    torch.manual_seed(0)
    layers, x = [torch.nn.Linear(8, width).double() for width in (24, 8, 8)], torch.randn(1, 12, 8).double()
    block = BlockParts(1, lambda x: layers[0](x).chunk(3, -1), *layers[1:])
    merger = REDUCERS[reducer](Site(0, 1, 8, 1))
    before = Stream(x, x).through(block, merger, 7)
    after, held = before.through(block, merger, 7), before.holders[0] >= 0
    copies = before.tokens[0, before.holders[0, held]]
    queries, keys, values = block.project(copies)
    attended = block.out((queries @ keys.T / 8**0.5).softmax(1) @ values)
    expected = before.patches[0].clone()
    expected[held] += attended + block.mlp(copies + attended)
    assert after.tokens.shape[1] == 7
    assert_close(after.patches[0], expected, atol=1e-5, rtol=0)


@needs_cuda
@pytest.mark.parametrize("family", SEEING)
def test_cuda_answers_the_same(family):
    original, processor = seeing(family)
    model, inputs = tersa.compress_attention(tersa.reduce_tokens(original.double()), 16), asked(processor)
    expected = model.generate(**on_model(inputs, model), **OPTIONS).sequences
    assert model.cuda().generate(**on_model(inputs, model), **OPTIONS).sequences.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    for part in seeing("idefics3"):
        part.save_pretrained(folder)
    write(folder / "a.png", picture())
    return folder


def test_generate_and_bench_take_a_picture(seer, cli):
    model, processor = seeing("idefics3")
    inputs = question_inputs(processor, [picture()], "Why?")
    written = model.generate(**inputs, **OPTIONS).sequences[0, inputs["input_ids"].shape[1] :]
    command = "generate", seer, "Why?", "--image", seer / "a.png", "--temperature", 0, "--max-new-tokens", 4, "--json"
    plain, small = (json.loads(cli(*command, *flags)[1]) for flags in ([], ["--kv-budget", 8, "--keep-rate", 0.5]))
    assert (
        plain["text"] == processor.decode(written, skip_special_tokens=True) and small["cache_mb"] < plain["cache_mb"]
    )
    rows = tersa.bench([seer], keep_rate=0.5, kv_budget=16, batch=2, rounds=1)["language_models"]
    assert [row["model"].partition(", ")[2] for row in rows] == ["", "budget 16", "keep rate 0.5"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda seer: tersa.generate(seer, "An <image>?", image=seer / "a.png"), "holds <image>"),
        (lambda seer: tersa.generate(seer, "Why?", image=seer / "config.json"), "not a readable"),
        (lambda seer: tersa.generate(seer, "Why?", keep_rate=0.5), "keep_rate does not apply"),
        (lambda seer: tersa.generate(seeing("llava")[0], "a", image=picture(), tokenizer="bytes"), "has no processor"),
        (lambda seer: tersa.reduce_tokens(seer, clca=True), "clca does not apply"),
        (lambda seer: tersa.reduce_tokens(seer, "dynamicvit"), "weights to learn"),
        (lambda seer: tersa.reduce_tokens(tersa.reduce_tokens(seer)), "reduced already"),
    ],
)
def test_mistakes_are_named(seer, call, message):
    with pytest.raises(tersa.TersaError, match=message):
        call(seer)


def test_a_study_asks_about_photos_and_pages(seer, tmp_path):
    write_pictures(tmp_path / "photos", [f"{name}/{n}.png" for name in ("cat", "dog", "hen", "owl") for n in range(2)])
    write(tmp_path / "text/val.txt", "Several longer words stand here. " * 200)
    for one in about_photos(tmp_path / "photos", 8):
        assert f"{one.answer}. {one.name[:3]}\n" in one.text and all(f"\n{letter}. " in one.text for letter in LETTERS)
    assert len({one.picture().tobytes() for one in about_pages(tmp_path / "text", 3)}) == 3
    design = f"""task = "questions"\nseeds = [0]\nbase = {{ model = '{seer}', max_images = 2 }}
        grid = {{ data = ["photos", "text"] }}\n[variants]\noriginal = {{}}\nmerged = {{ keep_rate = 0.5 }}
        small = {{ image_size = 32, tiles = false }}\nrandom = {{ kv_budget = 16, phi = "gaussian" }}"""
    report = tersa.study(write(tmp_path / "study.toml", design), tmp_path / "out", device="cpu")
    assert [(row["images"], row["milliseconds"]["value"] > 0) for row in report["rows"]] == [(2, True)] * 8
