"""The one training loop for constants."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.plateau import Plateau
from optablate_lite.optimize.steps import Rule, Vector


@dataclass(frozen=True)
class Schedule:
    steps: int
    check_every: int
    # Offer a running average of the iterates, which cancels the noise of small batches.
    averaged: bool = False
    # Stop once a check improves on the best so far by less than this share of it.
    min_gain: float | None = None
    # Stop once the fit has converged by this rule, which can look back over several checks.
    plateau: Plateau | None = None

    def stops_at(self, checks: list[list[float]]) -> bool:
        """Whether to stop after these validation checks, each a step and a loss. The first is the start."""
        if self.min_gain is not None:
            lowest = min(loss for _, loss in checks[:-1])
            if lowest - checks[-1][1] < self.min_gain * abs(lowest):
                return True
        return self.plateau is not None and self.plateau.reached(checks)

    def likely_steps(self, usual: int) -> int:
        """For a forecast, where fits that stop early take about the `usual` number."""
        return self.steps if self.min_gain is None and self.plateau is None else min(self.steps, usual)

    def exactly(self, steps: int) -> "Schedule":
        """The same schedule with so many steps, and no early stop."""
        return Schedule(steps, self.check_every, self.averaged)


def descend(
    start: Vector,
    start_loss: float,
    gradient: Callable[[Vector, int], Vector],
    validate: Callable[[Vector], float],
    rule: Rule,
    schedule: Schedule,
    state: Checkpoint,
) -> tuple[Vector, Float[Tensor, "check 3"]]:
    """The best point on validation, `start` included, and each check's step, loss and time.

    The time is processor seconds spent stepping.
    `gradient(point, step)` must depend on nothing else, so that a resumed run takes the same path.
    """
    if "point" not in state:
        state.update(point=start.clone(), average=start.clone(), best=start.clone())
        state.update(clock=torch.zeros(2, dtype=torch.float64), curve=torch.zeros(0, 3, dtype=torch.float64))
    point, average, clock = state["point"], state["average"], state["clock"]
    for step in range(int(clock[0]) + 1, schedule.steps + 1):
        if step == 1 and state.out_of_time():
            break
        began = time.process_time()
        point -= rule(gradient(point, step), step, state)
        # The average weights each iterate in proportion to its step.
        average.lerp_(point, 2 / (step + 1) if schedule.averaged else 1.0)
        clock += clock.new_tensor([1, time.process_time() - began])
        last = step == schedule.steps or state.out_of_time()
        if last or step % schedule.check_every == 0:
            checks = [[0, start_loss], *state["curve"][:, :2].tolist()]
            loss = validate(average)
            state["curve"] = torch.cat([state["curve"], clock.new_tensor([[step, loss, clock[1]]])])
            if loss < min(earlier for _, earlier in checks):
                state["best"] = average.clone()
            if schedule.stops_at([*checks, [step, loss]]) or (last and step < schedule.steps):
                break
        state.reached(step / schedule.steps)
    return state["best"], state["curve"]
