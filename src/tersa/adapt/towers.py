"""Token merging in the vision tower of a transformers model. Its blocks keep their weights, inputs and outputs."""

import inspect
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from tersa.adapt.source import inference, reproduces, sharing_weights
from tersa.errors import TersaError
from tersa.models.schedules import DEFAULT_KEEP_RATE, check_keep_rate, kept_shares
from tersa.nn.merged_stream import BlockParts, Stream
from tersa.nn.reducers import find_reducer
from tersa.nn.reducers.base import Site

REDUCTION = "tersa_reduction"  # in the config
REDUCTION_VERSION = 1
TOWER_REDUCER = "peaks"  # it can merge a blank page into one token, where pairs would merge its letters too
STREAMS = "tersa_streams"  # on a block's output, for the next block
PADDING_SIZE = 1e-9  # of a patch, so that nothing attends to it and it merges first
PREFIXES = {"CLIPEncoderLayer": 1, "SiglipEncoderLayer": 0, "Idefics3EncoderLayer": 0, "SmolVLMEncoderLayer": 0}
PACKED = "Qwen2VLVisionBlock"  # which takes all of its pictures' patches in one sequence


class TowerReduction(BaseModel, frozen=True, extra="forbid"):
    """Saved in config.json."""

    format_version: Literal[1] = 1
    reducer: str
    shares: tuple[float, ...] = Field(min_length=1)  # of a picture's patches, left after each block


def tower_blocks(model: nn.Module) -> list[Any]:
    """Returns the blocks of the model's vision tower."""
    if not (blocks := [part for part in model.modules() if type(part).__name__ in (*PREFIXES, PACKED)]):
        raise TersaError("Tokens can be merged only in the towers of CLIP, SigLIP, SmolVLM and Qwen2-VL.")
    return blocks


def with_keep_rate(model: Any, reducer: str | None, keep_rate: float | None) -> Any:
    """A copy whose tower keeps this share of its tokens at each of three blocks."""
    check_keep_rate(keep_rate)
    shares = kept_shares(len(tower_blocks(model)), keep_rate or DEFAULT_KEEP_RATE)
    return reduce_tower(model, TowerReduction(reducer=reducer or TOWER_REDUCER, shares=tuple(shares)))


def reduce_tower(model: Any, reduction: TowerReduction) -> Any:
    """The copy shares the original's weights, and leaves the original as it was."""
    if hasattr(model.config, REDUCTION):
        raise TersaError("This model's tokens are reduced already. Start from the original.")
    copied = sharing_weights(model, frozen=False)
    blocks = tower_blocks(copied)
    if len(blocks) != len(reduction.shares):
        raise TersaError(f"The tower has {len(blocks)} blocks, and its reduction is for {len(reduction.shares)}.")
    _check(blocks[0], _merging(blocks[0], reduction.reducer, 1))
    for block, share in zip(blocks, reduction.shares, strict=True):
        block.forward = _merging(block, reduction.reducer, share)
    setattr(copied.config, REDUCTION, reduction.model_dump(mode="json"))
    return copied


def _merging(block: Any, reducer: str, share: float) -> "_Merging":
    return (_Packed if type(block).__name__ == PACKED else _Merging)(block, reducer, share)


class _Merging:
    """Takes the place of a block's `forward`. The merged tokens travel on the tensor that it returns."""

    def __init__(self, block: Any, reducer: str, share: float) -> None:
        self.block, self.share, self.names = block, share, list(inspect.signature(block.forward).parameters)
        heads, width = self.sizes()
        self.reducer = find_reducer(reducer)(Site(PREFIXES.get(type(block).__name__, 0), heads, width, 1))
        if list(self.reducer.parameters()):
            raise TersaError(f"The reducer {reducer} has weights to learn, and this model is not trained here.")

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(self.names, args, strict=False)) | kwargs
        x = given["hidden_states"]
        streams = getattr(x, STREAMS, None) or self.streams(x, given)
        parts = BlockParts(self.sizes()[0], self.project, self.out, self.mlp)
        streams = [stream.through(parts, self.reducer, self.keep(stream)) for stream in streams]
        output = self.joined([stream.patches for stream in streams])
        setattr(output, STREAMS, streams)
        return output

    def keep(self, stream: Stream) -> int:
        return max(round(self.share * (stream.patches.shape[1] - self.reducer.prefix)), 1)

    def sizes(self) -> tuple[int, int]:
        return self.block.self_attn.num_heads, self.block.self_attn.embed_dim

    def streams(self, x: Tensor, given: dict[str, Any]) -> list[Stream]:
        if (attention_mask := given.get("attention_mask")) is None:
            return [Stream(x, x)]
        row = attention_mask.flatten(1)[:, : x.shape[1]]  # of a mask that is added to the logits, or says what is seen
        return [Stream(x, x, torch.where(row == 0 if row.is_floating_point() else row.bool(), 1, PADDING_SIZE))]

    def joined(self, patches: list[Tensor]) -> Tensor:
        return patches[0].view_as(patches[0])  # a tensor of its own, or it and its stream would keep each other alive

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        attention, x = self.block.self_attn, self.block.layer_norm1(x)
        return attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)

    def out(self, x: Tensor) -> Tensor:
        return self.block.self_attn.out_proj(x)

    def mlp(self, x: Tensor) -> Tensor:
        return self.block.mlp(self.block.layer_norm2(x))

    def example(self, x: Tensor) -> tuple[Any, ...]:
        """The block's arguments, for these tokens of one picture."""
        return x[None], None


class _Packed(_Merging):
    def sizes(self) -> tuple[int, int]:
        return self.block.attn.num_heads, self.block.attn.dim

    def streams(self, x: Tensor, given: dict[str, Any]) -> list[Stream]:
        lengths = given["cu_seqlens"].diff().tolist()
        rotations = torch.cat(given["position_embeddings"], -1).flatten(0, -2)
        pictures = zip(x[None].split(lengths, 1), rotations[None].split(lengths, 1), strict=True)
        return [Stream(patches, patches, rotation=rotation) for patches, rotation in pictures]

    def joined(self, patches: list[Tensor]) -> Tensor:
        return torch.cat(patches, 1)[0]

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.block.attn.qkv(self.block.norm1(x)).chunk(3, -1)

    def out(self, x: Tensor) -> Tensor:
        return self.block.attn.proj(x)

    def mlp(self, x: Tensor) -> Tensor:
        return self.block.mlp(self.block.norm2(x))

    def example(self, x: Tensor) -> tuple[Any, ...]:
        angles = x[:, : self.block.attn.head_dim // 2].float().repeat(1, 2)
        return x, torch.tensor([0, len(x)], device=x.device, dtype=torch.int32), (angles.cos(), angles.sin())


def _check(block: Any, ours: _Merging) -> None:
    """With nothing merged, it must give what the library's block gives."""
    weight = next(block.parameters())
    x = torch.randn(6, ours.sizes()[1], generator=torch.Generator().manual_seed(0)).to(weight)
    with inference(block):
        expected, actual = (run(*ours.example(x)).float() for run in (block.forward, ours))
    if not (
        reproduces(expected, actual) or (actual - expected).norm() < 8 * torch.finfo(x.dtype).eps * expected.norm()
    ):
        raise TersaError(f"This release of transformers has changed {type(block).__name__}. Upgrade Tersa.")
