import numpy as np
import pytest
from scipy.stats import norm

from optablate_lite.lenses.accuracy import accuracy_tables, calibrated_accuracy
from optablate_lite.lenses.lens import Reader


@pytest.mark.parametrize(
    ("first", "labels", "expected"),
    [
        ([0.9, 0.8, 0.7, 0.6], [0, 0, 1, 1], 1),  # it always prefers label 0, but in the right order
        ([0.9, 0.8, 0.7, 0.6], [1, 1, 0, 0], 0),
        ([0.9, 0.8, 0.7, 0.6], [0, 1, 1, 1], 3 / 4),
        ([0.9, 0.9, 0.9, 0.9], [0, 0, 0, 1], 1 / 2),
        ([0.9, 0.5, 0.5, 0.1], [0, 0, 1, 1], (1 + 0.5 + 0.5 + 1) / 4),
    ],
)
def test_calibrated_accuracy_of_two_classes_by_hand(first, labels, expected):
    assert calibrated_accuracy(np.array([[p, 1 - p] for p in first]), np.array(labels)) == expected


def test_calibrated_accuracy_of_three_classes_by_hand():
    scores = np.array([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.6, 0.3, 0.1]])
    assert calibrated_accuracy(scores, np.arange(3)) == pytest.approx((1 + 1 + 1 / 3) / 3)


def tables_of(skills, sets, prefixes=20, lenses=None):
    """Score readers of two classes, whose skill differs from prefix to prefix. The first is the model."""
    generator = np.random.default_rng(0)
    labels = np.tile([0, 1], (prefixes, 5))
    names = [str(number) for number in range(sets)]
    predictions = {}
    for name in names:
        predictions[f"{name}/labels"] = labels
        for demos in ("correct", "permuted"):
            skill = np.array(skills)[:, None, None] + 0.3 * generator.normal(size=(len(skills), prefixes, 1))
            lean = skill * (2 * labels - 1) + generator.normal(size=(len(skills), *labels.shape))
            predictions[f"{name}/{demos}"] = np.stack([-lean, lean], axis=-1)
    lenses = lenses or ["oca"] * (len(skills) - 1)
    readers = [Reader("model", 9), *(Reader(lens, layer) for layer, lens in enumerate(lenses))]
    return accuracy_tables(names, readers, predictions, 0)


def test_a_layer_that_is_best_only_by_luck_gives_no_boost_on_other_prompts():
    boosts = tables_of([0] * 7, 5)["boosts"].set_index("picked_on").query("dataset == 'average'")
    assert boosts.boost["same"].mean() > 0.04
    assert abs(boosts.boost["others"].mean()) < 0.02
    assert (boosts.low["others"] < 0).all()
    assert (boosts.high["others"] > 0).all()


def test_intervals_hold_the_true_accuracy_and_the_true_boost():
    tables = tables_of([0, 0, 1], 10)
    true = norm.cdf(1 / np.hypot(1, 0.3))
    accuracy = tables["accuracy"].query("layer == 1")
    boosts = tables["boosts"].query("picked_on == 'others'")
    for table, value in ((accuracy, true), (boosts, true - 0.5)):
        assert ((table.low < value) & (value < table.high)).mean() > 0.85
        assert (table.high - table.low).max() < 0.3


def test_each_lens_is_boosted_by_its_own_layers_alone():
    # The model and the tuned lens are always wrong, and the OCA lens is always right at one layer.
    boosts = tables_of([-20, -20, -20, 20], 1, lenses=["tuned", "oca", "oca"])["boosts"]
    expected = {"tuned": 0, "oca": 1, "oca - tuned": 1}
    assert set(boosts.lens) == set(expected)
    assert boosts.boost.tolist() == pytest.approx([expected[lens] for lens in boosts.lens])
