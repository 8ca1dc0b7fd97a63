"""What an ONNX file's metadata, and the files beside it, state of its input and its outputs."""

import ast
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from tersa.adapt import from_timm, processors
from tersa.adapt.class_lists import names_in, read_names
from tersa.adapt.source import PROBLEM_TYPES
from tersa.adapt.usage import Usage
from tersa.errors import TersaError, first_line
from tersa.models.outputs import TaskName
from tersa.models.preprocess import Preprocess

MAX_BYTES = 10_000_000
CLASS_KEYS, CLASS_FILES = ("names", "classes", "labels"), ("classes.txt", "labels.txt")
CONFIG, PROCESSOR, PADDLE = "config.json", "preprocessor_config.json", "inference.yml"
METADATA = "the file's metadata"
YOLOV5, YOLOV5_SIDE = "YOLOv5", 640
PADDLE_STEPS = {"DecodeImage", "ResizeImage", "CropImage", "NormalizeImage", "ToCHWImage"}
PIXEL_FORMAT, PIXEL_RANGE, GAMMA = "Image.BitmapPixelFormat", "Image.NominalPixelRange", "Image.ColorSpaceGamma"
CHANNEL_ORDERS = {"gray8": None, "rgb8": "rgb", "rgba8": "rgb", "bgr8": "bgr"}
PIXEL_RANGES: dict[str, "Statistics"] = {
    "nominalrange_0_255": ((0,), (1 / 255,)),
    "normalized_0_1": ((0,), (1,)),
    "normalized_1_1": ((0.5,), (0.5,)),
    "nominalrange_16_235": ((-16 / 219,), (1 / 219,)),
}

Found = TypeVar("Found")
Labels = tuple[str, ...]
Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation


