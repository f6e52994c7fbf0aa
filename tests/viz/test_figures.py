from html.parser import HTMLParser

import IPython.display
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

from optablate_lite import viz

pytestmark = pytest.mark.filterwarnings("error")


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_plot_gaps_shows_the_largest_components_with_their_intervals(gaps):
    (ax,) = viz.plot_gaps(gaps, top=2, unit="logits").axes
    assert row_names(ax) == ["m0", "a1.h1"]
    assert ax.get_xscale() == "log"
    assert "logits" in ax.get_xlabel()
    dots, _, (intervals,) = next(bars for bars in ax.containers if bars.get_label() == "Mean")
    assert list(dots.get_xdata()) == pytest.approx([4, 0.4])
    assert intervals.get_segments()[0][:, 0] == pytest.approx([4 - 1.96593 * 0.4, 4 + 1.96593 * 0.4])


@pytest.mark.parametrize("values", [[-0.5, 2.0], [0.0, 1e-3], [0.0, 0.0], [-1.0, -3.0], [1e-6, 10.0]])
def test_plot_gaps_keeps_every_gap_in_view(values):
    table = pd.DataFrame(
        {"component": ["a0.h0", "m3"], "method": "cf", "gap": values, "stderr": [0.1, np.nan]}
    )
    figure = viz.plot_gaps(table)
    figure.draw_without_rendering()
    low, high = figure.axes[0].get_xlim()
    assert low < min(values) <= max(values) < high


def test_a_gap_without_a_standard_error_has_no_interval():
    table = pd.DataFrame(
        {"component": ["m0", "m1"], "method": "mean", "gap": [2, 1], "stderr": [0.1, np.nan]}
    )
    (bars,) = viz.plot_gaps(table).axes[0].containers
    dots, _, (intervals,) = bars
    assert list(dots.get_xdata()) == [2, 1]
    assert [len(ends) for ends in intervals.get_segments()] == [2, 0]


def test_a_method_without_a_style_comes_last_under_its_own_name_and_keeps_its_colour(gaps):
    gaps = gaps.replace("mean", "median")
    bars = viz.plot_gaps(gaps).axes[0].containers
    assert [each.get_label() for each in bars] == ["Zero", "Resample", "CF-mean", "Optimal", "CF", "median"]
    color = bars[-1][0].get_color()
    assert color not in {style.color for style in viz.STYLES.values()}
    (alone,) = viz.plot_curves(pd.DataFrame({"median": [1, 2]}), "x").axes[0].lines
    assert (alone.get_label(), alone.get_color()) == ("median", color)

    assert viz.scatter_matrix(gaps).axes[-1].texts[0].get_text() == "median"
    assert row_names(viz.plot_split({"median": 2, "optimal": 1}).axes[0]) == ["Optimal", "median"]
    # Nothing says that it is a total ablation, so the best constant is not held against it.
    strips, shares = viz.plot_claim(gaps).axes
    assert row_names(strips)[-1] == "another value\n(median)"
    assert row_names(shares) == ["Zero", "Resample", "CF-mean"]


def test_tables_that_cannot_be_drawn_are_refused(gaps):
    with pytest.raises(ValueError, match="empty"):
        viz.plot_gaps(gaps.head(0))
    with pytest.raises(ValueError, match="lacks"):
        viz.plot_claim(gaps[gaps["method"] != "optimal"])


def test_plot_claim_gives_the_share_avoided_for_total_ablations_only(gaps):
    _, bars = viz.plot_claim(gaps).axes
    shares = dict(zip(row_names(bars), [text.get_text() for text in bars.texts], strict=True))
    assert shares == {"Zero": "90%", "Mean": "75%", "Resample": "80%", "CF-mean": "50%"}


def test_scatter_matrix_has_ranks_above_the_diagonal_and_gaps_below(gaps):
    figure = viz.scatter_matrix(gaps[gaps["method"].isin(["mean", "optimal", "cf"])])
    axes = np.reshape(figure.axes, (3, 3))
    assert [ax.texts[0].get_text() for ax in axes[0]] == ["Mean", "ρ = 1.000", "ρ = -1.000"]
    heads, mlps = (points.get_offsets().tolist() for points in axes[1, 0].collections)
    assert (len(heads), mlps) == (4, [[4, 1]])
    assert axes[0, 2].collections[1].get_offsets().tolist() == [[1, 5]]


