"""Two rules that turn a gradient into a step: the paper's Adam, and steps shaped by the Fisher matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.optimize.fisher import Expansion

Vector = Float[Tensor, " unknown"]
# rule(gradient, the step's number from 1, memory that is kept between steps) gives what to subtract.
Rule = Callable[[Vector, int, dict[str, Tensor]], Vector]


def _running_mean(memory: dict[str, Tensor], name: str, new: Tensor, decay: float, step: int) -> Tensor:
    memory[name] = torch.lerp(new, memory.get(name, torch.zeros_like(new)), decay)
    return memory[name] / (1 - decay**step)


def adam(gradient: Vector, step: int, memory: dict[str, Tensor]) -> Vector:
    """Adam at the authors' rate of 0.002, and otherwise with PyTorch's defaults."""
    first = _running_mean(memory, "first", gradient, 0.9, step)
    second = _running_mean(memory, "second", gradient**2, 0.999, step)
    return 0.002 * first / (second.sqrt() + 1e-8)


@dataclass(frozen=True)
class Natural:
    """Steps along (F + damping)⁻¹ · gradient, each moving the prediction by a set share of the gap.

    The length is measured in the Fisher metric, so it depends neither on the loss's scale nor the value's.
    """

    expansion: Expansion
    rate: float = 0.1
    damping: float = 0.003  # as a share of the total curvature

    def __call__(self, gradient: Vector, step: int, memory: dict[str, Tensor]) -> Vector:
        directions, curvature = self.expansion.directions, self.expansion.curvature
        stiff = curvature / (curvature + self.damping * curvature.sum())
        way = gradient - (stiff * (directions @ gradient)) @ directions
        size = _running_mean(memory, "size", gradient @ way * self.damping * curvature.sum(), 0.9, step)
        if not size > 0:
            return torch.zeros_like(gradient)
        return self.rate * (2 * self.expansion.gap / size).sqrt() * way
