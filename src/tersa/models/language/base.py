"""What both language models share: the config, the embedding, and the calling convention of transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast

from tersa.errors import TersaError
from tersa.models.language.cache import StateLayer, state_layer
from tersa.models.language.limits import check_length
from tersa.models.room import check_room
from tersa.models.sequence.attentions import Place
from tersa.models.sequence.layer import NORM_EPSILON
from tersa.models.sequence.parts import Linear, linear, rotary_embedding
from tersa.models.sequence.spec import Mixing
from tersa.nn.maps import check_heads
from tersa.nn.state import Groups, State

CONFIG_VERSION = 1
CHUNK = 512  # tokens of a prompt at a time
HEADROOM = 512  # tokens that a cache has room for after the prompt, unless `new_cache` made it


class LanguageConfig(PreTrainedConfig):
    tersa_format: int = CONFIG_VERSION
    vocab_size: int = 50257
    hidden_size: int = 432
    intermediate_size: int = 1280
    num_hidden_layers: int = 8
    num_attention_heads: int = 12
    max_position_embeddings: int = 2**22
    context: int = 1024  # the length that it was trained on
    dropout: float = 0.0
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None


class LanguageModel(PreTrainedModel, GenerationMixin):
    """A subclass says how tokens are read, and what it keeps of them."""

    config: LanguageConfig
    config_class: Any

    def __init__(self, config: LanguageConfig) -> None:
        super().__init__(config)
        if config.tersa_format > CONFIG_VERSION:
            raise TersaError(
                f"This model has format version {config.tersa_format}, newer than this Tersa's. Upgrade Tersa."
            )
        self.loss_type = "ForCausalLM"  # the library would guess it from the class's name
        check_heads(config.hidden_size, config.num_attention_heads)
        self.head_width = config.hidden_size // config.num_attention_heads
        if self.head_width % 2:
            raise TersaError(f"Rotary positions need a width that is a multiple of {2 * config.num_attention_heads}.")
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.norm = nn.RMSNorm(config.hidden_size, NORM_EPSILON)

    def new_state(self, reserve: int) -> State:
        raise NotImplementedError

    def read(self, state: Any, ids: Tensor, keep: int) -> Tensor:
        """Takes in (B, N) real tokens, and returns the features of the last `keep`, from 1 to N."""
        raise NotImplementedError

    def numbers_per_token(self) -> int:
        """Returns how many numbers the cache grows by for each token."""
        raise NotImplementedError

    def cycle(self) -> int:
        """The tokens from one slow step to the next."""
        raise NotImplementedError

    def new_cache(self, length: int) -> Cache:
        """A cache that is allocated once, for a prompt and its continuation of up to `length` tokens together."""
        return Cache(layers=[StateLayer(partial(self.new_state, length))])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Reads more tokens. The library also calls `cache` `past_key_values`. Positions skip padding."""
        cache = past_key_values if cache is None else cache
        self._check(input_ids, cache)
        batch, length = input_ids.shape
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        new_state = partial(self.new_state, length + (0 if cache is None else HEADROOM))
        groups = Groups(new_state) if cache is None else state_layer(cache, 0, new_state).groups
        keep = min(logits_to_keep or length, length)
        features = groups.run(
            lambda state, ids: self.read(state, ids, min(keep, ids.shape[1])),
            [input_ids],
            None if attention_mask is None else attention_mask[:, -length:].bool(),
            self.norm.weight.new_zeros(()).expand(batch, keep, self.config.hidden_size),
        )
        logits: Any = linear(self.norm(features), self.embed_tokens.weight)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)

    def embedded(self, ids: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens' embeddings, and their rotary embedding (RoPE)."""
        x = self.embed_tokens(ids)
        return x, rotary_embedding(start, x, self.head_width)

    def place(self, layer: int, mixing: Mixing) -> Place:
        return Place(self.config.hidden_size, self.config.num_attention_heads, mixing, layer)

    def _check(self, ids: Tensor, cache: Cache | None) -> None:
        if ids.ndim != 2 or not ids.numel():
            raise TersaError(f"This model takes token ids as (batch, tokens), at least one, not {tuple(ids.shape)}.")
        check_length(self.config, ids.shape[1] + (0 if cache is None else cache.get_seq_length()))
        if ids.shape[1] > CHUNK:
            check_room(ids.numel() * self.numbers_per_token() * self.dtype.itemsize, self.device, "The cache")

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Linear | nn.Embedding):
            initialization.normal_(module.weight, std=(0.4 / self.config.hidden_size) ** 0.5)
