"""Figures of circuits: the loss gap against size, and against the work of the search."""

from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import legend_above, margins, mark_unconverged, panels, plain_ticks
from optablate_lite.viz.style import GREY, INK, in_order, search_style, style_of


def plot_frontier(frontier: pd.DataFrame, paper: pd.DataFrame | None = None) -> Figure:
    """Plot gap against size with 95% intervals, with a colour for each ablation and a marker for each search.

    `frontier` is the table of a `CircuitResult`. `paper` holds points to draw hollow, in the columns search,
    ablation, edges and gap.
    """
    figure, (ax,) = panels(4.2)
    curves = frontier.sort_values("edges").groupby(["search", "ablation", "seed"], dropna=False)
    for (search, ablation, _), curve in curves:
        line = _line_options(frontier, str(search), str(ablation))
        ax.errorbar(curve["edges"], curve["gap"], yerr=margins(curve), **line)
    boxed = frontier[unconverged(frontier)]
    mark_unconverged(ax, boxed["edges"], boxed["gap"])
    box_handles, _ = ax.get_legend_handles_labels()
    handles = [*_legend_handles(frontier, "gap"), *box_handles]

    if paper is not None:
        for point in paper.to_dict("records"):
            line = _line_options(frontier, point["search"], point["ablation"])
            line.update(ms=line["ms"] + 6, mfc="none", ls="", zorder=3)
            ax.plot(point["edges"], point["gap"], **line)
        label = "Hollow: the\npaper's (≈)"
        handles.append(Line2D([], [], c=GREY, marker="o", ms=11, mfc="none", ls="", label=label))

    _scale(ax, "x", frontier["edges"])
    requested_sizes = frontier["max_edges"].dropna().unique()
    if 2 < len(requested_sizes) < 8:
        ax.set_xticks(list(requested_sizes))
        ax.set_xticks([], minor=True)
    _scale(ax, "y", frontier["gap"])
    ablations = in_order(frontier["ablation"])
    quantity = "Loss gap" if len(ablations) > 1 else f"{style_of(ablations[0]).label} gap"
    ax.set(xlabel="Edges in the circuit", ylabel=f"{quantity} (nats), with its 95% interval")
    figure.legend(handles=handles, loc="outside right upper", frameon=False, handlelength=2.6)
    return figure


def plot_searches(curves: pd.DataFrame) -> Figure:
    """Plot the validation gap against the masked prompts that a search has used, with a line for each size.

    `curves` has the columns search, ablation, max_edges, prompts and validation, from one seed.
    """
    figure, (ax,) = panels(4.0)
    for (search, ablation, _), curve in curves.groupby(["search", "ablation", "max_edges"]):
        line = _line_options(curves, str(search), str(ablation))
        line["ms"] = 4
        ax.plot(curve["prompts"] / 1000, curve["validation"], **line)
    for size, curve in curves.groupby("max_edges"):
        bottom = (curve["prompts"].mean() / 1000, curve["validation"].min())
        label = f"{size:,} edges"
        ax.annotate(label, bottom, xytext=(0, -14), textcoords="offset points", ha="center", size=9)
    _scale(ax, "y", curves["validation"])
    ax.margins(y=0.1)
    ax.set(xlabel="Masked prompts so far (thousands)", ylabel="Validation gap (nats)", xlim=(0, None))
    legend_above(figure, handles=_legend_handles(curves, "validation"), columns=5, handlelength=2.6)
    return figure


def _line_options(table: pd.DataFrame, search: str, ablation: str) -> dict[str, Any]:
    """Return Matplotlib's options for one of the table's curves.

    Where searches are compared with UGS under one ablation, UGS alone keeps that ablation's colour.
    """
    compares_with_ugs = table["ablation"].nunique() == 1 and "ugs" in set(table["search"])
    style = search_style(search)
    options = {"c": style_of(ablation).color, "marker": style.marker, "ms": style.size, "ls": style.line}
    if compares_with_ugs and search != "ugs":
        return options | {"c": INK, "lw": 1}
    return options | {"lw": 1.8}


def _legend_handles(table: pd.DataFrame, column: str) -> list[Line2D]:
    """Return the ablations if there are several, and then the searches from the highest `column` down."""
    ablations = in_order(table["ablation"])
    handles = []
    if len(ablations) > 1:
        for style in map(style_of, ablations):
            handles.append(Line2D([], [], c=style.color, lw=6, label=style.label))
    heights = table.groupby("search")[column].median()
    for search in heights.sort_values(ascending=False).index:
        line = _line_options(table, search, ablations[0])
        if len(ablations) > 1:
            line["c"] = GREY
        handles.append(Line2D([], [], label=search_style(search).label, **line))
    return handles


def _scale(ax: Axes, which: Literal["x", "y"], values: pd.Series) -> None:
    """Give an axis a grid, and make it logarithmic if its `values` are positive and spread out."""
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.grid()
    if 0 < 4 * values.min() <= values.max():
        set_scale = ax.set_xscale if which == "x" else ax.set_yscale
        set_scale("log")
        plain_ticks(axis, values.max() / values.min())
