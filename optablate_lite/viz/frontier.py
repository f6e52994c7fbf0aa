"""Figures of circuits: loss gap against size, and against the work of the search."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optablate_lite.viz.figure import panels, plain_ticks
from optablate_lite.viz.style import GREY, INK, SEARCHES, STYLES, in_order


def plot_frontier(frontier: pd.DataFrame, paper: pd.DataFrame | None = None) -> Figure:
    """A colour for each ablation and a marker for each search, with 95% intervals.

    Both tables have the columns search, ablation, edges and gap; `frontier` also stderr and seed.
    """
    figure, (ax,) = panels(4.2)
    for _, curve in frontier.sort_values("edges").groupby(["search", "ablation", "seed"], dropna=False):
        search, color = SEARCHES[curve["search"].iloc[0]], STYLES[curve["ablation"].iloc[0]].color
        margin = 1.96 * curve["stderr"]
        ax.errorbar(
            curve["edges"],
            curve["gap"],
            margin,
            c=color,
            marker=search.marker,
            ms=search.size,
            ls=search.line,
        )
    keys = [
        Line2D([], [], c=STYLES[a].color, lw=6, label=STYLES[a].label) for a in in_order(frontier["ablation"])
    ]
    keys += [
        Line2D([], [], c=GREY, marker=look.marker, ms=look.size, ls=look.line, label=look.label)
        for name, look in SEARCHES.items()
        if name in set(frontier["search"])
    ]
    if paper is not None:
        colors = [STYLES[ablation].color for ablation in paper["ablation"]]
        ax.scatter(paper["edges"], paper["gap"], 110, "none", edgecolors=colors, zorder=3)
        keys.append(Line2D([], [], c=GREY, marker="o", ms=10, mfc="none", ls="", label="The paper (≈)"))
    _scale(ax, "x", frontier["edges"])
    _scale(ax, "y", frontier["gap"])
    ax.set(xlabel="Edges in the circuit", ylabel="Loss gap (nats), with its 95% interval")
    figure.legend(handles=keys, loc="outside right upper", frameon=False, handlelength=2.6)
    return figure


def plot_searches(curves: pd.DataFrame) -> Figure:
    """Validation gap against masked prompts, with a line for each size, named at its end.

    `curves` has the columns ablation, max_edges, prompts and validation, from one search for each ablation.
    """
    figure, (ax,) = panels(4.0)
    for ablation in in_order(curves["ablation"]):
        style = STYLES[ablation]
        for i, (size, curve) in enumerate(curves[curves["ablation"] == ablation].groupby("max_edges")):
            x, y = curve["prompts"] / 1000, curve["validation"]
            ax.plot(x, y, c=style.color, marker=style.marker, ms=3, label=None if i else style.label)
            end = x.iloc[-1], y.iloc[-1]
            ax.annotate(f"{size:,}", end, (0, -11), textcoords="offset points", ha="right", size=8, color=INK)
    _scale(ax, "y", curves["validation"])
    ax.set(xlabel="Masked prompts so far (thousands)", ylabel="Validation gap (nats)", xlim=(0, None))
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def _scale(ax: Axes, which: str, values: pd.Series) -> None:
    """Logarithmic, with plain numbers, where the values are positive and spread out."""
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.grid()
    if 0 < 4 * values.min() <= values.max():
        ax.set(**{f"{which}scale": "log"})
        plain_ticks(axis, values.max() / values.min())
