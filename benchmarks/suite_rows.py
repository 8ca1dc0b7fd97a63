"""The rows of `suite.py`. Run as a program, it makes one row's folder, with only what the manual describes.

So it runs on an earlier release too: python benchmarks/suite_rows.py HOME ROW FOLDER
"""

import csv
import json
import resource
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import tersa

THREADS = 2
VIT, DINO, SIGLIP = "google/vit-base-patch16-224", "facebook/dinov2-small", "google/siglip-base-patch16-224"
DETR = "facebook/detr-resnet-50"
TRAINED = {  # with their backbones, their data and the options of `train`
    "leaves-resnet": ("timm/resnet50.a1_in1k", "leaves", "--epochs=5"),
    "leaves-convnext": ("timm/convnext_tiny.in12k_ft_in1k", "leaves", "--epochs=3"),
    "cells-fcos": ("timm/resnet50.a1_in1k", "cells", "--image-size=640", "--epochs=6", "--batch=4"),
}


@dataclass(frozen=True)
class Row:
    """Its paths start at the suite's home."""

    title: str
    model: str
    images: str
    unseen: str | None  # or else the calibration set
    options: dict = field(default_factory=dict)
    resumes: str | None = None  # the row whose work it goes on from
    reviewed: bool = False


UNLABELLED, LABELLED, VALIDATION, OTHERS = "data/leaves-unlabelled", "data/leaves", "data/leaves/val", "other-leaves"
MASKS, TEST_MASKS, VALUES, TEST_VALUES = (
    f"cells/{kind}/{part}" for kind in ("masks", "values") for part in ("given", "test")
)
ROWS = {
    "leaves": Row("ViT-B/16 on leaves, no labels", "leaves-vit", UNLABELLED, VALIDATION),
    "reviewed": Row("The same, after the review", "leaves-vit", UNLABELLED, VALIDATION, {}, "leaves", reviewed=True),
    "labelled": Row("The same, with a labelled folder", "leaves-vit", LABELLED, OTHERS),
    "photos-2": Row("ViT-B/16 on photos, `--max-drop 2`", VIT, "photos", None, {"max_drop": 2}),
    "photos-1": Row("The same, `--max-drop 1`", VIT, "photos", None, {"max_drop": 1}, "photos-2"),
    "resnet": Row("ResNet-50 on leaves, no labels", "leaves-resnet", UNLABELLED, VALIDATION),
    "resnet-labelled": Row("The same, with a labelled folder", "leaves-resnet", LABELLED, OTHERS),
    "convnext": Row("ConvNeXt-T on leaves, no labels", "leaves-convnext", UNLABELLED, VALIDATION),
    "convnext-labelled": Row("The same, with a labelled folder", "leaves-convnext", LABELLED, OTHERS),
    "dino": Row("DINOv2-small's embeddings", DINO, "some-photos", "other-photos"),
    "dino-0.97": Row(
        "The same, `--min-cosine 0.97`", DINO, "some-photos", "other-photos", {"min_cosine": 0.97}, "dino"
    ),
    "siglip": Row("SigLIP's embeddings", SIGLIP, "some-photos", "other-photos"),
    "cells": Row("The cells' segmenter, `--max-drop 2`", "cells/linear", MASKS, TEST_MASKS, {"max_drop": 2}),
    "cells-no-masks": Row(
        "The same with no masks, `--max-drop 10`",
        "cells/linear",
        MASKS,
        TEST_MASKS,
        {"max_drop": 10, "folder_labels": False},
    ),
    "decoder": Row("With a decoder, as ONNX, `--max-drop 2`", "cells/decoder", MASKS, TEST_MASKS, {"max_drop": 2}),
    "decoder-4": Row("The same, `--max-drop 4`", "cells/decoder", MASKS, TEST_MASKS, {"max_drop": 4}, "decoder"),
    "red-area": Row("The red cells' area, `--max-drop 3`", "cells/RBC", VALUES, TEST_VALUES, {"max_drop": 3}),
    "white-area": Row("The white cells' area, `--max-drop 3`", "cells/WBC", VALUES, TEST_VALUES, {"max_drop": 3}),
    "fcos": Row("FCOS on the cells, `--max-drop 3`", "cells-fcos", "boxes/given", "boxes/test", {"max_drop": 3}),
    "fcos-10": Row("The same, `--max-drop 10`", "cells-fcos", "boxes/given", "boxes/test", {"max_drop": 10}, "fcos"),
    "detr": Row("DETR on photos, `--max-drop 5`", DETR, "photos", None, {"max_drop": 5}),
}


def model_of(row, home):
    """The model, and the options that describe it."""
    if not row.model.startswith("cells/"):
        return (home / row.model if (home / row.model).exists() else row.model), {}
    import cells_models as cells

    if (name := Path(row.model).name) in cells.AREAS:
        options = {"task": "regression", "classes": [name], "preprocess": cells.SMALL_PREPROCESS}
        return cells.regression(home / "cells", name), options
    model = cells.linear_segmenter(home / "cells") if name == "linear" else home / "cells/decoder.onnx"
    return model, {"task": "segment", "classes": cells.CLASSES, "preprocess": cells.PREPROCESS}


def true_labels(home):
    with (home / "data/leaves-answers.csv").open(encoding="utf-8") as file:
        return {row["file"]: row["label"] for row in csv.DictReader(file)}


def filled_review(work, home):
    """The data set's own labels stand in for a reviewer."""
    with (work / "review.csv").open(encoding="utf-8-sig") as file:
        asked, labels = [row["file"] for row in csv.DictReader(file)], true_labels(home)
    with (filled := work.with_suffix(".csv")).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file", "label"), *((name, labels[name]) for name in asked)])
    return filled


def make(home, row, folder):
    started, work = time.monotonic(), Path(f"{folder}.work")
    model, options = model_of(row, home)
    if row.resumes:
        shutil.copytree(folder.with_name(f"{row.resumes}.work"), work, dirs_exist_ok=True)
    if row.reviewed:
        options["labels"] = filled_review(work, home)
    result = tersa.speedup(
        model, home / row.images, threads=THREADS, output=folder, resume=True, **options, **row.options
    )
    cost = {
        "minutes": (time.monotonic() - started) / 60,
        "planned_minutes": result.report.get("plan", {}).get("minutes"),
        "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }
    (work / "command.json").write_text(json.dumps(cost))


if __name__ == "__main__":
    make(Path(sys.argv[1]), ROWS[sys.argv[2]], Path(sys.argv[3]))
