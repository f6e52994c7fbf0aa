"""Figures that compare whole methods, or optimisers."""

from collections.abc import Mapping
from itertools import product

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from optablate_lite.viz.figure import label_rows, panels
from optablate_lite.viz.style import GREY, INK, STYLES, in_order

# A statistic's axis label, and the method that it compares the others with.
STATISTICS = {
    "rank_correlation": ("Rank correlation with CF", "cf"),
    "median_ratio": ("Optimal gap ÷ method's gap\n(median component)", "optimal"),
}
OPTIMIZERS = {"adam": ("Plain Adam", INK), "fast": ("Fast start, then steps", STYLES["optimal"].color)}


def plot_split(gaps: Mapping[str, float]) -> Figure:
    """The gap of each total ablation, as the optimal gap plus what the method adds to it."""
    methods, floor = in_order(gaps), gaps["optimal"]
    figure, (ax,) = panels(1.1 + 0.42 * len(methods))
    ax.barh(range(len(methods)), floor, 0.65, color=STYLES["optimal"].color, label="Deletion (at most)")
    ax.barh(0, 0, fc="white", ec=GREY, hatch="////", label="Spoofing (at least)")
    for row, method in enumerate(methods):
        ax.barh(
            row, gaps[method] - floor, 0.65, left=floor, fc="white", ec=STYLES[method].color, hatch="////"
        )
        ax.annotate(
            f"{gaps[method]:#.2g}", (gaps[method], row), (4, 0), textcoords="offset points", va="center"
        )
    label_rows(ax, [STYLES[method].label for method in methods])
    ax.set(xlabel="Loss gap (nats)", xlim=(0, 1.1 * max(gaps.values())))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_curves(gaps: pd.DataFrame, xlabel: str, margins: pd.DataFrame | None = None) -> Figure:
    """A line for each column of `gaps`, which is a method, against its index, with bars of ± `margins`."""
    figure, (ax,) = panels(3.2)
    for method in in_order(gaps.columns):
        style = STYLES[method]
        ax.plot(gaps[method], color=style.color, marker=style.marker, markersize=5, label=style.label)
        if margins is not None:
            ax.errorbar(gaps.index, gaps[method], margins[method], fmt="none", color=style.color)
    ax.set(xlabel=xlabel, ylabel="Loss gap (nats)")
    ax.grid(axis="y")
    ax.legend(frameon=False)
    return figure


def plot_table1(
    ours: pd.DataFrame, paper: pd.DataFrame, names: tuple[str, str] = ("Ours", "The paper")
) -> Figure:
    """One Table 1 beside another. Both have statistic, method and value; `ours` also low and high."""
    figure, axes = panels(3.3, 1, 2, wspace=0.06)
    for ax, (statistic, (label, reference)) in zip(axes, STATISTICS.items(), strict=True):
        mine, theirs = (table[table["statistic"] == statistic].set_index("method") for table in (ours, paper))
        methods = [method for method in in_order(mine.index) if method != reference]
        for row, method in enumerate(methods):
            ax.hlines(row - 0.13, mine["low"][method], mine["high"][method], color=STYLES[method].color, lw=2)
            ax.plot(mine["value"][method], row - 0.13, "o", color=STYLES[method].color)
        ax.plot(theirs["value"].reindex(methods), [row + 0.17 for row in range(len(methods))], "x", color=INK)
        label_rows(ax, [STYLES[method].label for method in methods])
        ax.set_xlabel(label)
    axes[1].set_xlim(left=0)
    axes[1].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    keys = [Line2D([], [], color=GREY, marker="o", lw=2), Line2D([], [], color=INK, marker="x", ls="")]
    labels = [f"{names[0]}, with its 95% interval", names[1]]
    figure.legend(keys, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_optimizers(curves: pd.DataFrame) -> Figure:
    """Validation loss against time, a panel for each component, relative to the mean's (at 0 seconds).

    `curves` has the columns component, optimizer ("adam" or "fast"), seconds and validation.
    """
    components = curves["component"].unique()
    columns = min(len(components), 3)
    rows = -(-len(components) // columns)
    figure, axes = panels(0.8 + 1.9 * rows, rows, columns)
    times = curves["seconds"][curves["seconds"] > 0]
    for ax, component in zip(axes, components, strict=False):
        own = curves[curves["component"] == component].sort_values("seconds")
        ax.axhline(1, color=STYLES["mean"].color, linestyle=":", label="The mean")
        for optimizer, (label, color) in OPTIMIZERS.items():
            curve = own[(own["optimizer"] == optimizer) & (own["seconds"] > 0)]
            relative = curve["validation"] / own["validation"].iloc[0]
            ax.plot(curve["seconds"], relative, marker=".", color=color, label=label)
        ax.set_xscale("log")
        ax.set(xlim=(times.min() / 3, 1.5 * times.max()), ylim=(0, None), title=component)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid()
    for ax in axes[len(components) :]:
        ax.set_axis_off()
    figure.supxlabel("Processor seconds (log scale)", size=10)
    figure.supylabel("Validation loss ÷ the mean's", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_lines(lines: pd.DataFrame, ylabel: str) -> Figure:
    """A line for each column against the named index, in greys, since colours stand for methods."""
    figure, (ax,) = panels(3.2)
    for name, (color, dashes) in zip(
        lines.columns, product((INK, "#9CA3AF"), ("-", "--", ":")), strict=False
    ):
        ax.plot(lines[name], color=color, linestyle=dashes, lw=2, label=name)
    ax.set(xlabel=lines.index.name, ylabel=ylabel)
    ax.grid(axis="y")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, handlelength=3)
    return figure
