"""Live widgets, which run the model and so need a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from optablate_lite.viz.explorers import Frame
from optablate_lite.viz.figure import captioned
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
    predict: Callable[[str, str, str], tuple[pd.DataFrame, str]],
    prompt: str,
    n_layers: int,
    n_heads: int,
    methods: Sequence[str],
    component: str = "a0.h0",
) -> Any:
    """Controls for a prompt, a head (`component` at first) and a method, above the model's predictions.

    `predict(prompt, component, method)` returns a table with the columns token, full and ablated, and a
    sentence that says what replaced the head's value. When it raises a ValueError, the reader sees the
    message; on the first call, any error is raised.
    """
    import ipywidgets

    first_layer, first_head = map(int, component.removeprefix("a").split(".h"))
    text = ipywidgets.Text(prompt, description="Prompt", continuous_update=False, layout={"width": "95%"})
    layer = ipywidgets.Dropdown(options=range(n_layers), value=first_layer, description="Layer")
    head = ipywidgets.Dropdown(options=range(n_heads), value=first_head, description="Head")
    method = ipywidgets.Dropdown(options=[(STYLES[m].label, m) for m in methods], description="Method")

    def table() -> str:
        predictions, replacement = predict(text.value, f"a{layer.value}.h{head.value}", method.value)
        return f"<p>{escape(replacement)}</p>{prediction_table(predictions, method.value)}"

    result = ipywidgets.HTML(table())

    for control in (text, layer, head, method):
        control.observe(partial(_refresh, result, table), names="value")
    return ipywidgets.VBox(
        [text, ipywidgets.Box([layer, head, method], layout={"flex_flow": "wrap"}), result]
    )


def figure_widget(draw: Callable[..., tuple[Figure, str] | Frame], **texts: str) -> Any:
    """A box for each of `texts` and a button, above `draw(**texts)`: a figure and caption, or an explorer."""
    import ipywidgets

    boxes = {
        name: ipywidgets.Text(text, description=name.capitalize(), layout={"width": "95%"})
        for name, text in texts.items()
    }
    button, result = ipywidgets.Button(description="Run"), ipywidgets.HTML()

    def drawn() -> str:
        found = draw(**{name: box.value for name, box in boxes.items()})
        return found._repr_html_() if isinstance(found, Frame) else captioned(*found, found[1])

    result.value = drawn()
    button.on_click(partial(_refresh, result, drawn))
    return ipywidgets.VBox([*boxes.values(), button, result])


def _refresh(result: Any, html: Callable[[], str], _event: object) -> None:
    result.value = "Running…"
    try:
        result.value = html()
    except ValueError as error:
        result.value = f'<p role="alert">{escape(str(error))}</p>'


def knockout_widget(measure: Callable[[list[str]], tuple[int, float]], edges: Sequence[str]) -> Any:
    """Controls that take edges out of a circuit, above the gap of what is left.

    `measure(kept)` returns how many of those edges do not dangle, and their loss gap.
    """
    import ipywidgets

    nodes = {edge: edge.partition("<")[0].split("->") for edge in edges}
    node = ipywidgets.Dropdown(
        options=list(dict.fromkeys(n for pair in nodes.values() for n in pair)), description="Node"
    )
    listed = ipywidgets.SelectMultiple(description="Its edges", rows=10)
    knock, restore = (ipywidgets.Button(description=text) for text in ("Knock out selected", "Restore all"))
    result, out = ipywidgets.HTML(), set[str]()
    whole = measure(list(edges))

    # The browser reports a choice by its place in the list, and perhaps only after a run has ended. So the
    # list keeps its knocked-out edges, and the node, which changes the list, is locked during a run.
    def list_edges(_change: object = None) -> None:
        listed.options = [edge for edge in edges if node.value in nodes[edge]]

    def report(size: int, gap: float) -> None:
        html = f"<p>The whole circuit: {whole[0]:,} edges, gap {whole[1]:.3g} nats.</p>"
        if out:
            names = escape(", ".join(edge for edge in edges if edge in out))
            html += (
                f"<p>Now: <b>{size:,} edges, gap {gap:.3g} nats</b>. Knocked out: {names}. "
                f"{whole[0] - len(out) - size} more were left dangling.</p>"
            )
        result.value = html

    def knock_out(_button: object) -> None:
        out.update(listed.value)
        result.value = "Running…"
        node.disabled = True
        try:
            report(*measure([edge for edge in edges if edge not in out]))
        finally:
            node.disabled = False

    def restore_all(_button: object) -> None:
        out.clear()
        report(*whole)

    node.observe(list_edges, names="value")
    knock.on_click(knock_out)
    restore.on_click(restore_all)
    list_edges()
    report(*whole)
    return ipywidgets.VBox([node, listed, ipywidgets.HBox([knock, restore]), result])
