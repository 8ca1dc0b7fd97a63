"""A compressed cache beside kvpress's presses: the facts that each finds, and its perplexity.

    pip install --no-deps kvpress==0.5.5
    python benchmarks/facts.py HuggingFaceTB/SmolLM2-135M-Instruct data/text/val.txt

Each text holds two facts. In the table `prompt` it is asked for one, and half of the texts also for both. All methods
read a prompt exactly, so it is read once and each compresses the same keys. In the table `chat`, a second and a third
turn ask for one fact each, and the peer is KVzip+, whose scores do not depend on a question.

The peers get as many bytes as Tersa's cache holds, and theirs grow while they write. MODEL is a chat model like Llama.
"""

# ruff: noqa: E402

import argparse
import copy
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import tersa
from tersa.adapt.compress.model import as_written
from tersa.adapt.language import fetch_pretrained, fetch_tokenizer
from tersa.data.facts import draw_facts, plant, question
from tersa.data.text import encoder, read_tokens
from tersa.measure.intervals import mean_estimate, share_estimate
from tersa.measure.timer import time_interleaved
from tersa.models.language.cache import cache_bytes, state_layer
from tersa.nn.csat.scored import MOMENT_QUERIES

# kvpress's own __init__ needs an older transformers. Its presses do not.
sys.modules["kvpress"] = importlib.util.module_from_spec(importlib.util.find_spec("kvpress"))
from kvpress.attention_patch import attention_patch
from kvpress.presses.kvzip_press import KVzipPress
from kvpress.presses.snapkv_press import SnapKVPress
from kvpress.presses.streaming_llm_press import StreamingLLMPress

PEERS = {
    f"SnapKV, window {window}, kernel {kernel}": SnapKVPress(window_size=window, kernel_size=kernel)
    for window, kernel in [(24, 13), (64, 17)]  # on the training text, the best for facts and for perplexity
} | {"StreamingLLM": StreamingLLMPress()}
ASKED, TWO = "The fact", "Both of two facts"
FIRST_TURN, FIRST_REPLY_TOKENS = "Read this text. I will ask about it.", 12
CONTINUED, TOKENS_PER_FACT = 64, 22


class Prompt:
    """What the original holds after it has read some tokens, and the last inputs of each of its attentions."""

    def __init__(self, model):
        self.cache, self.length, self.inputs = DynamicCache(), 0, [[] for _ in model.model.layers]

    def then(self, model, ids):
        read = copy.deepcopy(self)

        def keep(module, _, given):
            read.inputs[module.layer_idx].append([x[:, -MOMENT_QUERIES:] for x in inputs_of(given)])

        hooks = [layer.self_attn.register_forward_pre_hook(keep, with_kwargs=True) for layer in model.model.layers]
        read.logits = model(torch.tensor([ids]), cache=read.cache, logits_to_keep=1).logits
        read.length += len(ids)
        for hook in hooks:
            hook.remove()
        return read

    def layers(self, model):
        for layer, held, calls in zip(model.model.layers, self.cache.layers, self.inputs, strict=True):
            hidden, *rope = (torch.cat(parts, 1) for parts in zip(*calls, strict=True))
            yield layer.self_attn, hidden, rope, held.keys, held.values


def inputs_of(given):
    return given["hidden_states"], *given["position_embeddings"]


def our_cache(model, ours, prompt):
    cache = DynamicCache()
    for site, (attention, hidden, rope, keys, values) in zip(ours.tersa_sites, prompt.layers(model), strict=True):
        queries = attention.q_proj(hidden).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        ((_, _, memory),) = state_layer(cache, attention.layer_idx, site.new_memory).groups.split(
            None, 1, prompt.length
        )
        site.continued(memory, apply_rotary_pos_emb(queries, queries, *rope)[0], keys, values)
    return cache


def peers_cache(model, prompt, size):
    """A row for each peer, of that many bytes."""
    cache = DynamicCache()
    for attention, hidden, rope, keys, values in prompt.layers(model):
        rows = []
        for press in PEERS.values():
            press.compression_ratio = 1 - size / cache_bytes(prompt.cache)
            rows.append(press.compress(attention, hidden, keys, values, None, {"position_embeddings": rope}))
        cache.update(*map(torch.cat, zip(*rows, strict=True)), attention.layer_idx)
    return cache


