"""Live widgets, which run the model and so need a kernel."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import pandas as pd

from optablate_lite.viz.style import GREY, STYLES


def prediction_table(predictions: pd.DataFrame, method: str) -> str:
    """Each token's probability before and after the ablation, as HTML bars."""

    def bar(probability: float, color: str) -> str:
        style = f"display: inline-block; height: 0.8em; width: {8 * probability:.2f}em; background: {color}"
        return f'<td style="width: 12em"><span style="{style}"></span> {probability:.1%}</td>'

    rows = "".join(
        f'<tr><td style="padding-right: 1em"><code>{escape(repr(row["token"]))}</code></td>'
        f"{bar(row['full'], GREY)}{bar(row['ablated'], STYLES[method].color)}</tr>"
        for row in predictions.to_dict("records")
    )
    header = f"<tr><th>Next token</th><th>Full model</th><th>{STYLES[method].label} ablation</th></tr>"
    return f'<table style="text-align: left">{header}{rows}</table>'


def prediction_widget(
    predict: Callable[[str, str, str], pd.DataFrame],
    prompt: str,
    n_layers: int,
    n_heads: int,
    methods: Sequence[str],
    component: str = "a0.h0",
) -> Any:
    """Controls for a prompt, a head (`component` at first) and a method, above the model's predictions.

    `predict(prompt, component, method)` returns the columns token, full and ablated. When it raises a
    ValueError, the reader sees the message; on the first call, any error is raised.
    """
    import ipywidgets

    first_layer, first_head = map(int, component.removeprefix("a").split(".h"))
    text = ipywidgets.Text(prompt, description="Prompt", continuous_update=False, layout={"width": "95%"})
    layer = ipywidgets.Dropdown(options=range(n_layers), value=first_layer, description="Layer")
    head = ipywidgets.Dropdown(options=range(n_heads), value=first_head, description="Head")
    method = ipywidgets.Dropdown(options=[(STYLES[m].label, m) for m in methods], description="Method")

    def table() -> str:
        return prediction_table(
            predict(text.value, f"a{layer.value}.h{head.value}", method.value), method.value
        )

    result = ipywidgets.HTML(table())

    def update(_change: object) -> None:
        result.value = "Running…"
        try:
            result.value = table()
        except ValueError as error:
            result.value = f'<p role="alert">{escape(str(error))}</p>'

    for control in (text, layer, head, method):
        control.observe(update, names="value")
    return ipywidgets.VBox(
        [text, ipywidgets.Box([layer, head, method], layout={"flex_flow": "wrap"}), result]
    )
