"""`prefill="exact"`, and the facts that it keeps."""

import copy
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import SAVED, needs_cuda, randomized, write
from hypothesis import given
from hypothesis import strategies as st
from test_compress import DECODERS, built, captioner, fitted, padded, tokens
from test_csat import noise
from torch.testing import assert_close

import tersa
from tersa.adapt.compress.site import Compression
from tersa.adapt.language import fetch_tokenizer
from tersa.data.facts import draw_facts, plant
from tersa.measure.perplexity import token_losses
from tersa.nn.csat import PHIS, means, scored
from tersa.nn.csat.phi import Moments, Sizes
from tersa.nn.state import held_bytes
from tersa.text.facts import fact_prompts


def memory_of(budget):
    return scored.ScoredMemory(Compression(budget=budget, prefill="exact").layout), PHIS["clusters"](
        Sizes(2, 8, budget)
    )


def slow_scores(queries, keys, layout):
    """For one head of keys, and the heads of queries that share it."""
    count, most = len(keys), [0.0] * len(keys)
    for head in queries:
        for place in range(count - scored.SCORING_QUERIES, count):
            weights = (keys[: place + 1] @ head[place] / 8**0.5).softmax(0)
            for key in range(layout.first, place - layout.recent + 1):
                most[key] = max(most[key], float(weights[key]))
    spans = [most[max(key - scored.SHARED_AFTER, 0) : key + scored.SHARED_BEFORE + 1] for key in range(count)]
    return [max(span) + sum(span) / (scored.SHARED_AFTER + scored.SHARED_BEFORE + 1) for span in spans]


def test_it_keeps_the_first_the_best_and_the_latest_keys_and_merges_the_rest():
    (memory, phi), queries, keys, values = memory_of(48), noise(1, 4, 150, 8), *noise(2, 1, 2, 150, 8, seed=1)
    memory.attend(queries, keys, values, phi)
    layout, (mean, _) = memory.layout, memory.moments.mean_and_covariance()
    for head in range(2):
        scores = slow_scores(queries[0, 2 * head : 2 * head + 2], keys[0, head], layout)
        ranked = sorted(range(layout.first, 150 - layout.recent), key=lambda key: -round(scores[key], 12))
        kept = [*range(layout.first), *sorted(ranked[: layout.best]), *range(150 - layout.recent, 150)]
        (rows, exact), (row_values, exact_values) = (x[0, head].tensor_split([layout.rows]) for x in memory.held())
        assert torch.equal(exact, keys[0, head, kept]) and torch.equal(exact_values, values[0, head, kept])
        # For the mean query, the rows give just what their keys would.
        rest = ranked[layout.best :]
        weights, merged = (
            (keys[0, head, rest] @ mean[0, head]).exp(),
            (rows @ mean[0, head] + memory.rows.bias[0, head]),
        )
        assert_close(merged.exp().sum(), weights.sum())
        assert_close(merged.exp() @ row_values, weights @ values[0, head, rest])


@pytest.mark.parametrize("place", [4, 200, 380])
def test_a_key_that_the_question_heeds_outlasts_a_long_answer(place):
    (memory, phi), queries, keys = memory_of(64), 0.1 * noise(1, 2, 600, 8), noise(1, 2, 600, 8, seed=1)
    keys[:, :, place], queries[:, :, 395] = 3, 3
    for span in [slice(400), *(slice(n, n + 1) for n in range(400, 600))]:
        memory.attend(queries[:, :, span], keys[:, :, span], keys[:, :, span], phi)
    for neighbour in range(place, place + 6):
        assert (memory.held()[0] == keys[:, :, None, neighbour]).all(3).any(2).all()


