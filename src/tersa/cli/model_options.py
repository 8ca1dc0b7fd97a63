"""The flags that describe a model: one for each field of `Usage` that text can give."""

import inspect
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from tersa.options import Function, with_keywords

_of_model = partial(Option, rich_help_panel="The model")
_of_input = partial(Option, rich_help_panel="Its input, where that is not the model's own")

Weights = Annotated[
    Path | None, _of_model(help="A .safetensors, .pth, .bin or .ckpt file for the architecture that MODEL names.")
]
Classes = Annotated[
    Path | None, _of_model(help="A file with a class on each line: for CLIP or SigLIP, or to name a head's outputs.")
]


def _flags(
    task: Annotated[
        str | None,
        _of_model(
            help="What the outputs mean: classify, multilabel, regression, embedding, features, segment or detect."
        ),
    ] = None,
    weights: Weights = None,
    classes: Classes = None,
    output_name: Annotated[str | None, _of_model(help="One of several outputs.", metavar="NAME")] = None,
    scores: Annotated[
        str | None, _of_model(help="What they are, if their values do not show it.", metavar="logits|probabilities")
    ] = None,
    image_size: Annotated[int | None, _of_input(help="The side of the model's input, in pixels.")] = None,
    resize: Annotated[
        str | None, _of_input(help="The picture's shorter side, or its height and width.", metavar="256|H,W")
    ] = None,
    crop: Annotated[str | None, _of_input(help="The size of its centre, which is kept.", metavar="224|H,W")] = None,
    letterbox: Annotated[bool | None, _of_input(help="Fit the whole picture in, and pad it with grey.")] = None,
    interpolation: Annotated[str | None, _of_input(help="bilinear, bicubic, nearest, lanczos, box or hamming.")] = None,
    antialias: Annotated[bool | None, _of_input(help="Resize as Pillow does, or else as OpenCV does.")] = None,
    bgr: Annotated[bool | None, _of_input(help="Give the channels as blue, green and red.")] = None,
    mean: Annotated[
        str | None, _of_input(help="What is subtracted from pixels that run from 0 to 1.", metavar="R,G,B")
    ] = None,
    std: Annotated[str | None, _of_input(help="What they are then divided by.", metavar="R,G,B")] = None,
) -> None: ...


def describes_a_model(command: Function) -> Function:
    """Gives a command these flags, which it gets as `**described`."""
    return with_keywords(command, inspect.signature(_flags).parameters.values())
