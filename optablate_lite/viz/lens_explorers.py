"""Explorers of what lenses predict, and of how they respond to an intervention."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from optablate_lite.viz.explorers import Frame, explorer, or_none
from optablate_lite.viz.lenses import INTERVENTIONS, METRICS
from optablate_lite.viz.style import LENSES

_LOOKS = {name: {"label": style.label, "color": style.color} for name, style in LENSES.items()}
_LEAST = 1e-9  # nats: a log scale has no room for zero


def token_explorer(tokens: Sequence[str], guesses: pd.DataFrame) -> Frame:
    """A layer × token map of each lens's predictions, above those of the lens named "model".

    `guesses` has a row for each lens, layer and position: its kl, and lists of tokens and probabilities.
    """
    cells: dict[str, dict[int, list[object]]] = {}
    for row in guesses.sort_values("position").to_dict("records"):
        cell = [row["kl"], row["tokens"], row["probabilities"]]
        cells.setdefault(row["lens"], {}).setdefault(row["layer"], []).append(cell)
    return explorer("tokens", "What each lens predicts", 680, tokens=list(tokens), cells=cells, looks=_LOOKS)


def response_explorer(responses: pd.DataFrame, faithfulness: pd.DataFrame) -> Frame:
    """Each lens's shift against the model's, from a result's `responses()` and its faithfulness table."""
    panels: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in INTERVENTIONS.values()}
    keys = ["intervention", "layer", "lens"]
    scores = dict(list(faithfulness.groupby(keys)))
    for key, rows in responses.groupby(keys):
        kind, layer, lens = map(str, key)
        shifts = rows[["model_shift", "lens_shift"]].dropna().clip(lower=_LEAST)
        dots = shifts.map(_rounded).to_numpy().tolist()
        estimates = or_none(scores[key][["value", "low", "high"]])
        names = scores[key]["metric"].map(METRICS)
        metrics = [[name, *estimate] for name, estimate in zip(names, estimates, strict=True)]
        panels[INTERVENTIONS[kind]].setdefault(layer, {})[lens] = {"dots": dots, "metrics": metrics}
    return explorer("responses", "The lenses' responses and the model's", 480, panels=panels, looks=_LOOKS)


def _rounded(value: float) -> float:
    """Three significant digits keep the page small. Only for a number that is drawn and never written."""
    return float(f"{value:.3g}")
