"""The fast start: the constant that minimises a second-order expansion of the KL gap.

Near the full model, Δ(a) ≈ ½ E[(a − A(x))ᵀ F(x) (a − A(x))], where F(x) is the Fisher information of the
prediction with respect to the value A. Back-propagating a `probe` gives a gradient g with E[ggᵀ] = F(x), at
every component at once. So Δ(mean + d) ≈ ½ E[(gᵀd − y)²] with y = gᵀ(A(x) − mean): a linear regression.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

# The ridge penalty, in units of one gradient's mean squared length. Chosen on IOI's validation prompts.
RIDGE = 0.3

# What a regression keeps of its samples: sums if it has few unknowns, else the first samples themselves.
Statistics = dict[str, Tensor]


def probe(
    log_probs: Float[Tensor, "prompt vocab"], generator: torch.Generator
) -> Float[Tensor, "prompt vocab"]:
    """A random gradient for the log-probabilities, whose covariance at the logits is the Fisher matrix."""
    signs = torch.randint(2, log_probs.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
    return (log_probs.detach() / 2).exp_().mul_(signs.to(log_probs.device))


def empty_statistics(unknowns: int, rows: int | None, device: torch.device) -> Statistics:
    """Room for sums over any number of samples or, given `rows`, for that many samples."""
    with device:
        if rows is not None:
            return {"rows": torch.zeros(rows, unknowns, dtype=torch.bfloat16), "targets": torch.zeros(rows)}
        return {
            "gram": torch.zeros(unknowns, unknowns),
            "moment": torch.zeros(unknowns),
            "squares": torch.zeros(()),
        }


def add_samples(
    statistics: Statistics, seen: int, g: Float[Tensor, "sample unknown"], y: Float[Tensor, " sample"]
) -> None:
    """Take in more samples, after the `seen` that came before."""
    if "gram" in statistics:
        statistics["gram"].addmm_(g.T, g)
        statistics["moment"].addmv_(g.T, y)
        statistics["squares"].add_(y @ y)
    else:
        for name, new in (("rows", g), ("targets", y)):
            room = statistics[name][seen : seen + len(new)]
            room.copy_(new[: len(room)])


def filled(statistics: Statistics, seen: int) -> Statistics:
    """Without the room for samples that never came."""
    return statistics if "gram" in statistics else {name: kept[:seen] for name, kept in statistics.items()}


def combine(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' samples, in order."""
    if "gram" in parts[0]:
        return {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Expansion:
    """Δ(mean + d) ≈ gap − pullᵀVd + ½ Σ curvature · (Vd)², where V holds the `directions`."""

    directions: Float[Tensor, "direction unknown"]  # orthonormal
    curvature: Float[Tensor, " direction"]
    pull: Float[Tensor, " direction"]
    gap: float
    samples: int

    def shift(self, prompts: int) -> Float[Tensor, " unknown"]:
        """The d that ridge regression gives, if the samples came from so many different prompts."""
        ridge = RIDGE * self.curvature.sum() / prompts
        return (self.pull / (self.curvature + ridge)) @ self.directions


def expand(statistics: Statistics, seen: int) -> Expansion:
    if "gram" in statistics:
        values, vectors = torch.linalg.eigh(statistics["gram"].double())
        kept = values > 1e-7 * values.max()
        directions = vectors.T[kept].float()
        moment, squares, samples = statistics["moment"], statistics["squares"], seen
    else:
        g, y = statistics["rows"][:seen].float(), statistics["targets"][:seen]
        values, vectors = torch.linalg.eigh((g @ g.T).double())
        kept = values > 1e-7 * values.max()
        directions = (vectors[:, kept] / values[kept].sqrt()).T.float() @ g
        moment, squares, samples = y @ g, y @ y, len(y)
    curvature, pull = values[kept].float() / samples, directions @ moment / samples
    return Expansion(directions, curvature, pull, float(squares) / (2 * samples), samples)
