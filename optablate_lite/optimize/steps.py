"""Rules that turn a gradient into a step: the paper's Adam, and steps shaped by the loss's curvature."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.optimize.fisher import Expansion

Vector = Float[Tensor, " unknown"]
# rule(gradient, the step's number from 1, memory that is kept between steps) gives what to subtract.
Rule = Callable[[Vector, int, dict[str, Tensor]], Vector]


def running_mean(memory: dict[str, Tensor], name: str, new: Tensor, decay: float, step: int) -> Tensor:
    memory[name] = torch.lerp(new, memory.get(name, torch.zeros_like(new)), decay)
    return memory[name] / (1 - decay**step)


def adam(gradient: Vector, step: int, memory: dict[str, Tensor], rate: float = 0.002) -> Vector:
    """Adam, by default at the authors' rate for one component, and otherwise with PyTorch's defaults."""
    first = running_mean(memory, "first", gradient, 0.9, step)
    second = running_mean(memory, "second", gradient**2, 0.999, step)
    return rate * first / (second.sqrt() + 1e-8)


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
        size = running_mean(memory, "size", gradient @ way * self.damping * curvature.sum(), 0.9, step)
        if not size > 0:
            return torch.zeros_like(gradient)
        return self.rate * (2 * self.expansion.gap / size).sqrt() * way


@dataclass(frozen=True)
class Recent:
    """Natural steps where no expansion holds: the curvature is read from the latest prompts' gradients.

    It takes one gradient for each prompt. A step changes a typical prompt's loss by about `rate`.
    """

    scale: Vector  # the unit of each unknown
    rate: float
    kept: int = 1200
    damping: float = 0.001  # as a share of the total curvature

    def __call__(
        self, gradients: Float[Tensor, "prompt unknown"], step: int, memory: dict[str, Tensor]
    ) -> Vector:
        gradients = gradients * self.scale
        if "recent" not in memory:
            memory["recent"] = gradients.new_zeros(self.kept, gradients.shape[1])
            memory["overlaps"] = gradients.new_zeros(self.kept, self.kept)
        seen = step * len(gradients)
        places = torch.arange(seen - len(gradients), seen, device=gradients.device) % self.kept
        recent, overlaps = memory["recent"][:seen], memory["overlaps"][:seen, :seen]
        recent[places] = torch.nn.functional.normalize(gradients, dim=1)
        overlaps[places] = recent[places] @ recent.T
        overlaps[:, places] = overlaps[places].T

        # By the Woodbury identity, which needs a matrix only as wide as the number of gradients kept.
        damped = overlaps + self.damping * len(recent) * torch.eye(len(recent), device=recent.device)
        gradient = gradients.mean(0)
        stiff = torch.cholesky_solve((recent @ gradient)[:, None], torch.linalg.cholesky(damped))[:, 0]
        way = gradient - stiff @ recent
        size = gradient @ way * self.damping * gradients.square().sum(1).mean()
        size = running_mean(memory, "size", size, 0.9, step)
        return self.rate * self.scale * way / size.sqrt() if size > 0 else torch.zeros_like(way)
