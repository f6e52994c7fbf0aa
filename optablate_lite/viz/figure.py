"""Figures that need no pyplot, and their display in a notebook."""

from base64 import b64encode
from html import escape
from io import BytesIO

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from optablate_lite.stats import margin
from optablate_lite.viz.style import GREY, INK, PALE, Style

WIDTH = 6.6  # inches: as wide as the book's column, and still legible on a phone


def png(figure: Figure, dpi: int) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, facecolor="white")
    return buffer.getvalue()


class Plot(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=110)


def panels(height: float, rows: int = 1, columns: int = 1, **grid: object) -> tuple[Figure, list[Axes]]:
    """A figure in the book's style, and its axes row by row."""
    figure = Plot(figsize=(WIDTH, height), layout="constrained")
    figure.subplots(rows, columns, gridspec_kw=grid)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(which="both", color=GREY, grid_color=PALE)
        ax.set_axisbelow(True)
    return figure, figure.axes


def label_rows(ax: Axes, labels: list[str]) -> None:
    """Name the rows 0, 1, … of `ax`, from the top down."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(axis="x")


def plain_ticks(axis: Axis, span: float) -> None:
    """Plain numbers that do not collide, on a log axis whose ends differ by the factor `span`."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def band(
    ax: Axes, style: Style, layers: ArrayLike, values: ArrayLike, low: ArrayLike, high: ArrayLike
) -> None:
    """A curve over layers, with its interval."""
    ax.plot(layers, values, c=style.color, marker=style.marker, ms=3, label=style.label)
    ax.fill_between(layers, low, high, color=style.color, alpha=0.2, lw=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(True, axis="y")


def mark_unconverged(ax: Axes, x: ArrayLike, y: ArrayLike) -> None:
    """Draw a box round each of these points, with an entry for the legend if there are any."""
    if np.size(x):
        ax.scatter(
            x, y, s=90, c="none", marker="s", edgecolors=INK, linewidths=0.8, zorder=4, label="Not converged"
        )


def captioned(figure: Figure, alt: str, caption: str) -> str:
    """HTML of `figure` with alt text and a caption, both plain text, on white in any theme."""
    return (
        '<figure class="optablate" style="margin: 1em 0; max-width: 46em">'
        f'<img src="data:image/png;base64,{b64encode(png(figure, dpi=200)).decode()}" alt="{escape(alt)}" '
        'style="width: 100%; border: 6px solid white; border-radius: 6px; box-sizing: border-box">'
        '<figcaption class="tex2jax_ignore mathjax_ignore" style="margin-top: 0.5em; font-size: 0.9em">'
        f"{escape(caption)}</figcaption></figure>"
    )


def show(figure: Figure, *, alt: str, caption: str) -> None:
    from IPython import display

    display.publish_display_data({"text/html": captioned(figure, alt, caption), "text/plain": alt})


def margins(table: pd.DataFrame) -> pd.Series:
    """Half the width of each row's 95% interval. With no column `n`, the samples are taken to be many."""
    found: pd.Series = margin(table["stderr"], table.get("n", 10**6)).fillna(0)
    return found
