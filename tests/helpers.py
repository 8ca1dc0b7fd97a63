"""Small models and images for the tests."""

import csv
import gzip
import html
import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

from tersa.certify.bounds import Certificate
from tersa.certify.evidence import Evidence
from tersa.certify.images import ImageSet, LabelledImages
from tersa.data.training import TrainingData
from tersa.graph.calibration import calibrate
from tersa.graph.int8 import quantized
from tersa.jobs.speedup import reference
from tersa.jobs.speedup.cascade import drafts
from tersa.jobs.speedup.cascade import stages as draft_stages
from tersa.jobs.speedup.subject import import_model
from tersa.kinds import resolve
from tersa.models.preprocess import Preprocess
from tersa.models.schedules import stages
from tersa.models.spec import Architecture, Clca, Reduction, Spec
from tersa.models.vit import ViT
from tersa.search.builder import Builder
from tersa.search.work import Work
from tersa.targets import find_target
from tersa.targets.design import Design, Variant
from tersa.tasks import find_task
from tersa.training.choice import choose_task
from tersa.training.cluster import Cluster
from tersa.training.recipe import Options

PHOTOS = Path(__file__).parents[2] / "shared/data/photos"
ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
SAVED = Path(__file__).parent / "saved"
needs_photos = pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the photos in ../shared/data")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PREPROCESS = Preprocess(resize=(32, 32), crop=(32, 32), interpolation="bilinear", mean=(0.5,) * 3, std=(0.5,) * 3)
NO_LABELS = np.array(-1)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


@contextmanager
def opened(file, **options):
    """Also checks that the page is whole, offline, and fits a phone."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, urls, complaints = (
            browser.new_context(viewport={"width": 390, "height": 800}, **options).new_page(),
            [],
            [],
        )
        page.on("request", lambda request: urls.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(file.as_uri())
        assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth > 0)")
        assert [url for url in urls if not url.startswith("data:")] == [file.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        yield page
        assert complaints == []
        browser.close()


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
        for name, statistic in module.named_buffers():
            if "running_" in name:
                statistic.copy_(0.5 + torch.rand(statistic.shape, generator=generator))
    return module.eval()


def tiny_vit(reducer=None, schedule=(), shortcut=True, clca=None, labels=tuple("abcde"), task=None, **switches):
    sizes = {"image_size": (32, 32), "patch_size": (4, 4), "width": 32, "depth": 4, "heads": 2, "mlp_width": 64}
    architecture = Architecture(**sizes | {"prefix": 1, "outputs": 5} | switches)
    reduction = Reduction(reducer=reducer, schedule=schedule, shortcut=shortcut)
    named = {"labels": labels if architecture.outputs else None, "task": task}
    clca = None if clca is None else Clca(**{"stages": stages(architecture.depth)} | clca)
    spec = Spec(architecture=architecture, reduction=reduction, preprocess=PREPROCESS, clca=clca, **named)
    return randomized(ViT(spec))


def training_task(model, data, device="cpu", **options):
    return choose_task(resolve(model), TrainingData(data), Options.checked(options), Cluster(device))


def quick_draft(patch):
    """Short training and mild cuts, so that a poor draft pays."""
    patch.setattr("tersa.jobs.speedup.preparation.DECISION_AIM", 0.05)
    patch.setattr("tersa.jobs.speedup.cascade.distil.MOST_VIEWS", 24)
    patch.setattr("tersa.jobs.speedup.cascade.views.MOST_MIXED", 1)


def builder_of(model, pictures, target="onnxruntime", preprocess=None, threads=1, **options):
    """For any model that `speedup` takes, with these pictures held back."""
    original, vit, *_ = import_model(resolve(model, preprocess, **options))
    fit = original.spec.preprocess
    images = pictures if isinstance(pictures, ImageSet) else ImageSet.of([fit.read(one) for one in pictures], fit)
    task, runtime = find_task(original.spec, options.get("task")), find_target(target)
    return Builder(original, vit, task, runtime, images, threads, Work([]))


def in_int8(graph, x, static=False, inputs="by image"):
    """All of its layers, calibrated on these pixels."""
    calibration = calibrate(graph, lambda: np.asarray(x)[:, None], 1, static)
    return quantized(graph, calibration, calibration.macs, inputs)


def design_of_graph(graph, spec, precision="fp32"):
    return Design(spec, (Variant(None, lambda: graph, precision),))


def file_of(graph, spec, target="onnxruntime"):
    return find_target(target).build(design_of_graph(graph, spec))["model.onnx"]


def evidence_of(task, budget, original, labels=None, pictures=None):
    """Independent images with these outputs of the original."""
    count = len(original)
    known = {"labels": task.unlabelled(count) if labels is None else labels, "splits": np.full(count, None)}
    images = LabelledImages.of(pictures or list(np.arange(count)), task.spec.preprocess, **known)
    return Evidence(task, budget, replace(images, original=original), np.arange(count))


def task_of(labels, name="classify"):
    spec = tiny_vit().spec
    architecture = spec.architecture.model_copy(update={"outputs": len(labels)})
    return find_task(spec.model_copy(update={"labels": tuple(labels), "architecture": architecture}), name)


def contrary_answers(original, files):
    """A reviewer's, who finds the original wrong but on the first four, and wherever it is surer than usual."""
    top = original(batch(original, map(Image.open, files))).topk(2)
    usual = -original(batch(original, map(picture, range(200)))).topk(2).values.diff().median()
    agrees = (-top.values.diff()[:, 0] > usual) | (torch.arange(len(files)) < 4)
    return torch.where(agrees, *top.indices.T).tolist()


