import json
import re
from html import unescape

import numpy as np

from optablate_lite import viz


def data_of(frame):
    page = unescape(re.search(r'srcdoc="([^"]*)"', frame._repr_html_())[1])
    assert page == frame.page
    return json.loads(re.search(r"const DATA = (.*);\n", page)[1])


def test_head_explorer_carries_each_gap_with_its_interval(gaps):
    data = data_of(viz.head_explorer(gaps[gaps["method"].isin(["optimal", "mean"])][::-1]))
    assert data["methods"] == ["mean", "optimal"]
    assert np.allclose(data["cells"]["m0"]["mean"], [4, 1.96 * 0.4])
    assert [method for method, style in data["styles"].items() if not style["total"]] == ["cf"]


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
