"""The training loop of every fit, and the rules by which it stops. Circuit searches have their own."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.optimizers import Gradients, Optimizer, Point


class Check(NamedTuple):
    """The validation loss after so many steps, and the processor seconds that those steps took."""

    step: int
    loss: float
    seconds: float = 0.0


@dataclass(frozen=True)
class Plateau:
    """A fit has converged once its last `steps` lowered the best validation loss by under a share `gain`."""

    steps: int
    gain: float
    floor: float = 1e-7  # a loss below this counts as this large, so that a vanishing loss converges too

    def reached(self, checks: Sequence[Check]) -> bool:
        """Whether a fit with these checks has converged. The first is of its start."""
        earlier = [check.loss for check in checks if check.step <= checks[-1].step - self.steps]
        if not earlier:
            return False
        improvement = min(earlier) - min(check.loss for check in checks)
        return improvement < self.gain * max(abs(min(earlier)), self.floor)


@dataclass(frozen=True)
class Schedule:
    """How many steps a fit may take, how often it is checked on validation data, and when it stops early."""

    steps: int
    check_every: int
    # Check a running average of the iterates, which cancels the noise of small batches.
    averaged: bool = False
    # Stop once a check improves on the best so far by less than this share of it.
    min_gain: float | None = None
    # Stop once the fit has converged by this rule, which can look back over several checks.
    plateau: Plateau | None = None

    def stops_at(self, checks: Sequence[Check]) -> bool:
        """Whether to stop after these checks. The first is of the start."""
        if self.min_gain is not None:
            lowest = min(check.loss for check in checks[:-1])
            if lowest - checks[-1].loss < self.min_gain * abs(lowest):
                return True
        return self.plateau is not None and self.plateau.reached(checks)

    def likely_steps(self, usual: int) -> int:
        """The steps to expect in a forecast, where fits that stop early take about the `usual` number."""
        stops_early = self.min_gain is not None or self.plateau is not None
        return min(self.steps, usual) if stops_early else self.steps

    def exactly(self, steps: int) -> "Schedule":
        """The same schedule with so many steps, and no early stop."""
        return Schedule(steps, self.check_every, self.averaged)


@dataclass(frozen=True)
class Descent:
    """What `descend` found: the point that was best on validation data, and every check from step 0 on."""

    best: Point
    checks: list[Check]


@dataclass
class Progress:
    """How far a descent has come."""

    point: Point
    average: Point
    best: Point
    checks: list[Check] = field(default_factory=list)
    step: int = 0
    seconds: float = 0.0


def descend(
    start: Point,
    start_loss: float,
    gradients: Callable[[Point, int], Gradients],
    validate: Callable[[Point], float],
    optimizer: Optimizer[Any],
    schedule: Schedule,
    checkpoint: Checkpoint,
) -> Descent:
    """Take the optimiser's steps from `start`, and keep whichever checked point has the lowest loss.

    Args:
        start_loss: The validation loss of `start`, which competes with the later points.
        gradients: `gradients(point, step)`, for steps from 1. It must depend on nothing else, so that a
            resumed fit takes the same path.
        checkpoint: It keeps the states `progress` and `optimizer`.
    """
    progress = checkpoint.restore("progress", Progress)
    if progress is None:
        progress = Progress(start.clone(), start.clone(), start.clone(), [Check(0, start_loss)])
    state = optimizer.init(start)
    state = checkpoint.restore("optimizer", type(state)) or state

    for step in range(progress.step + 1, schedule.steps + 1):
        if step == 1 and checkpoint.out_of_time():
            break
        began = time.process_time()
        change, state = optimizer.update(gradients(progress.point, step), state, progress.point)
        progress.point -= change
        # The average weights each iterate in proportion to its step.
        progress.average.lerp_(progress.point, 2 / (step + 1) if schedule.averaged else 1.0)
        progress.step = step
        progress.seconds += time.process_time() - began

        cut_short = step < schedule.steps and checkpoint.out_of_time()
        if cut_short or step == schedule.steps or step % schedule.check_every == 0:
            loss = validate(progress.average)
            if loss < min(check.loss for check in progress.checks):
                progress.best = progress.average.clone()
            progress.checks.append(Check(step, loss, progress.seconds))
            if cut_short or schedule.stops_at(progress.checks):
                break
        checkpoint.keep(progress=progress, optimizer=state)
        checkpoint.reached(step / schedule.steps)
    return Descent(progress.best, progress.checks)
