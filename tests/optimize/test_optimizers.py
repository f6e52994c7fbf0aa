import pytest
import torch

from optablate_lite.optimize.optimizers import Adam, EmpiricalFisher, Momentum


def steps(optimizer, batches, **options):
    point = torch.zeros(batches[0].shape[1:])
    state = optimizer.init(point)
    taken = []
    for gradients in batches:
        step, state = optimizer.update(gradients, state, point, **options)
        taken.append(step)
    return taken


@pytest.fixture
def batches():
    return torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("optimizer", [Adam(), Momentum(torch.arange(6.0), 0.7)])
def test_a_gradient_for_each_prompt_and_one_for_the_batch_give_the_same_steps(optimizer, batches):
    torch.testing.assert_close(steps(optimizer, batches), steps(optimizer, batches.mean(1, keepdim=True)))


def test_a_constant_penalty_acts_as_a_part_of_the_gradient(batches):
    penalty = torch.linspace(-1, 1, 6)
    torch.testing.assert_close(steps(Adam(), batches, penalty=penalty), steps(Adam(), batches + penalty))


def test_no_step_of_adam_exceeds_its_limit():
    (step,) = steps(Adam(rate=0.1, max_step=0.5), [torch.tensor([[3.0, -2.0]])])
    assert step.tolist() == pytest.approx([0.05, -0.05])


def test_the_empirical_fishers_direction_solves_the_damped_system_of_the_latest_gradients(batches):
    step = steps(EmpiricalFisher(torch.ones(6), rate=1.0, kept=8, damping=0.01), batches)[-1]
    latest = torch.nn.functional.normalize(batches[1:].flatten(0, 1), dim=1)
    expected = torch.linalg.solve(latest.T @ latest + 0.08 * torch.eye(6), batches[-1].mean(0))
    torch.testing.assert_close(step / step.norm(), expected / expected.norm(), atol=1e-4, rtol=0)
