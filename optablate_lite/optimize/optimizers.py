"""The optimisers. Each is an `init` and an `update`, with its state in a dataclass.

All take the same kind of gradient, `[sample, *unknown]`: one for each prompt, or a single one for the whole
batch. Their mean is the batch's gradient, g. Only `EmpiricalFisher` looks at them one by one.
"""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.optimize.fisher import Expansion

Point = Float[Tensor, " *unknown"]  # what is being fitted
Gradients = Float[Tensor, "sample *unknown"]
State = TypeVar("State")

_NORM_DECAY = 0.9  # of the moving average by which a natural step's length is set


class Optimizer(Protocol[State]):
    """A rule that turns gradients into steps."""

    def init(self, point: Point) -> State:
        """Return the state before the first step."""

    def update(self, gradients: Gradients, state: State, point: Point) -> tuple[Point, State]:
        """Return the step to subtract from `point`, and the next state."""


def moving_average(average: Tensor, new: Tensor, decay: float) -> Tensor:
    """Compute decay · average + (1 − decay) · new."""
    return torch.lerp(new, average, decay)


def debiased(average: Tensor, decay: float, count: int) -> Tensor:
    """Correct a moving average of `count` values for having started at 0."""
    return average / (1 - decay**count)


@dataclass(frozen=True)
class AdamState:
    count: int
    first_moment: Point
    second_moment: Point


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba 2015), by default at the paper's rate for one component.

    step = rate · m / (√v + ε), where m and v are debiased moving averages of g and g².
    """

    rate: float = 0.002
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    max_step: float | None = None  # for any one unknown, in units of the rate

    def init(self, point: Point) -> AdamState:
        return AdamState(0, torch.zeros_like(point), torch.zeros_like(point))

    def update(
        self, gradients: Gradients, state: AdamState, point: Point, penalty: Point | float = 0.0
    ) -> tuple[Point, AdamState]:
        """`penalty` is a part of the gradient that is known exactly, so it joins m without being averaged."""
        gradient = gradients.mean(0)
        count = state.count + 1
        first_moment = moving_average(state.first_moment, gradient, self.beta1)
        second_moment = moving_average(state.second_moment, (gradient + penalty) ** 2, self.beta2)
        m = debiased(first_moment, self.beta1, count) + penalty
        v = debiased(second_moment, self.beta2, count)
        state = AdamState(count, first_moment, second_moment)
        if self.max_step is None:
            return self.rate * m / (v.sqrt() + self.epsilon), state
        return self.rate * (m / (v.sqrt() + self.epsilon)).clamp(-self.max_step, self.max_step), state


@dataclass(frozen=True)
class MomentumState:
    count: int
    first_moment: Point


@dataclass(frozen=True)
class Momentum:
    """step = gains · m, where m is the debiased moving average of g, and each unknown has its own gain."""

    gains: Point
    beta: float

    def init(self, point: Point) -> MomentumState:
        return MomentumState(0, torch.zeros_like(point))

    def update(self, gradients: Gradients, state: MomentumState, point: Point) -> tuple[Point, MomentumState]:
        count = state.count + 1
        first_moment = moving_average(state.first_moment, gradients.mean(0), self.beta)
        return self.gains * debiased(first_moment, self.beta, count), MomentumState(count, first_moment)


@dataclass(frozen=True)
class NaturalGradientState:
    count: int
    squared_norm: Float[Tensor, ""]  # a moving average


@dataclass(frozen=True)
class NaturalGradient:
    """Natural-gradient steps, with the Fisher matrix F of a fast start's `expansion`.

    The direction is d = λ(F + λI)⁻¹g, where λ is `damping` times F's trace. Its length is set in the Fisher
    metric, so it depends neither on the loss's scale nor on the value's:

        step = rate · √(2 · gap / N) · d, where N is a moving average of λ gᵀd = dᵀ(F + λI)d.

    So a step moves the prediction by a KL of about rate² times the gap.
    """

    expansion: Expansion
    rate: float = 0.1
    damping: float = 0.003

    def init(self, point: Point) -> NaturalGradientState:
        return NaturalGradientState(0, point.new_zeros(()))

    def update(
        self, gradients: Gradients, state: NaturalGradientState, point: Point
    ) -> tuple[Point, NaturalGradientState]:
        gradient = gradients.mean(0)
        eigenvectors = self.expansion.eigenvectors
        eigenvalues = self.expansion.eigenvalues
        trace = eigenvalues.sum()
        shrinkage = eigenvalues / (eigenvalues + self.damping * trace)
        direction = gradient - (shrinkage * (eigenvectors @ gradient)) @ eigenvectors

        squared_norm = gradient @ direction * self.damping * trace
        state = NaturalGradientState(
            state.count + 1, moving_average(state.squared_norm, squared_norm, _NORM_DECAY)
        )
        usual = debiased(state.squared_norm, _NORM_DECAY, state.count)
        if not usual > 0:
            return torch.zeros_like(point), state
        return self.rate * (2 * self.expansion.gap / usual).sqrt() * direction, state


@dataclass(frozen=True)
class EmpiricalFisherState:
    count: int
    recent: Float[Tensor, "kept unknown"]  # a ring of the latest prompts' gradients, each of length 1
    overlaps: Float[Tensor, "kept kept"]  # their dot products
    squared_norm: Float[Tensor, ""]  # a moving average


@dataclass(frozen=True)
class EmpiricalFisher:
    """Natural-gradient steps where no expansion holds: F is read from the latest prompts' own gradients.

    With those as the unit rows of G, the direction is d = g − Gᵀ(GGᵀ + λI)⁻¹Gg, where λ is `damping` times
    their number. By the Woodbury identity that is λ(GᵀG + λI)⁻¹g, but it needs only a small matrix. Then

        step = rate · d / √N, where N is a moving average of damping · gᵀd · mean ‖gᵢ‖²,

    which changes a typical prompt's loss by about `rate`. Every step must have the same number of gradients.
    """

    scale: Point  # the unit in which each unknown is measured
    rate: float
    kept: int = 1200
    damping: float = 0.001

    def init(self, point: Point) -> EmpiricalFisherState:
        recent = point.new_zeros(self.kept, len(point))
        return EmpiricalFisherState(0, recent, point.new_zeros(self.kept, self.kept), point.new_zeros(()))

    def update(
        self, gradients: Gradients, state: EmpiricalFisherState, point: Point
    ) -> tuple[Point, EmpiricalFisherState]:
        """The state's two matrices are large, so they are changed in place."""
        gradients = gradients * self.scale
        count = state.count + 1
        seen = count * len(gradients)
        places = torch.arange(seen - len(gradients), seen, device=point.device) % self.kept
        recent = state.recent[:seen]
        overlaps = state.overlaps[:seen, :seen]
        recent[places] = functional.normalize(gradients, dim=1)
        overlaps[places] = recent[places] @ recent.T
        overlaps[:, places] = overlaps[places].T

        gradient = gradients.mean(0)
        damped = overlaps + self.damping * len(recent) * torch.eye(len(recent), device=point.device)
        weights = torch.cholesky_solve((recent @ gradient)[:, None], torch.linalg.cholesky(damped))[:, 0]
        direction = gradient - weights @ recent

        squared_norm = gradient @ direction * self.damping * gradients.square().sum(1).mean()
        average = moving_average(state.squared_norm, squared_norm, _NORM_DECAY)
        state = EmpiricalFisherState(count, state.recent, state.overlaps, average)
        usual = debiased(average, _NORM_DECAY, count)
        if not usual > 0:
            return torch.zeros_like(point), state
        return self.rate * self.scale * direction / usual.sqrt(), state
