"""A user's own module, as a layer to time: its width, and whether it takes sequences or maps."""

import copy

import torch
from torch import Tensor, nn

from tersa.errors import TersaError, first_line


class _SelfAttention(nn.Module):
    """torch's own layer takes its queries, keys and values apart, and returns its map too."""

    def __init__(self, layer: nn.MultiheadAttention) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.layer.batch_first else x.transpose(0, 1)
        return self.layer(x, x, x, need_weights=False)[0]


def own_copy(module: nn.Module) -> nn.Module:
    """Returns a float32 copy that takes one tensor."""
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    return _SelfAttention(module) if isinstance(module, nn.MultiheadAttention) else module


def stated_sizes(module: nn.Module) -> dict[str, int]:
    """The `width` that its first layer reads, and its `heads`, as far as it shows them."""
    places = {"width": ("embed_dim", "dim", "in_features", "in_channels"), "heads": ("num_heads", "heads")}
    sizes = {}
    for size, names in places.items():
        found = (getattr(part, name, None) for part in module.modules() for name in names)
        if first := next((value for value in found if isinstance(value, int) and value > 1), None):
            sizes[size] = first
    return sizes


@torch.no_grad()
def takes_sequences(module: nn.Module, sequence: Tensor, feature_map: Tensor) -> bool:
    """Whether it runs on the sequence. If not, it must run on the map."""
    problems = []
    for x in sequence, feature_map:
        try:
            module(x)
            return x is sequence
        except Exception as error:  # from the user's own code
            problems.append(f"{tuple(x.shape)} ({first_line(error)})")
    raise TersaError(
        f"{type(module).__name__} runs neither on a sequence of shape {problems[0]}, nor on a map of shape "
        f"{problems[1]}. State its width, and the lengths that it takes."
    )
