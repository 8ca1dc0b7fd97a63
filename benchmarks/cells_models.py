"""Makes two segmenters, two regressions and their data on DINOv2-small, as no pretrained ones are small and public.

    python benchmarks/cells_models.py CELLS OUT

CELLS is BCCD in Pascal VOC's layout. Each cell's mask is the ellipse in its box, and an image's values are the
percentages of it that red and white cells cover. The models learn BCCD's `train`. OUT/masks and OUT/values each get
`train` and `val` in a folder `given`, and `test` beside that.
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
from torch import nn

import tersa
from tersa.measure.ridge import fit_ridge

CLASSES, AREAS = ["background", "RBC", "WBC", "Platelets"], ["RBC", "WBC"]
WIDTH, PATCH = 384, 14
STEPS, DECODER_STEPS = 150, 800
PREPROCESS = tersa.Preprocess(
    resize=(448, 448),
    crop=(448, 448),
    interpolation="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
)
SMALL_PREPROCESS = PREPROCESS.at_size(224)


class OnPatches(nn.Module):
    def __init__(self, head, weights=None):
        super().__init__()
        self.backbone, self.head = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), head
        if weights:
            safetensors.torch.load_model(head, weights)
        self.eval()

    def patches(self, images):
        side = images.shape[-1] // PATCH
        return self.backbone(images).last_hidden_state[:, 1:].transpose(1, 2).unflatten(2, (side, side))

    def forward(self, images):
        return self.head(self.patches(images))


def linear_segmenter(folder=None):
    return OnPatches(nn.Conv2d(WIDTH, len(CLASSES), 1), folder and folder / "linear.safetensors")


def regression(folder=None, name=None):
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 1))
    return OnPatches(head, folder and folder / f"{name}.safetensors")


def decoder_segmenter(folder=None):
    def block(inputs, outputs, kernel=3):
        return nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    doubling = nn.Upsample(scale_factor=2, mode="bilinear")
    layers = *block(WIDTH, 96, 1), *block(96, 96), doubling, *block(96, 48), doubling, *block(48, 24)
    return OnPatches(nn.Sequential(*layers, nn.Conv2d(24, len(CLASSES), 1)), folder and folder / "decoder.safetensors")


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


def percent(mask, name):
    return 100 * float((np.asarray(mask) == CLASSES.index(name)).mean())


def write_split(cells, split, out):
    """Returns each image's file and mask."""
    place = split if split == "test" else f"given/{split}"
    masks, values, examples = out / "masks" / place, out / "values" / place, {}
    for folder in masks / "images", masks / "masks", values:
        folder.mkdir(parents=True, exist_ok=True)
    for name in (cells / f"ImageSets/Main/{split}.txt").read_text().split():
        image = cells / f"JPEGImages/{name}.jpg"
        examples[image] = drawn_mask(cells / f"Annotations/{name}.xml", Image.open(image).size)
        examples[image].save(masks / f"masks/{name}.png")
        for folder in masks / "images", values:
            shutil.copyfile(image, folder / image.name)
    rows = [[image.name, *(f"{percent(mask, name):.3f}" for name in AREAS)] for image, mask in examples.items()]
    (values / "labels.csv").write_text("\n".join(map(",".join, [["file", *AREAS], *rows])))
    return examples


@torch.no_grad()
def patches_of(model, preprocess, images):
    return torch.cat([model.patches(torch.from_numpy(preprocess(image))[None]) for image in images])


def class_shares(masks, side):
    """The share of each of side × side squares that each class covers."""
    planes = (F.one_hot(torch.tensor(np.asarray(mask)).long(), len(CLASSES)).permute(2, 0, 1) for mask in masks)
    return torch.stack([F.adaptive_avg_pool2d(one.float(), side) for one in planes])


def fit_linear(head, patches, masks):
    targets = class_shares(masks, patches.shape[-1])
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=STEPS, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = F.cross_entropy(head(patches), targets) + 1e-4 * head.weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)


def fit_decoder(head, patches, masks):
    targets = class_shares(masks, 4 * patches.shape[-1])
    optimizer = torch.optim.AdamW(head.train().parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, DECODER_STEPS)
    for rows in torch.randint(len(patches), (DECODER_STEPS, 8)):
        optimizer.zero_grad()
        F.cross_entropy(head(F.dropout2d(patches[rows], 0.2)), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    head.eval()


def fit_regression(head, patches, masks, name):
    values = np.array([[percent(mask, name)] for mask in masks])
    head[-1].weight.data, head[-1].bias.data = fit_ridge(patches.mean((2, 3)).numpy(), values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", type=Path)
    parser.add_argument("out", type=Path)
    cells, out = vars(parser.parse_args()).values()
    torch.manual_seed(0)
    examples, *_ = [write_split(cells, split, out) for split in ("train", "val", "test")]
    linear, strong, areas = linear_segmenter(), decoder_segmenter(), {name: regression() for name in AREAS}
    patches = patches_of(linear, PREPROCESS, examples)
    fit_linear(linear.head, patches, examples.values())
    fit_decoder(strong.head, patches, examples.values())
    patches = patches_of(linear, SMALL_PREPROCESS, examples)
    for name, model in areas.items():
        fit_regression(model.head, patches, examples.values(), name)
    for name, model in {"linear": linear, "decoder": strong, **areas}.items():
        safetensors.torch.save_model(model.head, str(out / f"{name}.safetensors"))
    torch.onnx.export(strong, (torch.zeros(1, *PREPROCESS.shape),), out / "decoder.onnx", external_data=False)


if __name__ == "__main__":
    main()
