"""`compress_attention`, on small random models of every family."""

import copy

import pytest
import timm
import torch
import transformers as hf
from helpers import needs_cuda, pixels, randomized, write
from torch.testing import assert_close

import tersa
from tersa.adapt.compress.model import FAMILIES
from tersa.adapt.language import fetch_pretrained
from tersa.nn.csat import PHIS

SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
WIDE = SIZES | {"intermediate_size": 24}
IDS = {"vocab_size": 50, "bos_token_id": 2, "eos_token_id": None, "pad_token_id": 1}
GROUPED = WIDE | IDS | {"num_key_value_heads": 2, "head_dim": 6}
IMAGE = WIDE | {"image_size": 32, "patch_size": 4}
DECODERS = {
    "gpt2": SIZES | IDS | {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": None},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
}
ENCODERS = dict.fromkeys(["bert", "roberta", "xlm-roberta"], WIDE | IDS) | {
    "distilbert": SIZES | IDS | {"hidden_dim": 24}
}
BLIP = {
    "text_config": WIDE | IDS | {"encoder_hidden_size": 16, "sep_token_id": 0, "eos_token_id": 0},
    "vision_config": IMAGE,
}


def built(kind, **changes):
    auto = hf.AutoModelForCausalLM if kind in DECODERS else hf.AutoModel
    return randomized(auto.from_config(hf.AutoConfig.for_model(kind, **(DECODERS | ENCODERS)[kind] | changes))).double()


def captioner(kind):
    if kind == "blip":
        return randomized(hf.BlipForConditionalGeneration(hf.BlipConfig(**BLIP))).double()
    eyes, writer = kind.split("+")
    options = {"trocr": SIZES | IDS | {"decoder_ffn_dim": 24}} | DECODERS | ENCODERS
    configs = hf.AutoConfig.for_model(eyes, **IMAGE), hf.AutoConfig.for_model(writer, **options[writer])
    model = hf.VisionEncoderDecoderModel(hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*configs))
    model.generation_config.decoder_start_token_id = 2
    return randomized(model).double()


VITS = {
    "vit": "ViTForImageClassification",
    "vit_mae": "ViTMAEModel",
    "ijepa": "IJepaModel",
    "dinov2": "Dinov2ForImageClassification",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "clip_vision_model": "CLIPVisionModel",
}
SEEING = ["idefics3", "smolvlm", "llava", "qwen2_vl"]  # tested in test_vision_language.py
CAPTIONERS = ["blip", "vit+trocr", "deit+trocr", "vit+gpt2", "vit+bert"]


def tokens(batch=2, length=40):
    return torch.randint(3, 50, (batch, length), generator=torch.Generator().manual_seed(0))


def padded(batch=2, length=40):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :7] = 0
    return mask


def fitted(model, budget=16, prefill="streaming", **options):
    """As after a fit: a decoder and a Φ that are far from where they start."""
    compressed = tersa.compress_attention(model, budget, learned=True, decoder="lista", prefill=prefill, **options)
    randomized(compressed.tersa_sites)
    return compressed


def test_every_listed_family_is_tested():
    tested = {*DECODERS, *ENCODERS, *"+".join(CAPTIONERS).split("+"), "vision-encoder-decoder", *SEEING, *VITS}
    assert {kind for kinds in FAMILIES.values() for kind in kinds if not kind.startswith("blip_")} == tested


@pytest.mark.parametrize("kind", DECODERS | ENCODERS)
def test_a_budget_that_covers_the_input_gives_the_original(kind):
    model, real = built(kind), padded().bool()
    expected = model(tokens(), attention_mask=padded())[0]
    assert_close(fitted(model, 40, phi="gaussian")(tokens(), attention_mask=padded())[0][real], expected[real])
    assert_close(fitted(model, 40)(tokens())[0], model(tokens())[0])
    assert not torch.allclose(tersa.compress_attention(model, 39, prefill="streaming")(tokens())[0], model(tokens())[0])
    assert_close(model(tokens(), attention_mask=padded())[0], expected)
    assert not hasattr(model.config, "tersa_compression")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("phi", PHIS)
