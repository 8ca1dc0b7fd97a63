"""From any detector's candidates to its rows, in shapes that no value changes, so that every step exports.

Boxes are (B, N, 4), and scores and labels (B, N).
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from tersa.models.network_spec import DETECTIONS


def best_rows(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """(B, DETECTIONS, 6), the best first. Rows of zeros follow those that have a score."""
    rows = torch.cat([boxes, scores[..., None], labels[..., None].to(boxes.dtype)], 2)
    best = scores.topk(min(DETECTIONS, scores.shape[1])).indices
    rows = picked(rows * (scores[..., None] > 0), best)
    return F.pad(rows, (0, 0, 0, DETECTIONS - rows.shape[1]))


def best_pairs(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best of some (B, N, classes) scores, with the place and the class of each."""
    best, chosen = scores.flatten(1).topk(min(count, scores.shape[1] * scores.shape[2]))
    return best, chosen // scores.shape[2], chosen % scores.shape[2]


def picked(table: Tensor, index: Tensor) -> Tensor:
    """Picks rows of each image's table."""
    return table.gather(1, index[..., None].expand(-1, -1, table.shape[2]))


def corners(boxes: Tensor) -> Tensor:
    """From each box's centre, width and height."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def clipped(boxes: Tensor, size: tuple[int, ...]) -> Tensor:
    """Cuts boxes at the edges of a picture of this (height, width)."""
    return boxes.clamp_min(0).minimum(boxes.new_tensor(size[::-1] * 2))


def suppressed(
    boxes: Tensor, scores: Tensor, labels: Tensor, overlap: float, lowest: float, most: int = DETECTIONS
) -> Tensor:
    """The scores, with 0 for each box that a better one of its label overlaps, and for those up to the `lowest`."""
    span = boxes.amax((1, 2), keepdim=True) - boxes.amin((1, 2), keepdim=True) + 1
    apart = boxes + span * labels[..., None]
    return scores * survivors(apart.detach(), scores.detach(), overlap, lowest, most)


@torch.library.custom_op("tersa::survivors", mutates_args=())
def survivors(boxes: Tensor, scores: Tensor, overlap: float, lowest: float, most: int) -> Tensor:
    """Gives 1 to each box that non-maximum suppression keeps. As one operator, it can become ONNX's own."""
    kept = torch.zeros_like(scores)
    for image in range(len(scores)):
        [places] = torch.where(scores[image] > lowest)
        kept[image, places[nms(boxes[image, places], scores[image, places], overlap)[:most]]] = 1
    return kept


survivors.register_fake(lambda boxes, scores, *_: torch.empty_like(scores))
