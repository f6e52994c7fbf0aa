import pandas as pd
import pytest

from optablate_lite import viz
from optablate_lite.viz.figure import panels


def predict(prompt, component, method):
    if prompt.startswith("<bad>"):
        raise ValueError(f"Cannot read {prompt}")
    return pd.DataFrame({"token": [f"{prompt} {component} {method}"], "full": [0.75], "ablated": [0.125]})


@pytest.fixture
def parts():
    text, choices, result = viz.prediction_widget(predict, "hi", 3, 2, ["mean", "zero"], "a2.h1").children
    return text, *choices.children, result


def test_each_control_reaches_the_model(parts):
    text, layer, head, method, result = parts
    assert all(piece in result.value for piece in ("hi a2.h1 mean", "75.0%", "12.5%"))
    for control, value, expected in [
        (text, "yo", "yo a2.h1 mean"),
        (layer, 0, "yo a0.h1 mean"),
        (head, 0, "yo a0.h0 mean"),
        (method, "zero", "yo a0.h0 zero"),
    ]:
        control.value = value
        assert expected in result.value


def test_tokens_and_refusals_are_shown_as_text(parts):
    text, *_, result = parts
    text.value = "<bad>"
    assert "Cannot read &lt;bad&gt;" in result.value
    text.value = "<i>"
    assert "&lt;i&gt; a2.h1" in result.value


def test_an_error_on_the_first_call_fails_the_notebook():
    with pytest.raises(ValueError, match="Cannot read"):
        viz.prediction_widget(predict, "<bad>", 1, 1, ["mean"])


def test_a_figure_is_drawn_again_from_the_boxes_and_a_refusal_is_text():
    def draw(prompt, subject):
        if subject not in prompt:
            raise ValueError(f"{subject} is missing")
        return panels(1)[0], prompt

    prompt, subject, button, result = viz.figure_widget(draw, prompt="a b", subject="a").children
    assert ">a b</figcaption>" in result.value
    prompt.value = "a <c>"
    button.click()
    assert ">a &lt;c&gt;</figcaption>" in result.value
    subject.value = "<b>"
    button.click()
    assert result.value == '<p role="alert">&lt;b&gt; is missing</p>'
