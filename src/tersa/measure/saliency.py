"""Where in an image a model looks: Grad-CAM (arXiv 1610.02391), and what its attention layers attend to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tersa.models.hooks import watching
from tersa.models.layers import Block
from tersa.models.network_spec import LABEL, SCORE
from tersa.models.networks.base import Network
from tersa.models.spec import Run
from tersa.models.uniform import InWindows
from tersa.models.vit import ViT
from tersa.nn.csat.decoders import Decoder
from tersa.nn.local_global import LocalGlobalAttention
from tersa.nn.multi_head import MultiHeadAttention
from tersa.progress import track

FEWEST_TOKENS = 0.25  # as a share of the patches
OCCLUDED_GRID = 7


@dataclass(frozen=True)
class Saliency:
    """For one image. Each map is (rows, columns), and covers the model's input."""

    output: np.ndarray
    label: int | None  # that Grad-CAM is for
    grad_cam: np.ndarray | None
    attention: dict[str, np.ndarray]


def of_vit(vit: ViT, pixels: Tensor, label: int | None, groups: dict[int, np.ndarray]) -> Saliency:
    """Maps Grad-CAM and attention at the last block with tokens enough. `groups` come from `token_groups`."""
    arch = vit.spec.architecture
    steps = vit.spec.reduction.steps(arch)
    index = max(index for index, (entering, _) in enumerate(steps) if entering >= FEWEST_TOKENS * arch.patches)
    earlier = [holders[0] for number, holders in groups.items() if number <= index]
    block, protected = vit.blocks[index], vit.spec.protected[index]
    holders = earlier[-1] if earlier else np.arange(arch.patches)
    assert isinstance(block, Block)
    with torch.no_grad():
        state = vit.advance(vit.start(pixels), stop=index)
    state.x.requires_grad_()
    with torch.enable_grad(), _recording([block.attention]) as inputs:
        output = vit.finish(vit.advance(state, index))[0]
        normed, label = inputs[block.attention][1], _chosen(output, label, vit.labels is not None)
        gradient = None if label is None else torch.autograd.grad(output[label], normed)[0][0, protected:]

    def on_patches(per_token: Tensor) -> np.ndarray:
        return np.where(holders < 0, 0, per_token.detach().numpy()[holders]).reshape(arch.grid)

    sizes = torch.ones(normed.shape[:2]) if state.sizes is None else state.sizes
    at = vit.placement(normed, state.holders, index)
    _, queries, keys, _ = block.attention(normed, normed, sizes, at)
    rows = block.attention.sampled_map(queries, keys, sizes, at)[0]
    from_class = arch.class_token and (vit.spec.aggregates or arch.pooling not in ("mean", "attention"))
    per_patch = ((rows[0] if from_class else rows.mean(0)) / sizes[0].clamp_min(1))[protected:]
    cam = None if gradient is None else on_patches((normed[0, protected:] @ gradient.mean(0)).relu())
    title = "The class token's attention" if from_class else "Attention received"
    return Saliency(output.detach().numpy(), label, cam, {f"{title}, block {index + 1}": on_patches(per_patch)})


def of_network(network: Network, pixels: Tensor, label: int | None) -> Saliency:
    """Grad-CAM is from the backbone's maps."""
    layers = {
        module: f"Attention, stage {int(name.split('.')[2]) + 1}" if isinstance(module, InWindows) else "Attention"
        for name, module in network.named_modules()
        if isinstance(module, InWindows | LocalGlobalAttention | MultiHeadAttention)
        and hasattr(getattr(module, "attention", module), "received")  # a user's layer shows no map
    }
    with _recording(list(layers)) as inputs:
        with torch.no_grad():
            maps = [x.requires_grad_() for x in network.features(pixels)]
        with torch.enable_grad():
            output = network.finish(maps)[0]
            label, evidence = _evidence(network, output, label)
            gradients = [] if evidence is None else torch.autograd.grad(evidence, maps, materialize_grads=True)
    attention, cams = dict[str, np.ndarray](), []
    with torch.no_grad():
        for layer, title in layers.items():  # of several in a stage, the last remains
            received = layer.received(inputs[layer][0])
            sides = (
                {f"{title}, {side}": x for side, x in received.items()}
                if isinstance(received, dict)
                else {title: received}
            )
            attention |= {name: x[0].numpy() for name, x in sides.items()}
        for x, gradient in zip(maps, gradients, strict=False):
            # A mean gradient would spread each object's evidence over the image, so a detector's stays in place.
            weights = gradient if network.spec.detects else gradient.mean((2, 3), keepdim=True)
            cams.append(F.interpolate((weights * x).sum(1, keepdim=True).relu(), maps[0].shape[2:], mode="bilinear"))
    cam = torch.cat(cams).sum(0)[0].numpy() if cams else None
    return Saliency(output.detach().numpy(), label, cam, attention)


def by_occlusion(run: Run, pixels: np.ndarray, label: int | None, classifies: bool) -> Saliency:
    """Maps what the output loses as each square is blanked (arXiv 1311.2901). It needs no gradients."""
    output = run(pixels)[0]
    label = int(output.argmax()) if label is None and classifies else label
    edges = [np.linspace(0, side, OCCLUDED_GRID + 1).round().astype(int) for side in pixels.shape[2:]]
    losses = np.zeros((OCCLUDED_GRID, OCCLUDED_GRID))
    for row, column in track(list(np.ndindex(losses.shape)), "Blanking squares"):
        covered = pixels.copy()
        covered[..., slice(*edges[0][row : row + 2]), slice(*edges[1][column : column + 2])] = 0
        change = output - run(covered)[0]
        losses[row, column] = np.linalg.norm(change) if label is None else max(change[label], 0)
    return Saliency(output, label, None, {"Effect of blanking a square": losses})


def _evidence(network: Network, output: Tensor, label: int | None) -> tuple[int | None, Tensor | None]:
    """A class's logit, or the summed scores of its boxes: those that would be shown, or else its best."""
    if not network.spec.detects:
        label = _chosen(output, label, network.labels is not None)
        return label, None if label is None else output[label]
    label = int(output[0, LABEL]) if label is None else label
    scores = output[:, SCORE] * (output[:, LABEL] == label)
    if not scores.any():
        return label, None
    return label, scores[scores >= scores.max().clamp_max(network.spec.min_score)].sum()


def _chosen(output: Tensor, label: int | None, classifies: bool) -> int | None:
    return int(output.argmax()) if label is None and classifies else label


@contextmanager
def _recording(layers: list[nn.Module]) -> Iterator[dict[nn.Module, tuple[Tensor, ...]]]:
    inputs: dict[nn.Module, tuple[Tensor, ...]] = {}
    with watching(layers, lambda layer, given, _: inputs.update({layer: given})):
        yield inputs


@contextmanager
def recorded_coefficients(model: nn.Module) -> Iterator[dict[int, np.ndarray]]:
    """Collects what each sparse decoder, counted from 1, gives for the first sequence: (heads, tokens, atoms)."""
    found = dict[int, np.ndarray]()
    decoders: list[nn.Module] = [part for part in model.modules() if isinstance(part, Decoder)]

    def keep(decoder: nn.Module, _: object, output: tuple[Tensor, Tensor]) -> None:
        number, new = 1 + decoders.index(decoder), output[1][0].detach().float().cpu().numpy()
        found[number] = np.concatenate([found[number], new], 1) if number in found else new

    with watching(decoders, keep):
        yield found
