"""`tersa.speedup` on one small random model from each of many families, chosen by a seed.

    python benchmarks/families.py IMAGES [--seed N] [--timm 40] [--transformers 15] [--processes N]

It shows which models come back verified, and at which tier. Random weights say nothing of speed within a budget.
"""

import argparse
import contextlib
import logging
import multiprocessing
import re
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

import tersa
from tersa.data.images import find_images
from tersa.kinds import resolve
from tersa.measure import timer

IMAGES, CLASSES, SIDE = 100, 10, 64
SMALL_FIRST = re.split(" ", "test_vit zepto atto femto pico nano xxs xx_small 0_?[0-5] t0 m0 b0 n0 s0 a0 tiny xs")
SMALL_FIRST += ["1[0-8]", "small", "_s"]
SHRUNK = {"num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 192}


def timm_model(family):
    def size_hint(name):
        return next((rank for rank, word in enumerate(SMALL_FIRST) if re.search(word, name)), len(SMALL_FIRST))

    def parameters(name):
        with torch.device("meta"), contextlib.suppress(Exception):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())
        return np.inf

    name = min(sorted(timm.list_models(module=family), key=size_hint)[:3], key=parameters)
    for options, side in ({"img_size": SIDE, "depth": 2}, SIDE), ({"img_size": SIDE}, SIDE), ({}, SIDE):
        with contextlib.suppress(Exception):
            (model := timm.create_model(name, num_classes=CLASSES, **options).eval())(torch.zeros(1, 3, side, side))
            return name, model, side
    return name, timm.create_model(name, num_classes=CLASSES), None


def transformers_model(family):
    name = np.atleast_1d(CLASSIFIERS[family])[0]
    kind = getattr(transformers, name)
    for changes in SHRUNK | {"image_size": SIDE}, {"image_size": SIDE}, {}:
        vision = getattr(config := kind.config_class(num_labels=CLASSES), "vision_config", config)
        if text := getattr(config, "text_config", None):  # which may be a large language model
            text.update({"num_hidden_layers": 1, "hidden_size": 96, "num_attention_heads": 4, "intermediate_size": 96})
        with contextlib.suppress(Exception):
            vision.update({key: value for key, value in changes.items() if type(vars(vision).get(key)) is int})
            vision.update({"depths": [1] * len(vision.depths)} if changes and hasattr(vision, "depths") else {})
            tersa.speedup(model := kind(config), check=True, image_size=changes.get("image_size"), progress=False)
            return name, model, changes.get("image_size")
    return name, kind(config), None


@torch.no_grad()
def enliven(model, side, files):
    """Libraries start many weights at zero or one, and BatchNorm with no statistics. Then no picture would matter."""
    for weight in model.parameters():
        if weight.numel() == 1 or weight.min() == weight.max():
            weight += 0.1 * torch.randn_like(weight)
    original = resolve(model, image_size=side).original()
    pixels = torch.from_numpy(np.stack([original.spec.preprocess(file) for file in files[:16]]))
    for part in model.eval().modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
            part.train().momentum = 1.0
    original.forward(model, pixels)
    return model.eval()


def outcome(files, seed, threads, job):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    timer.SAMPLE_SECONDS = 0.01  # no speed is reported, so short timings serve
    (library, family), started = job, time.monotonic()
    name, model, side = (timm_model if library == "timm" else transformers_model)(family)
    try:
        model = enliven(model, side, files)
        report = tersa.speedup(model, files, 10, image_size=side, threads=threads, progress=False).report
        result = f"tier {report['tier']}" if report["budget_met"] else "undecided"
    except tersa.TersaError as error:
        result = f"refused: {error}"
    except Exception as error:
        result = f"CRASHED: {error!r}"
    print(f"{library} {family} ({name}, {time.monotonic() - started:.0f} s): {result}", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timm", type=int, default=40)
    parser.add_argument("--transformers", type=int, default=15)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="these of the chosen families")
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    files = list(random.permutation(find_images(arguments.images))[:IMAGES])
    families = {"timm": set(timm.list_modules()) - {"uniform"}, "transformers": set(CLASSIFIERS) - {"timm_wrapper"}}
    jobs = [
        (library, str(family))
        for library, names in families.items()
        for family in sorted(random.choice(sorted(names), getattr(arguments, library), replace=False))
        if not arguments.only or family in arguments.only
    ]
    threads = max(torch.get_num_threads() // arguments.processes, 1)
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        results = pool.map(partial(outcome, files, arguments.seed, threads), jobs, chunksize=1)
    table = defaultdict(list)
    for (library, family), result in zip(jobs, results, strict=True):
        table[library, result.partition(":")[0]].append(family)
    print("\n| Library | Outcome | Families |\n|---|---|---|")
    for (library, result), names in sorted(table.items()):
        print(f"| {library} | {result} | {', '.join(names)} |")
    print(f"\n{sum(result.startswith('tier') for result in results)} of {len(results)} came back verified.")


if __name__ == "__main__":
    main()
