"""Stand-ins for a user's images: crops of the photos that scikit-image ships."""

from importlib.resources import as_file, files

import numpy as np
from PIL import Image

from tersa.models.picture import read_image

PHOTOS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "coins.png", "motorcycle_left.png", "rocket.jpg")


def sample_crops(count: int) -> dict[str, Image.Image]:
    """Cuts seeded crops from the sample photos, and names each."""
    with as_file(files("skimage") / "data") as folder:
        photos = {name: read_image(folder / name) for name in PHOTOS}
    random, crops = np.random.default_rng(0), {}
    for number in range(count):
        name = PHOTOS[number % len(PHOTOS)]
        photo = photos[name]
        side = int(min(photo.size) * random.uniform(0.55, 1))
        left, top = (int(random.integers(length - side + 1)) for length in photo.size)
        crop = photo.crop((left, top, left + side, top + side))
        crops[f"{name}, crop {number}"] = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if number % 2 else crop
    return crops
