"""A user's ONNX file as a module. Running it shows what it gives, and whether it takes a batch."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from tersa.errors import TersaError, first_line
from tersa.graph.onnx_file import OnnxFile
from tersa.graph.session import RUNTIME_ERRORS
from tersa.models.runtime import Signed
from tersa.models.traced_spec import ArgMax, OutputType, Signature

LIBRARY = "ONNX Runtime"
ROUNDING = 1e-4  # relative, between an image's output alone and in a batch


class OnnxModule(nn.Module):
    """The file itself, in ONNX Runtime on the CPU, with as many threads as PyTorch has."""

    def __init__(self, file: OnnxFile, pixels: np.ndarray) -> None:
        """`pixels` are a test picture's."""
        super().__init__()
        try:
            self.session, self.file = file.session(torch.get_num_threads()), file
        except RUNTIME_ERRORS as error:
            cure = "If it has custom operators, export it with standard ones. If it is damaged, download it again."
            raise TersaError(f"ONNX Runtime cannot open {file.path}: {first_line(error)[:400]} {cure}") from error
        try:
            signature = self._with_output(file.signature, pixels)
        except RUNTIME_ERRORS as error:
            raise self._failed(pixels, error) from error
        self.run = Signed(self.session, signature)
        takes_batches = signature.batch is None and self._takes_batches(pixels)
        self.session.fixed_batch = None if takes_batches else signature.batch or 1
        self.file = replace(file, signature=signature.model_copy(update={"takes_batches": takes_batches}))

    def forward(self, pixels: Tensor) -> Tensor:
        try:
            return torch.from_numpy(self.run(pixels.cpu().numpy())).to(pixels.device)
        except RUNTIME_ERRORS as error:
            raise self._failed(pixels, error) from error

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _failed(self, pixels: Any, error: Exception) -> TersaError:
        size, batch = "×".join(map(str, pixels.shape[-2:])), self.session.fixed_batch or 1
        return TersaError(
            f"{self.file.path} does not run at {size} pixels, in a batch of {batch}: {first_line(error)[:400]}"
        )

    def _with_output(self, signature: Signature, pixels: np.ndarray) -> Signature:
        batch = signature.batch or 1
        outputs = self.session.every_output(signature.fed(pixels[None].repeat(batch, 0)))
        own, scores = outputs[0], outputs[-1]
        kind = scores.dtype.name if isinstance(scores, np.ndarray) else "no tensor"
        has_batch = np.shape(scores)[:1] == (batch,)
        if kind not in get_args(OutputType) or not scores.size or not (has_batch or batch == 1):
            raise TersaError(
                f"In {self.file.path}, {self.file.scores} is {kind} of shape {np.shape(scores)}, and Tersa needs a row "
                "of floats for each image. With --output-name, name the scores that it is made from."
            )
        found: dict[str, Any] = {"output_type": kind, "output_shape": scores.shape[has_batch:]}
        found["output_has_batch"] = has_batch or signature.batch is None
        if (axis := self.file.argmax_axis) is not None:
            shape = own.shape[own.shape[:1] == (batch,) and has_batch :]
            found["argmax"] = ArgMax(
                axis=axis % scores.ndim - scores.ndim, output_type=own.dtype.name, output_shape=shape
            )
        return signature.model_copy(update=found)

    def _takes_batches(self, pixels: np.ndarray) -> bool:
        """One may declare a free batch and reshape to one row, or round a whole batch by one scale."""
        batch = np.stack([pixels / 3, pixels, pixels[:, ::-1] / 2])
        with suppress(*RUNTIME_ERRORS, ValueError):
            alone, together = np.concatenate([self.run(one[None]) for one in batch]), self.run(batch)
            return alone.shape == together.shape and abs(alone - together).max() <= ROUNDING * abs(alone).max()
        return False
