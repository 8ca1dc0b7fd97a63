"""TLinFormer and the plain transformer."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import needs_cuda, randomized
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tersa
from tersa.models.language.cache import cache_bytes
from tersa.models.sequence.parts import linear, rotary_embedding, rotated
from tersa.models.sequence.spec import LANGUAGE_NAMES
from tersa.nn.causal import attend_causally

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
KINDS = {
    "tlinformer": ("tlinformer_tiny", {"window": 8, "summary": 5}),
    "full": ("transformer_tiny", {}),
    "reuse": ("transformer_tiny", {"attention": "reuse"}),
    "performer": ("transformer_tiny", {"attention": "performer", "measurements": 6}),
    "window": ("transformer_tiny", {"attention": "window", "measurements": 5}),
    "csat": ("transformer_tiny", {"attention": "csat", "measurements": 3}),
    "clusters": ("transformer_tiny", {"attention": "csat", "measurements": 4, "phi": "clusters", "decoder": "ista"}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("tersa.models.language.tlinformer.CHUNK", 7)
    monkeypatch.setattr("tersa.models.language.transformer.PROMPT_CHUNK", 11)
    monkeypatch.setattr("tersa.models.language.base.HEADROOM", 3)


def model_of(kind, **changes):
    name, options = KINDS[kind]
    return randomized(tersa.create_model(name, **SIZES | options | changes)).double()


def tokens(batch=2, length=37, seed=0):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(seed))


def slow_attention(layer, x, positions, source, source_positions, causal=False):
    def heads(y, part, places=None):
        y = (layer.attention_norm(y) @ layer.attention.qkv.weight.chunk(3)[part].T).view(len(y), 2, 8).transpose(0, 1)
        if places is None:
            return y
        angles = places[:, None] / 10_000 ** (torch.arange(4, dtype=y.dtype) / 4)
        even, odd = y[..., ::2], y[..., 1::2]
        return torch.stack(
            [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1
        ).flatten(2)

    logits = heads(x, 0, positions) @ heads(source, 1, source_positions).mT / 8**0.5
    if causal:
        logits = logits.masked_fill(positions[:, None] < source_positions, -torch.inf)
    return (logits.softmax(-1) @ heads(source, 2)).transpose(0, 1).flatten(1)


def slow_finish(layer, x, mixed):
    x = x + mixed @ layer.attention.output.weight.T
    gate, signal = (layer.mlp_norm(x) @ layer.expand.weight.T).chunk(2, -1)
    return x + (F.silu(gate) * signal) @ layer.contract.weight.T


def slow_tlinformer(model, ids, window):
    """Every window from scratch, with both streams whole."""
    outputs, depth = [], len(model.layers) // getattr(model.config, "blocks", 1)
    for opening in range(0, len(ids), window):
        history, x = model.embed_tokens(ids[:opening]), model.embed_tokens(ids[opening : opening + window])
        old, new = torch.arange(opening), opening + torch.arange(len(x))
        for number, layer in enumerate(model.layers):
            mixed = slow_attention(layer, x, new, x, new, causal=True)
            if opening:
                if number % depth == 0:
                    read, tail = (history, old), old[-model.config.summary :]
                    summary = history[tail]
                else:
                    read = summary, tail
                mixed = mixed + slow_attention(layer, x, new, *read)
                if number % depth == depth - 1:
                    history = slow_finish(layer, history, slow_attention(layer, history, old, *read))
                else:
                    summary = slow_finish(layer, summary, slow_attention(layer, summary, tail, *read))
            x = slow_finish(layer, x, mixed)
        outputs.append(x)
    return model.norm(torch.cat(outputs)) @ model.embed_tokens.weight.T


@pytest.mark.parametrize("shape", [{}, {"summary": 12}, {"blocks": 3}, {"blocks": 1}, {"num_hidden_layers": 8}])
def test_tlinformer_and_its_gradients_follow_the_equations(shape):
    model, ids = model_of("tlinformer", **shape), tokens(1)
    expected, actual, weights = slow_tlinformer(model, ids[0], 8), model(ids).logits[0], list(model.parameters())
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(logits.square().sum(), weights) for logits in (actual, expected)))
    with torch.no_grad():
        assert_close(model(ids).logits[0], expected)


def test_a_sliding_window_is_full_attention_over_its_tokens_alone():
    sliding, full, ids = model_of("window", num_hidden_layers=1), model_of("full", num_hidden_layers=1), tokens()
    full.load_state_dict(sliding.state_dict())
    expected = [full(ids[:, max(end - 5, 0) : end]).logits[:, -1] for end in range(1, 38)]
    assert_close(sliding(ids).logits, torch.stack(expected, 1))


@pytest.mark.parametrize("grad", [False, True])
def test_the_transformer_follows_the_equations(grad):
    model, ids = model_of("full"), tokens(1)
    with torch.set_grad_enabled(grad):
        assert_close(model(ids).logits[0], slow_tlinformer(model, ids[0], window=100))


def test_cached_reuse_is_the_reuse_layer():
    attention, x = model_of("reuse").layers[0].attention, torch.randn(2, 30, 16, dtype=torch.float64)
    state = attention.new_state(30)
    pieces = [attention(piece, None, state, piece.shape[1]) for piece in x.split([2, 1, 12, 1, 14], 1)]
    assert_close(torch.cat(pieces, 1), attention.reuse(x))


def test_the_parameters_are_equal_and_as_published():
    with torch.device("meta"):
        counts = {name: tersa.create_model(name).num_parameters() for name in LANGUAGE_NAMES}
        others = [tersa.create_model("transformer_41m", attention=kind) for kind in ("reuse", "csat", "performer")]
    assert counts["tlinformer_41m"] == counts["transformer_41m"] == pytest.approx(41e6, rel=0.005)
    assert counts["tlinformer_tiny"] == counts["transformer_tiny"]
    assert [model.num_parameters() for model in others] == pytest.approx([counts["transformer_41m"]] * 3, rel=2e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_later_token_changes_no_earlier_logit(kind):
    model, ids = model_of(kind, num_hidden_layers=4), tokens(1)
    expected = model(ids).logits
    for cut in 1, 7, 8, 9, 16, 23, 36:
        actual = model(torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 50], 1)).logits
        assert_close(actual[:, :cut], expected[:, :cut])
        assert not torch.allclose(actual[:, cut], expected[:, cut])


@pytest.mark.parametrize("kind", KINDS)
def test_any_cutting_into_calls_equals_the_uncached_pass(kind):
    model, ids = model_of(kind, num_hidden_layers=4), tokens()
    expected = model(ids, use_cache=False).logits

    @given(cuts=st.sets(st.integers(1, 36), max_size=5), keep=st.integers(0, 12))
    @torch.no_grad()
    def check(cuts, keep):
        cache, start = None, 0
        for stop in sorted({*cuts, 37}):
            output = model(ids[:, start:stop], cache=cache, logits_to_keep=keep)
            assert_close(output.logits, expected[:, start:stop][:, -keep:])
            cache, start = output.cache, stop

    check()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 4}], ids=str)
def test_padded_cached_generation_equals_each_row_uncached(kind, options):
    model, ids, mask = model_of(kind, num_hidden_layers=4), tokens(3, 13), torch.ones(3, 13, dtype=torch.long)
    mask[0, :6] = mask[2, :9] = 0
    together = model.generate(ids, attention_mask=mask, max_new_tokens=11, **options)
    for row in range(3):
        alone = model.generate(
            ids[None, row, mask[row].bool()], max_new_tokens=11, use_cache=False, num_beams=options.get("num_beams", 1)
        )
        assert together[row, -11:].tolist() == alone[0, -11:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_padding_anywhere_changes_no_logit(kind):
    model, ids, mask = model_of(kind), tokens(4), torch.ones(4, 37, dtype=torch.bool)
    mask[0, :5] = mask[1, 20:] = mask[2, ::4] = False
    logits = model(ids, mask).logits
    assert logits.isfinite().all()
    for row in range(4):
        assert_close(logits[row, mask[row]], model(ids[None, row, mask[row]]).logits[0])


def flops(model, ids, cache):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(ids, cache=cache, logits_to_keep=1)
    return counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_a_hit_runs_one_token_and_a_prompt_only_what_is_read():
    model = model_of("tlinformer")
    layer = 2 * (4 * 16 * 16 + 3 * 16 * 24)
    short, long = (flops(model, tokens(1, length), cache := model.new_cache(200)) for length in (82, 162))
    assert (long - short) / 80 == layer + 2 * 2 * 16 * 16  # one restore, and two layers' keys and values
    assert flops(model, tokens(1, 1), cache) == 6 * layer + 2 * 16 * 50


@pytest.mark.parametrize(("kind", "numbers"), [("full", 6 * 100), ("tlinformer", 2 * 100 + 4 * 5 + 6 * 8)])
@torch.no_grad()
def test_the_cache_is_allocated_once(kind, numbers):
    model, sizes = model_of(kind), set()
    model(tokens(1, 30), cache=(cache := model.new_cache(100)))
    ((_, state),) = cache.layers[0].groups
    for _ in range(70):
        sizes.add(
            (cache_bytes(cache) - 8 * state.length * (kind == "tlinformer"), state.layers[0].buffers[0].data_ptr())
        )
        model(tokens(1, 1), cache=cache)
    assert [size for size, _ in sizes] == [numbers * 2 * 16 * 8]


def test_sampling_streams_and_repeats():
    model, streamed = model_of("tlinformer"), []
    streamer = type(
        "Streamer", (), {"put": lambda _, ids: streamed.extend(ids.flatten().tolist()), "end": lambda _: 0}
    )()
    outputs = []
    for seed, own in (0, streamer), (0, None), (1, None):
        torch.manual_seed(seed)
        outputs.append(model.generate(tokens(1, 3), do_sample=True, max_new_tokens=20, streamer=own)[0].tolist())
    assert streamed == outputs[0] == outputs[1] != outputs[2]


@pytest.mark.parametrize("kind", KINDS)
def test_save_pretrained_opens_again(kind, tmp_path):
    model = model_of(kind).float()
    model.save_pretrained(tmp_path)
    for again in transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tersa.load(tmp_path):
        assert_close(again(tokens()).logits, model(tokens()).logits)


def test_importing_tersa_is_enough_for_the_auto_classes(tmp_path):
    (model := model_of("tlinformer").float()).save_pretrained(tmp_path)
    script = f"""import json, tersa, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
