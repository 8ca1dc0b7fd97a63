"""From a picture to a model's input."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, field_validator, model_validator

from tersa.errors import TersaError
from tersa.models.bit_depth import PixelRange, read_pixel_range
from tersa.models.free_size import FreeSize
from tersa.models.picture import Picture, Transparency, Warn, bands, decoded, decodes_smaller
from tersa.models.resampling import KERNELS, without_antialias
from tersa.progress import notice

MAX_CHANNELS = 256
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as in Pillow's conversion to grey
PADDING = 114  # the grey around a letterboxed picture, as in YOLO
STRIP = 16  # a picture that is resized to over so many times the crop's area

Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]


class Preprocess(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Resize, crop the centre, then (pixel / 255 − mean) / std. Sizes are (height, width).

    `mean` and `std` have a value per channel. With one, a picture is read as grey, and with three as RGB. With any
    other number, it must have that many bands.
    """

    resize: PositiveInt | tuple[PositiveInt, PositiveInt]  # one number is the shorter side, or a letterbox's longer
    crop: tuple[PositiveInt, PositiveInt]
    interpolation: Interpolation
    mean: tuple[float, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    std: tuple[PositiveFloat, ...]
    # Where the margin is odd, transformers rounds the crop's offset down and torchvision to the nearest even.
    crop_rounding: Literal["down", "nearest"] = "down"
    pixel_range: PixelRange | None = None  # black and white, in pictures of more than 8 bits
    bgr: bool = False  # the channels are reversed before they are normalised
    transparency: Transparency = "white"
    keep_shape: bool = False  # with a `resize` of two sides, the picture is scaled to cover them, and not stretched
    reduced_decoding: bool = False  # a large JPEG is decoded at a fraction of its size
    device_decoding: bool = False  # where a GPU serves the model, it may decode and resize a JPEG; `read` never does
    letterbox: bool = False  # the picture is scaled to fit inside `resize`, and padded to `crop`
    antialias: bool = True  # as in Pillow; without it, as in OpenCV
    free_size: FreeSize | None = None  # with a letterbox it is padded to `crop`; without one, `crop` is a square's
    reduce_labels: bool = False  # in a segmenter's true masks, 0 is left out and the classes count from 1

    _read_range = field_validator("pixel_range", mode="before")(read_pixel_range)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std must each have one value per channel")
        if not (self.antialias or self.interpolation in KERNELS):
            raise ValueError(f"without antialias, the interpolation must be {' or '.join(KERNELS)}")
        if self.letterbox and not self.free_size and (self.keep_shape or (np.array(self.resize) > self.crop).any()):
            raise ValueError("a letterbox crops nothing, so its resize must fit inside its crop")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the model's input, for one image."""
        return len(self.mean), *self.crop

    @property
    def in_bands(self) -> bool:
        """Whether the channels are neither grey nor RGB."""
        return len(self.mean) not in (1, 3)

    @property
    def crops(self) -> bool:
        """Whether a part of some pictures is lost."""
        return not (self.letterbox or self.free_size) and (self.resize != self.crop or self.keep_shape)

    @property
    def varies(self) -> bool:
        """Whether each picture gets a size of its own."""
        return bool(self.free_size) and not self.letterbox

    def own_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The height and width that the model's own library gives a picture of this (width, height)."""
        free = self.free_size
        return free.padded(free.resized(*size[::-1], self.resize)) if free else self.crop

    def on_canvas(self, canvas: tuple[int, int] | None) -> Self:
        """Returns a copy that pads a free size to this height and width or, with None, leaves it free."""
        return self.model_copy(update={"letterbox": True, "crop": canvas} if canvas else {"letterbox": False})

    def for_picture(self, size: tuple[int, int]) -> Self:
        """Returns one whose `crop` is the input's size, for a picture of this (width, height)."""
        return self.on_canvas(self.own_size(size)) if self.varies else self

    @property
    def layers(self) -> int:
        """How many layers `read` gives."""
        return len(self.mean) if self.in_bands else 3

    def __call__(self, image: Picture) -> np.ndarray:
        """(C, H, W) float32, from a path, a file's bytes, a PIL image or an array."""
        return self.normalize(self.read(image, lambda note: notice(note, always=True))[None])[0]

    def read(self, picture: Picture, warn: Warn = lambda _: None) -> np.ndarray:
        """(H, W, 3) uint8, or a layer per band: any picture, decoded, resized and cropped."""
        if self.in_bands:
            return np.stack([self.fit(band) for band in bands(picture, len(self.mean))], -1)
        with self.decoded(picture, warn) as image:
            return self.fit(image)

    def decoded(self, picture: Picture, warn: Warn = lambda _: None) -> AbstractContextManager[Image.Image]:
        if self.in_bands:
            raise TersaError(f"This job reads only grey and RGB pictures, and the model takes {len(self.mean)} bands.")
        needed_side = self.longest_side if self.reduced_decoding else None
        return decoded(picture, needed_side, self.pixel_range, self.transparency, warn)

    def could_reduce(self, picture: Picture) -> bool:
        """Whether turning on reduced decoding would change this readable picture."""
        return not (self.reduced_decoding or self.in_bands) and decodes_smaller(picture, self.longest_side)

    def fit(self, image: Image.Image) -> np.ndarray:
        """(H, W, 3) uint8: an RGB picture, resized and then cropped or padded."""
        if self.varies:
            return self.for_picture(image.size).fit(image)
        (height, width), (top, left) = self.placement(image.height, image.width)
        if min(top, left) >= 0:
            return self._window(image, (height, width), (left, top, left + self.crop[1], top + self.crop[0]))
        padded = Image.new(image.mode, self.crop[::-1], (PADDING * self.letterbox,) * len(image.getbands()))
        padded.paste(Image.fromarray(self._window(image, (height, width), (0, 0, width, height))), (-left, -top))
        return np.asarray(padded)

    def extent(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Where a picture of this (width, height) lies in the input: its left, top, right and bottom, as shares."""
        (height, width), (top, left) = self.placement(*size[::-1])
        rows, columns = self.crop
        return -left / columns, -top / rows, (width - left) / columns, (height - top) / rows

    def frame(self, size: tuple[int, int]) -> np.ndarray:
        """The same, in the input's pixels."""
        fixed = self.for_picture(size)
        return np.multiply(fixed.extent(size), fixed.crop[::-1] * 2)

    def placement(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The height and width that a picture is resized to, and the top and left of the crop in that."""
        resized = self._resized(height, width)
        return resized, self._offset(*resized)

    def _offset(self, height: int, width: int) -> tuple[int, int]:
        """Of the crop in a resized picture."""
        rounded = int if self.crop_rounding == "down" or self.letterbox else round
        return rounded((height - self.crop[0]) / 2), rounded((width - self.crop[1]) / 2)

    def _window(self, image: Image.Image, size: tuple[int, int], window: tuple[int, int, int, int]) -> np.ndarray:
        if not self.antialias:
            return without_antialias(np.asarray(image), size, window, self.interpolation)
        (height, width), resample = size, Image.Resampling[self.interpolation.upper()]
        if window == (0, 0, width, height) or height * width <= STRIP * self.crop[0] * self.crop[1]:
            resized = image.resize((width, height), resample)
            return np.asarray(resized if window == (0, 0, width, height) else resized.crop(window))
        # A long strip could take gigabytes once resized, so resize only what the crop keeps. It rounds differently.
        x, y = image.width / width, image.height / height
        source = (window[0] * x, window[1] * y, min(window[2] * x, image.width), min(window[3] * y, image.height))
        return np.asarray(image.resize(self.crop[::-1], resample, box=source))

    def from_rgb(self, image: Image.Image) -> np.ndarray:
        """Fits a stand-in picture as `read` would. Its colours repeat to fill any number of bands."""
        return self.fit(image)[..., np.arange(self.layers) % 3]

    def normalize(self, pictures: np.ndarray) -> np.ndarray:
        """(B, H, W, 3) uint8 to (B, C, H, W) float32."""
        if len(self.mean) == 1:
            pictures = (pictures * LUMA).sum(-1, keepdims=True).round()
        pixels = (pictures[..., ::-1] if self.bgr else pictures).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        pixels -= 255 * np.array(self.mean, np.float32)[:, None, None]
        pixels /= 255 * np.array(self.std, np.float32)[:, None, None]
        return pixels

    def updated(self, **fields: Any) -> Self:
        """A copy with a user's changes, once they are checked."""
        try:
            return self.model_validate(vars(self) | fields)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise TersaError(f"The options for the preprocessing do not go together: {cause}.") from error

    def at_size(self, side: int) -> Self:
        """Returns a copy for a square crop of this side, with the same margin."""
        if free := self.free_size:
            return self if side == self.shortest_side else self._free_at(side, free)
        resize: int | tuple[int, ...]
        if isinstance(self.resize, int):
            resize = round(self.resize * side / min(self.crop))
        else:
            resize = tuple(round(whole * side / crop) for whole, crop in zip(self.resize, self.crop, strict=True))
        return self.model_copy(update={"resize": resize, "crop": (side, side)})

    def _free_at(self, side: int, free: FreeSize) -> Self:
        longest = free.longest and round(free.longest * side / self.shortest_side)
        sizes = {"resize": side if isinstance(self.resize, int) else (side, side), "crop": (side, side)}
        return self.model_copy(update=sizes | {"free_size": free.model_copy(update={"longest": longest})})

    def uncropped(self) -> Self:
        return self.model_copy(update={"resize": self.crop, "keep_shape": False})

    def with_channels(self, count: int) -> Self:
        """Returns a copy for so many channels. If that number is new, each gets the mean statistics."""
        if count == len(self.mean):
            return self
        return self.model_copy(
            update={name: (float(np.mean(getattr(self, name))),) * count for name in ("mean", "std")}
        )

    def with_range(self, pixel_range: PixelRange | None) -> Self:
        return self.model_copy(update={"pixel_range": pixel_range or self.pixel_range})

    def with_reduced_decoding(self, reduced: bool = True) -> Self:
        return self.model_copy(update={"reduced_decoding": reduced})

    def without_device_decoding(self) -> Self:
        return self.model_copy(update={"device_decoding": False})

    def to_train(self, pixel_range: PixelRange | None) -> Self:
        """A new model sees pictures as a viewer does. Without its transparency, a black drawing could be all black.

        It learns from large JPEGs at a reduced size, as it will be served.
        """
        return self.with_range(pixel_range).with_reduced_decoding().model_copy(update={"transparency": "white"})

    def with_statistics(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> Self:
        """Each is one value, or one per channel."""
        given, channels = {"mean": mean or self.mean, "std": std or self.std}, len(self.mean)
        if {len(values) for values in given.values()} - {1, channels}:
            raise TersaError(f"The model takes {channels} channels, so --mean and --std need that many values, or one.")
        return self.model_copy(update={name: tuple(x) * (channels // len(x)) for name, x in given.items()})

    def check_batch(self, shape: Sequence[int]) -> None:
        if tuple(shape[1:]) != self.shape:
            raise TersaError(
                f"This model takes pixels of shape (batch, {', '.join(map(str, self.shape))}), not {tuple(shape)}. "
                "Pass each picture through model.preprocess, and stack the results."
            )

    @property
    def longest_side(self) -> int:
        return self.resize if isinstance(self.resize, int) else max(self.resize)

    @property
    def shortest_side(self) -> int:
        return self.resize if isinstance(self.resize, int) else min(self.resize)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if self.free_size:  # it shrinks further only if it would not fit
            height, width = self.free_size.resized(height, width, self.resize)
            shrinking = max(height / self.crop[0], width / self.crop[1], 1)
        elif self.letterbox:
            shrinking = float((np.array([height, width]) / self.resize).max())
        elif isinstance(self.resize, int):
            shorter = min(height, width)
            return height * self.resize // shorter, width * self.resize // shorter
        elif self.keep_shape:
            shrinking = min(height / self.resize[0], width / self.resize[1])
        else:
            return self.resize
        return max(round(height / shrinking), 1), max(round(width / shrinking), 1)
