"""Figures of circuits: a circuit itself, and the loss gap against size and against the work of the search."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch, Rectangle
from matplotlib.path import Path

from optablate_lite.stats import unconverged
from optablate_lite.viz.circuit_layout import (
    FEWEST_COLUMNS,
    NODE_HEIGHT,
    NODE_WIDTH,
    PORTS,
    Edge,
    parse_edge,
    place_nodes,
    role_by_head,
    role_colors,
)
from optablate_lite.viz.figure import legend_above, margins, mark_unconverged, panels, plain_ticks
from optablate_lite.viz.style import GREY, INK, PALE, SEARCH_COLORS, in_order, search_style, style_of

_ROW_INCHES = 0.42
_LEGEND_INCHES = 1.2
_CHARACTER_FIT = 16  # the points of type at which a10.h10 fills a node whose column is an inch wide
_EDGES_AT_FULL_STRENGTH = 50
_LEAST_TICK_SPACING = 0.12  # as a share of the ticks' range, so that labels such as 1,000 do not touch
_CENTRED: dict[str, Any] = {"ha": "center", "va": "center_baseline"}


def draw_circuit(
    edges: Iterable[str],
    roles: Mapping[str, Iterable[str]] | None = None,
    ax: Axes | None = None,
    hide_mlps: bool = False,
) -> Figure:
    """Draw a circuit from the input at the bottom to the logits at the top, in `ax` or in a new figure.

    `edges` are names such as `m0->a9.h6<q>`. An edge enters a head at the letter q, k or v, and has that
    letter's colour. `roles` maps the name of each role to its heads, which then share a colour.
    `hide_mlps` leaves out the MLPs and their edges.
    """
    if isinstance(edges, str):
        raise ValueError(f"Give a list of edges, such as ['input->m0', 'm0->logits'], and not {edges!r}.")
    circuit = list(dict.fromkeys(parse_edge(name) for name in edges))
    shown = [edge for edge in circuit if not (hide_mlps and _touches_mlp(edge))]
    role_of = role_by_head(roles or {})
    colors = role_colors(roles or {})
    places = place_nodes(shown)
    n_columns = max(column for column, _ in places.values()) + 1
    n_rows = places["logits"][1] + 1

    if ax is None:
        _, (ax,) = panels(_LEGEND_INCHES + _ROW_INCHES * n_rows)
    width = max(n_columns, FEWEST_COLUMNS)
    middle = (n_columns - 1) / 2
    ax.set(xlim=(middle - width / 2, middle + width / 2), ylim=(-0.5, n_rows - 0.5))
    ax.set_axis_off()

    font_size = min(10, _CHARACTER_FIT * _inches_wide(ax) / width)
    _draw_edges(ax, shown, places, font_size)
    for node, place in places.items():
        _draw_node(ax, node, place, colors[role_of[node]] if node in role_of else None, font_size)

    title = f"{len(circuit):,} edge{'' if len(circuit) == 1 else 's'}"
    if len(shown) < len(circuit):
        title += f", with the {len(circuit) - len(shown):,} that touch an MLP hidden"
    present_roles = {role_of[node] for node in places if node in role_of}
    _circuit_legend(ax, title, shown, {role: colors[role] for role in colors if role in present_roles})
    return cast(Figure, ax.get_figure(root=True))


def _touches_mlp(edge: Edge) -> bool:
    return edge.source.startswith("m") or edge.destination.startswith("m")


def _inches_wide(ax: Axes) -> float:
    return float(ax.bbox.width / ax.figure.dpi)


def _draw_edges(ax: Axes, edges: list[Edge], places: dict[str, tuple[int, int]], font_size: float) -> None:
    """Draw each edge from the top of its source to its port. The more there are, the fainter each one is."""
    crowding = max(1, len(edges) / _EDGES_AT_FULL_STRENGTH)
    for edge in edges:
        x0, y0 = np.add(places[edge.source], (0, NODE_HEIGHT / 2))
        x1, y1 = np.add(places[edge.destination], (PORTS[edge.port].offset, -NODE_HEIGHT / 2))
        corners = [(x0, y0), (x0, y0 + 0.3), (x1, y1 - 0.5), (x1, y1)]
        curve = Path(corners, [Path.MOVETO, Path.CURVE4, Path.CURVE4, Path.CURVE4])
        look = {"lw": 1.4 / crowding**0.3, "alpha": 0.9 / crowding**0.4}
        ax.add_artist(PathPatch(curve, fill=False, edgecolor=PORTS[edge.port].color, **look))
    for head, letter in dict.fromkeys((edge.destination, edge.port) for edge in edges if edge.port):
        port = PORTS[letter]
        x, y = np.add(places[head], (port.offset, -NODE_HEIGHT / 2 - 0.05))
        disc = {"boxstyle": "circle, pad=0.06", "facecolor": port.color, "linewidth": 0}
        ax.text(x, y, letter, c="white", size=0.72 * font_size, weight="bold", bbox=disc, **_CENTRED)


def _draw_node(ax: Axes, node: str, place: tuple[int, int], color: str | None, font_size: float) -> None:
    """Draw a node as a box with its name: in its role's `color`, or else white for a head and grey if not."""
    corner = (place[0] - NODE_WIDTH / 2, place[1] - NODE_HEIGHT / 2)
    look: dict[str, Any]
    if color is None:
        look = {"facecolor": "white" if node.startswith("a") else PALE, "edgecolor": GREY, "linewidth": 0.7}
    else:
        look = _role_look(color)
    ax.add_artist(Rectangle(corner, NODE_WIDTH, NODE_HEIGHT, zorder=2, **look))
    ax.text(place[0], place[1] + 0.02, node, c=INK, size=font_size, **_CENTRED)


