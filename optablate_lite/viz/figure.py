"""What all figures share: their frame, their intervals, and their display in a notebook without pyplot."""

from base64 import b64encode
from html import escape
from io import BytesIO
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from numpy.typing import ArrayLike

from optablate_lite.stats import margin
from optablate_lite.viz.style import GREY, INK, PALE

WIDTH = 6.6  # inches: as wide as the book's column, and still legible on a phone
MANY_SAMPLES = 10**6  # with so many, Student's t is the normal distribution


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=110)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save it with TrueType fonts, since journals refuse matplotlib's usual Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)


def panels(height: float, rows: int = 1, columns: int = 1, **grid: object) -> tuple[Figure, list[Axes]]:
    """Return a figure in the book's style that is `height` inches high, and its axes row by row."""
    figure = NotebookFigure(figsize=(WIDTH, height), layout="constrained")
    figure.subplots(rows, columns, gridspec_kw=grid)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[["left", "bottom"]].set_color(GREY)
        ax.tick_params(which="both", color=GREY, grid_color=PALE)
        ax.set_axisbelow(True)
    return figure, figure.axes


def legend_above(figure: Figure, *entries: Any, columns: int, **options: Any) -> None:
    """Put a legend above the panels. `entries` are its handles and labels: by default, all that are drawn."""
    figure.legend(*entries, loc="outside upper center", ncols=columns, frameon=False, **options)


def label_rows(ax: Axes, labels: list[str]) -> None:
    """Name the rows 0, 1, … of `ax`, from the top down."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(axis="x")


def plain_ticks(axis: Axis, span: float) -> None:
    """Write plain numbers that do not collide on a log axis, whose ends differ by the factor `span`."""
    multiples = (1, 2, 5) if span < 1000 else (1,)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_formatter(NullFormatter())


def mark_unconverged(ax: Axes, x: ArrayLike, y: ArrayLike) -> None:
    """Draw a box round each of these points, with an entry for the legend if there are any."""
    if np.size(x):
        ax.scatter(
            x, y, s=90, c="none", marker="s", edgecolors=INK, linewidths=0.8, zorder=4, label="Not converged"
        )


def margins(table: pd.DataFrame) -> pd.Series:
    """Return half the width of each row's 95% interval, or NaN for a row that has no standard error.

    If the table has no column `n`, the samples are taken to be many.
    """
    half_widths: pd.Series = margin(table["stderr"], table.get("n", MANY_SAMPLES))
    return half_widths


def plot_lines(lines: pd.DataFrame, ylabel: str) -> Figure:
    """Plot each of up to six columns against the named index, in greys, since colours stand for methods."""
    figure, (ax,) = panels(3.2)
    looks = product((INK, "#9CA3AF"), ("-", "--", ":"))
    for name, (color, dashes) in zip(lines.columns, looks, strict=False):
        ax.plot(lines[name], color=color, linestyle=dashes, lw=2, label=name)
    ax.set(xlabel=lines.index.name, ylabel=ylabel)
    ax.grid(axis="y")
    legend_above(figure, columns=3, handlelength=3)
    return figure


def png(figure: Figure, dpi: int) -> bytes:
    """Return `figure` as a PNG file with a white background."""
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, facecolor="white")
    return buffer.getvalue()


def captioned(figure: Figure, alt: str, caption: str) -> str:
    """Return the HTML of `figure` with alt text and a caption, both plain text, on white in any theme."""
    image = b64encode(png(figure, dpi=200)).decode()
    return (
        '<figure class="optablate" style="margin: 1em 0; max-width: 46em">'
        f'<img src="data:image/png;base64,{image}" alt="{escape(alt)}" '
        'style="width: 100%; border: 6px solid white; border-radius: 6px; box-sizing: border-box">'
        '<figcaption class="tex2jax_ignore mathjax_ignore" style="margin-top: 0.5em; font-size: 0.9em">'
        f"{escape(caption)}</figcaption></figure>"
    )


def show(figure: Figure, *, alt: str, caption: str) -> None:
    """Display `figure` in a notebook, with alt text and a caption. Both are plain text."""
    from IPython import display  # Only notebooks need IPython installed.

    display.publish_display_data({"text/html": captioned(figure, alt, caption), "text/plain": alt})
