"""Figures of the loss gaps of components, and of how the ablation methods compare."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import (
    WIDTH,
    label_rows,
    legend_above,
    margins,
    mark_unconverged,
    panels,
    plain_ticks,
)
from optablate_lite.viz.style import GREY, INK, PALE, STYLES, in_order, style_of

LONGEST_NAME = 36  # characters of a component's name on an axis
# Each statistic of Table 1 has an axis label, and a method with which it compares the others.
STATISTICS = {
    "rank_correlation": ("Rank correlation with CF", "cf"),
    "median_ratio": ("Optimal gap ÷ method's gap\n(median component)", "optimal"),
}
# A column, the value in it that is marked, the marker and its label.
CAVEATS = [
    ("winner", "mean", "o", "Optimal is only the mean"),
    ("too_large", True, "D", "Too large to estimate"),
]
# Each optimiser has a label and a colour.
OPTIMIZERS = {"adam": ("Plain Adam", INK), "fast": ("Fast start, then steps", STYLES["optimal"].color)}


def _by_method(gaps: pd.DataFrame, column: str = "gap") -> pd.DataFrame:
    """Return `column` with a row for each component and a column for each method."""
    return gaps.pivot(index="component", columns="method", values=column)[in_order(gaps["method"])]


def _above_zero(table: pd.DataFrame) -> pd.DataFrame:
    """Raise gaps that are zero, or lost in rounding, to the smallest of the others, to suit a log axis."""
    rounding = 1e-9 * table.abs().max().max()
    smallest = table[table > rounding].min().min()
    return table.clip(lower=smallest)


def plot_gaps(gaps: pd.DataFrame, top: int = 20, unit: str = "nats", ax: Axes | None = None) -> Figure:
    """Plot the `top` components' gaps under each method, with 95% intervals, in a new figure or on `ax`.

    `gaps` is the table of an `AblationResult` or a `ScreenResult`. Components are ranked by their optimal gap
    or, if the table has none, by their mean gap over the methods.
    """
    quantity = "Estimated loss gap" if "estimate" in gaps else "Loss gap"
    gaps = gaps.rename(columns={"estimate": "gap"})
    table = _by_method(gaps)
    importance = table.get("optimal", table.mean(axis=1)).abs()
    components = importance.nlargest(top).index
    table = table.loc[components]
    gaps = gaps[gaps["component"].isin(components)]
    errors = _by_method(gaps.assign(margin=margins(gaps)), "margin").loc[components]

    n_methods = len(table.columns)
    is_own_figure = ax is None
    if ax is None:
        _, (ax,) = panels(1.2 + len(table) * (0.16 + 0.04 * n_methods))
    offsets = {method: 0.8 * ((index + 0.5) / n_methods - 0.5) for index, method in enumerate(table.columns)}
    for method, offset in offsets.items():
        style = style_of(method)
        y = np.arange(len(table)) + offset
        ax.errorbar(
            table[method], y, xerr=errors[method], fmt=style.marker, ms=4, c=style.color, label=style.label
        )
    rows = {name: row for row, name in enumerate(components)}
    _mark_caveats(ax, gaps, gaps["component"].map(rows) + gaps["method"].map(offsets))
    for row in range(0, len(table), 2):
        ax.axhspan(row - 0.5, row + 0.5, color=PALE, alpha=0.4, linewidth=0, zorder=0)
    _scale_gaps(ax, table, errors)
    label_rows(ax, [_shortened(name) for name in components])
    ax.set_xlabel(f"{quantity} ({unit}), with its 95% interval")

    figure = ax.get_figure(root=True)
    assert figure is not None
    if is_own_figure:
        columns = 7 if len(ax.get_legend_handles_labels()[1]) <= 7 else 4
        legend_above(figure, columns=columns, columnspacing=0.6, handletextpad=0.2)
    else:
        ax.legend(fontsize="small")
    return figure


def _mark_caveats(ax: Axes, gaps: pd.DataFrame, y: pd.Series) -> None:
    """Mark the fits that did not converge or are only the mean, and the estimates that are too large."""
    short = unconverged(gaps)
    mark_unconverged(ax, gaps["gap"][short], y[short])
    for column, value, marker, label in CAVEATS:
        marked = gaps[column].isin([value]) if column in gaps else np.zeros(len(gaps), dtype=bool)
        if marked.any():
            outline: dict[str, Any] = {"c": "none", "edgecolors": INK, "linewidths": 0.8}
            ax.scatter(gaps["gap"][marked], y[marked], s=120, marker=marker, zorder=4, label=label, **outline)


def _scale_gaps(ax: Axes, table: pd.DataFrame, errors: pd.DataFrame) -> None:
    """Make the x axis logarithmic, with a linear stretch around zero unless every gap is positive."""
    sizes = table[table != 0].abs().stack().dropna().to_numpy()
    if table.min().min() > 0:
        ax.set_xscale("log")
        largest = (table + errors.fillna(0)).max().max()
        low, high = ax.set_xlim(sizes.min() / 2, largest * 2)
        plain_ticks(ax.xaxis, high / low)
    elif sizes.size:
        smallest = max(sizes.min(), sizes.max() / 1e3)
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)))
        ax.autoscale(axis="x")
        ax.axvline(0, color=GREY, linewidth=0.8)


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"


def plot_claim(gaps: pd.DataFrame) -> Figure:
    """Plot every component's gap under each method, and the median share that the best constant avoids.

    `gaps` is the table of an `AblationResult` that includes the method `optimal`.
    """
    table = _by_method(gaps)
    if "optimal" not in table:
        raise ValueError("The claim compares methods with 'optimal', which this table lacks.")
    styles = [style_of(method) for method in table.columns]
    rivals = [method for method in table.columns if method != "optimal" and style_of(method).total]
    heights = [len(styles), 0.7 * max(len(rivals), 1)]
    figure, (strips, bars) = panels(1.9 + 0.45 * sum(heights), rows=2, height_ratios=heights, hspace=0.1)

    shown = _above_zero(table)
    jitter = np.random.default_rng(0).uniform(-0.27, 0.27, len(table))
    for row, method in enumerate(table.columns):
        strips.scatter(shown[method], row + jitter, s=11, color=styles[row].color, alpha=0.7, linewidths=0)
    rows = np.arange(len(styles))
    strips.vlines(shown.median(), rows - 0.38, rows + 0.38, color=INK, linewidth=2)
    label_rows(strips, [f"{style.replacement}\n({style.label})" for style in styles])
    strips.set_xscale("log")
    strips.set_xlabel("Harm to the predictions (loss gap, nats)\nA dot is a component, a line the median")
    strips.xaxis.set_minor_locator(NullLocator())
    strips.set_title(f"Replace each of {len(table)} components with…", loc="left", weight="bold")

    for row, method in enumerate(rivals):
        avoided = 1 - (table["optimal"] / table[method]).median()
        bars.barh(row, 1, height=0.72, color=PALE)
        bars.barh(row, avoided, height=0.72, color=style_of(method).color)
        bars.text(1.02, row, f"{avoided:.0%}", va="center", weight="bold", size=12)
    label_rows(bars, [style_of(method).label for method in rivals] or [""])
    bars.set(xlim=(0, 1), xlabel="Share of the method's loss gap (median component)")
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.set_title("Harm that the best constant avoids", loc="left", weight="bold")
    return figure


def scatter_matrix(gaps: pd.DataFrame) -> Figure:
    """Plot each method against each other: gaps below the diagonal, and ranks with their correlation above.

    `gaps` is the table of an `AblationResult`.
    """
    table = _by_method(gaps)
    n_methods = len(table.columns)
    shown = _above_zero(table)
    limits = (shown.min().min() / 3, shown.max().max() * 3)
    ranks = table.rank()
    correlations = table.corr("spearman")

    figure, axes = panels(WIDTH + 0.4, n_methods, n_methods)
    for index, ax in enumerate(axes):
        row, column = divmod(index, n_methods)
        x = table.columns[column]
        y = table.columns[row]
        if row == column:
            ax.set_axis_off()
            ax.text(0.5, 0.5, style_of(x).label, ha="center", va="center", weight="bold", color=INK)
            ax.axhline(0.36, xmin=0.15, xmax=0.85, color=style_of(x).color, linewidth=4)
            ax.set_ylim(0, 1)
        elif row > column:
            _scatter_components(ax, shown[x], shown[y])
            ax.plot(limits, limits, color=INK, linewidth=0.6, label="Equal gaps")
            ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_locator(LogLocator(numticks=3))
                axis.set_minor_locator(NullLocator())
            ax.tick_params(labelsize=8, labelleft=column == 0, labelbottom=row == n_methods - 1)
        else:
            _scatter_components(ax, ranks[x], ranks[y])
            ax.set(xticks=[], yticks=[], ylim=(0, 1.3 * len(table)), facecolor="#F5F6F8")
            ax.spines[:].set_visible(False)
            ax.text(0.05, 0.85, f"ρ = {correlations[x][y]:.3f}", transform=ax.transAxes, size=9)
    if n_methods > 1:
        below_diagonal = axes[n_methods]
        legend_above(figure, *below_diagonal.get_legend_handles_labels(), columns=3, markerscale=2)
    figure.supxlabel(
        "Lower left panels: loss gaps (nats). Upper right: ranks, and their correlation ρ.", size=10
    )
    return figure


def _scatter_components(ax: Axes, x: pd.Series, y: pd.Series) -> None:
    """Draw a dot for each head and a square for each MLP. `x` and `y` are indexed by component."""
    is_mlp = x.index.str.startswith("m")
    ax.scatter(x[~is_mlp], y[~is_mlp], s=4, color=GREY, alpha=0.7, lw=0, label="Attention head")
    ax.scatter(x[is_mlp], y[is_mlp], s=10, fc="none", ec=INK, marker="s", lw=0.8, label="MLP")


def plot_split(gaps: Mapping[str, float]) -> Figure:
    """Plot one component's gap under each total ablation, as the optimal gap plus what the method adds.

    `gaps` maps each method to its gap, and includes `optimal`.
    """
    methods = in_order(gaps)
    deletion = gaps["optimal"]
    figure, (ax,) = panels(1.1 + 0.42 * len(methods))
    rows = range(len(methods))
    ax.barh(rows, deletion, height=0.65, color=STYLES["optimal"].color, label="Deletion (at most)")
    ax.barh(0, 0, fc="white", ec=GREY, hatch="////", label="Spoofing (at least)")  # for the legend alone
    for row, method in enumerate(methods):
        gap = gaps[method]
        color = style_of(method).color
        ax.barh(row, gap - deletion, height=0.65, left=deletion, fc="white", ec=color, hatch="////")
        ax.annotate(f"{gap:#.2g}", (gap, row), xytext=(4, 0), textcoords="offset points", va="center")
    label_rows(ax, [style_of(method).label for method in methods])
    ax.set(xlabel="Loss gap (nats)", xlim=(0, 1.1 * max(gaps.values())))
    legend_above(figure, columns=2)
    return figure


def plot_curves(gaps: pd.DataFrame, xlabel: str, margins: pd.DataFrame | None = None) -> Figure:
    """Plot each column of `gaps`, which is a method, against the index, with bars of ± `margins`."""
    figure, (ax,) = panels(3.2)
    for method in in_order(gaps.columns):
        style = style_of(method)
        ax.plot(gaps[method], color=style.color, marker=style.marker, markersize=5, label=style.label)
        if margins is not None:
            ax.errorbar(gaps.index, gaps[method], yerr=margins[method], fmt="none", color=style.color)
    ax.set(xlabel=xlabel, ylabel="Loss gap (nats)")
    ax.grid(axis="y")
    ax.legend(frameon=False)
    return figure


def plot_table1(
    ours: pd.DataFrame, paper: pd.DataFrame, names: tuple[str, str] = ("Ours", "The paper")
) -> Figure:
    """Plot one Table 1 beside another, under these `names`.

    Both tables have the columns statistic, method and value. `ours` also has low and high.
    """
    figure, axes = panels(3.3, columns=2, wspace=0.06)
    for ax, (statistic, (label, reference)) in zip(axes, STATISTICS.items(), strict=True):
        our_rows = ours[ours["statistic"] == statistic].set_index("method")
        paper_rows = paper[paper["statistic"] == statistic].set_index("method")
        methods = [method for method in in_order(our_rows.index) if method != reference]
        for row, method in enumerate(methods):
            color = style_of(method).color
            ax.hlines(row - 0.13, our_rows["low"][method], our_rows["high"][method], color=color, lw=2)
            ax.plot(our_rows["value"][method], row - 0.13, "o", color=color)
        ax.plot(paper_rows["value"].reindex(methods), np.arange(len(methods)) + 0.17, "x", color=INK)
        label_rows(ax, [style_of(method).label for method in methods])
        ax.set_xlabel(label)
    axes[1].set_xlim(left=0)
    axes[1].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    handles = [Line2D([], [], color=GREY, marker="o", lw=2), Line2D([], [], color=INK, marker="x", ls="")]
    legend_above(figure, handles, [f"{names[0]}, with its 95% interval", names[1]], columns=2)
    return figure


def plot_optimizers(curves: pd.DataFrame) -> Figure:
    """Plot validation loss against time in a panel for each component, relative to the loss of its mean.

    `curves` has the columns component, optimizer ("adam" or "fast"), seconds and validation. The rows at
    0 seconds hold the loss of the mean.
    """
    components = curves["component"].unique()
    columns = min(len(components), 3)
    rows = math.ceil(len(components) / columns)
    figure, axes = panels(0.8 + 1.9 * rows, rows, columns)
    times = curves["seconds"][curves["seconds"] > 0]
    for ax, component in zip(axes, components, strict=False):
        checks = curves[curves["component"] == component].sort_values("seconds")
        loss_of_mean = checks["validation"].iloc[0]
        ax.axhline(1, color=STYLES["mean"].color, linestyle=":", label="The mean")
        for optimizer, (label, color) in OPTIMIZERS.items():
            curve = checks[(checks["optimizer"] == optimizer) & (checks["seconds"] > 0)]
            ax.plot(
                curve["seconds"], curve["validation"] / loss_of_mean, marker=".", color=color, label=label
            )
        ax.set_xscale("log")
        ax.set(xlim=(times.min() / 3, 1.5 * times.max()), ylim=(0, None), title=component)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid()
    for ax in axes[len(components) :]:
        ax.set_axis_off()
    figure.supxlabel("Processor seconds (log scale)", size=10)
    figure.supylabel("Validation loss ÷ the mean's", size=10)
    legend_above(figure, *axes[0].get_legend_handles_labels(), columns=3)
    return figure
