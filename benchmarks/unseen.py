"""The images on which a saved folder may be judged."""

import numpy as np

from tersa.data.listing import Listing
from tersa.jobs.speedup.sample import Part
from tersa.models.picture import read_image


def unseen_images(folders, spec, report, count=None, change=lambda image: image):
    """Those that neither the search, the draft's training nor its threshold saw, shuffled."""
    seen = {name for part in ("search", "training", "calibration") for name in report["images"].get(part, [])}
    datasets = [Listing(folder).matched(spec.labels) for folder in folders]
    rows = [
        row for one in datasets for row in zip(one.names, one.pictures, one.labels, strict=True) if row[0] not in seen
    ]
    names, files, labels = zip(*(rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:count]), strict=True)
    pictures = [spec.preprocess.fit(change(read_image(file))) for file in files]
    return Part(list(names), pictures, np.array(labels), spec.preprocess)
