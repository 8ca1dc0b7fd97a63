"""`tersa.speedup` on a model of any tier and task, beside the fastest peer that keeps the same budget.

    python benchmarks/any_model.py MODEL IMAGES FOLDER [--unseen IMAGES] [--head TRAIN] [--task NAME] [--min-cosine X]

FOLDER is made if it does not exist. With --head, MODEL is a backbone, and gets two layers fitted to TRAIN.
"""

import argparse
import logging
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers
from peers import exported_peers
from torch import nn
from unseen import private_report, search_images, unseen_images

import tersa
from tersa.certify.evidence import Evidence
from tersa.data.images import find_images
from tersa.deploy.modules import original_run
from tersa.kinds import resolve
from tersa.measure.intervals import share_estimate
from tersa.measure.machine import describe_machine
from tersa.measure.timer import Sweep, time_interleaved
from tersa.models.devices import torch_threads
from tersa.tasks import find_task

THREADS, CALIBRATION_IMAGES, TIMED_IMAGES = 2, 48, 100
CPU = torch.device("cpu")


class OwnClassifier(nn.Module):
    def __init__(self, name, classes):
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(name)
        width = self.backbone.config.hidden_size
        self.head = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, classes))

    def forward(self, images):
        return self.head(self.backbone(pixel_values=images).last_hidden_state[:, 0])


def with_own_head(name, folder, saved):
    """The model and its classes. The head's weights are kept, so that a second run has the same model."""
    torch.manual_seed(0)
    classes = sorted({file.parent.name for file in find_images(folder)})
    model = OwnClassifier(name, len(classes))
    if not saved.exists():
        rows = list(tersa.predict(name, folder, batch=8))
        vectors = torch.tensor([row["embedding"] for row in rows])
        labels = torch.tensor([classes.index(Path(row["file"]).parent.name) for row in rows])
        optimizer = torch.optim.AdamW(model.head.parameters(), 1e-3, weight_decay=0.05)
        for _ in range(300):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.head(vectors), labels).backward()
            optimizer.step()
        torch.save(model.head.state_dict(), saved)
    model.head.load_state_dict(torch.load(saved, weights_only=True))
    return model.eval(), classes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unseen", type=Path, help="to judge on, in place of the calibration set")
    parser.add_argument("--head", type=Path)
    parser.add_argument("--task")
    parser.add_argument("--min-cosine", type=float)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    model, classes, folder = arguments.model, None, arguments.folder
    if arguments.head:
        model, classes = with_own_head(model, arguments.head, folder.with_name(f"{folder.name}-head.pth"))
    options = {"task": arguments.task, "classes": classes}
    if not folder.exists():
        tersa.speedup(
            model,
            arguments.images,
            min_cosine=arguments.min_cosine,
            threads=THREADS,
            output=folder,
            resume=True,
            **options,
        )
    report, fast = private_report(folder), tersa.load(folder, threads=THREADS)
    original, task = resolve(model, **options).original(), find_task(fast.spec)
    images = unseen_images(arguments.unseen, arguments.images, fast.spec, report)
    images = replace(images, scored=task.scored)
    search = search_images(arguments.images, fast.spec, report, CALIBRATION_IMAGES)
    runs = {"Tersa": fast.session} | exported_peers(original, search, THREADS)

    expected = images.outputs(runs["ONNX Runtime fp32"], 1, "Original")
    budget = replace(task.budget(task.tolerance({}), expected, []), **report["budget"])
    evidence = Evidence(task, budget, replace(images, original=expected), np.arange(len(images)))
    runs["PyTorch fp32"] = original_run(original, CPU)
    batches = list(images[:TIMED_IMAGES].batches(1, ""))
    calls = {
        name: Sweep(run, batches if name == "Tersa" and fast.spec.cascade else batches[:4])
        for name, run in runs.items()
    }
    if (drafted := np.array([fast.route(pixels)[1][0] for pixels in batches])).any():
        calls["Tersa, an image that falls back"] = Sweep(
            fast.session, [batches[n] for n in np.flatnonzero(~drafted)[:4]]
        )
    timings = time_interleaved(calls, rounds=8, time_limit=50, warm_ups=1)

    def certificate(name):
        return evidence.certificate(images.outputs(runs[name], 1, name))

    certificates = {"Tersa": certificate("Tersa")}
    for best in sorted(runs.keys() - {"Tersa"}, key=lambda name: timings.milliseconds(name).value):
        # ONNX Runtime's float32 gave the expected outputs, so it keeps any budget.
        if best == "ONNX Runtime fp32" or certificates.setdefault(best, certificate(best)).certified:
            break

    print(
        report["verdict"],
        describe_machine(CPU, THREADS),
        report["chosen"],
        (report["draft"] or {}).get("description"),
        sep="\n",
    )
    print(f"The draft answers {share_estimate(drafted):.0%} of the timed images. Quality is on {len(images)}.")
    print("\n| | ms | Tersa is faster by | Keeps the budget |\n|---|---|---|---|")
    for name in calls:
        kept = ""
        if found := certificates.get(name):
            kept = f"{'yes' if found.certified else 'undecided'}: {found.tightest.described()}"
        print(
            f"| {name} | {timings.milliseconds(name).value:.1f} | {timings.speedup('Tersa', over=name):.2f} | {kept} |"
        )
    print(f"\nTersa has {timings.speedup('Tersa', over=best):.2f} times the speed of {best}.")


if __name__ == "__main__":
    with torch_threads(THREADS):
        main()
