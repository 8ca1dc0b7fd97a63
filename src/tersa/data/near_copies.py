"""Finds pictures that repeat an earlier one, as video frames and augmented copies do.

Two pictures are compared by the correlation of their thumbnails' edges, at the best shift, turn, mirroring and zoom.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
from PIL import Image

from tersa.data.stream import picture_digest
from tersa.lazy import scipy
from tersa.models.picture import in_three_colours

SIDE = 32  # of a thumbnail
ZOOM = 0.9  # of a picture's side, in its second thumbnail
FINEST = 0.3  # cycles per pixel; finer detail does not survive a change of scale
NEAREST = 6  # for each picture, the earlier ones that are compared in full
UNRELATED = 16  # with which each is compared too, as some sets of distinct pictures are all alike
# A near-copy's distance is below this times the cube of an unrelated one's. Among photos, that is a correlation of 0.8.
NEARNESS = 0.5
SAME = 1e-3  # a distance below which pictures are copies in any set

FADING = np.sqrt(np.hanning(SIDE + 2)[1:-1], dtype=np.float32)
FREQUENCY = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE), dtype=np.float32)
WINDOW, BAND = np.outer(FADING, FADING), FREQUENCY * np.exp(-((FREQUENCY / FINEST) ** 2))
MIRRORED = np.array([1, *[2] * (SIDE // 2 - 1), 1], np.float32)  # how often each column counts in a whole spectrum
_no_digests = partial(np.zeros, 0, np.uint64)


def thumbnails_of(picture: np.ndarray) -> np.ndarray:
    """Makes a whole and a zoomed thumbnail, (2, 3, SIDE, SIDE), of an (H, W, layers) uint8 picture."""
    return np.stack([_thumbnail(in_three_colours(picture), zoom) for zoom in (1, ZOOM)])


def earlier_copies(thumbnails: np.ndarray, start: int = 0) -> np.ndarray:
    """Finds, for each picture from `start` on, an earlier near-copy or else itself. Their order must be random."""
    found = np.arange(start, len(thumbnails))
    if not len(found):
        return found
    outlines = np.concatenate([_outlines(_edges(one[:1])) for one in thumbnails])
    centre = outlines.mean(0)
    outlines, unrelated = _unit(outlines - centre), _edges(thumbnails[-UNRELATED:, 0])
    for index in range(max(start, 1), len(thumbnails)):
        turned, turned_zoomed = map(_edges, _orientations(thumbnails[index]).swapaxes(0, 1))
        likeness = (_unit(_outlines(turned) - centre) @ outlines[:index].T).max(0)
        nearest = np.argsort(-likeness)[:NEAREST]
        whole, zoomed = map(_edges, thumbnails[nearest].swapaxes(0, 1))
        pairs = (turned, whole), (turned, zoomed), (turned_zoomed, whole)
        distances = np.min([_distances(*pair) for pair in pairs], 0)
        usual = min(np.quantile(_distances(turned, unrelated), 0.25), 0.75) if len(thumbnails) > UNRELATED else 0
        if distances.min() < max(NEARNESS * usual**3, SAME):
            found[index - start] = nearest[distances.argmin()]
    return found


def _thumbnail(picture: np.ndarray, zoom: float) -> np.ndarray:
    """(layers, SIDE, SIDE), of the picture's middle."""
    height, width = picture.shape[:2]
    left, top = width * (1 - zoom) / 2, height * (1 - zoom) / 2
    box = left, top, width - left, height - top
    layers = (Image.fromarray(layer) for layer in picture.transpose(2, 0, 1))
    return np.stack([np.asarray(layer.resize((SIDE, SIDE), Image.Resampling.BOX, box)) for layer in layers])


def _orientations(thumbnails: np.ndarray) -> np.ndarray:
    return np.stack([np.rot90(x, turns, (-2, -1)) for x in (thumbnails, thumbnails[..., ::-1]) for turns in range(4)])


def _edges(thumbnails: np.ndarray) -> np.ndarray:
    """The spectra of (N, layers, SIDE, SIDE) thumbnails, band-passed and scaled to an energy of one."""
    centred = (thumbnails - thumbnails.mean((2, 3), np.float32, keepdims=True)) * WINDOW
    spectra = scipy.fft.rfft2(centred) * BAND
    energy = (np.square(abs(spectra)) * MIRRORED).sum((1, 2, 3), keepdims=True) / SIDE**2  # by Parseval's theorem
    return spectra / np.sqrt(energy + 1e-6)


def _outlines(spectra: np.ndarray) -> np.ndarray:
    """What no shift changes."""
    return abs(spectra).sum(1).reshape(len(spectra), -1)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)


def _distances(orientations: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of the others, one minus its highest correlation with any orientation at any shift."""
    products = (orientations[:, None] * others.conj()).sum(2)
    return 1 - scipy.fft.irfft2(products).max((0, 2, 3))


def short_digest(picture: np.ndarray) -> int:
    """Hashes a picture's pixels to 64 bits."""
    return int(picture_digest(picture)[:16], 16)


@dataclass(frozen=True, eq=False)
class Seen:
    """Each array has a row per distinct picture."""

    digests: np.ndarray = field(default_factory=_no_digests)
    groups: np.ndarray = field(default_factory=_no_digests)  # the digest of the first among its near-copies
    thumbnails: np.ndarray = field(default_factory=partial(np.zeros, 0, np.uint8))

    def adding(self, picture_at: Callable[[int], np.ndarray], digests: np.ndarray) -> Self:
        firsts = np.sort(np.unique(digests, return_index=True)[1])
        new = firsts[~np.isin(digests[firsts], self.digests)]
        thumbnails = np.array([*self.thumbnails, *(thumbnails_of(picture_at(index)) for index in new)], np.uint8)
        groups = np.concatenate([self.groups, digests[new]])
        for index, earlier in enumerate(earlier_copies(thumbnails, len(self.groups)), len(self.groups)):
            groups[index] = groups[earlier]
        return type(self)(np.concatenate([self.digests, digests[new]]), groups, thumbnails)

    def groups_of(self, digests: np.ndarray) -> np.ndarray:
        by_digest = dict(zip(self.digests, self.groups, strict=True))
        return np.array([by_digest[digest] for digest in digests], np.uint64)
