"""A linear head in closed form."""

import numpy as np
import torch
from torch import Tensor

STRENGTHS = np.geomspace(0.01, 10, 7)  # per feature
QUIET = 0.1  # of the mean spread: a feature that varies less is mostly rounding noise, so it is not scaled up


def standardization(features: Tensor) -> tuple[Tensor, Tensor]:
    """The centre to subtract, and the scale to multiply by."""
    spread = features.std(0)
    return features.mean(0), 1 / spread.clamp_min(QUIET * float(spread.mean()) + 1e-4)


def fit_ridge(features: np.ndarray, logits: np.ndarray, emphasis: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """A linear layer's weight and bias, by ridge regression at the strength with the least leave-one-out error."""
    x, y = torch.from_numpy(features).double(), torch.from_numpy(logits).double()
    centre, scale = standardization(x)
    scale *= emphasis
    x, mean = (x - centre) * scale, y.mean(0)
    # In the dual form, as features outnumber images. One decomposition serves every strength.
    values, vectors = torch.linalg.eigh(x @ x.T)
    projected, fits = vectors.T @ (y - mean), []
    for strength in STRENGTHS * x.shape[1]:
        inverse = 1 / (values + strength)
        dual = vectors @ (projected * inverse[:, None])
        # The second term is the intercept's, which is not penalised.
        errors = dual / (vectors.square() @ inverse - 1 / (strength * len(x)))[:, None]
        fits.append((float(errors.square().mean()), dual))
    _, dual = min(fits, key=lambda fit: fit[0])
    weight = dual.T @ x * scale
    return weight.float(), (mean - weight @ centre).float()
