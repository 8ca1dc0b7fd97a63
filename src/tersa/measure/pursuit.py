"""Exact basis pursuit, the slow yardstick of the sparse decoders."""

import numpy as np
from scipy.optimize import linprog


def basis_pursuit(dictionary: np.ndarray, row: np.ndarray) -> np.ndarray:
    """argmin ‖α‖₁ where dictionary α = row, as a linear program over α's positive and negative parts."""
    atoms = dictionary.shape[1]
    parts = linprog(np.ones(2 * atoms), A_eq=np.hstack([dictionary, -dictionary]), b_eq=row).x
    return parts[:atoms] - parts[atoms:]
