"""Figures of the gap of every component."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import WIDTH, label_rows, margins, mark_unconverged, panels, plain_ticks
from optablate_lite.viz.style import GREY, INK, PALE, STYLES, in_order


def by_method(gaps: pd.DataFrame, column: str = "gap") -> pd.DataFrame:
    """A row for each component and a column for each method."""
    return gaps.pivot(index="component", columns="method", values=column)[in_order(gaps["method"])]


def above_zero(table: pd.DataFrame) -> pd.DataFrame:
    """`table` for a log axis: gaps of zero, or lost in rounding, are raised to the smallest of the others."""
    return table.clip(lower=table[table > 1e-9 * table.abs().max().max()].min().min())


def plot_gaps(gaps: pd.DataFrame, top: int = 20, unit: str = "nats") -> Figure:
    """The `top` components by optimal gap (without one, by mean gap over methods), with 95% intervals."""
    table = by_method(gaps)
    table = table.loc[table.get("optimal", table.mean(axis=1)).abs().nlargest(top).index]
    errors = by_method(gaps.assign(margin=margins), "margin").loc[table.index]
    short = by_method(gaps.assign(short=unconverged(gaps)), "short").loc[table.index].eq(True)
    figure, (ax,) = panels(1.2 + len(table) * (0.16 + 0.04 * table.shape[1]))
    for i, method in enumerate(table.columns):
        style = STYLES[method]
        rows = np.arange(len(table)) + 0.8 * ((i + 0.5) / table.shape[1] - 0.5)
        ax.errorbar(
            table[method],
            rows,
            xerr=errors[method],
            fmt=style.marker,
            ms=4,
            c=style.color,
            label=style.label,
        )
        mark_unconverged(ax, table[method][short[method]], rows[short[method]])
    for row in range(0, len(table), 2):
        ax.axhspan(row - 0.5, row + 0.5, color=PALE, alpha=0.4, linewidth=0, zorder=0)
    sizes = table[table != 0].abs().stack().dropna().to_numpy()
    if table.min().min() > 0:
        ax.set_xscale("log")
        low, high = ax.set_xlim(sizes.min() / 2, (table + errors.fillna(0)).max().max() * 2)
        plain_ticks(ax.xaxis, high / low)
    elif sizes.size:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(max(sizes.min(), sizes.max() / 1e3))))
        ax.autoscale(axis="x")
        ax.axvline(0, color=GREY, linewidth=0.8)
    label_rows(ax, [name if len(name) <= 36 else f"{name[:35]}…" for name in table.index])
    ax.set_xlabel(f"Loss gap ({unit}), with its 95% interval")
    figure.legend(loc="outside upper center", ncols=7, frameon=False, columnspacing=0.6, handletextpad=0.2)
    return figure


def plot_claim(gaps: pd.DataFrame) -> Figure:
    """Every component's gap under each method, and the median share of it that the best constant avoids."""
    table = by_method(gaps)
    if "optimal" not in table:
        raise ValueError("The claim compares methods with 'optimal', which this table lacks.")
    rivals = [method for method in table.columns if method != "optimal" and STYLES[method].total]
    heights = [table.shape[1], 0.7 * max(len(rivals), 1)]
    figure, (strips, bars) = panels(1.9 + 0.45 * sum(heights), 2, height_ratios=heights, hspace=0.1)

    shown = above_zero(table)
    jitter = np.random.default_rng(0).uniform(-0.27, 0.27, len(table))
    for row, method in enumerate(table.columns):
        strips.scatter(shown[method], row + jitter, s=11, color=STYLES[method].color, alpha=0.7, linewidths=0)
    rows = np.arange(table.shape[1])
    strips.vlines(shown.median(), rows - 0.38, rows + 0.38, color=INK, linewidth=2)
    label_rows(strips, [f"{STYLES[m].replacement}\n({STYLES[m].label})" for m in table.columns])
    strips.set(
        xscale="log",
        xlabel="Harm to the predictions (loss gap, nats)\nA dot is a component, a line the median",
    )
    strips.xaxis.set_minor_locator(NullLocator())
    strips.set_title(f"Replace each of {len(table)} components with…", loc="left", weight="bold")

    for row, method in enumerate(rivals):
        avoided = 1 - (table["optimal"] / table[method]).median()
        bars.barh(row, 1, 0.72, color=PALE)
        bars.barh(row, avoided, 0.72, color=STYLES[method].color)
        bars.text(1.02, row, f"{avoided:.0%}", va="center", weight="bold", size=12)
    label_rows(bars, [STYLES[method].label for method in rivals] or [""])
    bars.set(xlim=(0, 1), xlabel="Share of the method's loss gap (median component)")
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.set_title("Harm that the best constant avoids", loc="left", weight="bold")
    return figure


def scatter_matrix(gaps: pd.DataFrame) -> Figure:
    """Each method against each other: log gaps below the diagonal, ranks and their correlation above it."""
    table = by_method(gaps)
    size, mlp = table.shape[1], table.index.str.startswith("m")
    logs, ranks, correlation = above_zero(table), table.rank(), table.corr("spearman")
    limits = logs.min().min() / 3, logs.max().max() * 3
    figure, axes = panels(WIDTH + 0.4, size, size)
    for cell, ax in enumerate(axes):
        row, column = divmod(cell, size)
        y, x = table.columns[row], table.columns[column]
        if row == column:
            ax.set_axis_off()
            ax.text(0.5, 0.5, STYLES[x].label, ha="center", va="center", weight="bold", color=INK)
            ax.axhline(0.36, 0.15, 0.85, color=STYLES[x].color, linewidth=4)
            ax.set_ylim(0, 1)
            continue
        values = logs if row > column else ranks
        ax.scatter(values[x][~mlp], values[y][~mlp], s=4, color=GREY, alpha=0.7, lw=0, label="Attention head")
        ax.scatter(values[x][mlp], values[y][mlp], s=10, fc="none", ec=INK, marker="s", lw=0.8, label="MLP")
        if row > column:
            ax.plot(limits, limits, color=INK, linewidth=0.6, label="Equal gaps")
            ax.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
            for axis in (ax.xaxis, ax.yaxis):
                axis.set_major_locator(LogLocator(numticks=3))
                axis.set_minor_locator(NullLocator())
            ax.tick_params(labelsize=8, labelleft=column == 0, labelbottom=row == size - 1)
        else:
            ax.set(xticks=[], yticks=[], ylim=(0, 1.3 * len(table)), facecolor="#F5F6F8")
            ax.spines[:].set_visible(False)
            ax.text(0.05, 0.85, f"ρ = {correlation[x][y]:.3f}", transform=ax.transAxes, size=9)
    if size > 1:
        entries = axes[size].get_legend_handles_labels()
        figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False, markerscale=2)
    figure.supxlabel(
        "Lower left panels: loss gaps (nats). Upper right: ranks, and their correlation ρ.", size=10
    )
    return figure