def test_a_gap_of_zero_stays_on_the_log_axes(gaps):
    gaps.loc[gaps["gap"].idxmin(), "gap"] = 0.0
    strips, _ = viz.plot_claim(gaps).axes
    assert all(points.get_offsets()[:, 0].min() > 0 for points in strips.collections[:6])


def test_plot_table1_pairs_values_by_method_and_leaves_out_the_reference():
    paper = pd.DataFrame(
        [
            ("rank_correlation", "cf", 1.0),
            ("rank_correlation", "mean", 0.8),
            ("rank_correlation", "zero", 0.6),
            ("median_ratio", "optimal", 1.0),
            ("median_ratio", "mean", 0.3),
        ],
        columns=["statistic", "method", "value"],
    )
    ours = paper.assign(value=paper["value"] - 0.1, low=0.1, high=0.9)[::-1]
    ranks, ratios = viz.plot_table1(ours, paper).axes
    assert (row_names(ranks), row_names(ratios)) == (["Zero", "Mean"], ["Mean"])
    assert np.concatenate([line.get_xdata() for line in ranks.lines]) == pytest.approx([0.5, 0.7, 0.6, 0.8])


def test_plot_optimizers_divides_by_each_components_own_mean():
    rows = [
        (component, optimizer, seconds, scale * loss)
        for component, scale in [("a0.h0", 0.01), ("m0", 3)]
        for optimizer, seconds, loss in [("adam", 9, 0.5), ("adam", 0, 1), ("fast", 0, 1), ("fast", 1, 0.25)]
    ]
    figure = viz.plot_optimizers(
        pd.DataFrame(rows, columns=["component", "optimizer", "seconds", "validation"])
    )
    assert [ax.get_title() for ax in figure.axes] == ["a0.h0", "m0"]
    for ax in figure.axes:
        assert np.concatenate([line.get_ydata() for line in ax.lines[1:]]) == pytest.approx([0.5, 0.25])


def test_plot_split_stacks_spoofing_on_the_optimal_gap():
    (ax,) = viz.plot_split({"optimal": 1.0, "zero": 4.0}).axes
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches[-2:]] == [(1, 3), (1, 0)]


def test_a_notebook_displays_a_figure_without_pyplot(gaps):
    data, _ = DisplayFormatter().format(viz.plot_gaps(gaps, top=1))
    assert "image/png" in data


def test_show_displays_once_and_treats_its_words_as_text(gaps, monkeypatch):
    shown, tags = [], {}
    monkeypatch.setattr(IPython.display, "publish_display_data", shown.append)
    viz.show(viz.plot_gaps(gaps, top=1), alt='a "quoted" alt', caption="<b>gap</b>")
    (bundle,) = shown
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update({tag: dict(attributes)})
    parser.feed(bundle["text/html"])
    assert list(tags) == ["figure", "img", "figcaption"]
    assert tags["img"]["alt"] == 'a "quoted" alt'


def test_the_labels_of_a_narrow_log_axis_do_not_collide(gaps):
    figure = viz.plot_gaps(gaps.assign(gap=[0.03, 0.2] * (len(gaps) // 2), stderr=0.01))
    figure.draw_without_rendering()
    labels = [label for label in figure.axes[0].get_xticklabels(which="both") if label.get_text()]
    boxes = [label.get_window_extent() for label in labels]
    assert {"0.02", "0.05", "0.1", "0.2"} <= {label.get_text() for label in labels}
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_lines_are_told_apart_without_colour():
    lines = pd.DataFrame({name: [i, 2 * i] for i, name in enumerate("abcdef")}).rename_axis("Step")
    (ax,) = viz.plot_lines(lines, "y").axes
    assert [list(line.get_ydata()) for line in ax.lines] == lines.T.to_numpy().tolist()
    assert len({(line.get_color(), line.get_linestyle()) for line in ax.lines}) == 6
    assert ax.get_xlabel() == "Step"