def test_distant_groups_get_a_row_each_when_merged_at_once(monkeypatch):
    monkeypatch.setattr(means, "KEYS_AT_ONCE", 50)
    centres, groups = 20 * torch.eye(8, dtype=torch.float64)[:4], torch.arange(200) % 4
    keys, moments = (centres[groups] + 0.1 * noise(200, 8))[None, None], Moments()
    keys[0, 0, :4] *= 1.05  # so each group has one of the heaviest
    moments.add(0.01 * torch.cat([torch.eye(8), -torch.eye(8)]).double()[None, None], 1)
    rows = PHIS["clusters"](Sizes(1, 8, 4)).at_once(None, keys, keys, 4, moments)
    assert sorted(rows.keys[0, 0].argmax(1).tolist()) == [0, 1, 2, 3]
    assert_close(rows.bias.exp(), torch.full((1, 1, 4), 50.0).double())


@given(st.integers(8, 70), st.lists(st.integers(1, 90), min_size=1, max_size=6), st.sampled_from([*PHIS]))
def test_the_cache_is_within_the_budget_after_any_calls(budget, lengths, name):
    memory, phi = memory_of(budget)[0], PHIS[name](Sizes(2, 8, budget))
    with torch.no_grad():
        for seed, length in enumerate(lengths):
            assert memory.attend(*noise(3, 1, 2, length, 8, seed=seed), phi)[0].isfinite().all()
            assert memory.length < budget and all(buffer.shape[2] == budget for buffer in memory.buffers)


@pytest.mark.parametrize("kind", DECODERS)
@torch.no_grad()
def test_the_prompt_gets_the_originals_answer_and_later_tokens_do_not(kind):
    model, ids = built(kind), tokens()
    output = (small := fitted(model, prefill="exact"))(ids[:, :-1])
    assert_close(output.logits, model(ids).logits[:, :-1])
    assert all(layer.keys.shape[2] == 15 for layer in output.cache.layers) and output.cache.get_seq_length() == 39
    assert not torch.allclose(small(ids[:, -1:], cache=output.cache).logits, model(ids).logits[:, -1:])


@pytest.mark.parametrize("beams", [1, 2])
def test_padded_generation_equals_each_row_alone(beams):
    model, ids, mask = fitted(built("llama"), 32, prefill="exact"), tokens(), padded()
    together = model.generate(ids, attention_mask=mask, max_new_tokens=12, num_beams=beams)
    for row in range(2):
        alone = model.generate(ids[None, row, mask[row].bool()], max_new_tokens=12, num_beams=beams)
        assert together[row, -12:].tolist() == alone[0, -12:].tolist()


@pytest.mark.parametrize("budget", [32, 64])
@torch.no_grad()
def test_perplexity_is_that_of_a_prompt_and_then_a_token_at_a_time(budget):
    model, ids = tersa.compress_attention(built("llama"), budget, prefill="exact"), tokens(1, 100)
    outputs = [model(ids[:, : max(50, budget)])]
    outputs += [model(ids[:, n, None], cache=outputs[0].cache) for n in range(max(50, budget), 99)]
    logits = torch.cat([output.logits[0] for output in outputs])
    expected = torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")
    np.testing.assert_allclose(token_losses(model, [ids[0].numpy()], 1)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", DECODERS)
def test_each_turn_is_answered_as_if_all_of_the_chat_were_its_prompt(kind):
    original, mask = built(kind), padded()
    model, ids, cache = tersa.compress_attention(original, 16), tokens(), hf.DynamicCache()
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    for question in 2, 30, 1:
        turn = model.generate(ids, attention_mask=mask, cache=cache, **options)
        assert_close(turn.logits, model.generate(ids, attention_mask=mask, **options).logits)
        assert_close(turn.logits[0], original.generate(ids, attention_mask=mask, **options).logits[0])
        assert all(layer.keys.shape[2] < 16 for layer in cache.layers)
        assert held_bytes(cache.layers[0].transcript) == 17 * 2 * cache.get_seq_length()
        ids = torch.cat([turn.sequences, tokens(2, question)], 1)
        mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)


