"""A circuit's constants under optimal ablation: one for each source, shared by every position but BOS.

What is fitted is a *shift* from where they start, as one flat vector over all the sources.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import Gaps
from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.budgets import CONSTANTS_PLATEAU, ConstantFit, ConstantSteps
from optablate_lite.circuits.graph import Circuit
from optablate_lite.circuits.problem import MaskedGradients, Problem
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Check, descend
from optablate_lite.optimize.optimizers import Adam, EmpiricalFisher, Gradients, Optimizer, Point
from optablate_lite.optimize.whitening import WhitenedFisher, WhitenedFisherState
from optablate_lite.stats import clearly_lower

DIVERGENCE_LIMIT = 10  # times the spread of all the sources together
RESTART_RATE = 0.2  # the share of its rate that a fit keeps at each restart
_DAMPING = 0.0005

Shifted = TypeVar("Shifted", Tensor, Replacement)


def with_shift(start: Shifted, shift: Point) -> Shifted:
    """Move constants by `shift`, at every position but BOS. Donors have nothing to move."""
    return torch.cat([start[:1], start[1:] + shift]) if isinstance(start, Tensor) else start


@dataclass(frozen=True)
class RestartState:
    whitened: WhitenedFisherState
    slowdown: Float[Tensor, ""]  # RESTART_RATE to the power of the restarts so far

    @property
    def count(self) -> int:
        return self.whitened.fisher.count


@dataclass(frozen=True)
class RestartOnDivergence:
    """`WhitenedFisher`'s steps for a shift, which goes back to 0 and slows down whenever it grows too large.

    Those steps are sized by the gap, so they are far too long where no constants can close most of it. Layer
    norm hides the growth, and the constants would swell until they drown the circuit's edges. So

        step = rate_share · slowdown · Fisher step, while ‖shift‖ ≤ DIVERGENCE_LIMIT · ‖spread‖,

    and otherwise the step is the whole shift, and the slowdown is multiplied by RESTART_RATE.
    """

    whitened: WhitenedFisher  # whose scale is the sources' spread
    rate_share: float = 1.0

    def init(self, point: Point) -> RestartState:
        return RestartState(self.whitened.init(point), point.new_ones(()))

    def update(self, gradients: Gradients, state: RestartState, point: Point) -> tuple[Point, RestartState]:
        step, inner_state = self.whitened.update(gradients, state.whitened, point)
        if point.norm() > DIVERGENCE_LIMIT * self.whitened.fisher.scale.norm():
            return point.clone(), RestartState(inner_state, RESTART_RATE * state.slowdown)
        return self.rate_share * state.slowdown * step, RestartState(inner_state, state.slowdown)


def constant_optimizer(steps: ConstantSteps, spread: Point, rate_share: float = 1.0) -> Optimizer[Any]:
    """The optimiser that `steps` names, at a share of its rate. One state serves it at any share."""
    if steps.optimizer == "adam":
        return Adam(rate_share * steps.rate)
    fisher = EmpiricalFisher(spread, steps.rate, damping=_DAMPING)
    return RestartOnDivergence(WhitenedFisher(fisher), rate_share)


def constant_gradients(steps: ConstantSteps, measured: MaskedGradients) -> Gradients:
    """Each prompt's gradient. The fast optimiser takes them in units of the gap, as its rate is."""
    if not measured.constants.isfinite().all():
        raise ValueError("The gradient of the loss is NaN or infinite for the circuit's constants.")
    if steps.optimizer == "adam":
        return measured.constants
    return measured.constants / measured.gaps.abs().mean().clamp(min=1e-6)


@dataclass(frozen=True)
class _Fading:
    """A fit's optimiser, at the share of its rate that each step is due."""

    fit: ConstantFit
    spread: Point

    def init(self, point: Point) -> Any:
        return constant_optimizer(self.fit.steps, self.spread).init(point)

    def update(self, gradients: Gradients, state: Any, point: Point) -> tuple[Point, Any]:
        rate_share = self.fit.rate_share(state.count + 1)
        return constant_optimizer(self.fit.steps, self.spread, rate_share).update(gradients, state, point)


class FitCheck(NamedTuple):
    """The validation gap after so many training prompts."""

    prompts: int
    gap: float


@dataclass(frozen=True)
class FittedShift:
    """The shift that was best on the validation prompts, and every check from the start on."""

    shift: Point
    curve: list[FitCheck]

    def has_converged(self, batch_size: int) -> bool:
        """Whether its validation gap had stopped falling when the steps ended."""
        return CONSTANTS_PLATEAU.reached([Check(prompts // batch_size, gap) for prompts, gap in self.curve])


def fit_constants(
    problem: Problem, circuit: Circuit, spread: Point, fit: ConstantFit, checkpoint: Checkpoint
) -> FittedShift:
    """Find the shift of the problem's constants that leaves the circuit the least gap.

    The shift is zero unless the best one is clearly better than that on the validation prompts.
    """

    def gradients(shift: Point, step: int) -> Gradients:
        prompts = problem.batch(step, fit.prompts)
        mask = circuit.float().expand(len(prompts), -1, -1)
        constants = with_shift(problem.replacement, shift)
        measured = problem.low_precision.gradients(prompts, mask, constants, constants=True)
        return constant_gradients(fit.steps, measured)

    def validation_gaps(shift: Point) -> Gaps:
        return problem.exact.gaps(problem.validation, circuit, with_shift(problem.replacement, shift)).cpu()

    def validate(shift: Point) -> float:
        return float(validation_gaps(shift).mean())

    no_shift = torch.zeros_like(spread)
    start_gaps = validation_gaps(no_shift)
    optimizer = _Fading(fit, spread)
    descent = descend(
        no_shift, float(start_gaps.mean()), gradients, validate, optimizer, fit.schedule, checkpoint
    )
    shift = descent.best if clearly_lower(validation_gaps(descent.best), start_gaps) else no_shift
    batch_size = min(fit.prompts, problem.n_train)
    return FittedShift(shift, [FitCheck(check.step * batch_size, check.loss) for check in descent.checks])
