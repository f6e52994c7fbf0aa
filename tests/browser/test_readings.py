"""What an explorer shows for a table whose numbers are known. These need no built book."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from optablate_lite import viz
from optablate_lite.viz.explorers import explorer


@pytest.fixture
def show(browser):
    page = browser.new_page()
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))

    def show(frame):
        page.set_content(frame.page)
        return page

    yield show
    page.close()
    assert errors == []


def curves(lines_by_model):
    """The explorer of curves, with one line of [layer, value, low, high] for each model."""
    panels = [{"choices": [model], "lines": {"oat": line}} for model, line in lines_by_model.items()]
    looks = {"oat": {"label": "OAT", "color": "#0072B2"}}
    labels = {"menus": ["Model"], "quantity": "Effect", "axisName": "Layer"}
    return explorer("curves", "Effects", 460, panels=panels, looks=looks, shares=True, **labels)


def test_another_ablation_keeps_the_search_and_the_size(show):
    rows = [("cf", "ugs", 250), ("cf", "ugs", 500), ("cf", "hcgs", 500), ("cf", "manual", 963)]
    rows += [("optimal", "ugs", 249), ("optimal", "ugs", 498), ("optimal", "manual", 963)]
    rows += [("optimal", "random", 500)]
    table = pd.DataFrame(rows, columns=["ablation", "search", "edges"])
    table = table.assign(gap=0.5, stderr=0.01, circuit="any")
    page = show(viz.circuit_explorer({"IOI": table}, lambda task, file: ["input->logits"], {}, 2, 2))
    for under_cf, under_optimal in [
        ("Hand-found, 963 edges", "Hand-found, 963 edges"),
        ("UGS, 250 edges", "UGS, 249 edges"),
        ("HCGS, 500 edges", "UGS, 498 edges"),
    ]:
        page.select_option("#ablation", "cf")
        page.select_option("#point", label=under_cf)
        page.select_option("#ablation", "optimal")
        expect(page.locator("#point option:checked")).to_have_text(under_optimal)


def test_another_model_keeps_the_layer(show):
    layers = {"every layer": range(5), "even layers": range(0, 10, 2)}
    page = show(curves({name: [[layer, 0.5, 0.4, 0.6] for layer in each] for name, each in layers.items()}))
    page.fill("#layer", "4")
    page.select_option("#menu0", "even layers")
    expect(page.locator("#at")).to_have_text("Layer 4")


def test_a_missing_effect_is_a_break_in_its_line_and_has_no_value(show):
    line = [[0, 0.5, 0.4, 0.6], [1, None, None, None], [2, 0.25, None, None]]
    page = show(curves({"some": line, "none": [[0, None, None, None]]}))
    expect(page.locator("#chart circle")).to_have_count(2)
    expect(page.locator("#chart polyline")).to_have_count(2)
    for layer, reading in enumerate(["50.0% (40.0% to 60.0%)", "no value", "25.0% (no interval)"]):
        page.fill("#layer", str(layer))
        expect(page.locator("#readings")).to_have_text(f"OAT{reading}")
    page.select_option("#menu0", "none")
    expect(page.locator("#chart circle")).to_have_count(0)
    expect(page.locator("#readings")).to_have_text("OATno value")


def test_a_missing_gap_has_no_value(show):
    gaps = pd.DataFrame({"component": ["a0.h0", "a0.h1"], "method": "mean", "gap": [0.5, np.nan]})
    page = show(viz.head_explorer(gaps.assign(stderr=0.01)))
    page.get_by_title("a0.h1: no value").click()
    expect(page.locator("#bars")).to_be_empty()


def test_a_gap_without_a_standard_error_has_no_interval(show):
    gaps = pd.DataFrame({"component": "a0.h0", "method": ["mean", "optimal"], "gap": [0.25, 0.5]})
    page = show(viz.head_explorer(gaps.assign(stderr=[np.nan, 0.01])))
    expect(page.locator("#bars .heading")).to_have_text(["Mean0.25", "Optimal0.5 ± 0.02"])
    expect(page.locator("#bars .interval")).to_have_count(1)
    expect(page.locator("#bars .note").first).to_have_text("Below optimal, with no interval to judge by.")


def test_a_method_without_a_style_is_shown_under_its_own_name(show):
    gaps = pd.DataFrame({"component": "a0.h0", "method": ["median", "optimal"], "gap": [0.75, 0.5]})
    page = show(viz.head_explorer(gaps.assign(stderr=0.01)))
    page.select_option("#method", label="median")
    expect(page.get_by_title("a0.h0: gap 0.75")).to_be_visible()
    expect(page.locator("#bars .method").last).to_have_text("median0.75 ± 0.02")


def test_a_circuit_needs_neither_a_known_search_nor_a_standard_error(show):
    point = {
        "ablation": "median",
        "search": "greedy",
        "edges": 1,
        "gap": 0.5,
        "stderr": np.nan,
        "circuit": "a",
    }
    page = show(viz.circuit_explorer({"IOI": pd.DataFrame([point])}, lambda *_: ["input->logits"], {}, 2, 2))
    expect(page.locator("#ablation")).to_have_text("median")
    expect(page.locator("#point")).to_have_text("greedy, 1 edges")
    expect(page.locator("#facts")).to_contain_text("Gap 0.5 nats (no interval)")


def test_a_metric_is_rounded_once_and_a_missing_one_has_no_value(show):
    keys = {"lens": ["oca", "tuned"], "layer": 4, "intervention": "perturb_random"}
    responses = pd.DataFrame(keys | {"model_shift": 0.2, "lens_shift": 0.1})
    scores = {"metric": "direction_similarity", "value": [0.1249, np.nan], "low": 0.1, "high": 0.2}
    page = show(viz.response_explorer(responses, pd.DataFrame(keys | scores)))
    expect(page.locator("#readings p").first).to_contain_text("0.12 (0.10 to 0.20)")
    expect(page.locator("#readings p").last).to_contain_text("no value")


def test_a_probability_is_rounded_once(show):
    guess = {"layer": 0, "position": 0, "kl": 0.5, "tokens": ["b"], "probabilities": [0.01249]}
    guesses = pd.DataFrame([guess | {"lens": "oca"}, guess | {"lens": "model"}])
    page = show(viz.token_explorer(["a"], guesses))
    expect(page.locator("#tops .heading").last).to_have_text("b1.2%")
