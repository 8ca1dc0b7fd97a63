"""Whether a draft can be trusted: on changed images, and over many draws of its calibration set.

    python benchmarks/draft.py MODEL FOLDER IMAGES [MORE_IMAGES...]

The images are as for speedup.py. The draft is set beside the model that `--no-draft` gives from the same search.
"""

import argparse
import io
import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter
from unseen import unseen_images

import tersa
from tersa.adapt.importer import import_vit
from tersa.data.listing import Listing
from tersa.deploy.devices import as_run
from tersa.deploy.export import export
from tersa.deploy.session import Session
from tersa.jobs.kinds import resolve
from tersa.jobs.speedup.backends import Plan
from tersa.jobs.speedup.draft.compiled import observe, quantized
from tersa.jobs.speedup.draft.guards import guard_limits, margin_doubts
from tersa.jobs.speedup.sample import draw_sample
from tersa.jobs.speedup.vit_backends import TargetBackend
from tersa.jobs.tasks.classify import TopOneBudget
from tersa.measure.intervals import mean_estimate
from tersa.measure.risk import conformal_threshold
from tersa.resources import default_threads

SPLITS = 100


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


CHANGES = {
    "Unchanged": lambda image: image,
    "Blurred, radius 1": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "Blurred, radius 2": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "Darkened to 70%": lambda image: ImageEnhance.Brightness(image).enhance(0.7),
    "Darkened to 40%": lambda image: ImageEnhance.Brightness(image).enhance(0.4),
    "JPEG quality 10": lambda image: as_jpeg(image, 10),
}


def changed_images(original, with_draft, without, budget, read):
    print("\n| Images | Answered by the draft | Drop | With --no-draft | Difference |\n|---|---|---|---|---|")
    for name, change in CHANGES.items():
        part = read(change)
        logits, drafted = map(np.concatenate, zip(*map(with_draft.route, part.batches(8, name)), strict=True))
        before = part.outputs(original, 4, name)
        drop, plain = budget.losses(before, logits), budget.losses(before, part.outputs(without, 8, name))
        figures = f"{drop.mean():.2f} | {plain.mean():.2f} | {mean_estimate(drop - plain):.2f}"
        print(f"| {name} | {drafted.mean():.0%} | {figures} |", flush=True)


def splits(draft, original, observed, fallback, budget, count):
    """Sets the limits again on each draw of `count` images, as the search does, and scores the others."""
    drafted, fallen_back = budget.losses(original, observed.logits), budget.losses(original, fallback)
    drops, shares = [], []
    for seed in range(SPLITS):
        seen, unseen = np.split(np.random.default_rng(seed).permutation(len(original)), [count])
        doubts = margin_doubts(observed.doubts, guard_limits(draft, observed.doubts[seen], original[seen]))
        threshold = conformal_threshold(doubts[seen], drafted[seen], fallen_back[seen], budget.max_drop)
        answers = doubts <= (-np.inf if threshold is None else threshold)
        drops.append(np.where(answers, drafted, fallen_back)[unseen].mean())
        shares.append(answers[unseen].mean())
    drops = np.array(drops)
    print(f"\n{SPLITS} splits into {count} and {len(original) - count} images: a mean drop of {drops.mean():.2f}.")
    within, near = (drops <= budget.max_drop).sum(), (drops < 1.5 * budget.max_drop).sum()
    print(f"Within the budget: {within}. Under 1.5 times it: {near}.")
    print(
        f"The draft's share: {np.round(np.quantile(shares, [0.1, 0.5, 0.9]), 2)} at the 10th, 50th and 90th percentile."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--changed", type=int, default=200, help="how many images to change")
    arguments = parser.parse_args()
    report, threads = json.loads((arguments.folder / "report.json").read_text()), default_threads()
    vit, budget = import_vit(resolve(arguments.model).source()), TopOneBudget(**report["budget"])
    original, cascade = Session(export(vit)), tersa.load(arguments.folder, runtime="torch")
    sample, unseen = (
        draw_sample(Listing(arguments.images[0]), vit.spec, report["seed"]),
        unseen_images(arguments.images, vit.spec, report),
    )

    plan = Plan(report["chosen"]["precision"], cascade.spec.reduction)
    fallback = as_run((backend := TargetBackend(vit, sample.search, threads)).build(plan))
    pool = replace(
        unseen, names=unseen.names + sample.calibration.names, pictures=[*unseen.pictures, *sample.calibration.pictures]
    )
    observed = observe(quantized(cascade.draft, backend, sample.training), backend, pool)
    outputs = pool.outputs(original, 4, ""), observed, pool.outputs(fallback, 8, "")
    splits(cascade.draft, *outputs, budget, len(sample.calibration))

    with tempfile.TemporaryDirectory() as scratch:
        copy, options = (
            shutil.copytree(arguments.folder, Path(scratch, "copy")),
            {key: report[key] for key in ("seed", "batch")},
        )
        plain = tersa.speedup(
            arguments.model,
            arguments.images[0],
            budget.max_drop,
            draft=False,
            output=copy,
            resume=True,
            progress=False,
            **options,
        )
    print(f"\nWith --no-draft: {plain.report['verdict']}")
    changed_images(
        original,
        tersa.load(arguments.folder).session,
        as_run(plain.model),
        budget,
        partial(unseen_images, arguments.images, vit.spec, report, arguments.changed),
    )


if __name__ == "__main__":
    main()