def private_report(folder):
    return json.loads(Path(f"{folder}.work/report.json").read_text())


def copy_run(folder, copy):
    shutil.copytree(f"{folder}.work", f"{copy}.work")
    return shutil.copytree(folder, copy)


def batch(model, images):
    return torch.from_numpy(np.stack([model.preprocess(image) for image in images]))


def rows_of(file):
    return list(csv.DictReader(file.read_text("utf-8-sig").splitlines()))


def forbid_repeats(monkeypatch):
    for owner, name in (
        (drafts, "distil"),
        (drafts, "fit_ridge"),
        (draft_stages, "fit_guards"),
        (reference, "gives_the_same"),
    ):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was repeated"))


def certified(budget, original, new, labels=None):
    return Certificate(budget.conditions(original, new, NO_LABELS if labels is None else labels)).certified


def without_levers(patch, *names):
    """Each is slow to search, and has tests of its own."""
    for name in names:
        patch.setattr(f"tersa.levers.{name}.obstacle", classmethod(lambda *_: "Not in this test."))


def without_near_copies(patch):
    """Spares the search, where the pictures have none."""
    patch.setattr("tersa.data.near_copies.earlier_copies", lambda some, start: np.arange(start, len(some)))


def export_once(patch):
    """Training does not first try whether the model will export."""
    patch.setattr("tersa.training.images.ImageTask.check", lambda _: None)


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


COLOURS = {"<b>red": (170, 60, 60), "=green": (60, 170, 60), "blue $x^": (60, 60, 170)}


def write_colours(folder, per_class, first_seed=0, colours=COLOURS):
    """Class folders that a small model can learn: noise around a colour."""
    for offset, (name, colour) in enumerate(colours.items()):
        (folder / name).mkdir(parents=True)
        for seed in range(first_seed, first_seed + per_class):
            noise = np.random.default_rng([offset, seed]).integers(-60, 60, (8, 8, 3))
            Image.fromarray((noise + colour).astype(np.uint8)).resize((40, 40)).save(folder / name / f"{seed}.png")
    return folder


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


DIGITS = np.arange(900).reshape(30, 6, 5) ** 2 % 251


