import json
import re

import pandas as pd
import pytest

from optablate_lite import viz

EDGES = ["input->m0", "input->a1.h0<q>", "m0->a1.h0<q>", "a1.h0->logits"]


@pytest.fixture
def frontier():
    rows = [("ugs", "cf", 400, 0.1, 0), ("ugs", "cf", 100, 0.4, 0), ("ugs", "cf", 100, 0.5, 1)]
    rows += [("manual", "mean", 235, 0.3, None)]
    table = pd.DataFrame(rows, columns=["search", "ablation", "edges", "gap", "seed"])
    return table.assign(stderr=0.01, max_edges=table.edges, circuit=["a", "b", "c", "d"]).astype(
        {"seed": "Int64"}
    )


def test_each_curve_is_drawn_in_order_of_size_and_in_its_ablations_colour(frontier):
    figure = viz.plot_frontier(frontier, paper=frontier[:1])
    drawn = {(line.get_color(), *line.get_ydata()) for line in figure.axes[0].lines[:-1]}
    cf, mean = viz.STYLES["cf"].color, viz.STYLES["mean"].color
    assert drawn == {(cf, 0.4, 0.1), (cf, 0.5), (mean, 0.3)}
    keys = [text.get_text() for text in figure.legends[0].texts]
    assert keys == ["Mean", "CF", "UGS", "Hand-found", "Hollow: the\npaper's"]


def test_under_one_ablation_only_ugs_has_its_colour_and_the_axis_names_it(frontier):
    (ax,) = viz.plot_frontier(frontier.assign(ablation="cf")).axes
    own = [line.get_marker() for line in ax.lines if line.get_color() == viz.STYLES["cf"].color]
    assert (own, len(ax.lines)) == (["o", "o"], 3)
    assert ax.get_ylabel().startswith("CF gap")


def test_no_two_searches_under_one_ablation_share_a_colour():
    searches = ["ugs", "hcgs", "acdc", "eap", "eap_ig", "manual", "random"]
    table = pd.DataFrame({"search": searches, "ablation": "cf", "edges": 9, "gap": 1.0, "stderr": 0.1})
    (ax,) = viz.plot_frontier(table.assign(max_edges=9, seed=0)).axes
    assert len({line.get_color() for line in ax.lines}) == len(searches)


def test_a_search_and_an_ablation_without_styles_are_drawn_under_their_own_names(frontier):
    figure = viz.plot_frontier(frontier.replace({"ugs": "greedy", "cf": "median"}))
    assert [text.get_text() for text in figure.legends[0].texts] == ["Mean", "median", "greedy", "Hand-found"]
    curve = figure.axes[0].lines[0]
    assert list(curve.get_ydata()) == [0.4, 0.1]
    assert curve.get_linestyle() != "None"
    assert curve.get_color() not in {style.color for style in viz.STYLES.values()}


def test_the_sizes_that_were_asked_for_are_the_ticks(frontier):
    assert sorted(viz.plot_frontier(frontier).axes[0].get_xticks()) == [100, 235, 400]


def test_the_labels_of_sizes_that_lie_close_do_not_overlap():
    sizes = [25, 50, 100, 250, 500, 1000, 1500]
    table = pd.DataFrame({"edges": sizes, "max_edges": sizes, "gap": 1.0, "stderr": 0.1, "n": 100})
    (ax,) = viz.plot_frontier(table.assign(search="ugs", ablation="cf", seed=0)).axes
    assert list(ax.get_xticks()) == sizes[:-1]


def test_a_gap_of_zero_is_not_lost_to_a_log_axis(frontier):
    assert viz.plot_frontier(frontier.assign(gap=[0, 1, 2, 3])).axes[0].get_yscale() == "linear"


def test_a_searchs_progress_has_a_line_for_each_size():
    curves = pd.DataFrame({"max_edges": [9, 9, 5], "prompts": [1000, 2000, 3000], "validation": [3, 2, 4]})
    ax = viz.plot_searches(curves.assign(ablation="cf", search="ugs")).axes[0]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[3, 4]], [[1, 3], [2, 2]]]
    assert [text.get_text() for text in ax.texts] == ["5 edges", "9 edges"]


def test_the_explorer_carries_each_circuit_and_names_no_other_host(frontier):
    page = viz.circuit_explorer({"IOI": frontier}, lambda task, file: EDGES, {}, 2, 1).page
    task = json.loads(re.search(r"const DATA = (.*);\n", page)[1])["tasks"]["IOI"]
    assert task["circuits"]["d"] == {"m0": "input", "a1.h0 q": "input m0", "logits": "a1.h0"}
    assert [point["edges"] for point in task["points"]] == [100, 100, 235, 400]
    assert not re.search(r"https?:|\bsrc=", page)


def test_the_widget_knocks_edges_out_and_restores_them():
    node, listed, buttons, result = viz.knockout_widget(
        lambda kept: (len(kept), 1 / len(kept)), EDGES
    ).children
    node.value = "m0"
    assert listed.options == ("input->m0", "m0->a1.h0<q>")
    listed.value = listed.options
    buttons.children[0].click()
    assert "2 edges, gap 0.5 nats" in result.value
    assert "a1.h0&lt;q&gt;" in result.value
    assert listed.options == ("input->m0", "m0->a1.h0<q>")
    buttons.children[1].click()
    assert result.value == "<p>The whole circuit: 4 edges, gap 0.25 nats.</p>"
