from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from optablate_lite.optimize.checkpoint import Checkpoint, from_tensors, to_tensors
from optablate_lite.optimize.loop import Check
from optablate_lite.optimize.optimizers import MomentumState


@dataclass
class Everything:
    count: int
    price: float
    done: bool
    checks: list[Check]
    losses: list[float]
    parts: list[Tensor]
    by_size: dict[int, MomentumState]
    absent: Tensor | None


@pytest.mark.parametrize("filled", [True, False])
def test_a_state_comes_back_with_its_values_and_their_types(filled):
    one = torch.ones(1)
    collections = ([Check(3, 0.1, 1 / 3)], [0.1], [one, 2 * one], {250: MomentumState(7, one)})
    state = Everything(2**40 + 1, 0.1, True, *(collections if filled else ([], [], [], {})), None)
    assert repr(from_tensors(Everything, to_tensors(state))) == repr(state)


@pytest.mark.parametrize("names", [["count"], ["count", "first_moment", "other"]])
def test_tensors_of_another_state_are_refused(names):
    with pytest.raises(ValueError, match=r"no field|not enough values"):
        from_tensors(MomentumState, dict.fromkeys(names, torch.tensor(1)))


def test_a_state_that_was_not_kept_again_survives_a_second_interruption():
    first = Checkpoint()
    first.keep(start=0.5, step=1)
    second = Checkpoint(first.tensors())
    second.keep(step=2)
    third = Checkpoint(second.tensors())
    assert (third.restore("start", float), third.restore("step", int)) == (0.5, 2)
    assert third.restore("other", int) is None
