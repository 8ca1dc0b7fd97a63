"""Planted keys. A sequence is pairs of a name and a value, in which each name comes twice with the same value."""

import numpy as np

VALUES = 16  # the lowest token ids; names follow
MAX_CONTEXT = 512


def planted(context: int, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and, at each value that comes for the second time, how far back its first is. Elsewhere 0."""
    random, names = np.random.default_rng(seed), context // 4
    places = np.sort(random.permutation(2 * names).reshape(names, 2), 1)
    tokens, distances = np.zeros((2, 2 * names, 2), np.int64)
    tokens[places] = np.stack([VALUES + np.arange(names), random.integers(VALUES, size=names)], 1)[:, None]
    distances[places[:, 1], 1] = 2 * (places[:, 1] - places[:, 0])
    return tokens.ravel(), distances.ravel()
