import pandas as pd
import pytest

from optablate_lite import viz


def crossed(**levels):
    return pd.MultiIndex.from_product(list(levels.values()), names=list(levels)).to_frame(index=False)


def test_each_set_and_kind_of_demonstration_has_its_own_panel():
    table = crossed(dataset=["b", "a"], demos=["permuted", "correct"], lens=["model", "oca"], layer=[3])
    table = table.assign(accuracy=table.index / 10, low=0.0, high=1.0)
    drawn = {
        ax.get_title(): [line.get_ydata()[0] for line in ax.lines] for ax in viz.plot_accuracy(table).axes
    }
    assert list(drawn.items()) == [
        ("b: true labels", [0.2, 0.3]),
        ("b: false labels", [0.0, 0.1]),
        ("a: true labels", [0.6, 0.7]),
        ("a: false labels", [0.4, 0.5]),
    ]


def test_a_boost_is_drawn_in_points_and_the_flattered_one_as_a_ring():
    table = crossed(
        demos=["correct", "permuted"], lens=["oca", "tuned"], picked_on=["others", "same"], dataset=["b", "a"]
    )
    left, right = viz.plot_boosts(table.assign(boost=table.index / 100, low=0.0, high=1.0)).axes
    assert [label.get_text() for label in left.get_yticklabels()] == ["b", "a"]
    assert list(right.lines[1].get_xdata()) == pytest.approx([12, 13])
    assert list(right.collections[3].get_offsets()[:, 0]) == pytest.approx([14, 15])