@dataclass(frozen=True)
class Sidecars:
    """Each finding comes with the name of its source. Sources that disagree are an error."""

    file: Path
    metadata: dict[str, str]

    def beside(self, name: str) -> Path:
        """A repository on the hub keeps its ONNX files in `onnx`, and their configs above that."""
        own = self.file.absolute().parent
        above = own.name == "onnx" and name in (CONFIG, PROCESSOR) and not (own / name).exists()
        return (own.parent if above else own) / name

    @cached_property
    def config(self) -> dict[str, Any]:
        return self._fields(CONFIG, json.loads)

    @cached_property
    def paddle(self) -> dict[str, Any]:
        return self._fields(PADDLE, lambda text: yaml.load(text, yaml.BaseLoader))  # a class may be called "no"

    @property
    def architectures(self) -> list[str]:
        return [str(name) for name in np.ravel(self.config.get("architectures") or [])]

    @property
    def task(self) -> TaskName | None:
        if any(name.endswith("ForSemanticSegmentation") for name in self.architectures):
            return "segment"
        return PROBLEM_TYPES.get(str(self.config.get("problem_type")))

    def preprocess(self, channels: int, usage: Usage) -> tuple[str, Preprocess] | None:
        readers = {
            METADATA: self._of_ultralytics,
            PROCESSOR: lambda: self._of_transformers(channels, usage),
            CONFIG: self._of_timm,
            PADDLE: self._of_paddle,
        }
        return self._agreed(readers, "preprocessing", "Remove the one that is not this model's.")

    def statistics(self) -> tuple[str, Statistics] | None:
        def read() -> Statistics | None:
            if not self.metadata.keys() >= {"mean", "std"}:
                return None
            mean, std = (np.ravel(_literal(self.metadata[key])).astype(float) for key in ("mean", "std"))
            if not (min(mean) >= 0 and min(std) > 0 and max(*mean, *std) < 1):
                raise ValueError("they could be for pixels that run from 0 to 1, or from 0 to 255")
            return tuple(mean.tolist()), tuple(std.tolist())

        def standard() -> Statistics | None:
            self._standard(GAMMA, {"srgb": None})
            return self._standard(PIXEL_RANGE, PIXEL_RANGES)

        readers = {METADATA: read, f"its {PIXEL_RANGE}": standard}
        return self._agreed(readers, "mean and std", "Pass --mean and --std.")

    def bgr(self) -> bool | None:
        """Whether the channels are reversed, if the file says."""
        readers = {METADATA: lambda: self._standard(PIXEL_FORMAT, CHANNEL_ORDERS)}
        stated = self._agreed(readers, "order of the channels", "Pass --bgr or --no-bgr.")
        return None if stated is None else stated[1] == "bgr"

    def _standard(self, key: str, meanings: Mapping[str, Found]) -> Found | None:
        """ONNX's own keys for an image, whose case does not matter."""
        stated = {name.lower(): text.strip().lower() for name, text in self.metadata.items()}.get(key.lower())
        if stated and stated not in meanings:
            raise ValueError(f"its {key} is {stated}, which Tersa does not make")
        return meanings[stated] if stated else None

    def labels(self) -> tuple[str, Labels] | None:
        readers: dict[str, Callable[[], Labels | None]] = {
            METADATA: lambda: _first(_literal(self.metadata[key]) for key in CLASS_KEYS if key in self.metadata),
            CONFIG: lambda: _first([self.config.get("id2label"), self.config.get("label_names")]),
            PADDLE: lambda: _first(
                step.get("label_list") for step in self.paddle.get("PostProcess", {}).values() if isinstance(step, dict)
            ),
        }
        for file in filter(Path.is_file, map(self.beside, CLASS_FILES)):
            readers[file.name] = partial(read_names, file)
        return self._agreed(readers, "classes", "Pass --classes.")

    def _agreed(self, readers: dict[str, Callable[[], Found | None]], what: str, cure: str) -> tuple[str, Found] | None:
        found = list[tuple[str, Found]]()
        for source, read in readers.items():
            try:
                value = read()
                found += [(source, value)] if value else []
            except TersaError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
                cause = first_line(error)[:200]
                raise TersaError(f"Cannot read the {what} of {self.file} in {source} ({cause}). {cure}") from error
        if other := next((source for source, value in found if value != found[0][1]), None):
            raise TersaError(f"{found[0][0]} and {other} differ on the {what} of {self.file}. {cure}")
        return found[0] if found else None

    def _fields(self, name: str, parse: Callable[[str], Any]) -> dict[str, Any]:
        if not (file := self.beside(name)).is_file():
            return {}
        try:
            if file.stat().st_size > MAX_BYTES:
                raise ValueError(f"it has over {MAX_BYTES:,} bytes")
            return dict(parse(file.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
            raise TersaError(f"{file} cannot be read ({first_line(error)[:200]}). Mend it, or move it.") from error

    def _of_ultralytics(self) -> Preprocess | None:
        if (task := ultralytics_task(self.metadata)) not in ("classify", "detect"):
            return None
        height, width = _literal(self.metadata["imgsz"])
        channels = int(self.metadata.get("channels", 3))
        plain = stretched((height, width), (0,) * channels, (1,) * channels)
        if task == "classify":
            return plain.updated(resize=height if height == width else (height, width), crop_rounding="nearest")
        if is_rt_detr(self.metadata):
            return plain.updated(antialias=False)
        if _literal(self.metadata.get("args", "{}")).get("dynamic"):  # it pads only to a multiple of its stride
            return plain.updated(antialias=False, free_size={"rounding": "nearest", "stride": self.metadata["stride"]})
        return plain.updated(antialias=False, letterbox=True)

    def _of_transformers(self, channels: int, usage: Usage) -> Preprocess | None:
        if not (file := self.beside(PROCESSOR)).is_file():
            return None
        return processors.reproduced(processors.saved_processor(str(file.parent)), channels, usage)[0]

    def _of_timm(self) -> Preprocess | None:
        stated = self.config.get("pretrained_cfg")
        return from_timm.preprocessing({"crop_mode": "center"} | stated) if stated else None

    def _of_paddle(self) -> Preprocess | None:
        if not self.paddle:
            return None
        steps = {name: own for step in self.paddle["PreProcess"]["transform_ops"] for name, own in step.items()}
        if unknown := steps.keys() - PADDLE_STEPS:
            raise ValueError(f"Tersa cannot reproduce its step {min(unknown)}")
        resize, normalize = steps["ResizeImage"], steps["NormalizeImage"]
        unit = round(255 * _quotient(normalize.get("scale", "1/255")), 4)
        mean, std = ([float(value) / unit for value in normalize[key]] for key in ("mean", "std"))
        crop = _sides(steps.get("CropImage", resize)["size"])
        sides = _sides(resize.get("resize_short") or resize["size"])
        geometry = {"resize": sides, "keep_shape": bool(resize.get("resize_short"))}  # it rounds the longer side
        by_opencv, kind = resize.get("backend", "cv2").lower() != "pil", (resize.get("interpolation") or "").lower()
        kind = "bilinear" if kind in ("", "null", "none", "~", "linear") else kind
        filtering = {"interpolation": kind, "antialias": not by_opencv}
        order = {"bgr": (steps.get("DecodeImage") or {}).get("to_rgb", "true").lower() == "false"}
        return Preprocess.model_validate(stretched(crop, mean, std).model_dump() | geometry | filtering | order)


def ultralytics_task(metadata: Mapping[str, str]) -> str | None:
    """What a file does, if Ultralytics exported it."""
    return metadata.get("task") if metadata.get("author") == "Ultralytics" else None


def as_yolov5(size: Iterable[int | None], has_masks: bool) -> dict[str, str]:
    """What later files of Ultralytics' would state of such a detector, for an input of this height and width."""
    sides = [side or YOLOV5_SIDE for side in size]
    return {"author": "Ultralytics", "task": "segment" if has_masks else "detect", "head": YOLOV5, "imgsz": str(sides)}


def is_rt_detr(metadata: Mapping[str, str]) -> bool:
    """For such a file. Earlier versions name the model only in their description."""
    return "detr" in metadata.get("head", metadata.get("description", "").partition(" model")[0]).lower()


def stretched(size: tuple[int, int], mean: Iterable[float], std: Iterable[float]) -> Preprocess:
    """The whole picture, in RGB, resized to this height and width."""
    return Preprocess(
        resize=size, crop=size, interpolation="bilinear", mean=tuple(mean), std=tuple(std), transparency="ignored"
    )


def _literal(text: str) -> Any:
    """Metadata is text: JSON, a value as Python prints it, or a list with commas."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return [part.strip() for part in text.split(",")]


def _first(candidates: Iterable[Any]) -> Labels | None:
    """Each is a list of names, a table of them by number, or something else. transformers makes up LABEL_0."""
    return next((tuple(names) for names in map(names_in, candidates) if names and names[0] != "LABEL_0"), None)


def _sides(size: str | list[str]) -> tuple[int, int]:
    """Paddle gives the width first."""
    return (int(size), int(size)) if isinstance(size, str) else (int(size[1]), int(size[0]))


def _quotient(text: str) -> float:
    """As in 0.0039 or 1.0/255.0."""
    above, _, below = text.partition("/")
    return float(Fraction(above) / Fraction(below or 1))