print(json.dumps(model(torch.arange(20)[None]).logits.tolist()))"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert_close(torch.tensor(json.loads(printed)), model(torch.arange(20)[None]).logits)


def test_labels_give_the_shifted_loss():
    model, ids = model_of("tlinformer").float(), tokens()
    output = model(ids, labels=ids)
    assert_close(output.loss, F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))


def test_positions_stay_relative_at_a_million():
    x = torch.randn(1, 1, 5, 36)
    near, far = (rotated(x, rotary_embedding(start, x[0], 36)) for start in (0, 2**20))
    assert_close(far @ far.mT, near @ near.mT, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [0, 1, 7])
@torch.no_grad()
def test_the_fast_projection_is_the_plain_one(rows):
    x, weight = torch.randn(2, 9, 400)[:, :rows], torch.randn(900, 400)[300:] / 20
    assert_close(linear(x, weight), F.linear(x, weight), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model_of("full")(tokens(1, 0)), "at least one"),
        (lambda: model_of("full", max_position_embeddings=30)(tokens()), "reads 30 at most"),
        (lambda: model_of("full")(tokens(1, 1).expand(2**20, 2**20)), "GB are free"),
        (lambda: model_of("full", attention="linformer"), "later tokens"),
        (lambda: model_of("full", attention="se"), "choose one of: reuse, mha, csat"),
        (lambda: model_of("tlinformer", attention="csat"), "transformer_tiny"),
        (lambda: model_of("tlinformer", blocks=4), "equal blocks"),
        (lambda: model_of("full", window=8), "no option named 'window'"),
        (lambda: model_of("full", tersa_format=2), "Upgrade"),
        (
            lambda: model_of("full").generate(tokens(), cache_implementation="static", max_new_tokens=2),
            "cache of its own",
        ),
        (lambda: tersa.create_model("tlinformer_41m", pretrained=True), "no pretrained"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tersa.TersaError, match=message):
        call()


@needs_cuda
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_generates_the_same(kind):
    model = model_of(kind)
    expected = model.generate(tokens(), max_new_tokens=20)
    assert model.cuda().generate(tokens().cuda(), max_new_tokens=20).tolist() == expected.tolist()


@torch.no_grad()
def test_the_public_operators_serve_where_the_private_ones_are_missing(monkeypatch):
    x, weight, (queries, keys, values) = torch.randn(2, 400), torch.randn(400, 400) / 20, torch.randn(3, 1, 2, 9, 8)
    private = linear(x, weight), attend_causally(queries[:, :, 5:], keys, values)
    monkeypatch.setattr(torch, "ops", SimpleNamespace(aten=object(), mkldnn=object()))
    public = linear(x, weight), attend_causally(queries[:, :, 5:], keys, values)
    monkeypatch.undo()
    assert_close(public, private, atol=1e-4, rtol=0)
