"""The targets of docs/gpus.md, on an NVIDIA GPU.

    python benchmarks/gpu.py DATA HOME [--rows NAME...]

HOME keeps the models, the folders and the figures, so a stopped run goes on.
"""

import argparse
import json
import shutil
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
import transformers
from suite_home import lay_out_images, make_model
from suite_rows import UNLABELLED, VALIDATION, filled_review

import tersa
from tersa.adapt.running import original_run
from tersa.jobs.speedup.subject import import_model
from tersa.kinds import resolve
from tersa.measure.intervals import share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.timer import Sweep, time_interleaved
from tersa.resources import default_threads
from tersa.targets.cuda.baselines import half_forms
from tersa.targets.cuda.target import find_gpu

MODEL, LANGUAGE_MODEL = "leaves-vit", "HuggingFaceTB/SmolLM2-135M-Instruct"
PREDICTED, STARTING = 60_000, 20_000  # files, and those of them that are not timed
CONTEXT, KV_BUDGET = 32_768, 1024


def made(home, batch, reviewed=False, draft=True):
    """Each folder goes on from the work of another, so that one draft serves them all."""
    folder = home / "gpu" / f"batch-{batch}{'-reviewed' * reviewed}{'-no-draft' * (not draft)}"
    if not folder.exists():
        work, options = Path(f"{folder}.work"), {"batch": batch, "draft": draft}
        if reviewed or not (draft and batch == 256):
            shutil.copytree(f"{made(home, batch if reviewed else 256)}.work", work, dirs_exist_ok=True)
        options["labels"] = filled_review(work, home) if reviewed else None
        tersa.speedup(home / MODEL, home / UNLABELLED, target="cuda", output=folder, resume=True, **options)
    return folder


def lead(home, batch, **options):
    """Over the fastest form of the original, on images that the job never saw."""
    device, folder = torch.device(find_gpu(None)), made(home, batch, **options)
    original, vit, *_ = import_model(resolve(home / MODEL))
    model, files = tersa.load(folder), sorted((home / VALIDATION).glob("*/*"))
    pixels = np.stack([model.preprocess(file) for file in np.random.default_rng(0).permutation(files)])
    batches = np.resize(pixels, (-(-len(pixels) // batch), batch, *pixels.shape[1:]))
    forms = {name: Sweep(run, batches[:1]) for name, run in half_forms(original, vit, batches[0], device).items()}
    timings = time_interleaved(forms | {"ours": Sweep(model.session, batches)})
    ratio = timings.speedup("ours", over=min(forms, key=lambda name: timings.milliseconds(name).value))
    changed = share_estimate(model.session(pixels).argmax(1) != original_run(original, device)(pixels).argmax(1))
    verdict = json.loads((folder / "report.json").read_text())["certificate"]["verdict"]
    changes = f"{changed.value:.1%} ({changed.low:.1%} to {changed.high:.1%})"
    return f"{ratio.value:.2f} ({ratio.low:.2f} to {ratio.high:.2f}); {verdict}; changes {changes} of the answers"


def images_per_second(home):
    files = list(islice(cycle(sorted((home / UNLABELLED).iterdir())), PREDICTED))
    rows = tersa.predict(made(home, 256), files, output=home / "gpu/answers.csv", force=True)
    ends = [time.perf_counter() for _ in rows]
    return f"{(PREDICTED - STARTING) / (ends[-1] - ends[STARTING - 1]):,.0f}"


def minutes_for_a_cpu(home):
    started = time.monotonic()
    tersa.speedup(home / MODEL, home / UNLABELLED, device=find_gpu(None), output=home / "gpu/for-cpu", force=True)
    return f"{(time.monotonic() - started) / 60:.1f}"


def token_speedup(home):
    """The weights are random, as no time depends on them, and the model itself stops at 8K."""
    config = transformers.AutoConfig.from_pretrained(LANGUAGE_MODEL, max_position_embeddings=2 * CONTEXT)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(find_gpu(None)).eval()
    options = {"context": CONTEXT, "kv_budget": KV_BUDGET, "batch": 8, "device": find_gpu(None)}
    ratio = tersa.bench([model], **options)["language_models"][1]["token_speedup"]
    return "{value:.2f} ({low:.2f} to {high:.2f})".format(**ratio)


ROWS = {  # each with its title, its target, and what measures it
    "batch-256": ("No labels, batch 256", "2.5 times", partial(lead, batch=256)),
    "batch-64": ("No labels, batch 64", "2.0 times", partial(lead, batch=64)),
    "batch-1": ("No labels, batch 1", "1.2 times", partial(lead, batch=1)),
    "reviewed-256": ("After the review, batch 256", "7 times", partial(lead, batch=256, reviewed=True)),
    "reviewed-64": ("After the review, batch 64", "5 times", partial(lead, batch=64, reviewed=True)),
    "no-draft": ("`--no-draft`, batch 256", "1.3 times", partial(lead, batch=256, draft=False)),
    "predict": ("`predict` on 256 px JPEGs, once started", "8,000 images a second", images_per_second),
    "for-cpu": ("`speedup --device cuda`, for a CPU", "4 minutes at most", minutes_for_a_cpu),
    "compress": ("`compress_attention`, a token at 32K, batch 8", "over 1 times", token_speedup),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("home", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    data, home, names = vars(parser.parse_args()).values()
    machine = describe_machine(torch.device(find_gpu(None)), default_threads())
    lay_out_images(data, home)
    make_model(MODEL, data, home)
    (home / "gpu").mkdir(exist_ok=True)
    lines = [f"{machine['gpu']}, torch {torch.__version__}", "", "| | Target | Measured |", "|---|---|---|"]
    for name in names:
        title, target, measure = ROWS[name]
        if not (figure := home / f"gpu/{name}.txt").exists():
            figure.write_text(measure(home))
        lines.append(f"| {title} | {target} | {figure.read_text()} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
