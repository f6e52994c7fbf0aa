"""The second-order expansion of a KL gap, whose minimum is found by one linear regression.

Replace a component's value A(x) by a constant a. Near the full model, the gap is

    Δ(a) ≈ ½ E[(a − A(x))ᵀ F(x) (a − A(x))],

where F(x) is the Fisher information of the prediction with respect to that value. Back-propagating a random
`probe` gives a gradient g with E[ggᵀ] = F(x), at every component at once. So for a = mean + d,

    Δ ≈ ½ E[(gᵀd − y)²], with y = gᵀ(A(x) − mean),

and the best d is the regression of y on g. One prompt with one probe gives one *sample* (g, y).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

# The ridge penalty, in units of one gradient's mean squared length. Chosen on IOI's validation prompts.
RIDGE = 0.3
_SMALLEST_RIDGE = 1e-25
_NEGLIGIBLE = 1e-7  # an eigenvalue below this share of the largest is rounding error

ProbeGradients = Float[Tensor, "sample unknown"]  # g
Effects = Float[Tensor, " sample"]  # y


def probe(
    log_probs: Float[Tensor, "prompt vocab"], generator: torch.Generator
) -> Float[Tensor, "prompt vocab"]:
    """Draw ±√p for each token, as a gradient for the log-probabilities.

    Back-propagated to the logits, its covariance is diag(p) − ppᵀ, which is their Fisher matrix.
    """
    signs = torch.randint(2, log_probs.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
    return (log_probs.detach() / 2).exp_().mul_(signs.to(log_probs.device))


@dataclass(frozen=True)
class Expansion:
    """Δ(mean + d) ≈ gap − pullᵀVd + ½ Σ eigenvalues · (Vd)², where the rows of V are F's `eigenvectors`."""

    eigenvectors: Float[Tensor, "direction unknown"]
    eigenvalues: Float[Tensor, " direction"]
    pull: Float[Tensor, " direction"]  # V E[yg]
    gap: float  # ½ E[y²], the estimate of the mean's own gap
    samples: int

    def best_shift(self, prompts: int) -> Float[Tensor, " unknown"]:
        """The d that ridge regression gives, if the samples came from so many different prompts."""
        ridge = RIDGE * self.eigenvalues.sum() / prompts
        return (self.pull / (self.eigenvalues + ridge)) @ self.eigenvectors


@dataclass
class SampleSums:
    """The sums that a regression needs. They take in any number of samples, but suit only few unknowns."""

    gram: Float[Tensor, "unknown unknown"]  # Σ ggᵀ
    moment: Float[Tensor, " unknown"]  # Σ yg
    squares: Float[Tensor, ""]  # Σ y²
    count: int = 0

    @classmethod
    def empty(cls, unknowns: int, device: torch.device) -> "SampleSums":
        with device:
            return cls(torch.zeros(unknowns, unknowns), torch.zeros(unknowns), torch.zeros(()))

    def add(self, g: ProbeGradients, y: Effects) -> None:
        self.gram.addmm_(g.T, g)
        self.moment.addmv_(g.T, y)
        self.squares.add_(y @ y)
        self.count += len(y)


@dataclass
class KeptSamples:
    """The first samples themselves, as many as there is room for. They suit many unknowns."""

    gradients: ProbeGradients  # in bf16
    effects: Effects
    count: int = 0

    @classmethod
    def empty(cls, unknowns: int, room: int, device: torch.device) -> "KeptSamples":
        with device:
            return cls(torch.zeros(room, unknowns, dtype=torch.bfloat16), torch.zeros(room))

    def add(self, g: ProbeGradients, y: Effects) -> None:
        taken = min(len(y), len(self.effects) - self.count)
        self.gradients[self.count : self.count + taken] = g[:taken]
        self.effects[self.count : self.count + taken] = y[:taken]
        self.count += taken


def expand_sums(parts: Sequence[SampleSums]) -> Expansion:
    """Find the expansion from the sums of all the parts."""
    gram = torch.stack([part.gram for part in parts]).sum(0)
    moment = torch.stack([part.moment for part in parts]).sum(0)
    squares = torch.stack([part.squares for part in parts]).sum(0)
    eigenvalues, eigenvectors = _eigen(gram)
    return _expansion(eigenvectors.T.float(), eigenvalues, moment, squares, sum(part.count for part in parts))


def expand_samples(parts: Sequence[KeptSamples]) -> Expansion:
    """Find the expansion from the samples of all the parts, through GGᵀ, which is smaller than GᵀG."""
    g = torch.cat([part.gradients[: part.count] for part in parts]).float()
    y = torch.cat([part.effects[: part.count] for part in parts])
    eigenvalues, by_sample = _eigen(g @ g.T)
    eigenvectors = (by_sample / eigenvalues.sqrt()).T.float() @ g
    return _expansion(eigenvectors, eigenvalues, y @ g, y @ y, len(y))


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues that are not negligible, and their eigenvectors as columns."""
    values, vectors = torch.linalg.eigh(matrix.double())
    kept = values > _NEGLIGIBLE * values.max()
    return values[kept], vectors.T[kept].T


def _expansion(vectors: Tensor, values: Tensor, moment: Tensor, squares: Tensor, count: int) -> Expansion:
    """Turn sums over `count` samples into means."""
    return Expansion(
        eigenvectors=vectors,
        eigenvalues=values.float() / count,
        pull=vectors @ moment / count,
        gap=float(squares) / (2 * count),
        samples=count,
    )


def ridge_shifts(
    g: Float[Tensor, "member sample unknown"], y: Float[Tensor, "member sample"], prompts: int
) -> Float[Tensor, "member unknown"]:
    """Compute `Expansion.best_shift` for many members at once, without the eigenvectors that steps need.

    That is d = (GᵀG + ρI)⁻¹Gᵀy or, which is the same and cheaper with few samples, Gᵀ(GGᵀ + ρI)⁻¹y.
    """
    g = g.float()
    samples, unknowns = g.shape[1:]
    ridge = RIDGE * g.square().sum((1, 2)) / prompts
    ridge = torch.where(ridge > _SMALLEST_RIDGE, ridge, 1.0)  # some neurons have no gradient at all
    gram = g.mT @ g if unknowns <= samples else g @ g.mT
    gram.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
    factor = torch.linalg.cholesky_ex(gram).L
    if unknowns <= samples:
        return torch.cholesky_solve(g.mT @ y[..., None], factor)[..., 0]
    return (g.mT @ torch.cholesky_solve(y[..., None], factor))[..., 0]
