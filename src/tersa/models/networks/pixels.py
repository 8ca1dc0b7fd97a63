"""A classifier that reads an image as a row of grey pixels, as in Long Range Arena."""

from typing import Any

import torch
from torch import Tensor, nn

from tersa.models.attentions import sequence_attention
from tersa.models.sequence.attentions import Place
from tersa.models.sequence.layer import NORM_EPSILON, Layer
from tersa.models.sequence.parts import rotary_embedding
from tersa.models.sequence.spec import Mixing

WIDTH, HEADS, INNER, DEPTH = 64, 2, 128, 2


class PixelTransformer(nn.Module):
    """It has the two halves of a timm backbone, so all that trains or explains one of those takes it too."""

    def __init__(self, size: tuple[int, int], classes: int, mixing: Mixing) -> None:
        super().__init__()
        length = size[0] * size[1]
        self.embedding, self.positions = nn.Linear(1, WIDTH), nn.Parameter(0.5 * torch.randn(length, WIDTH))
        places = (Place(WIDTH, HEADS, mixing, number, length) for number in range(DEPTH))
        self.layers = nn.ModuleList(Layer[Any](sequence_attention(place), WIDTH, INNER) for place in places)
        self.norm, self.head = nn.RMSNorm(WIDTH, NORM_EPSILON), nn.Linear(WIDTH, classes) if classes else nn.Identity()

    def forward_features(self, pixels: Tensor) -> Tensor:
        x = self.embedding(pixels.mean(1).flatten(1)[..., None]) + self.positions
        rope = rotary_embedding(0, x, WIDTH // HEADS)
        for layer in self.layers:
            x = layer(x, rope)
        return self.norm(x).mT.unflatten(2, pixels.shape[2:])

    def forward_head(self, features: Tensor) -> Tensor:
        return self.head(features.mean((2, 3)))

    def get_classifier(self) -> nn.Module:
        return self.head
