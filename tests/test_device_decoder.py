"""JPEGs that torchvision decodes, against Pillow."""

import io

import numpy as np
import pytest
import torch
from helpers import PREPROCESS, picture
from PIL import Image

from tersa.data.device_decoder import DeviceDecoder

ON_DEVICE = PREPROCESS.updated(device_decoding=True)


def jpeg(seed=0, size=(61, 47), mode="RGB", orientation=None, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    picture(seed, size).convert(mode).save(file, "JPEG", quality=95, **options, **{"exif": exif} if orientation else {})
    return file.getvalue()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"resize": 37, "interpolation": "bicubic", "crop_rounding": "nearest"},
        {"resize": (70, 90), "crop": (64, 80), "keep_shape": True, "bgr": True, "mean": (0.1, 0.5, 0.9)},
        {"mean": (0.4,), "std": (0.2,)},
    ],
)
def test_it_gives_pillows_pixels_to_within_rounding(changes, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("tersa.data.device_decoder.PIXELS_AT_ONCE", 20_000)
    (file := tmp_path / "no suffix").write_bytes(jpeg(1) + bytes(9))
    pictures = [jpeg(turn % 3, orientation=turn) for turn in range(1, 10)]
    pictures += [file, jpeg(mode="L"), jpeg(progressive=True), jpeg(size=(90, 200)), jpeg(2), jpeg(3)]
    decoder = DeviceDecoder(preprocess := ON_DEVICE.updated(**changes), gpu)
    taken, expected = decoder.jpegs(pictures), np.stack([preprocess.read(one) for one in pictures])
    ours = torch.stack([taken[place] for place in range(len(pictures))]).cpu().numpy()
    errors = abs(ours.astype(int) - expected).mean((1, 2, 3))
    assert errors.max() < (0.2 if gpu == "cpu" else 2)
    assert np.median(errors) < 0.01 or gpu != "cpu"
    mixed = [taken[place] if place % 3 else one for place, one in enumerate(ours)]
    np.testing.assert_allclose(decoder.normalize(mixed).cpu(), preprocess.normalize(ours), atol=0.02)


def test_it_leaves_the_unusual_and_the_broken_to_pillow(gpu, tmp_path):
    whole = jpeg()
    picture().save(png := tmp_path / "a.jpg", "PNG")
    no_tables = whole.replace(b"\xff\xc4", b"\xff\xfe", 1).replace(b"\xff\xc0", b"\xff\xc7", 1)
    unusual = [jpeg(mode="CMYK"), jpeg(keep_rgb=True), jpeg(size=(2000, 20)), jpeg(size=(1100, 1100)), png, picture()]
    broken = [whole[:-200], no_tables, b"", tmp_path / "missing.jpg", tmp_path, 7]
    decoder = DeviceDecoder(ON_DEVICE.updated(resize=32), gpu)
    assert decoder.jpegs([whole, *unusual, *broken, whole]).keys() == {0, 13}
    for changes in {"device_decoding": False}, {"letterbox": True}, {"antialias": False}, {"resize": 20}:
        assert not DeviceDecoder(ON_DEVICE.updated(**changes), gpu).jpegs([whole])
