import numpy as np
import pytest
from helpers import PHOTOS, needs_photos, picture
from PIL import Image, ImageEnhance

from tersa.data.near_copies import earlier_copies, thumbnails_of

CHANGES = {
    "the same": lambda image: image,
    "the next frame": lambda image: image.crop((6, 4, image.width, image.height)),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda image: image.rotate(90),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "zoomed": lambda image: image.crop((6, 6, image.width - 6, image.height - 6)),
}


def near_copies(pictures):
    return earlier_copies(np.stack(list(map(thumbnails_of, pictures)))) != np.arange(len(pictures))


def arrays(images):
    return [np.asarray(image.resize((96, 96))) for image in images]


def texture(seed):
    coarse = np.random.default_rng(seed).integers(0, 200, (10, 10, 3), np.uint8)
    return Image.fromarray(coarse).resize((128, 128), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("change", CHANGES)
def test_the_later_of_two_near_copies_is_found(change):
    images = [texture(seed) for seed in range(60)]
    found = near_copies(arrays([*images[:30], *map(CHANGES[change], images[:10]), *images[30:]]))
    assert np.flatnonzero(found).tolist() == list(range(30, 40))


def test_pictures_that_are_all_alike_are_no_copies():
    assert near_copies(arrays(picture(seed) for seed in range(300))).mean() < 0.02


@needs_photos
def test_clips_count_as_one_photo_each():
    photos = [Image.open(file).convert("RGB").resize((160, 160)) for file in sorted(PHOTOS.rglob("*.jpg"))[::20]]
    frames = [one.crop((step, step // 2, 140 + step, 140 + step // 2)) for one in photos for step in range(20)]
    order = np.random.default_rng(0).permutation(len(frames))
    kept = order[~near_copies(arrays(frames[index] for index in order))] // 20
    assert len(set(kept)) == len(photos) and len(kept) <= 1.2 * len(photos)