class Writer:
    """One or more methods, a row for each, that go on from a prompt."""

    def __init__(self, names, model, cache, prompt, block=CONTINUED):
        self.names, self.model, self.cache, self.block = names, model, cache, block
        self.position, self.logits = prompt.length, prompt.logits.expand(len(names), -1, -1)

    def read(self, ids):
        positions = torch.arange(self.position, self.position + ids.shape[1])[None]
        self.position += ids.shape[1]
        self.logits = self.model(
            ids.expand(len(self.names), -1), position_ids=positions, cache=self.cache, **as_written(self.model)
        ).logits
        return self.logits

    def answers(self, tokenizer, facts):
        """Greedy, until every row has given the values or has ended."""
        ids, ending = self.logits[:, -1:].argmax(-1), tokenizer.eos_token
        while True:
            texts = tokenizer.batch_decode(ids)
            found = [all(fact.is_in(text.partition(ending)[0]) for fact in facts) for text in texts]
            if ids.shape[1] == TOKENS_PER_FACT * len(facts) or all(map(max, found, (ending in x for x in texts))):
                return found, ids
            ids = torch.cat([ids, self.read(ids[:, -1:]).argmax(-1)], 1)

    def losses(self, ids):
        """The mean for each row. In blocks, Tersa's cache keeps its budget just as it does a token at a time."""
        logits = torch.cat([self.read(part) for part in ids[:, :-1].split(self.block, 1)], 1)
        return torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:].expand(len(logits), -1), reduction="none").mean(
            1
        )


def writers(model, ours, prompt, block):
    cache = our_cache(model, ours, prompt)
    return [
        Writer([*PEERS], model, peers_cache(model, prompt, cache_bytes(cache)), prompt),
        Writer(["Tersa"], ours, cache, prompt, block),
        Writer(["The original"], model, copy.deepcopy(prompt.cache), prompt),
    ]


def check_sharing(ours, tokenizer, ids, writer, facts):
    """The shared reading must give what a user's own call gives."""
    written = copy.deepcopy(writer, {id(ours): ours}).answers(tokenizer, facts)[1]
    output = ours.generate(torch.tensor([ids]), max_new_tokens=written.shape[1], do_sample=False)
    assert output[0, len(ids) :].tolist() == written[0].tolist()
    print(f"Tersa's cache: {cache_bytes(writer.cache) / 1e6:.1f} MB, after {len(ids):,} tokens.", flush=True)


def print_table(results):
    columns = ASKED, "Of those that the original finds", TWO, "Perplexity over the original's", "Over Tersa's"
    print(f"\n| Method | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    arrays = {key: np.array(values) for key, values in results.items()}
    for name in ["The original", "Tersa", *PEERS]:
        found = arrays[name, ASKED]
        shares = found, found[arrays["The original", ASKED]], arrays[name, TWO]
        cells = [f"{own.sum()} of {len(own)}: {share_estimate(own):.0%}" for own in shares]
        gaps = (arrays[name, "loss"] - arrays[other, "loss"] for other in ("The original", "Tersa"))
        print(f"| {name} | {' | '.join(cells + [f'{mean_estimate(gap).exp():.3f}' for gap in gaps])} |", flush=True)


def planted(tokenizer, path, count, length, seed):
    """Each text, its two facts, and the tokens that follow it."""
    span = length + CONTINUED + 1
    tokens = read_tokens([path], encoder(tokenizer), count * span)
    for number, window in enumerate(tokens.reshape(count, span).tolist()):
        random = np.random.default_rng([seed, number])
        facts, depth = draw_facts(random, 2), (number + random.random()) / count
        text = plant(facts[0], plant(facts[1], tokenizer.decode(window[:length]), random.random()), depth)
        yield text, facts, window[length:]


def in_one_prompt(model, ours, tokenizer, texts):
    block, results = ours.tersa_sites[0].layout.block, defaultdict(list)
    turn = [{"role": "user", "content": "\0"}]
    opening, closing = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True).split("\0")

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    for number, (text, facts, following) in enumerate(texts):
        read = Prompt(model).then(model, ids := encode(opening + text))
        for writer in writers(model, ours, read, block):
            for name, loss in zip(writer.names, writer.losses(torch.tensor([following])), strict=True):
                results[name, "loss"].append(float(loss))
        for column, asked in [(ASKED, facts[:1]), (TWO, facts)][: 2 - number % 2]:
            ending = encode(f"\n\n{question(asked)}{closing}")
            for writer in writers(model, ours, read.then(model, ending), block):
                if (number, column, writer.model) == (0, ASKED, ours):
                    check_sharing(ours, tokenizer, ids + ending, writer, asked)
                for name, found in zip(writer.names, writer.answers(tokenizer, asked)[0], strict=True):
                    results[name, column].append(found)
        found = ", ".join(f"{name} {sum(results[name, ASKED])}" for name in ["The original", "Tersa", *PEERS])
        print(f"After {number + 1}: {found}", file=sys.stderr, flush=True)
    print_table(results)


