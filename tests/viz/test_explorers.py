import json
import re
from html import unescape

import numpy as np
import pandas as pd

from optablate_lite import viz


def data_of(frame):
    page = unescape(re.search(r'srcdoc="([^"]*)"', frame._repr_html_())[1])
    assert page == frame.page
    return json.loads(re.search(r"const DATA = (.*);\n", page)[1])


def test_head_explorer_carries_each_gap_with_its_interval(gaps):
    data = data_of(viz.head_explorer(gaps[gaps["method"].isin(["optimal", "mean"])][::-1]))
    assert data["methods"] == ["mean", "optimal"]
    assert np.allclose(data["gaps"]["m0"]["mean"], [4, 1.96593 * 0.4])
    assert [method for method, style in data["styles"].items() if not style["total"]] == ["cf"]


def test_a_missing_standard_error_gives_a_missing_interval(gaps):
    assert data_of(viz.head_explorer(gaps.assign(stderr=np.nan)))["gaps"]["m0"]["mean"] == [4, None]
    kl = pd.DataFrame({"lens": ["oca"], "layer": 3, "kl": 0.5, "stderr": np.nan, "n": 1})
    (panel,) = data_of(viz.kl_explorer({"GPT-2": kl}))["panels"]
    assert panel["lines"]["oca"] == [[3, 0.5, None, None]]


def test_token_explorer_lays_guesses_out_by_layer_and_position():
    rows = [
        ("oca", layer, at, layer + at / 10, [f"{layer}{at}"], [0.12345]) for layer in (3, 10) for at in (1, 0)
    ]
    guesses = pd.DataFrame(rows, columns=["lens", "layer", "position", "kl", "tokens", "probabilities"])
    predictions = data_of(viz.token_explorer(["a", "</script>"], guesses))["predictions"]
    assert predictions["oca"]["10"] == [[10, ["100"], [0.12345]], [10.1, ["101"], [0.12345]]]


def test_response_explorer_pairs_each_lenss_dots_with_its_metrics():
    keys = {"lens": ["oca", "tuned"], "layer": 4, "intervention": "project_basis"}
    responses = pd.DataFrame(keys | {"model_shift": [0.2, 0.3], "lens_shift": [0.1, 0]})
    scores = pd.DataFrame(
        keys | {"metric": "direction_similarity", "value": [0.9, 0.5], "low": 0.4, "high": 1}
    )
    panel = data_of(viz.response_explorer(responses, scores))["panels"]["Project out a basis direction"]["4"]
    assert panel["oca"] == {"dots": [[0.2, 0.1]], "metrics": [["Direction similarity", 0.9, 0.4, 1]]}
    assert panel["tuned"]["dots"] == [[0.3, 1e-9]]


def test_effects_explorer_carries_effects_unrounded_and_a_missing_one_as_missing():
    panel = {"method": "oat", "site": "attn", "position": "last", "window": 5}
    effects = {"layer": [0, 1], "aie": [0.123451, np.nan], "low": [0.1, np.nan], "high": [0.2, np.nan]}
    (shown,) = data_of(viz.effects_explorer({"GPT-2": pd.DataFrame(panel | effects)}))["panels"]
    assert shown["lines"]["oat"] == [[0, 0.123451, 0.1, 0.2], [1, None, None, None]]


def test_a_prompt_cannot_close_the_script():
    def frame(prompt):
        return viz.toy_explorer([prompt], "ab", [[1, 2]], np.eye(2), [0, 0], [[0, 0]], {"zero": np.zeros(2)})

    prompt = '</script><!-- "$x$" &amp;'
    assert data_of(frame(prompt))["prompts"] == [prompt]
    assert frame(prompt).page.count("<") == frame("plain").page.count("<")


def test_explorers_name_no_other_host(gaps):
    toy = viz.toy_explorer(["x"], "ab", [[1, 2]], np.eye(2), [0, 0], [[0, 0]], {"zero": [0, 0]})
    for frame in (toy, viz.head_explorer(gaps)):
        assert not re.search(r"https?:|\bsrc=", frame.page)


def test_attention_frame_keeps_an_open_tag_out_of_the_page():
    frame = viz.attention_frame('<div id="open"/>')
    assert frame.page.endswith('<div id="open"/>')
    assert re.findall(r"</?\w+", frame._repr_html_()) == ["<iframe", "</iframe"]
