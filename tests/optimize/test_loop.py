import math

import pytest
import torch

from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.optimizers import Adam, Momentum

PLAIN_DESCENT = Momentum(torch.tensor(0.1), beta=0.0)


def minimise(loss, start, schedule, rule=PLAIN_DESCENT, validate=None):
    validate = validate or (lambda point: float(loss(point)))
    gradient = lambda point, step: torch.func.grad(loss)(point)[None]  # noqa: E731
    descent = descend(start, validate(start), gradient, validate, rule, schedule, Checkpoint())
    return descent.best, descent.checks


def test_adam_is_pytorchs_at_the_papers_rate():
    def loss(point):
        return (point**4 * torch.tensor([1.0, 30.0])).sum()

    theirs = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam([theirs], lr=0.002)
    for _ in range(50):
        optimizer.zero_grad()
        loss(theirs).backward()
        optimizer.step()
    torch.testing.assert_close(minimise(loss, torch.ones(2), Schedule(50, 50), Adam())[0], theirs.detach())


def test_the_two_input_example_costs_log_two():
    def loss(a):  # certain of one answer or the other, with equal chance
        return -torch.cat([a, torch.zeros(1)]).log_softmax(0).mean()

    _, curve = minimise(loss, torch.tensor([2.0]), Schedule(400, 400))
    assert curve[-1].loss == pytest.approx(math.log(2), abs=1e-4)


def test_with_squared_loss_and_a_linear_model_the_best_constant_is_the_mean():
    values, weights = torch.tensor([[1.0, 4], [3, -1], [8, 0]]), torch.tensor([[1.0, 0.5], [0, 1]])
    best, _ = minimise(
        lambda a: ((a - values) @ weights).square().sum(1).mean(), torch.zeros(2), Schedule(150, 150)
    )
    torch.testing.assert_close(best, values.mean(0))


def test_the_best_point_on_validation_is_kept_and_steps_stop_when_they_no_longer_pay():
    schedule = Schedule(100, 1, min_gain=0.01)
    best, curve = minimise(
        lambda a: -a.sum(), torch.zeros(1), schedule, validate=lambda a: 1 + abs(float(a) - 0.3)
    )
    assert float(best) == pytest.approx(0.3)
    assert [check.step for check in curve] == [0, 1, 2, 3, 4]


def test_the_start_is_kept_when_no_step_beats_it():
    best, _ = minimise(lambda a: -a.sum(), torch.ones(1), Schedule(5, 2), validate=float)
    assert best.tolist() == [1]


def test_the_average_weights_each_iterate_by_its_step():
    best, _ = minimise(lambda a: -a.sum(), torch.zeros(1), Schedule(3, 3, averaged=True))
    assert float(best) == pytest.approx((1 * 0.1 + 2 * 0.2 + 3 * 0.3) / 6)
