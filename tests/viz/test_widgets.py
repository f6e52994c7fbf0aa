import pandas as pd
import pytest

from optablate_lite import viz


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