@torch.no_grad()
def test_a_prompt_in_pieces_gives_what_a_whole_one_gives():
    model, ids, calls = tersa.compress_attention(original := built("llama"), 16), tokens(), []
    whole = model.generate(ids, max_new_tokens=9)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert model.generate(ids, max_new_tokens=9, prefill_chunk_size=13).tolist() == whole.tolist() and len(calls) == 9

    cache = model(inputs_embeds=model.get_input_embeddings()(ids[:, :20])).cache
    model(ids[:, 20:21], cache=cache)
    (cache := copy.deepcopy(cache)).batch_select_indices(torch.tensor([1]))
    output = model(ids[1:, 21:], cache=cache, output_hidden_states=True)
    assert_close(output.logits, original(ids[1:]).logits[:, 21:])
    assert {x.shape[1] for x in output.hidden_states} == {19}


def test_half_precision_stays_close():
    model, options = built("llama").bfloat16(), {"max_new_tokens": 3, "output_logits": True}
    small = tersa.compress_attention(model, 36, prefill="exact")
    actual, expected = (
        one.generate(tokens(1), return_dict_in_generate=True, **options).logits for one in (small, model)
    )
    assert (actual[1] - expected[1]).norm() < 0.3 * expected[1].norm()


@needs_cuda
def test_cuda_generates_the_same():
    model = fitted(built("llama"), prefill="exact")
    expected = model.generate(tokens(), max_new_tokens=20)
    assert model.cuda().generate(tokens().cuda(), max_new_tokens=20).tolist() == expected.tolist()


def test_each_version_of_a_compression_keeps_its_prefill(tmp_path):
    streaming = tersa.compress_attention(built("gpt2"), 16, prefill="streaming")
    streaming.config.tersa_compression = {"format_version": 1, "budget": 16}
    streaming.save_pretrained(tmp_path / "streaming")
    assert tersa.load(tmp_path / "streaming").tersa_sites[0].memory_kind is not scored.ScoredMemory
    shutil.unpack_archive(SAVED / "compression-2.tar.xz", tmp_path, filter="data")  # never regenerate it
    written = tersa.load(tmp_path).generate(tokens(1), max_new_tokens=12)
    assert written[0, 40:].tolist() == json.loads((tmp_path / "expected.json").read_text())
    write(tmp_path / "config.json", (tmp_path / "config.json").read_text().replace('version": 2', 'version": 3'))
    with pytest.raises(tersa.TersaError, match="newer Tersa"):
        tersa.load(tmp_path)


TEXT = "Some words make a sentence. " * 200


@given(st.floats(0, 1), st.sampled_from([TEXT, "word " * 900, "字" * 900, ""]))
def test_a_fact_is_planted_near_its_depth_and_nothing_is_lost(depth, text):
    (fact,) = draw_facts(np.random.default_rng(0))
    before, after = plant(fact, text, depth).split(f"{fact.sentence} ")
    assert before + after == text and abs(len(before) - depth * len(text)) <= len(text) / 20 + 1
    assert text != TEXT or before[-2:] in ("", ". ")


def test_prompts_fit_their_context_cover_all_depths_and_change_with_the_seed():
    tokenizer, text = fetch_tokenizer("bytes"), np.array([*TEXT.encode()])
    first, same, other = (fact_prompts(text, tokenizer, 512, seed) for seed in (0, 0, 1))
    assert first == same and not {one.fact.value for one in first} & {one.fact.value for one in other}
    assert sorted(int(10 * one.depth) for one in first) == [*range(10)]
    for one in first:
        assert 490 < len(one.ids) + one.answer_tokens <= 512 and bytes(one.ids).decode().count(one.fact.value) == 1


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("reader"), {"n_embd": 16, "n_head": 2, "n_layer": 1, "eos_token_id": None}
    randomized(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, bos_token_id=None, **sizes))).save_pretrained(folder)
    fetch_tokenizer("bytes").save_pretrained(folder)
    write(folder / "text.txt", TEXT)
    return folder


