"""How far a model's outputs are from the original's. Each function gives one value per image."""

import numpy as np

from tersa.lazy import scipy

NEIGHBOURS, RECALLED = 5, 10


def kl_divergence(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """KL(original ‖ new), in nats, from logits."""
    before, after = (scipy.special.log_softmax(logits.astype(np.float64), -1) for logits in (original, new))
    return (np.exp(before) * (before - after)).sum(-1)


def expected_drop(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """p(the original's answer) − p(the new answer), both under the original's probabilities, in points."""
    belief = scipy.special.softmax(original.astype(np.float64), -1)
    return 100 * (belief.max(-1) - belief[np.arange(len(new)), new.argmax(-1)])


def cosine(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns the cosine between each old vector and its new one."""
    return (unit(original) * unit(new)).sum(-1)


def neighbour_agreement(original: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Whether each image's nearest neighbour by the original is among its five nearest by the new embeddings."""
    nearest = _similarities(original).argmax(-1)
    similarities = _similarities(new)
    return (similarities > similarities[np.arange(len(new)), nearest, None]).sum(-1) < NEIGHBOURS


def recall(original: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """The share of each image's ten nearest by the original that its query finds among the other images' vectors.

    Among fewer than 20 others, ten would be found by chance, so then it is the nearer half.
    """
    count = max(min(RECALLED, (len(original) - 1) // 2), 1)
    wanted, found = (
        np.argsort(-x, kind="stable")[:, :count] for x in (_similarities(original), _similarities(queries, gallery))
    )
    return (wanted[:, :, None] == found[:, None]).any(-1).mean(-1)


def _similarities(queries: np.ndarray, gallery: np.ndarray | None = None) -> np.ndarray:
    similarities = unit(queries) @ unit(queries if gallery is None else gallery).T
    np.fill_diagonal(similarities, -np.inf)
    return similarities


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scales vectors to length one."""
    vectors = vectors.astype(np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
