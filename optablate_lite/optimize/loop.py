"""The one training loop for constants."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.steps import Rule, Vector


@dataclass(frozen=True)
class Schedule:
    steps: int
    check_every: int
    # Offer a running average of the iterates, which cancels the noise of small batches.
    averaged: bool = False
    # Stop once a check improves on the best so far by less than this share of it.
    min_gain: float | None = None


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
        began = time.process_time()
        point -= rule(gradient(point, step), step, state)
        average.lerp_(
            point, 2 / (step + 1) if schedule.averaged else 1.0
        )  # weights in proportion to the step
        clock += clock.new_tensor([1, time.process_time() - began])
        if step % schedule.check_every == 0 or step == schedule.steps:
            lowest, loss = min([start_loss, *state["curve"][:, 1].tolist()]), validate(average)
            state["curve"] = torch.cat([state["curve"], clock.new_tensor([[step, loss, clock[1]]])])
            if loss < lowest:
                state["best"] = average.clone()
            if schedule.min_gain is not None and lowest - loss < schedule.min_gain * abs(lowest):
                break
        state.reached(step / schedule.steps)
    return state["best"], state["curve"]
