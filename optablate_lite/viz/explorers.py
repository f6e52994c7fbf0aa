"""Explorers: small pages that need no kernel and no network, each in its own frame."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from optablate_lite.viz.figure import margins
from optablate_lite.viz.style import SEARCHES, STYLES, in_order


def asset(name: str) -> str:
    return files("optablate_lite.viz").joinpath("web", name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class Frame:
    """A page that a notebook displays. It is `height` pixels high until it has measured itself."""

    title: str
    height: int
    body: str = field(repr=False)

    @property
    def page(self) -> str:
        """The whole HTML document, which also works as a file."""
        return (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(self.title)}</title>'
            f"<body><script>{asset('frame.js')}</script>{self.body}"
        )

    def _repr_html_(self) -> str:
        return (
            f'<iframe class="optablate" title="{escape(self.title)}" srcdoc="{escape(self.page)}" '
            f'style="width: 100%; height: {self.height}px; border: 0; border-radius: 6px"></iframe>'
        )


def explorer(name: str, title: str, height: int, **data: object) -> Frame:
    """The page made of `name`.html and `name`.js, whose script finds `data` and the styles in DATA."""
    data["styles"] = {method: style._asdict() for method, style in STYLES.items()}
    # With every "<" escaped, no text in the data can close the script.
    literal = json.dumps(data, allow_nan=False).replace("<", "\\u003c")
    script = f"const DATA = {literal};\n{asset('explorer.js')}\n{asset(f'{name}.js')}"
    body = f"<style>{asset('explorer.css')}</style>{asset(f'{name}.html')}<script>{script}</script>"
    return Frame(title, height, body)


def or_none(numbers: pd.DataFrame) -> list[list[float | None]]:
    """The rows of `numbers`, unrounded, with None for each NaN: JSON has no NaN."""
    return [[None if np.isnan(x) else x for x in row] for row in numbers.astype(float).to_numpy().tolist()]


def head_explorer(gaps: pd.DataFrame, unit: str = "nats") -> Frame:
    """A layer × head map of `gaps`, in which each gap splits into deletion and spoofing."""
    cells: dict[str, dict[str, list[float]]] = {component: {} for component in gaps["component"]}
    for row in gaps.assign(margin=margins(gaps)).dropna(subset="gap").to_dict("records"):
        cells[row["component"]][row["method"]] = [row["gap"], row["margin"]]
    title = "Loss gaps by layer and head"
    return explorer("heads", title, 620, cells=cells, methods=in_order(gaps["method"]), unit=unit)


def circuit_explorer(
    frontiers: Mapping[str, pd.DataFrame],
    edges: Callable[[str, str], Sequence[str]],
    roles: Mapping[str, Mapping[str, str]],
    n_layers: int,
    n_heads: int,
) -> Frame:
    """Each task's curves, with the circuit at a chosen point drawn beside them.

    `edges(task, circuit)` names the edges of a row's circuit, and `roles[task]` the hand-found heads' jobs.
    """
    tasks = {}
    for task, table in frontiers.items():
        rows = table.sort_values("edges").assign(margin=margins)
        tasks[task] = {
            "ablations": in_order(table["ablation"]),
            "points": rows[["search", "ablation", "edges", "gap", "margin", "circuit"]].to_dict("records"),
            "circuits": {file: _by_destination(edges(task, file)) for file in table["circuit"].unique()},
            "roles": roles.get(task, {}),
        }
    labels = {name: look.label for name, look in SEARCHES.items()}
    title = "Circuits along the curves"
    return explorer("circuit", title, 640, tasks=tasks, searches=labels, layers=n_layers, heads=n_heads)


def _by_destination(edges: Sequence[str]) -> dict[str, str]:
    """Each destination's sources in one string, which keeps the page small."""
    sources: dict[str, list[str]] = {}
    for edge in edges:
        source, destination = edge.split("->")
        sources.setdefault(destination.replace("<", " ").removesuffix(">"), []).append(source)
    return {destination: " ".join(names) for destination, names in sources.items()}


def toy_explorer(
    prompts: Sequence[str],
    answers: Sequence[str],
    values: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike,
    bypass: ArrayLike,
    marks: Mapping[str, ArrayLike],
) -> Frame:
    """The loss surface of a model whose logits are softplus(a @ weights + bias) + bypass[prompt].

    `values` holds each prompt's own two-dimensional a, and `marks` the constant of each method to point out.
    """
    arrays = {"values": values, "weights": weights, "bias": bias, "bypass": bypass}
    return explorer(
        "toy",
        "The loss gap of every constant in a toy model",
        520,
        prompts=list(prompts),
        answers=list(answers),
        marks={method: np.asarray(marks[method]).tolist() for method in in_order(marks)},
        **{name: np.asarray(array).tolist() for name, array in arrays.items()},
    )


def attention_frame(html: str, title: str = "Attention patterns", height: int = 520) -> Frame:
    """The `local_src` of a circuitsvis figure, kept apart from the page and on white in any theme."""
    style = "body { margin: 0; padding: 0 12px; font: 14px system-ui; color: black; background: white }"
    # Some of the colours behind the heads' white names are too pale.
    style += ":is(h2, h4)[style*=background] { background: #222832 !important }"
    return Frame(title, height, f"<style>{style}</style>{html}")
