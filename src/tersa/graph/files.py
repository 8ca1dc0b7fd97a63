"""An ONNX model's files, as bytes."""

from typing import Self, cast

ONNX = "model.onnx"
ONNX_DATA = "model.onnx.data"  # the weights of a model.onnx that would pass 2 GB
INPUT = "pixel_values"  # of model.onnx, unless it replaces a file with another
SCORES = "tersa/scores"  # inside a file that ends in an argmax

Files = dict[str, bytes]  # by name


class WithExternalData(bytes):
    """An ONNX file whose weights are too large for it, and so lie in a second file."""

    data: bytes

    def __new__(cls, model: bytes, data: bytes | bytearray) -> Self:
        joined = super().__new__(cls, model)
        joined.data = cast(bytes, data)
        return joined


def onnx_files(model: bytes) -> dict[str, bytes]:
    """Returns a model's one or two files, by their names in a saved folder."""
    data = getattr(model, "data", None)
    return {ONNX: model} | ({ONNX_DATA: data} if data else {})


def onnx_model(files: Files) -> bytes:
    """Joins the files that `onnx_files` gave."""
    return WithExternalData(files[ONNX], files[ONNX_DATA]) if ONNX_DATA in files else files[ONNX]
