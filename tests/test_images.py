"""A picture as people really save it gives what the clean picture gives."""

import errno
import io
import itertools
import struct
import threading
import time
import zlib
from contextlib import suppress

import numpy as np
import pytest
import tifffile
import torch
from helpers import PREPROCESS, SAVED, picture, tiny_vit, write, write_pictures
from PIL import Image, ImageCms, PngImagePlugin

import tersa
from tersa import Preprocess, TersaError
from tersa.data import images
from tersa.data.images import find_images
from tersa.data.stream import Stream
from tersa.errors import UnreadableImage
from tersa.models import picture as decoding
from tersa.models.picture import read_image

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


def test_a_stream_that_is_left_unfinished_holds_no_thread():
    before = set(threading.enumerate())
    next(unfinished := iter(Stream([picture(seed) for seed in range(40)], PREPROCESS)))
    assert set(threading.enumerate()) <= before and len(list(unfinished)) == 39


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


def deep_png(path, levels, colour_type):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def opaque(levels):
    return np.dstack([levels, np.full(levels.shape[:2], 65535)])


DEEP = {
    "grey.png": (GREY, lambda path, levels: deep_png(path, levels, 0)),
    "grey-alpha.png": (GREY, lambda path, levels: deep_png(path, opaque(levels), 4)),
    "colour.png": (CLEAN, lambda path, levels: deep_png(path, levels, 2)),
    "alpha.png": (CLEAN, lambda path, levels: deep_png(path, opaque(levels), 6)),
    "colour.tif": (CLEAN, lambda path, levels: tifffile.imwrite(path, levels.astype(np.uint16))),
    "packed.tif": (CLEAN, lambda path, levels: tifffile.imwrite(path, levels.astype(np.uint16), compression="zlib")),
    "float.tif": (GREY, lambda path, levels: Image.fromarray(levels.astype(np.float32)).save(path)),
}


@pytest.mark.parametrize("name", DEEP)
def test_twelve_bits_in_sixteen_need_their_range_stated(tmp_path, name):
    clean, save = DEEP[name]
    save(path := tmp_path / name, (np.asarray(clean) * (4095 / 255)).round())
    with pytest.raises(UnreadableImage, match=r"nearly black with 16 bits, or has 12 .* --pixel-range 65535 or 4095"):
        PREPROCESS(path)
    stated = Preprocess(**PREPROCESS.model_dump() | {"pixel_range": 4095})
    assert np.array_equal(stated(path), PREPROCESS(clean)) and np.array_equal(stated(Image.open(path)), stated(path))
    save(path, np.asarray(clean) * 257.0)
    assert np.array_equal(PREPROCESS(path), PREPROCESS(clean))
    with pytest.raises(UnreadableImage, match="brighter than 4095"):
        stated(path)


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (np.inf, "NaN"), (-1000, "fit no usual range"), (3, "either")]
)
def test_floats_that_are_no_brightness_are_named(tmp_path, value, message):
    levels = np.asarray(GREY, np.float32) / 255
    levels[5, 5] = value
    with pytest.raises(UnreadableImage, match=rf"a\.tif .*{message}"):
        PREPROCESS(write(tmp_path / "a.tif", Image.fromarray(levels)))


def test_a_stated_range_travels_with_the_trained_model(tmp_path):
    for number in range(6):
        write(
            tmp_path / f"data/{number % 2}/{number}.png",
            Image.fromarray(np.asarray(picture(number).convert("L"), np.uint16) * 16),
        )
    tersa.train(tiny_vit(), tmp_path / "data", output=tmp_path / "out", pixel_range=4080, epochs=1, precision="fp32")
    [deep], [plain] = (
        tersa.predict(tmp_path / "out", one) for one in (tmp_path / "data/0/0.png", picture().convert("L"))
    )
    assert deep["score"] == plain["score"]


def awkward_pictures(folder):
    (sideways := Image.Exif())[0x0112] = 6
    clear = CLEAN.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 40, 40))
    for name, image in {
        "a.png": CLEAN,
        "large.jpg": picture(size=(900, 700)),
        "a.tif": CLEAN,
        "clear.png": clear,
    }.items():
        image.save(folder / name, exif=sideways)
    Image.fromarray(np.asarray(GREY, np.uint16) * 257).save(folder / "deep.png")
    return sorted(folder.iterdir())


def test_every_door_gives_the_same_pixels(tmp_path, monkeypatch):
    model = tiny_vit(outputs=None)
    for file in awkward_pictures(tmp_path):
        [row], opened = tersa.predict(model, file), Image.open(file)
        pixels, size = model.preprocess(file), opened.size
        np.testing.assert_allclose(model(torch.from_numpy(pixels)[None])[0].detach(), row["embedding"], atol=1e-4)
        for given in opened, opened, str(file), file.read_bytes(), Image.open(io.BytesIO(file.read_bytes())):
            assert np.array_equal(model.preprocess(given), pixels), file
        assert next(tersa.predict(model, [opened])) == row
        opened.load()
        assert np.abs(model.preprocess(opened) - pixels).mean() < (0.01 if file.suffix == ".jpg" else 1e-9)
        assert opened.size == size
        with monkeypatch.context() as patch:
            patch.setattr("tersa.models.bit_depth.STRIP_PIXELS", 500)
            assert np.array_equal(model.preprocess(file), pixels)
    assert [row["file"] for row in tersa.predict(model, [CLEAN, np.asarray(CLEAN)])] == ["image 0", "image 1"]
    assert [row["file"] for row in tersa.predict(model, np.array([str(file)]))] == [str(file)]


