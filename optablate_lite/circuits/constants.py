"""A circuit's constants under optimal ablation: one for each source, at every position but the first."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.graph import Circuit
from optablate_lite.circuits.problem import Gradients, Problem
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.steps import Recent, Vector, adam
from optablate_lite.stats import clearly_lower

Start = TypeVar("Start", Tensor, Replacement)
_ASTRAY = 10  # times the spread; a good circuit's constants move by less than 2
_CALMER = 0.2
_FADED = 0.05  # of the full rate


@dataclass(frozen=True)
class ConstantSteps:
    optimizer: str  # "fast" or "adam"
    rate: float

    def step(
        self,
        shift: Vector,
        spread: Vector,
        gradient: Tensor,
        age: int,
        memory: dict[str, Tensor],
        share: float,
    ) -> Vector:
        """What to subtract from `shift`, at a `share` of the rate.

        Where no constants can close most of the gap, the fast steps are far too long. Layer norm hides the
        growth, so the constants would swell until they drown the circuit's edges. They start again instead.
        """
        if self.optimizer == "adam":
            return share * adam(gradient, age, memory, self.rate)
        calm, way = memory.get("calm", shift.new_ones(())), Recent(spread, self.rate)(gradient, age, memory)
        if shift.norm() > _ASTRAY * spread.norm():
            memory["calm"] = _CALMER * calm
            return shift.clone()
        return share * calm * way

    def gradient(self, sampled: Gradients) -> Tensor:
        """In the form that the rule takes. The fast one's rate is a share of the gap."""
        if not sampled.constants.isfinite().all():
            raise ValueError("The gradient of the loss is NaN or infinite for the circuit's constants.")
        if self.optimizer == "adam":
            return sampled.constants.mean(0)
        return sampled.constants / sampled.gaps.mean().clamp(min=1e-6)


@dataclass(frozen=True)
class ConstantFit:
    steps: ConstantSteps
    schedule: Schedule
    prompts: int = 15
    fading: bool = False  # the rate falls in a straight line to zero
    # For a fit of unknown length: the rate falls over so many steps, and then stays low.
    fade_steps: int | None = None

    def share(self, step: int) -> float:
        """The share of the full rate that this step takes."""
        if self.fade_steps is not None:
            return max(_FADED, 1 - (step - 1) / self.fade_steps)
        return 1 - self.fading * (step - 1) / self.schedule.steps


def with_shift(start: Start, shift: Vector) -> Start:
    """Constants moved by `shift` at every position but the first. Donors have nothing to move."""
    return torch.cat([start[:1], start[1:] + shift]) if isinstance(start, Tensor) else start


def fit_constants(
    problem: Problem, circuit: Circuit, spread: Vector, fit: ConstantFit, state: Checkpoint
) -> tuple[Vector, Float[Tensor, "check 2"]]:
    """The best shift from the problem's constants, and each check's training prompts and validation gap.

    The shift is zero unless it is clearly better than that on the validation prompts.
    """

    def gradient(shift: Vector, step: int) -> Tensor:
        prompts, constants = problem.batch(step, fit.prompts), with_shift(problem.replacement, shift)
        mask = circuit.float().expand(len(prompts), -1, -1)
        return fit.steps.gradient(problem.rough.gradients(prompts, mask, constants, constants=True))

    def gaps(shift: Vector) -> Tensor:
        return problem.exact.gaps(problem.validation, circuit, with_shift(problem.replacement, shift)).cpu()

    def validate(shift: Vector) -> float:
        return float(gaps(shift).mean())

    def rule(gradient: Tensor, step: int, memory: dict[str, Tensor]) -> Vector:
        return fit.steps.step(memory["point"], spread, gradient, step, memory, fit.share(step))

    start = torch.zeros_like(spread)
    at_start = gaps(start)
    first = float(at_start.mean())
    best, curve = descend(start, first, gradient, validate, rule, fit.schedule, state)
    if not clearly_lower(gaps(best), at_start):
        best = start
    checks = curve[:, :2] * curve.new_tensor([min(fit.prompts, problem.pool), 1])
    return best, torch.cat([curve.new_tensor([[0, first]]), checks])
