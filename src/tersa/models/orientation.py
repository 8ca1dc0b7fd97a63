"""Which way up a picture is."""

from contextlib import suppress

from PIL import ExifTags, Image

TURNS = {  # that make it upright, by EXIF's number
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation_of(image: Image.Image) -> int:
    """1 if it is upright, or if its metadata cannot be read."""
    with suppress(Exception):
        if (stated := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(stated)
    return 1


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image
