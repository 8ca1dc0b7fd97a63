"""Makes a segmenter and its data, as no pretrained one is small and public: a linear head on DINOv2-small.

    python benchmarks/cells_segmenter.py CELLS OUT

CELLS is BCCD in Pascal VOC's layout. Each cell's mask is the ellipse in its box. OUT gets the head, and the images and
masks of `train` (BCCD's training and validation images) and `test`.
"""

import argparse
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw

import tersa

CLASSES = ["background", "RBC", "WBC", "Platelets"]
SIDE, STEPS = 448, 150
PREPROCESS = tersa.Preprocess(
    resize=(SIDE, SIDE),
    crop=(SIDE, SIDE),
    interpolation="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)


class Segmenter(torch.nn.Module):
    def __init__(self, folder=None):
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, len(CLASSES))
        if folder:
            safetensors.torch.load_model(self.head, folder / "head.safetensors")

    def patches(self, images):
        side = SIDE // self.backbone.config.patch_size
        return self.backbone(images).last_hidden_state[:, 1:].unflatten(1, (side, side))

    def forward(self, images):
        return self.head(self.patches(images)).permute(0, 3, 1, 2)


def drawn_mask(annotation, size):
    """The rarer classes lie on top."""
    cells = [
        (CLASSES.index(cell.findtext("name")), [int(side.text) for side in cell.find("bndbox")])
        for cell in ElementTree.parse(annotation).iter("object")
    ]
    mask = Image.new("L", size)
    for label, box in sorted(cells):
        ImageDraw.Draw(mask).ellipse(box, label)
    return mask


def write_split(cells, listed, folder):
    for part in "images", "masks":
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name in (cells / f"ImageSets/Main/{listed}.txt").read_text().split():
        image = shutil.copyfile(cells / f"JPEGImages/{name}.jpg", folder / f"images/{name}.jpg")
        drawn_mask(cells / f"Annotations/{name}.xml", Image.open(image).size).save(folder / f"masks/{name}.png")


def fit_head(model, folder):
    """Each patch's target is the share of it that each class covers."""
    features, targets = [], []
    for image in sorted(folder.glob("images/*")):
        with torch.no_grad():
            patches = model.patches(torch.from_numpy(PREPROCESS(image))[None])[0]
        mask = torch.tensor(np.asarray(Image.open(folder / f"masks/{image.stem}.png"))).long()
        shares = F.adaptive_avg_pool2d(F.one_hot(mask, len(CLASSES)).permute(2, 0, 1).float(), patches.shape[:2])
        features.append(patches.flatten(0, 1))
        targets.append(shares.flatten(1).T)
    features, targets = torch.cat(features), torch.cat(targets)
    optimizer = torch.optim.LBFGS(model.head.parameters(), max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = F.cross_entropy(model.head(features), targets) + 1e-4 * model.head.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for listed, split in ("trainval", "train"), ("test", "test"):
        write_split(arguments.cells, listed, arguments.out / split)
    fit_head(model := Segmenter().eval(), arguments.out / "train")
    safetensors.torch.save_model(model.head, str(arguments.out / "head.safetensors"))