def test_eval_counts_the_facts_by_depth_beside_the_original(cli, reader, monkeypatch):
    def repeats_what_it_sees(model, inputs, **_):
        seen = inputs[:, -getattr(model.config, "tersa_compression", {"budget": 0})["budget"] :]
        return SimpleNamespace(sequences=torch.cat([inputs, seen], 1))

    command = ["eval", reader, reader / "text.txt", "--facts", "--max-tokens", "6k", "--kv-budget", 400]
    assert "misses most facts itself" in cli(*command, "--prefill", "exact", "--max-tokens", "1k")[1]
    monkeypatch.setattr(hf.GPT2LMHeadModel, "generate", repeats_what_it_sees)
    result = json.loads(cli(*command, "--context", 900, "--prefill", "streaming", "--json")[1])
    first, _, last = result["by_depth"].values()
    assert (first["found"], last["found"], last["prompts"], result["original_facts_found"]) == (0, 2, 2, 1)
    assert result["facts_found"] == result["facts_kept"] < 1 and "--prefill exact" in result["notes"][-1]


def test_the_commands_take_the_prefill(cli, reader, monkeypatch):
    monkeypatch.setattr("tersa.text.generation.PROMPT_CHUNK", 20)
    command = ["generate", reader, TEXT[:100], "--temperature", 0, "--max-new-tokens", 1]
    assert cli(*command, "--kv-budget", 8)[1] == cli(*command)[1]
    result = tersa.evaluate(reader, reader / "text.txt", kv_budget=32, context=128, max_tokens=256)
    assert result["ratio_second_half"] != 1 and result["prefill"] == "exact"
    rows = tersa.bench([reader], kv_budget=32, context=512, rounds=1)["language_models"]
    assert rows[1]["cache_share"] < 0.1 + 17 / 128  # a token is kept in 17 bytes, and its keys take 128


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: tersa.compress_attention(built("gpt2"), 16, prefill="full"), "'streaming' or 'exact'"),
        (lambda _: tersa.compress_attention(built("bert"), 16, prefill="exact"), "a bert model has none"),
        (lambda _: tersa.compress_attention(captioner("vit+trocr"), 16, prefill="exact"), "Leave prefill out"),
        (lambda gpt: tersa.generate(gpt, "a", prefill="exact"), "Give --kv-budget too"),
        (lambda gpt: tersa.evaluate(gpt, gpt / "text.txt", facts=True, batch=2), "batch does not apply"),
        (lambda gpt: tersa.evaluate(gpt, gpt / "text.txt", seed=1), "seed does not apply"),
        (lambda gpt: tersa.evaluate(gpt, gpt / "text.txt", facts=True, seed=-1), "seed must be"),
        (lambda gpt: tersa.evaluate(gpt, gpt / "text.txt", facts=True, context=64), "no room for a fact"),
        (lambda gpt: tersa.evaluate(gpt, gpt / "text.txt", facts=True, max_tokens=99), "fewer than one prompt"),
    ],
)
def test_mistakes_are_named(reader, call, message):
    with pytest.raises(tersa.TersaError, match=message):
        call(reader)


MODES = {"inference": torch.inference_mode, "no_grad": torch.no_grad, "grad": torch.enable_grad}


@pytest.mark.parametrize("later", ["no_grad", "grad"])
@pytest.mark.parametrize("kind", ["exact", "streaming", "tlinformer_tiny"])
def test_a_cache_that_was_filled_in_inference_mode_goes_on_in_any(kind, later):
    config = hf.LlamaConfig(
        vocab_size=99, hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    if kind == "tlinformer_tiny":
        model = tersa.create_model(kind).eval()
    else:
        model = tersa.compress_attention(randomized(hf.LlamaForCausalLM(config)), 32, prefill=kind)
    ids, results = torch.arange(90)[None], []
    for first in "inference", "no_grad":
        with MODES[first]():
            cache = model(ids[:, :70], use_cache=True).past_key_values
        with MODES[later]():
            results.append([model(ids[:, n : n + 1], past_key_values=cache).logits for n in range(70, 90)])
    assert_close(*results)
