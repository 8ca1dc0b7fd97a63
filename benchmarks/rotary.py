"""Which rotary position a merged token should get, by the KL divergence from the unreduced model.

    python benchmarks/rotary.py LEAVES

It trains a small ViT on the leaves, whose only positions are rotary.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch

import tersa
from tersa.data.images import find_images
from tersa.measure.fidelity import kl_divergence
from tersa.measure.intervals import mean_estimate
from tersa.models import positions

SIDE, PATCH, STEPS, BATCH = 64, 8, 500, 32
PREPROCESS = tersa.Preprocess(
    resize=SIDE, crop=(SIDE, SIDE), interpolation="bilinear", mean=(0.5,) * 3, std=(0.25,) * 3
)


def unit_mean(rotary, places, holders, count):
    cos, sin = positions.token_means(positions.patch_rotations(rotary, places), holders, count).chunk(2, -1)
    return torch.cat([cos, sin], -1) / cos.hypot(sin).clamp_min(1e-6).repeat(1, 1, 2)


def centre(rotary, places, holders, count):
    return positions.patch_rotations(rotary, positions.token_means(places, holders, count))


def first_patch(rotary, places, holders, count):
    if holders is None:
        return centre(rotary, places, holders, count)
    return positions.patch_rotations(
        rotary, places[(holders[:, None] == torch.arange(count)[:, None]).int().argmax(-1)]
    )


CHOICES = {
    "The mean of its patches' rotations (Tersa's)": positions.merged_rotations,
    "That mean, scaled to length one": unit_mean,
    "The rotation at its patches' centre": centre,
    "The rotation of its first patch": first_patch,
}


def leaves(folder):
    files = find_images(folder)
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    return torch.from_numpy(np.stack([PREPROCESS(file) for file in files])), torch.from_numpy(labels)


def trained(pixels, labels, seed):
    torch.manual_seed(seed)
    sizes = {"img_size": SIDE, "patch_size": PATCH, "embed_dim": 64, "depth": 4, "num_heads": 2, "init_values": 1.0}
    model = timm.create_model("vit_small_patch16_dinov3", num_classes=int(labels.max()) + 1, **sizes)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, total_steps=STEPS)
    for rows in torch.randint(len(labels), (STEPS, BATCH)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels[rows]), labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def main():
    root = Path(sys.argv[1])
    model, (pixels, labels) = trained(*leaves(root / "train"), seed=0), leaves(root / "val")
    torch.set_grad_enabled(False)
    original = model(pixels).numpy()
    print(f"Top-1 is {(original.argmax(1) == labels.numpy()).mean():.1%} on {len(labels)} unseen images")
    for schedule in (48, 32, 24), (32, 16, 12):
        reduced, first = tersa.reduce_tokens(model, "peaks", schedule=schedule, preprocess=PREPROCESS), None
        for choice, rule in CHOICES.items():
            with patch.object(positions, "merged_rotations", rule):
                losses = kl_divergence(original, reduced(pixels).numpy())
            first = losses if first is None else first
            print(f"| {schedule} | {choice} | {mean_estimate(losses):.4f} | {mean_estimate(losses - first):.4f} |")


if __name__ == "__main__":
    main()
