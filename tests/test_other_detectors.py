"""Other libraries' detectors give their own library's boxes, from the same file, and so does their export."""

import csv
import json

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers as hf
from helpers import lively, picture, write, write_shapes
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

import tersa
from tersa.adapt.detectors.detr import with_decoder_layers
from tersa.graph.from_original import original_graph
from tersa.graph.layers import layers
from tersa.graph.nodes import static_shape
from tersa.kinds import resolve
from tersa.models.free_size import FreeSize

NAMES = "cat", "dog", "bird"
SIZES = (120, 90), (70, 150), (200, 64)  # the last meets the limit on the longer side
FREE = {"shortest_edge": 64, "longest_edge": 160}
TRANSFORMER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 3, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
TRANSFORMER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 12}


def resnet(**options):
    return {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic"} | options


def detr(kind, **options):
    backbone = hf.ResNetConfig(**resnet(out_features=["stage4"]))
    return getattr(hf, f"{kind}Config")(backbone_config=backbone, **TRANSFORMER | options)


def rt_detr():
    backbone = hf.RTDetrResNetConfig(**resnet(out_indices=[2, 3, 4]))
    channels = {"encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3, "encoder_hidden_dim": 32}
    return hf.RTDetrConfig(backbone_config=backbone, **TRANSFORMER, **channels)


def yolos():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return hf.YolosConfig(**sizes, image_size=[64, 64], num_detection_tokens=12)


OF_TRANSFORMERS = {
    "DETR": (lambda: detr("Detr"), lambda: hf.DetrImageProcessor(size=FREE)),
    "Conditional DETR": (lambda: detr("ConditionalDetr"), lambda: hf.ConditionalDetrImageProcessor(size=FREE)),
    "RT-DETR": (rt_detr, lambda: hf.RTDetrImageProcessor(size={"height": 96, "width": 96})),
    "YOLOS": (yolos, lambda: hf.YolosImageProcessor(size=FREE)),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return [write(folder / f"{number}.png", picture(number, size)) for number, size in enumerate(SIZES)]


def saved_detr(family, folder):
    config, processor = (make() for make in OF_TRANSFORMERS[family])
    config.id2label = dict(enumerate(NAMES))
    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(config).eval()
    for weight in model.parameters():  # or every query would give the same box
        nn.init.normal_(weight, std=weight[0].numel() ** -0.5) if weight.ndim > 1 and weight.numel() else None
    for part in model, processor:
        part.save_pretrained(folder)
    return model, processor


def ours(model, files, **options):
    rows = [row for row in tersa.predict(model, files, min_score=0, batch=2, **options) if row["label"]]
    return [[row for row in rows if row["file"] == str(file)] for file in files]


def assert_same_boxes(rows, found, names, size, count=8):
    """Each of the library's best is among our best. Those of like score may swap places."""
    assert len(found["scores"]) >= count
    for index in found["scores"].argsort(descending=True)[:count]:
        box, score = found["boxes"][index].numpy().clip(0, size * 2), float(found["scores"][index])
        assert any(
            row["label"] == names[int(found["labels"][index])]
            and abs(row["score"] - score) < 0.01
            and np.abs([row[key] for key in ("xmin", "ymin", "xmax", "ymax")] - box).max() < 1
            for row in rows[: 3 * count]
        )


def exported(original):
    """It is checked against the original."""
    preprocess = original.spec.preprocess.for_picture(SIZES[0])
    return original_graph(original, np.stack([preprocess(picture(seed, SIZES[0])) for seed in range(3)]), 1)


@pytest.mark.parametrize("family", OF_TRANSFORMERS)
@torch.no_grad()
def test_a_detr_gives_the_boxes_of_transformers(family, files, tmp_path):
    model, processor = saved_detr(family, tmp_path)
    for rows, image in zip(ours(tmp_path, files), map(Image.open, files), strict=True):
        outputs = model(**processor(image, return_tensors="pt"))
        [found] = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        assert_same_boxes(rows, found, NAMES, image.size)


@pytest.mark.parametrize("family", ["DETR", "RT-DETR"])
def test_a_detr_exports_with_fewer_layers_and_its_decoder_stays_in_float(family, tmp_path):
    saved_detr(family, tmp_path)
    original = resolve(tmp_path).original()
    shorter = with_decoder_layers(original, 2)
    assert [len(one.module.model.decoder.layers) for one in (original, shorter)] == [3, 2]
    graph = exported(shorter)
    rows = {np.prod(static_shape(layer.input)[:-1]) for layer in layers(graph) if not layer.is_conv}
    assert rows and TRANSFORMER["num_queries"] not in rows
    convs = [layer for layer in layers(graph) if layer.is_conv]
    assert convs and not any(node.op_type == "Mul" for node in convs[0].output.consumers()), "its BatchNorm is folded"


@pytest.mark.parametrize("longest", [97, 160, 1333])
def test_a_free_size_is_rounded_as_each_library_rounds_it(longest):
    transform = torchvision.models.detection.transform.GeneralizedRCNNTransform(64, longest, [], []).eval()
    for height, width in np.random.default_rng(0).integers(30, 400, (200, 2)).tolist():
        expected = hf.image_transforms.get_size_with_aspect_ratio((height, width), 64, longest)
        assert FreeSize(rounding="transformers", longest=longest).resized(height, width, 64) == expected
        expected = transform.resize(torch.zeros(1, height, width))[0].shape[1:]
        assert FreeSize(rounding="down", longest=longest).resized(height, width, 64) == expected


def of_torchvision(family):
    detection = torchvision.models.detection
    torch.manual_seed(0)
    if family == "SSD":
        backbone = nn.Conv2d(3, 16, 8, 8)
        backbone.out_channels = [16]
        return detection.ssd.SSD(backbone, detection.anchor_utils.DefaultBoxGenerator([[2]]), (64, 48), 4).eval()
    body = lively(torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4))
    stages = {"layer2": "0", "layer3": "1", "layer4": "2"}
    backbone = detection.backbone_utils.BackboneWithFPN(body, stages, [128, 256, 512], 32)
    shapes = (1.0,) if family == "FCOS" else (0.5, 1.0, 2.0)
    anchors = detection.anchor_utils.AnchorGenerator([(8,), (16,), (32,), (64,)], [shapes] * 4)
    options = {"anchor_generator": anchors}
    if family == "FasterRCNN":
        pool = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2"], 3, 2, canonical_scale=24)
        options = {"rpn_anchor_generator": anchors, "rpn_post_nms_top_n_test": 40, "box_roi_pool": pool}
    model = getattr(detection, family)(backbone, 4, min_size=64, max_size=160, **options)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("head", "predictor")) and weight.ndim > 1:
            nn.init.normal_(weight, std=(0.2 if "bbox" in name else 1.5) * weight[0].numel() ** -0.5)
        elif name.endswith(("cls_logits.bias", "bbox_reg.bias")):
            nn.init.constant_(weight, family == "FCOS" and "bbox" in name)
    return model.eval()


@pytest.mark.parametrize("family", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
@torch.no_grad()
def test_torchvision_gives_its_own_boxes_and_exports(family, files):
    model, names = of_torchvision(family), ("__background__", *NAMES)
    classes = names if family in ("RetinaNet", "FCOS") else NAMES
    for rows, image in zip(ours(model, files, classes=classes), map(Image.open, files), strict=True):
        assert_same_boxes(rows, model([to_tensor(image)])[0], names, image.size, count=3)
    assert type(model.transform).__name__ == "GeneralizedRCNNTransform"
    assert layers(exported(resolve(model).original()))


def test_a_checkpoint_of_torchvision_has_its_own_classes_and_may_have_the_old_names(files, tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    model = torchvision.models.get_model(name, weights_backbone=None, num_classes=4)
    old = {"rpn.head.conv.0.0.": "rpn.head.conv.", "inner_blocks.0.0.": "inner_blocks.0."}
    old |= {"inner_blocks.1.0.": "inner_blocks.1."}
    weights = model.state_dict()
    for now, before in old.items():
        weights = {key.replace(now, before): x for key, x in weights.items()}
    torch.save(weights, tmp_path / "old.pth")
    original = resolve(f"torchvision/{name}", weights=tmp_path / "old.pth", classes=NAMES).original()
    assert original.spec.labels == ("__background__", *NAMES)
    assert all(torch.equal(x, model.state_dict()[key]) for key, x in original.module.state_dict().items())


class Anchors(nn.Module):
    """A box and the chances of three classes for each cell of 8 pixels. `finish` gives them a file's form."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.finish = nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 7, 1), finish

    def forward(self, x):
        cells = self.head(30 * self.body(x - 0.5).relu()).sigmoid()
        across, down = (8 * torch.ones_like(cells[:, :1]).cumsum(axis) - 4 for axis in (3, 2))
        return self.finish(torch.cat([across, down, 24 + 16 * cells[:, 2:4], cells[:, 4:]], 1).flatten(2))


def best_queries(x):
    return torch.cat([x[:, :4] / 64, x[:, 4:].amax(1, keepdim=True), x[:, 4:].argmax(1, keepdim=True)], 1).transpose(
        1, 2
    )


def end_to_end(x):
    return torch.cat(
        [x[:, :2] - x[:, 2:4] / 2, x[:, :2] + x[:, 2:4] / 2, best_queries(x).transpose(1, 2)[:, 4:]], 1
    ).transpose(1, 2)


def with_objectness(x):
    objectness = x[:, 4:].amax(1, keepdim=True).sqrt()
    return torch.cat([x[:, :4], objectness, x[:, 4:] / objectness], 1).transpose(1, 2)


OF_ULTRALYTICS = {
    "YOLOv5": (with_objectness, {}),
    "YOLO": (lambda x: x, {}),
    "YOLO of any size": (lambda x: x, {"args": "{'dynamic': True}"}),
    "end to end": (end_to_end, {"end2end": "True"}),
    "RT-DETR": (best_queries, {"head": "RTDETRDecoder"}),
    "earlier RT-DETR": (
        lambda x: torch.cat([x[:, :4] / 64, x[:, 4:]], 1).transpose(1, 2),
        {"description": "Ultralytics rtdetr-l"},
    ),
}


def ultralytics_file(path, form="YOLO", **changes):
    finish, metadata = OF_ULTRALYTICS[form]
    free = {"images": {0: "batch", 2: "height", 3: "width"}} if "args" in metadata else None
    example = torch.zeros(1, 3, 64, 64)
    torch.onnx.export(Anchors(finish), (example,), path, input_names=["images"], dynamic_axes=free, dynamo=False)
    usual = {"author": "Ultralytics", "task": "detect", "imgsz": "[64, 64]"} if form != "YOLOv5" else {}
    usual |= {"stride": "16", "names": str(dict(enumerate(NAMES)))}
    onnx.helper.set_model_props(model := onnx.load(path), usual | metadata | changes)
    onnx.save(model, path)
    return path


@torch.no_grad()
def as_ultralytics_documents(form, image):
    """The letterbox by OpenCV, and the suppression by torchvision."""
    scale = min(64 / image.width, 64 / image.height)
    size = np.array((64, 64) if "DETR" in form else [round(side * scale) for side in image.size])
    margin = (64 - size) % (16 if "any size" in form else 64)
    (left, top), (right, bottom) = margin // 2, margin - margin // 2
    resized = cv2.resize(np.asarray(image), size, interpolation=cv2.INTER_LINEAR_EXACT)
    padded = cv2.copyMakeBorder(resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(114,) * 3)
    rows = end_to_end(Anchors(lambda x: x)(to_tensor(padded)[None]))[0]
    if form.startswith("YOLO"):
        rows = rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45 if form == "YOLOv5" else 0.7)]
    boxes = (rows[:, :4] - torch.tensor([left, top] * 2)) * torch.tensor(np.tile(image.size / size, 2))
    return {"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", OF_ULTRALYTICS)
def test_a_file_of_ultralytics_is_read_with_its_letterbox(form, files, tmp_path):
    file = ultralytics_file(tmp_path / "best.onnx", form)
    for rows, image in zip(ours(file, files), map(Image.open, files), strict=True):
        assert_same_boxes(rows, as_ultralytics_documents(form, image), NAMES, image.size)
    assert len(layers(exported(resolve(file).original()))) == 1, "its last layer stays in float"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_command_takes_them(cli, files, tmp_path, quick_costs):
    saved_detr("DETR", tmp_path / "detr")
    data, classes = write_shapes(tmp_path / "data", "yolo"), write(tmp_path / "c.txt", "<b>disc\n=square\nother")
    for model in tmp_path / "detr", ultralytics_file(tmp_path / "best.onnx"):
        code, text, _ = cli("predict", model, files[0], "--min-score=0.1", "--draw", tmp_path / f"{model.stem}-drawn")
        assert code == 0 and next(csv.DictReader(text.splitlines()))["label"] in NAMES
        assert Image.open(tmp_path / f"{model.stem}-drawn/0.png").size == SIZES[0]
        assert json.loads(cli("eval", model, data / "data.yaml", "--classes", classes, "--json")[1])["images"] == 8
        assert tersa.bench([model], rounds=1)["models"][0]["gmacs"] > 0
        assert "only those from `tersa train`" in cli("explain", model, files[0], "-o", tmp_path / "x.png")[2]
        assert "A crop would hide" in cli("predict", model, files[0], "--resize=80", "--crop=64")[2]


def test_a_module_of_rows_is_a_detector_if_the_user_says_so(files):
    options = {"task": "detect", "image_size": 64, "mean": 0, "std": 1}
    rows = next(iter(ours(Anchors(end_to_end), files, classes=NAMES, **options)))
    assert len(rows) == 64 and max(row["xmax"] for row in rows) == SIZES[0][0]
    for model, classes, message in [
        (Anchors(end_to_end), None, "Pass --classes"),
        (Anchors(lambda x: end_to_end(x) + torch.eye(6)[5] * 3), NAMES, "but 3 are named"),
        (Anchors(lambda x: x), NAMES, "7×64 values per image, which are not rows"),
    ]:
        with pytest.raises(tersa.TersaError, match=message):
            ours(model, files, classes=classes, **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_masks_keypoints_and_rotated_boxes_get_one_message(tmp_path):
    config = {"model_type": "detr", "architectures": ["DetrForSegmentation"]}
    backbone = nn.Conv2d(3, 8, 1)
    backbone.out_channels = 8
    for model in (
        write(tmp_path / "detr/config.json", json.dumps(config)).parent,
        torchvision.models.detection.MaskRCNN(backbone, 2),
        torchvision.models.detection.KeypointRCNN(backbone, 2),
        *(ultralytics_file(tmp_path / f"{task}.onnx", task=task) for task in ("segment", "pose", "obb")),
    ):
        with pytest.raises(tersa.TersaError, match="a mask, keypoints or a rotated box"):
            tersa.speedup(model, check=True)