def test_pages_and_other_formats_are_named(tmp_path, capfd):
    CLEAN.copy().save(tmp_path / "pages.tif", save_all=True, append_images=[GREY.copy()])
    CLEAN.save(tmp_path / "raw.DNG", "TIFF")
    (tmp_path / "phone.heif").write_bytes(b"\0\0\0\x18ftypheic")
    stream = Stream(find_images(tmp_path), PREPROCESS)
    assert len(list(stream)) == len(stream.warnings) == 1 and len(stream.skipped) == 2
    said = capfd.readouterr().err
    assert "pages.tif has several pages" in said and "phone.heif" in said and "raw.DNG" in said


def test_decoding_keeps_within_its_memory(tmp_path, monkeypatch):
    files = [write(tmp_path / f"{n}.png", picture(size=(100, 100 if n else 400))) for n in range(12)]
    for name, value in {"DECODING_BYTES": 200_000, "SMALL_BYTES": 0, "free_memory": lambda: 300_000}.items():
        monkeypatch.setattr(decoding, name, value)
    monkeypatch.setattr("tersa.data.stream.default_threads", lambda: 4)
    held, convert = [], decoding._rgb
    monkeypatch.setattr(
        decoding, "_rgb", lambda *given: (time.sleep(0.005), held.append(sum(decoding._reserved)), convert(*given))[2]
    )
    stream = Stream(files, PREPROCESS)
    assert len(list(stream)) == 11 and max(held) <= 200_000 and not decoding._reserved
    assert "0.png is too large for the memory" in stream.skipped[0]


@pytest.mark.parametrize("kind", ["AVIF", "WEBP", "TIFF", "GIF", "PNG", "JPEG"])
@pytest.mark.filterwarnings("ignore")
def test_no_damage_can_end_a_job(kind):
    picture(size=(16, 16)).save(file := io.BytesIO(), kind)
    whole = file.getvalue()
    damaged = [whole[:at] + bytes([whole[at] ^ 0x0F]) + whole[at + 1 :] for at in range(0, len(whole), 5)]
    stream = Stream([whole, *damaged], PREPROCESS)
    assert len(list(stream)) + len(stream.skipped) == 1 + len(damaged) and stream.skipped


JUNK = b"Exif\0\0garbagegarbage"
(LONG_HISTORY := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)


@pytest.mark.parametrize(
    ("name", "mode", "metadata"),
    [
        ("a.jpg", "RGB", {"exif": JUNK, "dpi": (72, 72)}),
        ("a.png", "RGB", {"exif": JUNK}),
        ("a.png", "RGB", {"pnginfo": LONG_HISTORY}),
        ("a.webp", "RGB", {"exif": JUNK, "lossless": True}),
        ("a.jpg", "CMYK", {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}),
        ("a.jpg", "CMYK", {"icc_profile": b"junk"}),
    ],
)
def test_good_pixels_are_read_whatever_their_metadata(tmp_path, name, mode, metadata):
    CLEAN.convert(mode).save(tmp_path / name, **metadata)
    assert difference(tmp_path / name, CLEAN) < 2


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("layout", [{}, {"tile": (32, 32)}, {"extratags": [(0x0112, "H", 1, 6)]}])
def test_a_deep_tiff_is_the_picture_in_any_layout_or_is_named(tmp_path, order, compression, layout):
    turns, read = "extratags" in layout, set()
    colour, grey = (np.rot90(np.asarray(one), turns).astype(np.uint16) * 257 for one in (CLEAN, GREY))
    for name, (clean, levels, options) in {
        "planes": (CLEAN, np.moveaxis(colour, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        "interleaved": (CLEAN, colour, {}),
        "inverted": (GREY, 65535 - grey, {"photometric": "miniswhite"}),
        "float": (GREY, grey / np.float32(65535), {}),
        "inverted float": (GREY, 1 - grey / np.float32(65535), {"photometric": "miniswhite"}),
        "signed": (GREY, grey.astype(np.int32), {}),
    }.items():
        tifffile.imwrite(tmp_path / "a.tif", levels, byteorder=order, compression=compression, **options | layout)
        with suppress(UnreadableImage):
            assert difference(tmp_path / "a.tif", clean) == 0, name
            read.add(name)
    assert read >= {"planes", "interleaved", "float", "inverted float", "signed"}


def test_a_phones_largest_photo_is_decoded_smaller(tmp_path):
    Image.new("L", (16320, 12240), 120).save(path := tmp_path / "a.jpg")
    usual = Image.MAX_IMAGE_PIXELS
    assert (PREPROCESS.read(path) == 120).all() and read_image(path).size == (8160, 6120)
    assert usual == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(("rule", "level"), [("white", 255), ("black", 0), ("ignored", 9)])
def test_transparency_follows_the_models_rule(rule, level):
    clear, preprocess = Image.new("RGBA", (8, 8), (9, 9, 9, 0)), PREPROCESS.model_copy(update={"transparency": rule})
    assert (preprocess.read(clear) == level).all() and (preprocess.to_train(None).read(clear) == 255).all()
    assert (tersa.load(SAVED / "format-1").preprocess.read(clear) == 255).all()


@pytest.mark.parametrize(("failures", "skipped"), [(2, 0), (3, 1)])
def test_a_passing_fault_of_the_storage_is_tried_again(tmp_path, monkeypatch, failures, skipped):
    def flaky(*given):
        if next(calls) < failures:
            raise OSError(errno.EIO, "Input/output error")
        return opened(*given)

    calls, opened = itertools.count(), decoding._opened
    monkeypatch.setattr(decoding, "_opened", flaky)
    monkeypatch.setattr("tersa.data.stream.PAUSE_SECONDS", 0)
    stream = Stream([write(tmp_path / "a.png", CLEAN)], PREPROCESS, all_may_fail=True)
    assert (len(list(stream)), len(stream.skipped)) == (1 - skipped, skipped)
