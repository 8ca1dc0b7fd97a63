"""A later turn reads the earlier ones again, as it may ask about what the cache has merged."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tersa.adapt.vision_language import picture_tokens
from tersa.errors import TersaError
from tersa.models.language.cache import StateLayer
from tersa.models.language.transcript import Inputs
from tersa.nn.csat.scored import ScoredMemory

AS_WRITTEN = "as_written"  # a keyword of the model: these tokens go on from the cache, as if it had written them
PER_TOKEN = "input_ids", "inputs_embeds", "token_type_ids"
OF_PICTURES = "pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw"
SPATIAL_AXES = 3  # Qwen2-VL places a token in time, height and width


class Rereading:
    """Takes the place of a decoder's `forward`. Several tokens at once are a new prompt."""

    def __init__(self, decoder: Any, spatial: bool) -> None:
        self.decoder, self.forward, self.spatial = decoder, decoder.forward, spatial
        self.names = list(inspect.signature(decoder.forward).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        given["cache"], as_written = given.pop("past_key_values", given.get("cache")), given.pop(AS_WRITTEN, False)
        cache, new = given["cache"], self._inputs(given)
        count = new["attention_mask"].shape[1]
        if count > 1 and not as_written and _has_merged(cache):
            new = cache.layers[0].transcript.followed_by(new, self.decoder.get_input_embeddings())
            given |= dict.fromkeys(given.keys() & PER_TOKEN) | new | {"position_ids": self._positions(new)}
            cache.reset()
        as_tuple = given.pop("return_dict", None) is False
        output = self.forward(**given, return_dict=True)
        if (cache := output.get("cache", cache)) is not None:
            cache.layers[0].transcript.add(new)
        output.last_hidden_state = output.last_hidden_state[:, -count:]
        if output.hidden_states:
            output.hidden_states = tuple(x if x is None else x[:, -count:] for x in output.hidden_states)
        return output.to_tuple() if as_tuple else output

    def _inputs(self, given: dict[str, Any]) -> Inputs:
        """With the defaults that the model would fill in."""
        inputs = {name: given[name] for name in PER_TOKEN if given.get(name) is not None}
        tokens = inputs.get("input_ids", inputs.get("inputs_embeds", torch.empty(0, 0)))
        (batch, count), mask, positions = tokens.shape[:2], given.get("attention_mask"), given.get("position_ids")
        if positions is None:
            seen = given["cache"].get_seq_length() if given["cache"] is not None else 0
            positions = torch.arange(seen, seen + count, device=tokens.device)[None]
        axes = SPATIAL_AXES if self.spatial else 1
        positions = (positions[-axes:] if positions.ndim == 3 else positions).expand(axes, batch, count)
        is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
        real = mask[:, -count:] if is_padding_mask else tokens.new_ones(batch, count)  # type: ignore[index]
        return inputs | {"attention_mask": real.bool(), "position_ids": positions.permute(1, 2, 0)}

    def _positions(self, inputs: Inputs) -> Tensor:
        positions = inputs["position_ids"].permute(2, 0, 1)
        return positions if self.spatial else positions[0]


class Turns:
    """Takes the place of `generate`, so that each call is one turn."""

    def __init__(self, model: Any) -> None:
        self.model, self.generate = model, model.generate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        configs = *args, kwargs.get("generation_config"), self.model.generation_config
        if kwargs.get("prefill_chunk_size") or any(getattr(one, "prefill_chunk_size", None) for one in configs):
            kwargs["prefill_chunk_size"] = None  # each chunk would read the earlier ones again, and save no memory
        return self.generate(*args, **self._with_new_pictures(args[0] if args else kwargs.get("input_ids"), kwargs))

    def _with_new_pictures(self, ids: Tensor | None, given: dict[str, Any]) -> dict[str, Any]:
        """A processor gives all of a chat's pictures in each turn, and the model takes only the new ones."""
        cache, mask = given.get("cache", given.get("past_key_values")), given.get("attention_mask")
        if ids is None or cache is None or mask is None or "pixel_values" not in given or mask.shape != ids.shape:
            return given
        is_picture, seen = ids == self.model.config.image_token_id, cache.get_seq_length()
        if not is_picture[:, seen:].any():
            return {name: value for name, value in given.items() if name not in OF_PICTURES}
        if is_picture.sum() == picture_tokens(self.model.config, given["pixel_values"]):
            cache.reset()  # this turn would read the whole chat again anyway
        elif "image_grid_thw" in given:
            raise TersaError("This model places a picture by the earlier ones, so pass all of the chat's pictures.")
        return given


def _has_merged(cache: Any) -> bool:
    layers = (layer for layer in getattr(cache, "layers", ()) if isinstance(layer, StateLayer))
    return any(isinstance(state, ScoredMemory) and state.rows for layer in layers for _, state in layer.groups)
