"""Sparse decoders: α ≈ argmin ½‖z − MΨα‖² + λ‖α‖₁, and the output is Ψα."""

import math

import torch
from torch import Tensor, nn

from tersa.errors import TersaError
from tersa.nn.precision import full_precision, widened

MAX_STEPS = 100_000
SQUARINGS = 14


class Decoder(nn.Module):
    """Rows (..., D) in; the outputs and their 2D coefficients out. With `heads`, rows are (B, heads, N, D).

    Ψ starts as the identity beside a cosine basis, both over √2. Then ΨΨᵀ = I, so with λ = 0 nothing is lost.
    """

    def __init__(self, width: int, steps: int, sparsity: float, heads: int | None = None) -> None:
        super().__init__()
        if not (1 <= steps <= MAX_STEPS and 0 <= sparsity < math.inf):
            raise TersaError(
                f"A decoder takes 1 to {MAX_STEPS:,} steps and a sparsity from 0, not {steps} and {sparsity}."
            )
        self.steps, self.sparsity = steps, sparsity
        places = torch.arange(width) + 0.5
        cosines = (math.pi / width * places[:, None] * places).cos() * (2 / width) ** 0.5
        frame = torch.cat([torch.eye(width), cosines], 1) * 0.5**0.5
        self.dictionary = nn.Parameter(frame.repeat(heads, 1, 1) if heads else frame)

    def iteration(self) -> tuple[Tensor, Tensor, Tensor]:
        """Bᵀ, Sᵀ and each step's θ, in α ← soft(Sα + Bz, θ)."""
        raise NotImplementedError

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        encoder, feedback, thresholds = self.iteration()
        drive = z @ encoder
        first, *later = thresholds.to(drive.dtype)
        coefficients = drive - drive.clamp(-first, first)
        for threshold in later:
            raw = (coefficients @ feedback).add_(drive)
            coefficients = raw - raw.clamp(-threshold, threshold)
        return coefficients @ self.dictionary.mT, coefficients


class Ista(Decoder):
    """Gradient steps of the largest safe size. M starts as the identity; it and Ψ learn."""

    def __init__(self, width: int, steps: int, sparsity: float, heads: int | None = None) -> None:
        super().__init__(width, steps, sparsity, heads)
        self.sensing = nn.Parameter(torch.eye(width).repeat(*self.dictionary.shape[:-2], 1, 1))

    def iteration(self) -> tuple[Tensor, Tensor, Tensor]:
        with full_precision(self.dictionary):
            sensed = widened(self.sensing) @ widened(self.dictionary)
            rate = _spectral_norm(sensed.detach()) ** -2
            feedback = torch.eye(sensed.shape[-1], device=sensed.device) - rate * sensed.mT @ sensed
        dtype = self.dictionary.dtype
        return (rate * sensed).to(dtype), feedback.to(dtype), (rate * self.sparsity).expand(self.steps, *rate.shape)


def _spectral_norm(matrix: Tensor) -> Tensor:
    """ONNX has no SVD. There, a high power of the Gram matrix leaves only the direction of its largest eigenvalue."""
    if not torch.compiler.is_exporting():
        return torch.linalg.matrix_norm(matrix, 2, keepdim=True)
    power = gram = matrix @ matrix.mT
    for _ in range(SQUARINGS):
        power = power @ power
        power = power / power.abs().amax((-2, -1), keepdim=True)
    return ((gram @ power * power).sum((-2, -1), keepdim=True) / (power * power).sum((-2, -1), keepdim=True)).sqrt()


class Lista(Decoder):
    """ISTA's steps, with B, S and θ set free to learn."""

    def __init__(self, width: int, steps: int, sparsity: float, heads: int | None = None) -> None:
        super().__init__(width, steps, sparsity, heads)
        frame = self.dictionary.detach()
        self.encoder = nn.Parameter(frame.clone())
        # One step never reads S, and a weight with no gradient would stop training across processes.
        self.feedback = nn.Parameter(torch.eye(2 * width) - frame.mT @ frame, requires_grad=steps > 1)
        self.thresholds = nn.Parameter(torch.full((steps, *frame.shape[:-2], 1, 2 * width), float(sparsity)))

    def iteration(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.encoder, self.feedback, self.thresholds.clamp_min(0)