@torch.no_grad()
def test_each_step_equals_the_whole_pass_and_keeps_the_budget(kind, phi):
    model, ids = fitted(built(kind), phi=phi), tokens()
    expected, cache = model(ids, use_cache=False).logits, hf.DynamicCache()
    for start, stop in [(0, 19), *((n, n + 1) for n in range(19, 30)), (30, 40)]:
        assert_close(model(ids[:, start:stop], cache=cache).logits, expected[:, start:stop], atol=1e-5, rtol=0)
        assert cache.get_seq_length() == stop
        assert all(
            layer.keys.shape[2] <= 16 and layer.keys.untyped_storage().nbytes() <= 2 * 16 * 16 * 8
            for layer in cache.layers
        )


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 6}], ids=str)
def test_padded_generation_equals_each_row_uncached(kind, options):
    model, ids, mask = fitted(built(kind), layers=[1]), tokens(2, 20), padded(2, 20)
    together = model.generate(ids, attention_mask=mask, max_new_tokens=9, **options)
    for row in range(2):
        alone = model.generate(
            ids[None, row, mask[row].bool()], max_new_tokens=9, use_cache=False, num_beams=options.get("num_beams", 1)
        )
        assert together[row, -9:].tolist() == alone[0, -9:].tolist()


@pytest.mark.parametrize("kind", VITS)
def test_a_vit_is_the_original_within_its_budget_and_saves(kind, tmp_path):
    config = hf.AutoConfig.for_model(kind, **IMAGE | {"mask_ratio": 0.0})
    model = randomized(getattr(hf, VITS[kind])(config))

    def run(one):
        torch.manual_seed(0)  # MAE shuffles its patches
        return one(pixels())[0]

    assert_close(run(fitted(model, 72)), run(model), atol=1e-4, rtol=1e-4)
    (small := fitted(model)).save_pretrained(tmp_path)
    assert not torch.allclose(run(small), run(model), atol=1e-2)
    assert_close(run(tersa.load(tmp_path)), run(small))


