import numpy as np
import pytest

from optablate_lite.api.trace_report import Cell, report
from optablate_lite.experiments.tracing import sharpness
from optablate_lite.tasks.facts import Fact

CELL = Cell("attn", "last", 1, 0)
FACTS = [Fact(row, (0, 1, 2), range(1, 2), 3, str(row)) for row in range(4)]


def effect(corrupted, restored):
    lost = {"nothing": corrupted, str(CELL): restored, "inert": corrupted, "everything": 0}
    losses = {f"gnt/{name}": np.full(4, loss) for name, loss in lost.items()}
    return report([CELL], ["gnt"], {"test": FACTS}, [0.5] * 4, losses, {}, {})["effects"].iloc[0]


def test_an_effect_is_the_share_of_the_loss_that_returns():
    assert effect(corrupted=0.4, restored=0.1).aie == pytest.approx(0.75)


@pytest.mark.parametrize(("corrupted", "restored"), [(0, 0), (0, 0.1), (1e-7, 2e-7), (1e-7, 0)])
def test_with_nothing_to_restore_the_effect_is_undefined(corrupted, restored):
    assert effect(corrupted, restored)[["aie", "low", "high"]].isna().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_with_nothing_to_restore_the_peak_is_undefined():
    lost = np.full((2, 5, 3), 0.1)
    lost[:, 0] = 0
    assert sharpness(lost, seed=0).value.isna().all()
