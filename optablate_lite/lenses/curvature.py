"""Coordinates for a lens's weights in which the Fisher matrix is nearly diagonal, and step sizes in them.

A lens has too many weights for its Fisher matrix to be stored. So, as in EKFAC (George et al. 2018), a change
of the weights is written as left · θ · rightᵀ, and only the diagonal of θ's Fisher matrix is kept. It is
estimated from *probe gradients*, which are what back-propagating an `optimize.fisher.probe` gives.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Stream
from optablate_lite.lenses.regression import Regression

_BISECTIONS = 20


@dataclass(frozen=True)
class Coordinates:
    """The axes of θ, and the loss's curvature along each of its entries. θ has the weights' shape."""

    left: Float[Tensor, "vector vector"]
    right: Float[Tensor, "d_model d_model"]
    curvature: Float[Tensor, "vector d_model"]

    def change(self, theta: Float[Tensor, "vector d_model"]) -> Float[Tensor, "vector d_model"]:
        """Compute left · θ · rightᵀ, the change of the weights."""
        return self.left @ theta @ self.right.T


def affine_coordinates(regression: Regression, inputs: Stream, gradients: Stream) -> Coordinates:
    """Find coordinates for a matrix with a bias below it, from its inputs and its outputs' probe gradients.

    `left` holds the principal axes of the inputs, and `right` those of the gradients.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(regression.covariance)
    input_axes = eigenvectors.float()
    largest_deviation = eigenvalues.float()[-1:, None].sqrt()
    left = torch.block_diag(input_axes, largest_deviation)
    # With this, a step of the matrix moves the bias too, so that the mean input keeps its output.
    left[-1, :-1] = -regression.mean @ input_axes
    right = _principal_axes(gradients)
    # One sample's gradient for θ is the outer product of these two.
    along_left = inputs @ left[:-1] + left[-1]
    along_right = gradients @ right
    return _as_saved(left, right, along_left.square().T @ along_right.square() / len(inputs))


def vector_coordinates(gradients: Float[Tensor, "layer sample d_model"]) -> Coordinates:
    """Find coordinates for one vector in each layer, from their probe gradients.

    The vectors all push much the same way, so their sum is the stiffest direction. `left` finds it by mixing
    the layers.
    """
    scales = gradients.square().mean((1, 2)).clamp(min=1e-30).rsqrt()
    scaled = gradients * scales[:, None, None]
    left = scales[:, None] * _principal_axes(scaled.flatten(1).T)
    right = _principal_axes(scaled.flatten(0, 1))
    for_theta = torch.einsum("la,lsd->asd", left, gradients @ right)
    return _as_saved(left, right, for_theta.square().mean(1))


def damped_gains(curvature: Tensor, rate: float, unknowns: float) -> Tensor:
    """Compute rate ÷ (curvature + λ), with the least damping λ at which a step solves for so many `unknowns`.

    A step covers the share gain · curvature of each unknown's way to its optimum, so it solves for the sum
    of those shares. A batch can settle only so many, and a step that tries for more is mostly noise.
    """
    low = 0.01 * float(curvature.mean())
    high = 100 * float(curvature.sum())
    for _ in range(_BISECTIONS):
        damping = (low * high) ** 0.5
        solved = rate * (curvature / (curvature + damping)).sum()
        if solved > unknowns:
            low = damping
        else:
            high = damping
    return rate / (curvature + max(high, 1e-30))


def _principal_axes(samples: Float[Tensor, "sample width"]) -> Float[Tensor, "width axis"]:
    """Find the eigenvectors of the samples' second moment."""
    axes: Tensor = torch.linalg.eigh((samples.T @ samples).double()).eigenvectors.float()
    return axes


def _as_saved(left: Tensor, right: Tensor, curvature: Tensor) -> Coordinates:
    """Lay the tensors out as a checkpoint holds them, so that a resumed fit rounds like an unbroken one."""
    return Coordinates(left.contiguous(), right.contiguous(), curvature.contiguous())
