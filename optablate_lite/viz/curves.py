"""Explorers of anything that is measured layer by layer: menus pick a panel, and a slider reads it."""

from collections.abc import Mapping

import pandas as pd

from optablate_lite.viz.effects import POSITIONS, SITES
from optablate_lite.viz.explorers import Frame, explorer, or_none
from optablate_lite.viz.figure import margins
from optablate_lite.viz.lenses import INTERVENTIONS, METRICS
from optablate_lite.viz.style import DEMOS, INK, LENSES, TRACERS, Style

Tables = Mapping[str, pd.DataFrame]  # by model


def effects_explorer(effects: Tables) -> Frame:
    table = _stacked(effects)
    menus = {
        "Model": table["model"],
        "Restore": table["site"].map(SITES),
        "At": table["position"].map(POSITIONS),
        "Window": table["window"].map(lambda size: f"{size} layer{'s' * (size > 1)}"),
    }
    title, label = "Causal tracing, panel by panel", "Lost probability that returns (AIE)"
    table = table.rename(columns={"method": "line", "aie": "value"})
    return _curves(title, label, menus, table, TRACERS, True, "Layer at the centre of the window")


def kl_explorer(kl: Tables) -> Frame:
    table = _stacked(kl).rename(columns={"lens": "line", "kl": "value"})
    margin = margins(table)
    table = table.assign(low=table["value"] - margin, high=table["value"] + margin)
    return _curves(
        "Lenses, layer by layer", "KL(model ‖ lens) in nats", {"Model": table["model"]}, table, LENSES
    )


def faithfulness_explorer(faithfulness: Tables) -> Frame:
    table = _stacked(faithfulness).rename(columns={"lens": "line"})
    menus = {
        "Model": table["model"],
        "Intervention": table["intervention"].map(INTERVENTIONS),
        "Metric": table["metric"].map(METRICS),
    }
    return _curves(
        "Faithfulness, layer by layer", "Faithfulness (1 is the model itself)", menus, table, LENSES
    )


def accuracy_explorer(accuracy: pd.DataFrame) -> Frame:
    table = accuracy.rename(columns={"lens": "line", "accuracy": "value"})
    table = table.assign(layer=table["layer"].where(table["line"] != "model", -1))
    menus = {"Data set": table["dataset"], "Demonstrations": table["demos"].map(DEMOS)}
    lines = LENSES | {"model": Style("The model's output", INK, "", "")}
    return _curves("Accuracy, set by set", "Calibrated accuracy", menus, table, lines, True)


def _stacked(tables: Tables) -> pd.DataFrame:
    return pd.concat([table.assign(model=name) for name, table in tables.items()], ignore_index=True)


def _curves(
    title: str,
    label: str,
    menus: Mapping[str, pd.Series],
    table: pd.DataFrame,
    lines: Mapping[str, Style],
    percent: bool = False,
    axis: str = "Layer",
) -> Frame:
    """`table` has the columns line, layer, value, low and high. A line at layer −1 is drawn across."""
    numbers = ["layer", "value", "low", "high"]
    panels = [
        {
            "choices": choices,
            "lines": {
                name: or_none(curve[numbers].sort_values("layer"))
                for name, curve in panel.groupby("line", sort=False)
            },
        }
        for choices, panel in table.groupby([menu.astype(str) for menu in menus.values()], sort=False)
    ]
    looks = {name: {"label": style.label, "color": style.color} for name, style in lines.items()}
    labels = {"menus": list(menus), "quantity": label, "axisName": axis}
    return explorer("curves", title, 460, panels=panels, looks=looks, shares=percent, **labels)
