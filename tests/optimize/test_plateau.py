import time

import pytest
import torch

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Check, Plateau, Schedule, descend
from optablate_lite.optimize.optimizers import Momentum


def halving(schedule, state):
    """Each step halves the distance to the optimum, so the loss after n steps is 1 + 2⁻ⁿ."""
    return descend(
        torch.ones(1),
        2.0,
        lambda point, step: point[None],
        lambda point: 1 + float(point),
        Momentum(torch.tensor(0.5), beta=0.0),
        schedule,
        state,
    )


@pytest.mark.parametrize(
    ("losses", "converged"),
    [
        ([1.0, 1.0], False),  # too few steps to tell
        ([1.0, 0.5, 0.49], False),
        ([1.0, 0.5, 0.49, 0.48], True),
        ([1.0, 0.5, 0.6, 0.4], False),  # one bad check is no plateau
        ([1.0, 1.2, 1.1], True),
        ([-1.0, -2.0, -3.0], False),
        ([0.0, 0.0, 0.0], True),
    ],
)
def test_a_fit_has_converged_when_its_last_steps_gained_little(losses, converged):
    checks = [Check(10 * number, loss) for number, loss in enumerate(losses)]
    assert Plateau(steps=20, gain=0.05).reached(checks) == converged


def test_steps_stop_at_the_plateau():
    descent = halving(Schedule(100, 1, plateau=Plateau(steps=2, gain=0.01)), Checkpoint())
    assert descent.checks[-1].step == 9  # 2⁻⁷ − 2⁻⁹ is the first such gain under 1%


def test_an_exact_number_of_steps_does_not_stop_early():
    schedule = Schedule(100, 1, min_gain=0.1, plateau=Plateau(steps=2, gain=0.01)).exactly(15)
    assert halving(schedule, Checkpoint()).checks[-1].step == 15


def test_a_fit_that_runs_out_of_time_gives_its_latest_point():
    class Hurried(Checkpoint):
        def reached(self, share):
            if share >= 0.02:
                self.deadline = time.monotonic()

    descent = halving(Schedule(100, 50), Hurried())
    assert descent.best.item() == 1 / 8
    assert [check.step for check in descent.checks] == [0, 3]
