"""The ways in which cameras and pipelines spoil a picture, each at a random strength."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

Degradation = Callable[[Image.Image, np.random.Generator], Image.Image]


def _blurred(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.7, 2)))


def _darkened(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.3, 0.7))


def _compressed(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """At a larger size, as a file's blocks shrink when it is resized for the model."""
    scale = random.uniform(1, 1.5)
    larger = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    larger.save(file, "JPEG", quality=int(random.integers(5, 21)))
    return Image.open(file).resize(image.size, Image.Resampling.BILINEAR)


def _noisy(image: Image.Image, random: np.random.Generator) -> Image.Image:
    noise = random.normal(0, random.uniform(6, 20), (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


DEGRADATIONS: list[Degradation] = [_blurred, _darkened, _compressed, _noisy]
