"""Figures of circuits: loss gap against size, and against the work of the search."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import margins, mark_unconverged, panels, plain_ticks
from optablate_lite.viz.style import GREY, INK, SEARCHES, STYLES, in_order


def plot_frontier(frontier: pd.DataFrame, paper: pd.DataFrame | None = None) -> Figure:
    """A colour for each ablation and a marker for each search, with 95% intervals.

    Both tables have the columns search, ablation, edges and gap; `frontier` also stderr, max_edges and seed.
    """
    figure, (ax,) = panels(4.2)
    for _, curve in frontier.sort_values("edges").groupby(["search", "ablation", "seed"], dropna=False):
        look = _look(frontier, *curve[["search", "ablation"]].iloc[0])
        ax.errorbar(curve["edges"], curve["gap"], margins(curve), **look)
    short = frontier[unconverged(frontier)]
    mark_unconverged(ax, short["edges"], short["gap"])
    keys = [*_keys(frontier, "gap"), *ax.get_legend_handles_labels()[0]]
    if paper is not None:
        for row in paper.to_dict("records"):
            look = _look(frontier, row["search"], row["ablation"])
            look.update(ms=look["ms"] + 6, mfc="none", ls="", zorder=3)
            ax.plot(row["edges"], row["gap"], **look)
        keys.append(
            Line2D([], [], c=GREY, marker="o", ms=11, mfc="none", ls="", label="Hollow: the\npaper's (≈)")
        )
    _scale(ax, "x", frontier["edges"])
    if 2 < len(asked := frontier["max_edges"].dropna().unique()) < 8:
        ax.set_xticks(list(asked))
        ax.set_xticks([], minor=True)
    _scale(ax, "y", frontier["gap"])
    ablation, *others = in_order(frontier["ablation"])
    gap = "Loss gap" if others else f"{STYLES[ablation].label} gap"
    ax.set(xlabel="Edges in the circuit", ylabel=f"{gap} (nats), with its 95% interval")
    figure.legend(handles=keys, loc="outside right upper", frameon=False, handlelength=2.6)
    return figure


def plot_searches(curves: pd.DataFrame) -> Figure:
    """Validation gap against masked prompts, with a line for each size.

    `curves` has the columns search, ablation, max_edges, prompts and validation, from one seed.
    """
    figure, (ax,) = panels(4.0)
    for _, curve in curves.groupby(["search", "ablation", "max_edges"]):
        look = _look(curves, *curve[["search", "ablation"]].iloc[0])
        look["ms"] = 4
        ax.plot(curve["prompts"] / 1000, curve["validation"], **look)
    for size, curve in curves.groupby("max_edges"):
        lowest = curve["prompts"].mean() / 1000, curve["validation"].min()
        ax.annotate(f"{size:,} edges", lowest, (0, -14), textcoords="offset points", ha="center", size=9)
    _scale(ax, "y", curves["validation"])
    ax.margins(y=0.1)
    ax.set(xlabel="Masked prompts so far (thousands)", ylabel="Validation gap (nats)", xlim=(0, None))
    keys = _keys(curves, "validation")
    figure.legend(handles=keys, loc="outside upper center", ncols=5, frameon=False, handlelength=2.6)
    return figure


def _look(table: pd.DataFrame, search: str, ablation: str) -> dict[str, Any]:
    """Where searches are compared under one ablation, UGS alone keeps that ablation's colour."""
    rival = search != "ugs" and table["ablation"].nunique() == 1 and "ugs" in set(table["search"])
    style = SEARCHES[search]
    color = INK if rival else STYLES[ablation].color
    return {"c": color, "marker": style.marker, "ms": style.size, "ls": style.line, "lw": 1 if rival else 1.8}


def _keys(table: pd.DataFrame, value: str) -> list[Line2D]:
    """The ablations, and then the searches from the highest line to the lowest."""
    ablations = in_order(table["ablation"])
    keys = [Line2D([], [], c=STYLES[name].color, lw=6, label=STYLES[name].label) for name in ablations]
    for search in table.groupby("search")[value].median().sort_values(ascending=False).index:
        look = _look(table, search, ablations[0])
        if len(ablations) > 1:
            look["c"] = GREY
        keys.append(Line2D([], [], label=SEARCHES[search].label, **look))
    return keys if len(ablations) > 1 else keys[1:]


def _scale(ax: Axes, which: str, values: pd.Series) -> None:
    """Logarithmic, with plain numbers, where the values are positive and spread out."""
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.grid()
    if 0 < 4 * values.min() <= values.max():
        ax.set(**{f"{which}scale": "log"})
        plain_ticks(axis, values.max() / values.min())
