"""The two registries that name things for users: kinds of model, and attentions."""

import numpy as np
import pytest
import torch
from helpers import COLOURS, PREPROCESS, SAVED, pixels, randomized, tiny_vit
from torch.testing import assert_close

import tersa
from tersa.deploy.runner import Runner
from tersa.kinds import KINDS, Kind, resolve
from tersa.models.attentions import ATTENTIONS, Attention
from tersa.models.network_spec import NetworkSpec


class BrightestChannel(Kind):
    """Not even a PyTorch model."""

    @classmethod
    def claims(cls, given):
        return given.hub_name == "brightest-channel"

    def runner(self, batch, device, threads):
        spec = NetworkSpec(backbone="none", preprocess=PREPROCESS, labels=tuple(COLOURS))
        return Runner(spec, lambda pixels: pixels.mean((2, 3)), "NumPy", batch or 1)


def test_a_kind_from_outside_is_one_class_and_one_line(cli, colours, tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "brightest", f"{__name__}:BrightestChannel")
    rows = list(tersa.predict("brightest-channel", colours / "val", batch=4))
    assert len(rows) == 15 and all(f"/{row['label']}/" in row["file"] for row in rows)
    assert tersa.evaluate("brightest-channel", colours)["top1"] == 1
    for job, *arguments in (
        ("speedup", "-o", tmp_path / "out"),
        ("train", colours, "-o", tmp_path / "out"),
        ("explain", rows[0]["file"], "-o", tmp_path / "out.png"),
        ("generate", "Once"),
    ):
        code, _, error = cli(job, "brightest-channel", *arguments)
        assert code == 2 and "brightest-channel is not a" in error and "which this job needs" in error
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "for_inference", "kind", "takes"),
    [
        (lambda: SAVED / "format-1", True, "Compiled", "images"),
        (lambda: SAVED / "format-1", False, "ViTKind", "images"),
        (lambda: tersa.load(SAVED / "format-1"), False, "Compiled", "images"),
        (tiny_vit, True, "ViTKind", "images"),
        (lambda: "vit_tiny_patch16_224", False, "ViTKind", "images"),
        (lambda: "timm/resnet18.a1_in1k", False, "NetworkKind", "images"),
        (lambda: tersa.create_model("uniform_t"), False, "NetworkKind", "images"),
        (lambda: "pixel_transformer", False, "NetworkKind", "images"),
        (lambda: "gpt2", False, "Language", "text"),
        (lambda: tersa.create_model("tlinformer_tiny"), False, "Language", "text"),
    ],
)
def test_names_folders_and_modules_find_their_kind(model, for_inference, kind, takes):
    found = resolve(model(), for_inference=for_inference)
    assert (type(found).__name__, found.takes) == (kind, takes)


@pytest.mark.parametrize(
    ("model", "old", "inputs"),
    [
        ("test_resnet", "mhsa", pixels()),
        ("pixel_transformer", "full", pixels()),
        ("transformer_tiny", "full", torch.arange(9)[None]),
    ],
)
def test_plain_attention_is_mha_and_its_older_names_still_work(model, old, inputs):
    new, before, other = (
        randomized(tersa.create_model(model, attention=name))(inputs)[0]
        for name in ("mha", old, "se" if old == "mhsa" else "csat")
    )
    assert_close(new, before, atol=0, rtol=0)
    assert not np.allclose(new.detach(), other.detach())


def test_a_new_attention_is_one_line(monkeypatch):
    monkeypatch.setitem(
        ATTENTIONS, "mix", Attention("A mixer.", block=lambda width, _: torch.nn.Conv2d(width, width, 1))
    )
    assert isinstance(tersa.create_model("test_resnet", attention="mix").attention.block, torch.nn.Conv2d)
    assert tersa.bench(["mix"], lengths=16, width=8, rounds=1)["layers"][0]["parameters"] == 8 * 8 + 8
    with pytest.raises(tersa.TersaError, match="'mix' can be a block at a CNN's end"):
        tersa.create_model("transformer_tiny", attention="mix")
