"""A model as it is served, in any runtime. It does not import torch."""

from typing import Literal

import numpy as np

from tersa.models.any_spec import AnySpec, signature_of
from tersa.models.traced_spec import Signature

Precision = Literal["fp32", "fp16", "fp8", "int8"]


class Runtime:
    """A target's files, opened. Any number of threads may call it at once."""

    name: str
    fixed_batch: int | None = None  # if each call must have just so many images

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The model's own and, if it has a draft, a column that is true where the draft accepted the image."""
        raise NotImplementedError

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.route(pixels)[0]

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and whether a draft accepted each image."""
        if (size := self.fixed_batch) and len(pixels) != size:
            padded = pixels[np.arange(len(pixels) + -len(pixels) % size) % len(pixels)]
            rows, drafted = zip(*map(self.route, np.split(padded, len(padded) // size)), strict=True)
            return np.concatenate(rows)[: len(pixels)], np.concatenate(drafted)[: len(pixels)]
        outputs, *flags = self.outputs(pixels)
        outputs = outputs if len(pixels) > 1 or outputs.shape[:1] == (1,) else outputs[None]  # a file may squeeze it
        return outputs, flags[0][:, 0] > 0 if flags else np.zeros(len(pixels), bool)


class FileRuntime(Runtime):
    """One file. If that ends in an argmax, its last output is the scores before that, and they take its place."""

    has_argmax = False

    def every_output(self, pixels: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        outputs = self.every_output(pixels)
        return [outputs[-1], *outputs[1:-1]] if self.has_argmax else outputs


class Signed(Runtime):
    """A file with a signature of its own, behind Tersa's usual one. `shape` is that of one image's output."""

    def __init__(self, runtime: Runtime, signature: Signature, shape: tuple[int, ...] | None = None) -> None:
        self.runtime, self.name, self.signature, self.shape = runtime, runtime.name, signature, shape

    def route(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs, drafted = self.runtime.route(self.signature.fed(pixels))
        return (outputs.reshape(-1, *self.shape) if self.shape else outputs).astype(np.float32), drafted


def as_signed(runtime: Runtime, spec: AnySpec) -> Runtime:
    """Makes a runtime take and give what Tersa's own models do, whatever its files' signature."""
    signature = signature_of(spec)
    return Signed(runtime, signature, spec.output_shape) if signature else runtime
