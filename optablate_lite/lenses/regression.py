"""The linear regression of one residual stream on another."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Stream


@dataclass(frozen=True)
class Regression:
    """The best y ≈ x · slope + intercept, with the mean and the covariance of x."""

    mean: Float[Tensor, " d_model"]
    covariance: Float[Tensor, "d_model d_model"]  # in fp64, and with the ridge
    slope: Float[Tensor, "d_model d_model"]
    intercept: Float[Tensor, " d_model"]


def regress(batches: Iterable[tuple[Stream, Stream]]) -> Regression:
    """Compute slope = (Cov(x, x) + ridge · I)⁻¹ Cov(x, y), from batches of x and y.

    A centred stream's covariance is singular, so there is always a ridge. It is larger if samples are few.
    """
    sums = torch.as_tensor(sum(_products(x, y) for x, y in batches))
    count = sums[0, 0]
    moments = sums / count
    if not moments.isfinite().all():
        raise ValueError("Some residual stream is NaN or infinite.")
    means = moments[0, 1:]
    mean_x, mean_y = means.chunk(2)
    covariance, cross_covariance = (moments[1:, 1:] - mean_x[:, None] * means).chunk(2, dim=1)

    d_model = len(mean_x)
    ridge = covariance.diag().median() * max(1e-4, 0.1 * d_model / float(count))
    covariance = covariance + ridge * torch.eye(d_model, device=mean_x.device)
    slope = torch.linalg.solve(covariance, cross_covariance)
    intercept = mean_y - mean_x @ slope
    return Regression(mean_x.float(), covariance, slope.float(), intercept.float())


def _products(x: Stream, y: Stream) -> Float[Tensor, "1+d_model 1+2*d_model"]:
    """Compute [1 x]ᵀ[1 x y], which holds the count, the sums and the sums of products."""
    one_and_x = torch.cat([torch.ones_like(x[:, :1]), x], dim=1).double()
    return one_and_x.T @ torch.cat([one_and_x, y.double()], dim=1)
