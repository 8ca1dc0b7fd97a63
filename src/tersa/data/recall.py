"""Planted keys. Each name comes twice: first with its value, then as a question."""

import numpy as np

NAMES, VALUES = 16, 8
# Token ids: the values, which are the filler too; then the questions; then the planted keys.
VOCABULARY = VALUES + NAMES + NAMES * VALUES


def planted(context: int, seed: list[int]) -> np.ndarray:
    """Makes (3, context): the tokens and, at each question, its answer and how far back its key is. Elsewhere 0.

    One token holds both a name and its value, so a single layer can look it up.
    """
    random, names = np.random.default_rng(seed), np.arange(NAMES)
    keys, questions = np.sort(random.permutation(context)[: 2 * NAMES].reshape(2, NAMES), 0)
    values, tokens = random.integers(VALUES, size=NAMES), random.integers(VALUES, size=context)
    tokens[keys], tokens[questions] = VALUES + NAMES + names * VALUES + values, VALUES + names
    answers, distances = np.zeros((2, context), np.int64)
    answers[questions], distances[questions] = values, questions - keys
    return np.stack([tokens, answers, distances])


def planted_pairs(context: int, seed: list[int]) -> np.ndarray:
    """The same, but a name and its value are two tokens. One layer has to join them before another can look them up.

    The value has an answer too, with no distance: the token that holds both. Without that hint, training stalls.
    """
    random, names = np.random.default_rng(seed), np.arange(NAMES)
    keys, questions = 2 * np.sort(random.permutation(context // 2)[: 2 * NAMES].reshape(2, NAMES), 0)
    tokens = random.integers(VALUES, size=context)
    tokens[keys] = tokens[questions] = VALUES + names
    (answers, distances), values = np.zeros((2, context), np.int64), tokens[keys + 1]
    answers[keys + 1] = VALUES + NAMES + names * VALUES + values
    answers[questions], distances[questions] = values, questions - keys
    return np.stack([tokens, answers, distances])
