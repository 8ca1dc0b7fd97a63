"""Planted keys. Among random filler, each name comes twice: in a token that holds its value too, then as a question."""

import numpy as np

NAMES, VALUES = 16, 8
# Token ids: the values, which are the filler too; then the questions; then the planted keys.
VOCABULARY = VALUES + NAMES + NAMES * VALUES


def planted(context: int, seed: list[int]) -> np.ndarray:
    """(3, context): the tokens and, at each question, its answer and how far back its key is. Elsewhere 0."""
    random, names = np.random.default_rng(seed), np.arange(NAMES)
    keys, questions = np.sort(random.permutation(context)[: 2 * NAMES].reshape(2, NAMES), 0)
    values, tokens = random.integers(VALUES, size=NAMES), random.integers(VALUES, size=context)
    tokens[keys], tokens[questions] = VALUES + NAMES + names * VALUES + values, VALUES + names
    answers, distances = np.zeros((2, context), np.int64)
    answers[questions], distances[questions] = values, questions - keys
    return np.stack([tokens, answers, distances])
