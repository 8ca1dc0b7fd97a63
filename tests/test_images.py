"""A picture as people really save it gives what the clean picture gives."""

import numpy as np
import pytest
from helpers import PREPROCESS, picture, write_pictures
from PIL import Image

from tersa import TersaError
from tersa.data import images
from tersa.data.images import UnreadableImage, find_images, read_image
from tersa.data.stream import Stream

CLEAN = picture(size=(96, 64))
GREY = CLEAN.convert("L")


def difference(path, clean):
    return np.abs(np.asarray(read_image(path), float) - np.asarray(clean.convert("RGB"))).mean()


@pytest.mark.parametrize(
    ("name", "image", "clean", "tolerance"),
    [
        ("a.JPG", CLEAN, CLEAN, 2),
        ("a.webp", CLEAN, CLEAN, 3),
        ("a.bmp", CLEAN, CLEAN, 0),
        ("a.tif", CLEAN, CLEAN, 0),
        ("rgba.png", CLEAN.convert("RGBA"), CLEAN, 0),
        ("palette.png", CLEAN.quantize(), CLEAN, 3),
        ("cmyk.jpg", CLEAN.convert("CMYK"), CLEAN, 2),
        ("grey.png", GREY, GREY, 0),
        ("grey-alpha.png", GREY.convert("LA"), GREY, 0),
        ("16.png", Image.fromarray(np.asarray(GREY, np.uint16) * 257), GREY, 0),
        ("16.tif", Image.fromarray((np.asarray(GREY, np.uint16) * 257).astype(">u2")), GREY, 0),
        ("float.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY, 0),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), Image.new("RGB", (8, 8), "white"), 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_and_modes(tmp_path, name, image, clean, tolerance):
    image.save(tmp_path / name)
    assert find_images(tmp_path) == [tmp_path / name]
    assert difference(tmp_path / name, clean) <= tolerance


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    CLEAN.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert difference(path, CLEAN) < 3


def test_a_large_jpeg_is_decoded_smaller_to_the_same_input(tmp_path):
    picture(size=(2000, 1500)).save(path := tmp_path / "a.jpg")
    small = read_image(path, needed_side=32)
    assert small.width == 250
    assert np.abs(PREPROCESS(small) - PREPROCESS(read_image(path))).mean() * 127.5 < 1


def test_clutter_is_ignored_and_links_do_not_loop(tmp_path):
    write_pictures(tmp_path, ["a/é, 猫.png", "b.jpeg", "._b.jpeg", "__MACOSX/c.jpg", ".cache/d.jpg"])
    for name in ".DS_Store", "Thumbs.db", "notes.txt":
        (tmp_path / name).write_text("x")
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a/é, 猫.png", tmp_path / "b.jpeg"]


def test_broken_files_are_named_and_skipped(tmp_path):
    write_pictures(tmp_path, ["a.jpg", "cut.jpg", "z.png"])
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-60])
    (tmp_path / "empty.png").touch()
    (tmp_path / "gone.jpg").symlink_to("nowhere")
    stream = Stream(find_images(tmp_path), PREPROCESS)
    assert [position for position, _ in stream] == [0, 4]
    assert [reason.split()[0] for reason in stream.skipped] == [
        str(tmp_path / n) for n in ("cut.jpg", "empty.png", "gone.jpg")
    ]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 20_000])
def test_the_pixel_limit(tmp_path, side):
    Image.new("1", (side, side)).save(tmp_path / "huge.png")
    with pytest.raises(UnreadableImage, match=r"huge\.png has more than 160,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_DEPTH", "nested more than 1"), ("MAX_FILES", "more than 1 images")]
)
def test_folder_limits(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(images, limit, 1)
    with pytest.raises(TersaError, match=message):
        find_images(write_pictures(tmp_path, ["a.png", "b/c/d.png"]))