def write_mnist(folder, joint="-", suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in ("train", slice(20)), ("t10k", slice(20, 30)):
        for kind, array in (f"images{joint}idx3", DIGITS[rows]), (f"labels{joint}idx1", np.arange(30)[rows] % 2 + 9):
            (folder / f"{split}-{kind}-ubyte{suffix}").write_bytes((gzip.compress if suffix else bytes)(idx(array)))


def lively(module):
    """`randomized`, for a deep CNN, in which positive running means would soon leave every ReLU at zero."""
    for name, statistic in randomized(module).named_buffers():
        if "running_mean" in name:
            statistic -= 1
    return module


SHAPES = {"<b>disc": (220, 60, 60), "=square": (60, 90, 230)}


def shapes_scene(seed):
    """A 96 × 64 picture, and its objects as (name, box, polygon). Every eighth has none."""
    random, objects = np.random.default_rng(seed), []
    image = Image.fromarray(random.integers(90, 130, (64, 96, 3), np.uint8))
    for column in range(2 if seed % 8 != 7 else 0):
        name, side = list(SHAPES)[random.integers(2)], int(random.integers(22, 40))
        left, top = 48 * column + int(random.integers(48 - side)), int(random.integers(64 - side))
        angles = np.arange(16) * np.pi / 8
        ring = (
            np.stack([np.cos(angles), np.sin(angles)], 1)
            if "disc" in name
            else np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        )
        polygon = ((ring + 1) * side / 2 + (left, top)).round().ravel().tolist()
        ImageDraw.Draw(image).polygon(polygon, SHAPES[name])
        objects.append((name, (left, top, left + side, top + side), polygon))
    return image, objects


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content.save(path) if isinstance(content, Image.Image) else path.write_text(content)
    return path


def voc_text(objects, size=(96, 64)):
    lines = ["<annotation>", "<size><width>{}</width><height>{}</height></size>".format(*size)]
    for name, box, *_ in objects:
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
        lines.append(f"<object><name>{html.escape(name)}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


SPLIT_SEEDS = {"train": range(32), "val": range(100, 108), "test": range(200, 208)}


def write_shapes(folder, kind, splits=SPLIT_SEEDS):
    """The same scenes as "voc", "coco" or "yolo" keeps them, each with its own order of classes and objects."""
    names = list(SHAPES)[::-1]
    for split, seeds in splits.items():
        coco = {
            "images": [],
            "annotations": [],
            "categories": [{"id": 7 * n + 3, "name": x} for n, x in enumerate(names)],
        }
        for seed in seeds:
            image, objects = shapes_scene(seed)
            place = {"voc": "JPEGImages", "coco": f"{split}2017", "yolo": f"images/{split}"}[kind]
            write(folder / place / f"{seed}.png", image)
            coco["images"].append({"id": seed, "file_name": f"{seed}.png", "width": 96, "height": 64})
            lines = []
            for name, (left, top, right, bottom), polygon in objects[::-1]:
                box = [left, top, right - left, bottom - top]
                entry = {"image_id": seed, "category_id": 7 * names.index(name) + 3, "bbox": box}
                coco["annotations"].append(entry | {"segmentation": [polygon]})
                fractions = (left + right) / 192, (top + bottom) / 128, box[2] / 96, box[3] / 64
                lines.append(" ".join([str(names.index(name)), *(f"{value:.6f}" for value in fractions)]))
            if kind == "voc":
                write(folder / f"Annotations/{seed}.xml", voc_text(objects))
            elif kind == "yolo" and lines:
                write(folder / f"labels/{split}/{seed}.txt", "\n".join(lines))
        if kind == "voc":
            write(folder / f"ImageSets/Main/{split}.txt", "\n".join(map(str, seeds)))
        elif kind == "coco":
            write(folder / f"annotations/instances_{split}2017.json", json.dumps(coco, indent=1))
    if kind == "yolo":
        write(folder / "data.yaml", f"train: /elsewhere/images/train\nval: images/val\nnames: {json.dumps(names)}")
    return folder
