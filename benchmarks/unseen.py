"""What the benchmarks share: the images on which a saved folder may be judged, and a builder of plans."""

import json
from pathlib import Path

import numpy as np

from tersa.certify.images import ImageSet, LabelledImages
from tersa.data.listing import Listing
from tersa.jobs.speedup.subject import import_model
from tersa.kinds import resolve
from tersa.models.picture import read_image
from tersa.search.builder import Builder
from tersa.search.work import Work
from tersa.targets import find_target
from tersa.tasks import find_task


def private_report(folder):
    return json.loads(Path(f"{folder}.work/report.json").read_text())


def builder_of(model, images, threads, target="onnxruntime", **options):
    """It builds any plan for a ViT, with int8 calibrated on these images."""
    original, vit, *_ = import_model(resolve(model, **options))
    return Builder(original, vit, find_task(original.spec), find_target(target), images, threads, Work([]))


def read_images(folder, spec, keep=lambda name: True, count=None, change=lambda image: image):
    """Shuffled."""
    listed, labels_of = find_task(spec).folder_labels(Listing(folder))
    order = [index for index in np.random.default_rng(0).permutation(len(listed)) if keep(listed.names[index])]
    chosen = listed.subset(order[:count])
    pictures = [spec.preprocess.fit(change(read_image(file))) for file in chosen.pictures]
    known = {
        "labels": labels_of(order[:count], ImageSet.of(pictures, spec.preprocess)),
        "splits": np.array(chosen.splits, object),
    }
    return LabelledImages.of(pictures, spec.preprocess, chosen.names, **known)


def search_images(folder, spec, report, count):
    """For a peer to set its int8 ranges on."""
    return read_images(folder, spec, set(report["images"]["search"]).__contains__, count)


def unseen_images(unseen, images, spec, report, **options):
    """Those of another folder. If there is none, the calibration set, which the choice of the model flatters."""
    if unseen:
        return read_images(unseen, spec, **options)
    return read_images(images, spec, set(report["images"]["calibration"]).__contains__, **options)
