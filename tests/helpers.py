"""Small models and images for the tests."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tersa.models.preprocess import Preprocess
from tersa.models.spec import Architecture, Reduction, Spec
from tersa.models.vit import ViT

PHOTOS = Path(__file__).parents[2] / "shared/data/photos"
needs_photos = pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the photos in ../shared/data")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PREPROCESS = Preprocess(resize=(32, 32), crop=(32, 32), interpolation="bilinear", mean=(0.5,) * 3, std=(0.5,) * 3)


def randomized(module, seed=0):
    """Gives every weight a value that matters; libraries start many at zero or one, which hides a wrong mapping."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1 and name.endswith("weight"):
                weight.copy_(noise / weight[0].numel() ** 0.5)
            else:
                weight.copy_(0.2 * noise + (weight.ndim == 1 and not name.endswith("bias")))
    return module.eval()


def tiny_vit(reducer=None, schedule=(), shortcut=True, **switches):
    sizes = {"image_size": (32, 32), "patch_size": (4, 4), "width": 32, "depth": 4, "heads": 2, "mlp_width": 64}
    architecture = Architecture(**sizes | {"prefix": 1, "outputs": 5} | switches)
    reduction = Reduction(reducer=reducer, schedule=schedule, shortcut=shortcut)
    labels = tuple("abcde") if architecture.outputs else None
    return randomized(ViT(Spec(architecture=architecture, reduction=reduction, preprocess=PREPROCESS, labels=labels)))


def pixels(batch=2, size=32, seed=0):
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(seed))


def picture(seed=0, size=(48, 40)):
    """Smooth blobs around a colour of their own."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 160, 3) + random.integers(0, 96, (3, 4, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_pictures(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / name)
    return folder