def _role_look(color: str) -> dict[str, Any]:
    """Return the options of a box with a border of `color`, and a tint of it that dark text can stand on."""
    tint = 0.35 * np.array(to_rgb(color)) + 0.65
    return {"facecolor": tuple(tint), "edgecolor": color, "linewidth": 1.5}


def _circuit_legend(ax: Axes, title: str, edges: list[Edge], colors: dict[str, str]) -> None:
    """Name the kinds of edge and the roles below the drawing."""
    used_ports = {edge.port for edge in edges}
    handles: list[Artist] = []
    for letter, port in PORTS.items():
        if letter in used_ports:
            label = f"into a {port.label} ({letter})" if letter else "into an MLP or the logits"
            handles.append(Line2D([], [], c=port.color, lw=2, label=label))
    handles += [Patch(label=role, **_role_look(color)) for role, color in colors.items()]
    ax.set_title(title, loc="left", color=INK, size=10)
    if handles:
        columns = 3 if _inches_wide(ax) > 4.5 else 1
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        ax.legend(handles=handles, ncols=columns, frameon=False, fontsize=9, columnspacing=1.2, **below)


def plot_frontier(frontier: pd.DataFrame, paper: pd.DataFrame | None = None, unit: str = "nats") -> Figure:
    """Plot gap against size with 95% intervals, with a colour for each ablation and a marker for each search.

    `frontier` is the table of a `CircuitResult`. `paper` holds points to draw hollow, in the columns search,
    ablation, edges and gap. `unit` is that of the gaps.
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
        label = "Hollow: the\npaper's"
        handles.append(Line2D([], [], c=GREY, marker="o", ms=11, mfc="none", ls="", label=label))

    _scale(ax, "x", frontier["edges"])
    requested_sizes = frontier["max_edges"].dropna().unique()
    if 2 < len(requested_sizes) < 8:
        ax.set_xticks(_spaced_out(ax, requested_sizes))
        ax.set_xticks([], minor=True)
    _scale(ax, "y", frontier["gap"])
    ablations = in_order(frontier["ablation"])
    quantity = "Loss gap" if len(ablations) > 1 else f"{style_of(ablations[0]).label} gap"
    ax.set(xlabel="Edges in the circuit", ylabel=f"{quantity} ({unit}), with its 95% interval")
    figure.legend(handles=handles, loc="outside right upper", frameon=False, handlelength=2.6)
    return figure


def _spaced_out(ax: Axes, sizes: Iterable[float]) -> list[float]:
    """Return the sizes in order, without any that would lie too near the one before on the x axis."""
    ordered = sorted(sizes)
    places = ax.xaxis.get_transform().transform(np.array(ordered, dtype=float))
    least_spacing = _LEAST_TICK_SPACING * np.ptp(places)
    ticks = []
    last_place = -np.inf
    for size, place in zip(ordered, places, strict=True):
        if place - last_place >= least_spacing:
            ticks.append(size)
            last_place = place
    return ticks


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

    Where searches are compared with UGS under one ablation, UGS keeps that ablation's colour, and each other
    search has a colour of its own.
    """
    compares_with_ugs = table["ablation"].nunique() == 1 and "ugs" in set(table["search"])
    style = search_style(search)
    options = {"c": style_of(ablation).color, "marker": style.marker, "ms": style.size, "ls": style.line}
    if compares_with_ugs and search != "ugs":
        return options | {"c": SEARCH_COLORS.get(search, INK), "lw": 1.3}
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
