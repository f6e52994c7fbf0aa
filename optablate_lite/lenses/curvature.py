"""Coordinates for a lens's weights in which the Fisher information is nearly diagonal, and steps in them.

A change of the weights is `left @ θ @ right.T`, as in EKFAC (George et al. 2018). Each function here gives
`left`, `right`, and the `curvature` along every entry of θ.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.forward import Stream
from optablate_lite.lenses.moments import Regression

Coordinates = dict[str, Tensor]


def of_affine(moments: Regression, inputs: Stream, probes: Stream) -> Coordinates:
    """For a matrix above a bias. `probes` are random gradients at the output (`optimize.fisher.probe`)."""
    variances, axes = (x.float() for x in torch.linalg.eigh(moments.covariance))
    left, right = torch.block_diag(axes, variances[-1:, None].sqrt()), _axes(probes)
    left[-1, :-1] = -moments.mean @ axes  # so that the matrix's steps leave the mean's image alone
    curvature = (inputs @ left[:-1] + left[-1]).square().T @ (probes @ right).square() / len(inputs)
    return _as_saved(left=left, right=right, curvature=curvature)


def of_vectors(probes: Float[Tensor, "layer sample d_model"]) -> Coordinates:
    """For a vector in each layer. They all push much the same way, so their sum is the stiffest."""
    scales = probes.square().mean((1, 2)).clamp(min=1e-30).rsqrt()
    scaled = probes * scales[:, None, None]
    left, right = scales[:, None] * _axes(scaled.flatten(1).T), _axes(scaled.flatten(0, 1))
    curvature = torch.einsum("la,lsd->asd", left, probes @ right).square().mean(1)
    return _as_saved(left=left, right=right, curvature=curvature)


def gains(curvature: Tensor, rate: float, unknowns: float) -> Tensor:
    """rate ÷ (curvature + damping), with the least damping at which a step solves for so many `unknowns`.

    A batch can settle only so many, and a step that tries for more is mostly noise.
    """
    low, high = 0.01 * float(curvature.mean()), 100 * float(curvature.sum())
    for _ in range(20):
        damping = (low * high) ** 0.5
        solved = rate * (curvature / (curvature + damping)).sum()
        low, high = (damping, high) if solved > unknowns else (low, damping)
    return rate / (curvature + max(high, 1e-30))


def _axes(rows: Tensor) -> Tensor:
    axes: Tensor = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.float()
    return axes


def _as_saved(**tensors: Tensor) -> Coordinates:
    """Laid out as a checkpoint holds them, so that a resumed fit rounds as an unbroken one does."""
    return {name: x.contiguous() for name, x in tensors.items()}
