"""A known ViT inside another module. Its blocks become ours, and what comes before and after them stays the user's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tersa.adapt.importer import describe, import_vit, is_known, probe_pixels
from tersa.adapt.mapping import arguments_of, first_argument
from tersa.adapt.source import FunctionModule, Original, Source, reproduces, sharing_weights
from tersa.adapt.usage import Usage
from tersa.errors import Unsupported, first_line
from tersa.models.preprocess import Preprocess
from tersa.models.vit import ViT


@dataclass(frozen=True)
class Split:
    """The module is `after(vit(before(pixels)))`, with the tokens spread out as `Wrapper` does."""

    before: FunctionModule | None
    vit: ViT
    after: FunctionModule
    backbone: str  # its class


def split_around_backbone(original: Original) -> Split | None:
    """Cuts a module at the blocks of the largest known ViT in it. With no such ViT, it returns None."""
    vits = {name: part for name, part in original.module.named_modules() if _patch_embedding(part) and is_known(part)}
    failure = None
    for name in sorted(vits, key=lambda name: -sum(weight.numel() for weight in vits[name].parameters())):
        try:
            return _split(original, name)
        except Unsupported as error:
            failure = failure or error
    if failure:
        raise failure
    return None


def _patch_embedding(backbone: nn.Module) -> nn.Conv2d | None:
    first = next((part for part in backbone.modules() if isinstance(part, nn.Conv2d)), None)
    return first if first and first.kernel_size == first.stride else None


def _split(original: Original, name: str) -> Split:
    backbone, pixels = original.module.get_submodule(name), probe_pixels(original.spec.preprocess)
    embedding = _patch_embedding(backbone)
    assert embedding is not None
    inner = first_argument(arguments_of(embedding, lambda: original(pixels)))
    # Only its shape matters, as no picture goes through it.
    size = inner.shape[2], inner.shape[3]
    shape = Preprocess(resize=size, crop=size, interpolation="bilinear", mean=(0.5,), std=(0.25,))
    source = describe(backbone, Usage(preprocess=shape.with_channels(inner.shape[1]), task="features"))
    vit, (before, after) = import_vit(source), _ends(original, source)
    bare = _changed(vit, final_norm="none")
    with torch.no_grad():
        try:
            tokens = bare(inner)
            output = after(tokens)
        except Exception as error:  # from the module's own code
            raise Unsupported(
                f"Its {type(backbone).__name__} could not be taken out of it ({first_line(error)})."
            ) from error
        if not reproduces(original(pixels), output):
            raise Unsupported(
                f"It needs more than the last block of its {type(backbone).__name__}, such as earlier blocks, the "
                "pixels themselves or a second pass."
            )
        prefix = vit.spec.architecture.prefix
        tokens[:, prefix:] = tokens[:, :1]
        reads_patches = not (prefix and torch.allclose(after(tokens), output, rtol=1e-6, atol=0))
    unchanged = inner.shape == pixels.shape and torch.equal(inner, pixels)
    return Split(
        None if unchanged else before,
        bare if reads_patches else _changed(bare, pooling="prefix"),
        after,
        type(backbone).__name__,
    )


def _changed(vit: ViT, **fields: Any) -> ViT:
    spec = vit.spec.model_copy(update={"architecture": vit.spec.architecture.model_copy(update=fields)})
    return ViT.from_weights(spec, {name: x for name, x in vit.state_dict().items() if not name.startswith("norm.")})


def _ends(original: Original, source: Source) -> tuple[FunctionModule, FunctionModule]:
    """Each runs a copy of the module whose blocks do nothing. Tracing drops what does not lead to the result."""
    names = {part: name for name, part in original.module.named_modules()}
    blocks = [source.parts[f"blocks.{index}"] for index in range(source.spec.architecture.depth)]
    if not all(block in names for block in (*blocks, source.parts["embed"])):
        raise Unsupported(f"Its {type(source.module).__name__} runs only as a changed copy.")
    module = sharing_weights(original.module).eval()
    copies = [module.get_submodule(names[block]) for block in blocks]
    for block in copies:
        block.forward = lambda *args, **kwargs: first_argument((args, kwargs))

    def before(module: nn.Module, pixels: Tensor) -> Tensor:
        seen: list[Tensor] = []
        embedding = module.get_submodule(names[source.parts["embed"]])
        with embedding.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            original.forward(module, pixels)
        return seen[0]

    def after(module: nn.Module, tokens: Tensor) -> Tensor:
        with copies[-1].register_forward_hook(lambda *_: tokens):
            return original.forward(module, tokens.new_zeros(len(tokens), *original.spec.preprocess.shape))

    return FunctionModule(module, before), FunctionModule(module, after)