def test_a_vit_of_timm_stays_one():
    model = randomized(timm.create_model("test_vit", img_size=32, patch_size=4, qk_norm=True))
    whole, small = (tersa.compress_attention(model, budget, layers=[1, 2]) for budget in (65, 16))
    assert_close(whole(pixels()), model(pixels()), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(small(pixels()), model(pixels()), atol=1e-3)
    assert type(small) is type(model) and small.state_dict().keys() == model.state_dict().keys()
    assert [type(block.attn) is timm.layers.Attention for block in small.blocks[:4]] == [True, False, False, True]


def test_padding_changes_nothing_in_an_encoder():
    model, ids = fitted(built("bert")), tokens(3)
    output = model(ids, attention_mask=torch.arange(40) < torch.tensor([[9], [25], [40]]))[0]
    for row, length in enumerate([9, 25, 40]):
        assert_close(output[row, :length], model(ids[None, row, :length])[0][0])


def test_only_the_chosen_layers_are_compressed():
    model = built("llama")
    for layers in [1], ["*layers.1.self_attn"]:
        output = tersa.compress_attention(model, 16, layers=layers, prefill="streaming")(
            tokens(), output_hidden_states=True
        )
        assert [layer.keys.shape[2] for layer in output.cache.layers] == [40, 16]
        assert_close(output.hidden_states[1], model(tokens(), output_hidden_states=True).hidden_states[1])


def test_a_new_decoder_and_phi_start_as_no_change():
    model = built("llama")
    plain, ready = (
        tersa.compress_attention(model, 16, prefill="streaming", **more)
        for more in ({}, {"learned": True, "decoder": "lista"})
    )
    assert_close(ready(tokens()).logits, plain(tokens()).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", CAPTIONERS)
def test_vision_language_models(kind):
    model, images = captioner(kind), pixels().double()
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    assert_close(fitted(model, 70).generate(images, **options).logits, model.generate(images, **options).logits)
    small = fitted(model)
    cached, uncached = (small.generate(images, num_beams=2, use_cache=use, **options) for use in (True, False))
    assert_close(cached.logits, uncached.logits)
    assert {layer.keys.shape[2] for layer in cached.cache.cross_attention_cache.layers} == {16}
    assert all(layer.keys.shape[2] <= 16 for layer in cached.cache.self_attention_cache.layers)


@pytest.mark.parametrize("matching", [True, False])
def test_blip_retrieval(matching):
    model = randomized(hf.BlipForImageTextRetrieval(hf.BlipConfig(**BLIP))).double()
    inputs = {"input_ids": tokens(), "pixel_values": pixels().double(), "attention_mask": padded().flip(1)}
    expected = model(**inputs, use_itm_head=matching).itm_score
    assert_close(fitted(model, 70)(**inputs, use_itm_head=matching).itm_score, expected)
    assert (
        0
        < (tersa.compress_attention(model, 32)(**inputs, use_itm_head=matching).itm_score - expected).norm()
        < 0.3 * expected.norm()
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "blip", "vit+trocr"])
def test_it_saves_loads_and_copies(kind, tmp_path):
    model = fitted(
        (captioner if kind in CAPTIONERS else built)(kind).float(), phi="segments" if kind == "bert" else "clusters"
    )
    inputs = {"input_ids": tokens()}
    if kind in CAPTIONERS:
        inputs = {"pixel_values": pixels(), "input_ids" if kind == "blip" else "decoder_input_ids": tokens()}
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    expected, copied = model(**inputs)[0], copy.deepcopy(model)
    randomized(model.tersa_sites, seed=1)
    assert_close(tersa.load(tmp_path)(**inputs)[0], expected)
    assert_close(copied(**inputs)[0], expected)


def test_half_precision_stays_close():
    model = built("llama").bfloat16()
    actual = tersa.compress_attention(model, 32, learned=True, decoder="lista", prefill="streaming")(tokens()).logits
    assert actual.dtype == torch.bfloat16 and (actual - model(tokens()).logits).norm() < 0.3 * actual.norm()


def test_a_changed_library_class_is_refused(monkeypatch):
    model = captioner("vit+trocr")
    model.decoder.model.decoder.layers[0].self_attn.scaling *= 3
    with pytest.raises(tersa.TersaError, match="TrOCRAttention has a part"):
        tersa.compress_attention(model, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tersa.compress_attention(built("gpt2"), 7), "budget should be greater than or equal to 8"),
        (lambda: tersa.compress_attention(built("gpt2"), 16, phi="x"), "'clusters'"),
        (lambda: tersa.compress_attention(built("gpt2"), 16, layers=[2]), "no attention at 2"),
        (lambda: tersa.compress_attention(torch.nn.Linear(1, 1), 16), "transformers model"),
        (lambda: tersa.compress_attention(tersa.create_model("tlinformer_tiny"), 16), "Supported: GPT-2"),
        (lambda: tersa.compress_attention(built("mistral", sliding_window=8), 16), "2 of 2 layers .* sliding window"),
        (lambda: tersa.compress_attention(hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED)), 16), "1 of 2 .* window"),
        (
            lambda: fitted(built("llama")).generate(tokens(), max_new_tokens=2, cache_implementation="static"),
            "A static",
        ),
        (lambda: fitted(model := built("qwen2"))(tokens(), cache=hf.StaticCache(model.config, 50)), "A static cache"),
        (lambda: fitted(built("llama"))(tokens()).cache.crop(-1), "cannot take tokens back"),
        (lambda: fitted(fitted(built("gpt2"))), "already"),
        (lambda: fitted(built("llama"))(tokens(), attention_mask=torch.ones(2, 1, 40, 40)), "4-D"),
        (lambda: fitted(built("llama"))(tokens(), position_ids=torch.arange(40)[None] % 20, use_cache=False), "packed"),
        (lambda: fitted(built("llama"))(tokens(), cache=built("llama")(tokens()).cache), "cache of its own"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tersa.TersaError, match=message):
        call()


@needs_cuda
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_cuda_generates_the_same(kind):
    model, options = fitted(built(kind)), {"max_new_tokens": 20}
    expected = model.generate(tokens(), attention_mask=padded(), **options)
    assert (
        model.cuda().generate(tokens().cuda(), attention_mask=padded().cuda(), **options).tolist() == expected.tolist()
    )


def test_a_fitted_model_opens_by_hub_id(tmp_path, monkeypatch):
    (model := fitted(built("llama")).float()).save_pretrained(tmp_path / "models--some--lm/snapshots" / ("0" * 40))
    write(tmp_path / "models--some--lm/refs/main", "0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("tersa.adapt.hub.offline", lambda _: True)
    assert_close(fetch_pretrained("some/lm")(tokens()).logits, model(tokens()).logits)
