"""What torchvision's detectors do with their maps, for one image and in steps that export.

Its own code drops candidates as it goes. Here they stay, with a score of 0.
"""

from typing import Any

import torch
from torch import Tensor
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_area, roi_align

from tersa.models.detections import best_pairs, best_rows, clipped, picked, suppressed

SMALLEST_BOX = 1e-2  # of Faster R-CNN's, in pixels

Maps = dict[str, Tensor]


def one_stage_rows(detector: Any, frames: ImageList, maps: Maps) -> Tensor:
    """For FCOS, RetinaNet and SSD."""
    levels = list(maps.values())
    outputs, [anchors] = detector.head(levels), detector.anchor_generator(frames, levels)
    coder, logits = detector.box_coder, outputs["cls_logits"]
    decode = coder.decode if isinstance(detector, detection.FCOS) else coder.decode_single
    if isinstance(detector, detection.ssd.SSD):
        scores, places, labels = _best_of_each_class(logits.softmax(-1), detector.topk_candidates)
    else:
        chances = logits.sigmoid()
        chances = (chances * outputs["bbox_ctrness"].sigmoid()).sqrt() if "bbox_ctrness" in outputs else chances
        scores, places, labels = _best_of_each_level(chances, levels, detector.topk_candidates)
    boxes = decode(outputs["bbox_regression"][0, places[0]], anchors[places[0]])
    return _finished(detector, clipped(boxes[None], frames.image_sizes[0]), scores, labels)


def two_stage_rows(detector: Any, frames: ImageList, maps: Maps) -> Tensor:
    """For Faster R-CNN. Its class 0 is the background."""
    heads, size = detector.roi_heads, frames.image_sizes[0]
    proposals, is_proposal = _proposals(detector.rpn, frames, list(maps.values()))
    pooled, order = _pooled(heads.box_roi_pool, maps, proposals, size)
    logits, offsets = heads.box_predictor(heads.box_head(pooled))
    boxes = clipped(heads.box_coder.decode(offsets, [proposals[order]])[:, 1:], size)
    scores = logits.softmax(-1)[:, 1:] * is_proposal[order, None] * _is_large(boxes, SMALLEST_BOX)
    labels = torch.arange(1, logits.shape[1]).expand_as(scores)
    return _finished(heads, boxes.reshape(1, -1, 4), scores.reshape(1, -1), labels.reshape(1, -1))


def _finished(limits: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    scores = suppressed(boxes, scores, labels, limits.nms_thresh, limits.score_thresh, limits.detections_per_img)
    return best_rows(boxes, scores, labels)


def _best_of_each_class(chances: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    scores, places = chances[0, :, 1:].T.topk(min(count, chances.shape[1]))
    labels = torch.arange(1, chances.shape[2])[:, None].expand_as(places)
    return scores.reshape(1, -1), places.reshape(1, -1), labels.reshape(1, -1)


def _best_of_each_level(chances: Tensor, levels: list[Tensor], count: int) -> tuple[Tensor, Tensor, Tensor]:
    anchors = _anchors_by_level(chances.shape[1], levels)
    best = [best_pairs(own, count) for own in chances.split(anchors, 1)]
    scores, places, labels = zip(*best, strict=True)
    places = tuple(own + sum(anchors[:level]) for level, own in enumerate(places))
    return torch.cat(scores, 1), torch.cat(places, 1), torch.cat(labels, 1)


def _anchors_by_level(anchors: int, levels: list[Tensor]) -> list[int]:
    positions = [level.shape[2] * level.shape[3] for level in levels]
    return [one * anchors // sum(positions) for one in positions]


def _proposals(rpn: Any, frames: ImageList, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Always as many, and whether each is a real one."""

    def by_anchor(maps: list[Tensor], width: int) -> Tensor:
        return torch.cat([one.permute(0, 2, 3, 1).reshape(1, -1, width) for one in maps], 1)

    (logits, offsets), [anchors] = rpn.head(levels), rpn.anchor_generator(frames, levels)
    logits, places, _ = _best_of_each_level(by_anchor(logits, 1), levels, rpn.pre_nms_top_n())
    boxes = rpn.box_coder.decode_single(by_anchor(offsets, 4)[0, places[0]], anchors[places[0]])
    boxes = clipped(boxes[None], frames.image_sizes[0])
    ends = torch.tensor(_anchors_by_level(len(anchors), levels)).cumsum(0)
    of_level = (places[..., None] >= ends).sum(-1)
    scores = logits.sigmoid() * _is_large(boxes, rpn.min_size)
    scores = suppressed(boxes, scores, of_level, rpn.nms_thresh, rpn.score_thresh, rpn.post_nms_top_n())
    scores, best = scores.topk(min(rpn.post_nms_top_n(), scores.shape[1]))
    return picked(boxes, best)[0], scores[0] > 0


def _pooled(pool: Any, maps: Maps, boxes: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Each box's features from the map that suits its size, and the order of the boxes that they are in."""
    levels = [level for name, level in maps.items() if name in pool.featmap_names]
    halvings = [min(range(12), key=lambda n: abs(2**n * one.shape[2] / size[0] - 1)) for one in levels]
    suited = (pool.canonical_level + (box_area(boxes).sqrt() / pool.canonical_scale).log2() + 1e-6).floor()
    suited = suited.clamp(halvings[0], halvings[-1]) - halvings[0]
    regions, pooled, order = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1), [], []
    for number, (level, count) in enumerate(zip(levels, halvings, strict=True)):
        order.append((suited == number).nonzero()[:, 0])
        pooled.append(roi_align(level, regions[order[-1]], pool.output_size, 2.0**-count, pool.sampling_ratio))
    every = torch.arange(len(boxes))  # which gives the trace its fixed length back
    return torch.cat(pooled)[every], torch.cat(order)[every]


def _is_large(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= side
