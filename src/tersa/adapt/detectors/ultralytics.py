"""The ONNX files that Ultralytics exports. Their metadata and the shape of their output tell their forms apart."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tersa.adapt.detectors import rows
from tersa.adapt.sidecars import YOLOV5, is_rt_detr
from tersa.adapt.source import Original
from tersa.errors import TersaError
from tersa.models.detections import best_rows, corners, suppressed
from tersa.models.network_spec import BOX, LABEL, SCORE

MIN_SCORE, OVERLAP, LOWEST_SCORE = 0.25, 0.7, 0.001  # its defaults, and the lowest score that it validates with
YOLOV5_OVERLAP = 0.45


def describe(original: Original, metadata: Mapping[str, str], labels: Sequence[str]) -> Original:
    """`original` is the file as it is."""
    shape, columns, size = original.spec.output_shape, 4 + len(labels), original.spec.preprocess.crop
    read: Callable[[Tensor], Tensor]
    if metadata.get("head") == YOLOV5 and shape[1:] == (columns + 1,):
        read = _with_objectness
    elif rows.gives_rows(original):
        read = partial(_best_queries, size=size) if is_rt_detr(metadata) else rows.as_rows
    elif is_rt_detr(metadata) and shape[1:] == (columns,):
        read = partial(_every_query, size=size)
    elif len(shape) == 2 and shape[0] == columns:
        read = _every_anchor
    else:
        raise TersaError(
            f"This file gives {'×'.join(map(str, shape))} values per image, which fit no detector of Ultralytics' with "
            f"{len(labels)} classes. Check --classes, or export it again."
        )
    return rows.read_by(read, original, labels, MIN_SCORE)


def _every_anchor(output: Tensor, overlap: float = OVERLAP) -> Tensor:
    """(B, 4 + classes, anchors), with centres and sizes in pixels."""
    boxes, (scores, labels) = corners(output[:, BOX].mT), output[:, 4:].max(1)
    return best_rows(boxes, suppressed(boxes, scores, labels, overlap, LOWEST_SCORE), labels)


def _with_objectness(output: Tensor) -> Tensor:
    """YOLOv5's (B, anchors, 5 + classes). The chance of any object comes before that of each class."""
    scores = output[..., 4:5] * output[..., 5:]
    return _every_anchor(torch.cat([output[..., BOX], scores], 2).mT, YOLOV5_OVERLAP)


def _every_query(output: Tensor, size: tuple[int, int]) -> Tensor:
    """(B, queries, 4 + classes), from earlier versions."""
    return best_rows(_in_pixels(output, size), *output[..., 4:].max(2))


def _best_queries(output: Tensor, size: tuple[int, int]) -> Tensor:
    return best_rows(_in_pixels(output, size), output[..., SCORE], output[..., LABEL])


def _in_pixels(output: Tensor, size: tuple[int, int]) -> Tensor:
    """RT-DETR gives centres and sizes, as shares of the picture."""
    return corners(output[..., BOX]) * output.new_tensor(size[::-1] * 2)