class KVzip(KVzipPress):
    def forward_hook(self, module, inputs, given, output):
        """It knows the cache by its older name."""
        return super().forward_hook(module, inputs, given | {"past_key_values": given["cache"]}, output)


class Chat:
    """The loop of transformers' documentation: one cache, and all of the messages in each call."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer, self.messages, self.cache = model, tokenizer, [], DynamicCache()

    def inputs(self, text):
        messages = [*self.messages, {"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def ask(self, text, tokens=TOKENS_PER_FACT):
        inputs = self.inputs(text)
        written = self.model.generate(**inputs, cache=self.cache, do_sample=False, max_new_tokens=tokens)
        reply = self.tokenizer.decode(written[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return reply

    def copied(self):
        return copy.deepcopy(self, {id(self.model): self.model, id(self.tokenizer): self.tokenizer})


def in_later_turns(model, ours, tokenizer, texts):
    def found(chat, facts):
        return [fact.is_in(chat.ask(question([fact]))) for fact in facts]

    ALL_ATTENTION_FUNCTIONS["sdpa"], results = attention_patch(ALL_ATTENTION_FUNCTIONS["sdpa"]), defaultdict(list)
    for number, (text, facts, _) in enumerate(texts):
        (own := Chat(ours, tokenizer)).ask(first := f"{text}\n\n{FIRST_TURN}", FIRST_REPLY_TOKENS)
        if number == 0:
            time_a_later_turn(own, model, question(facts[:1]))
        size, original = cache_bytes(own.cache), Chat(model, tokenizer)
        results["Tersa"].append(found(own, facts))
        ids = original.inputs(first).input_ids[:, :-1]
        with (press := KVzip(0.5, kvzip_plus_normalization=True))(model):
            model.model(input_ids=ids, past_key_values=original.cache)
            press.compression_ratio = 1 - size / cache_bytes(original.cache)
            press._cache = (zipped := original.copied()).cache
        for name, chat in ("KVzip+", zipped), ("The original", original):
            chat.ask(first, FIRST_REPLY_TOKENS)
            results[name].append(found(chat, facts))
            for layer in model.model.layers:  # where the press keeps what it has dropped
                layer.self_attn.masked_key_indices = None
        counts = {name: np.sum(own, 0).tolist() for name, own in results.items()}
        print(f"After {number + 1}, with {size / 1e6:.1f} MB: {counts}", file=sys.stderr, flush=True)
    print("\n| Method | Second turn | Third turn | Of those that the original finds |\n|---|---|---|---|")
    for name, own in results.items():
        (second, third), kept = np.sum(own, 0), np.array(own)[np.array(results["The original"])]
        print(f"| {name} | {second} of {len(own)} | {third} of {len(own)} | {share_estimate(kept):.0%} |")


def time_a_later_turn(chat, original, text):
    def again(model):
        return lambda: model.generate(**chat.inputs(text), do_sample=False, max_new_tokens=1)

    copies = []
    runs = {"turn": lambda: copies[-1].ask(text, 1), "Tersa": again(chat.model), "the original": again(original)}
    timings = time_interleaved(
        runs, rounds=5, time_limit=90, warm_ups=0, prepare=lambda _: copies.append(chat.copied())
    )
    for name in "Tersa", "the original":
        print(f"A later turn's speed, over {name} reading it all again: {timings.speedup('turn', over=name):.2f}")


@torch.no_grad()
def main():
    tables = {"prompt": in_one_prompt, "chat": in_later_turns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    for name, default in {"prompts": 40, "tokens": 2000, "budget": 200, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    model, tokenizer = fetch_pretrained(arguments.model), fetch_tokenizer(arguments.model)
    ours = tersa.compress_attention(model, arguments.budget)
    texts = list(planted(tokenizer, arguments.text, arguments.prompts, arguments.tokens, arguments.seed))
    for table in arguments.tables:
        tables[table](model, ours, tokenizer, texts)


if __name__ == "__main__":
    main()
