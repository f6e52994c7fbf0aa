import numpy as np
import pytest

from optablate_lite.data.facts import Fact
from optablate_lite.experiments.tracing import sharpness
from optablate_lite.tracing.effects import WindowKey, average_indirect_effect, effects_tables, facts_table

KEY = WindowKey("attn", "last", 1, 0)
FACTS = [Fact(row, (0, 1, 2), range(1, 2), 3, str(row)) for row in range(4)]


def effect(corrupted, restored, converged=()):
    lost = {"nothing": corrupted, "attn-last-1-0": restored, "inert": corrupted, "everything": 0}
    losses = {f"oat/{name}": np.full(4, loss) for name, loss in lost.items()}
    facts = facts_table({"test": FACTS}, [0.5] * 4)
    tables = effects_tables([KEY], ["oat"], facts, losses, {name: name in converged for name in lost})
    return tables["effects"].iloc[0]


def test_an_effect_is_the_share_of_the_loss_that_returns():
    row = effect(corrupted=0.4, restored=0.1)
    assert [row.aie, row.p_corrupted, row.p_restored] == pytest.approx([0.75, 0.1, 0.4])


def test_an_effect_has_converged_only_if_both_of_its_vectors_have():
    assert effect(0.4, 0.1, converged=["nothing", "attn-last-1-0"]).converged
    assert not effect(0.4, 0.1, converged=["nothing"]).converged
    assert not effect(0.4, 0.1, converged=["attn-last-1-0"]).converged


@pytest.mark.parametrize("repeats", [1, 5])
def test_the_interval_is_students_over_subjects_however_many_facts_each_has(repeats):
    # The subjects get back 0.4, 0.5 and 0.6 of equal losses, and t is 4.3027 with two degrees of freedom.
    restored = np.tile([0.3, 0.25, 0.2], repeats)
    found = average_indirect_effect(restored, np.full_like(restored, 0.5), ["a", "b", "c"] * repeats, 0.6)
    half_width = 4.3027 * 0.1 / 3**0.5
    assert found == pytest.approx((0.5, 0.5 - half_width, 0.5 + half_width), abs=1e-4)


@pytest.mark.parametrize(("corrupted", "restored"), [(0, 0), (0, 0.1), (1e-7, 2e-7), (1e-7, 0)])
def test_with_nothing_to_restore_the_effect_is_undefined(corrupted, restored):
    assert effect(corrupted, restored)[["aie", "low", "high"]].isna().all()


def test_sharpness_of_a_flat_curve_and_a_single_peak():
    effects = np.array([[0] + [0.2] * 12, [0] + [0] * 9 + [0.5, 0, 0]])
    table = sharpness((1 - effects)[..., None] * [1, 2, 3], seed=0)
    assert table.value.tolist() == pytest.approx([0.2, 0.5, 0.3, 0.2, 0, -0.2, 1, 12, 11])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_with_nothing_to_restore_the_peak_is_undefined():
    lost = np.full((2, 5, 3), 0.1)
    lost[:, 0] = 0
    assert sharpness(lost, seed=0).value.isna().all()
