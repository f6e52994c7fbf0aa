"""Covariances and regressions of residual streams."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.forward import Stream

Square = Float[Tensor, "d_model d_model"]


@dataclass(frozen=True)
class Regression:
    """y ≈ x @ slope + intercept, and the moments of x. A centred stream's covariance needs a ridge."""

    mean: Float[Tensor, " d_model"]
    covariance: Square
    slope: Square
    intercept: Float[Tensor, " d_model"]

    @classmethod
    def of(cls, pairs: Iterable[tuple[Stream, Stream]]) -> Self:
        sums: Tensor | float = 0.0
        for x, y in pairs:
            ones = torch.cat([torch.ones_like(x[:, :1]), x], dim=1).double()
            sums = sums + ones.T @ torch.cat([ones, y.double()], dim=1)
        count, moments = float((sums := torch.as_tensor(sums))[0, 0]), sums / sums[0, 0]
        if not moments.isfinite().all():
            raise ValueError("Some residual stream is NaN or infinite.")
        mean_x, mean_y = moments[0, 1:].chunk(2)
        covariance, cross = (moments[1:, 1:] - mean_x[:, None] * moments[0, 1:]).chunk(2, dim=1)
        ridge = covariance.diag().median() * max(1e-4, 0.1 * len(mean_x) / count)
        covariance = covariance + ridge * torch.eye(len(mean_x), device=mean_x.device)
        slope = torch.linalg.solve(covariance, cross)
        return cls(mean_x.float(), covariance, slope.float(), (mean_y - mean_x @ slope).float())
