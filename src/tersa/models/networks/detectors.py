"""Detectors: a feature pyramid under torchvision's FCOS or Mask R-CNN heads. Their output is described in `spec`."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from tersa.models.detections import best_pairs, best_rows, clipped, picked, suppressed
from tersa.models.hooks import watching
from tersa.models.network_spec import DETECTIONS, LABEL, MASK_SIDE, SCORE, NetworkSpec
from tersa.models.networks.base import Network
from tersa.models.networks.static import two_stage_rows
from tersa.nn.precision import full_precision

Target = dict[str, Tensor]  # "boxes", "labels" and perhaps "masks", for one image

CANDIDATES = 1500
LOWEST_SCORE = 0.05
OVERLAP = 0.6  # of two boxes of one class that overlap more, the weaker is dropped


class Detector(Network):
    width: ClassVar[int]  # of the pyramid

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.classes, self.size = len(spec.labels or ()), spec.preprocess.crop
        self.strides = [round(self.size[0] / shape[1]) for shape in self.shapes]
        self.pyramid = FeaturePyramidNetwork([shape[0] for shape in self.shapes], self.width)
        self._drop_unused()

    def forward(self, pixel_values: Tensor) -> Tensor:
        self.preprocess.check_batch(pixel_values.shape)
        return super().forward(pixel_values)

    def loss(self, maps: list[Tensor], targets: list[Target]) -> Tensor:
        raise NotImplementedError

    def classifier_names(self) -> tuple[str, ...]:
        last_layers = "head.classification_head.cls_logits", "roi_heads.box_predictor", "roi_heads.mask_predictor"
        return tuple(f"heads.{name}." for name in last_layers)

    def levels(self, maps: list[Tensor]) -> dict[str, Tensor]:
        return self.pyramid({str(level): x for level, x in enumerate([*maps[:-1], self.attention(maps[-1])])})

    def frames(self, count: int) -> ImageList:
        """torchvision reads only the sizes of the images."""
        return ImageList(torch.empty(count, 0, *self.size), [self.size] * count)

    def _drop_unused(self) -> None:
        """Some backbones keep layers of their classifier even with no classes."""
        used: set[nn.Module] = set()
        with watching(self.backbone.modules(), lambda ran, *_: used.add(ran)):
            self.blank_maps()
        for name, child in self.backbone.named_children():
            if used.isdisjoint(child.modules()):
                setattr(self.backbone, name, nn.Identity())


class _Nothing(nn.Module):
    """Stands for the backbone in torchvision's detectors, which are used for their heads alone."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels


class Fcos(Detector):
    """The one-stage detector (arXiv 1904.01355), with a narrow head."""

    width = 64
    anchors: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        grid = AnchorGenerator([(stride,) for stride in self.strides], [(1.0,)] * len(self.strides))
        head = FCOSHead(self.width, 1, self.classes, num_convs=2)
        nn.init.constant_(head.regression_head.bbox_reg.bias, 2.0)  # boxes that start as points learn slowly
        self.heads = detection.FCOS(_Nothing(self.width), self.classes, anchor_generator=grid, head=head)
        anchors = grid(self.frames(1), [torch.empty(1, 0, *shape[1:]) for shape in self.shapes])[0]
        self.register_buffer("anchors", anchors, persistent=False)

    def loss(self, maps: list[Tensor], targets: list[Target]) -> Tensor:
        counts = [shape[1:].numel() for shape in self.shapes]
        losses = self.heads.compute_loss(targets, self.outputs(maps), [self.anchors] * len(targets), counts)
        return torch.stack(list(losses.values())).sum()

    def finish(self, maps: list[Tensor]) -> Tensor:
        return self.decoded(self.outputs(maps))

    def outputs(self, maps: list[Tensor]) -> dict[str, Tensor]:
        return {name: x.float() for name, x in self.heads.head(list(self.levels(maps).values())).items()}

    def decoded(self, outputs: dict[str, Tensor]) -> Tensor:
        """As torchvision does it, but for any batch at once."""
        chances = outputs["cls_logits"].sigmoid() * outputs["bbox_ctrness"].sigmoid()
        chances, places, labels = best_pairs(chances, CANDIDATES)
        boxes = self.heads.box_coder.decode(outputs["bbox_regression"], self.anchors)
        boxes, scores = clipped(picked(boxes, places), self.size), chances.clamp_min(1e-9).sqrt()
        return best_rows(boxes, suppressed(boxes, scores, labels, OVERLAP, LOWEST_SCORE), labels)


class MaskRcnn(Detector):
    """Mask R-CNN (arXiv 1703.06870), narrowed to train on a CPU. With no masks to learn from, it is Faster R-CNN."""

    width = 128

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        names, width, outputs = [str(level) for level in range(len(self.strides))], self.width, self.classes + 1
        sizes = [tuple(stride * scale for scale in (2, 4, 8)) for stride in self.strides]
        parts = {
            "rpn_anchor_generator": AnchorGenerator(sizes, [(0.5, 1.0, 2.0)] * len(sizes)),
            "rpn_post_nms_top_n_train": 1000,
            "rpn_post_nms_top_n_test": DETECTIONS,
            "box_roi_pool": MultiScaleRoIAlign(names, 7, 2),
            "box_head": TwoMLPHead(width * 7**2, 4 * width),
            "box_predictor": FastRCNNPredictor(4 * width, outputs),
            "box_batch_size_per_image": 128,
            "box_score_thresh": LOWEST_SCORE,
        }
        if spec.masks:
            parts |= {
                "mask_roi_pool": MultiScaleRoIAlign(names, MASK_SIDE // 2, 2),
                "mask_head": MaskRCNNHeads(width, [width] * 2, 1),
                "mask_predictor": MaskRCNNPredictor(width, width, outputs),
            }
        self.heads = (detection.MaskRCNN if spec.masks else detection.FasterRCNN)(_Nothing(width), **parts)

    def loss(self, maps: list[Tensor], targets: list[Target]) -> Tensor:
        # Class 0 is torchvision's background.
        return self._run(maps, [target | {"labels": target["labels"] + 1} for target in targets])[1]

    def finish(self, maps: list[Tensor]) -> Tensor:
        if torch.compiler.is_exporting():
            rows = two_stage_rows(self.heads, self.frames(1), self.levels(maps))
            return torch.cat([rows[..., :LABEL], rows[..., LABEL:] - (rows[..., SCORE, None] > 0).float()], 2)
        tables = []
        for found in self._run(maps, None)[0]:
            columns = [found["boxes"], found["scores"][:, None], found["labels"][:, None] - 1]
            rows = torch.cat(columns + ([found["masks"].flatten(1)] if self.spec.masks else []), 1)
            tables.append(F.pad(rows, (0, 0, 0, DETECTIONS - len(rows))))
        return torch.stack(tables)

    def _run(self, maps: list[Tensor], targets: list[Target] | None) -> tuple[list[Target], Tensor]:
        levels, frames = {name: x.float() for name, x in self.levels(maps).items()}, self.frames(len(maps[0]))
        with full_precision(maps[0]):  # in half precision, proposals would be pixels off
            proposals, first = self.heads.rpn(frames, levels, targets)
            found, second = self.heads.roi_heads(levels, proposals, frames.image_sizes, targets)
        return found, sum((first | second).values(), torch.zeros((), device=maps[0].device))
