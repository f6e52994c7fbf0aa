"""Figures of elicitation: accuracy by layer, and each data set's boost."""

import pandas as pd
from matplotlib.figure import Figure

from optablate_lite.viz.figure import band, label_rows, panels
from optablate_lite.viz.style import DEMOS, GREY, INK, LENSES


def plot_accuracy(accuracy: pd.DataFrame) -> Figure:
    """A row for each data set and a column for each kind of demonstration. The model's accuracy is a line."""
    sets = accuracy.groupby("dataset", sort=False)
    figure, axes = panels(1.2 + 2.2 * len(sets), len(sets), 2)
    for (name, rows), left, right in zip(sets, axes[::2], axes[1::2], strict=True):
        right.sharey(left)
        left.set_ylabel("Calibrated accuracy")
        left.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        for ax, (demos, title) in zip((left, right), DEMOS.items(), strict=True):
            for lens, curve in rows[rows["demos"] == demos].groupby("lens", sort=False):
                value, low, high = curve["accuracy"], curve["low"], curve["high"]
                if lens == "model":
                    ax.axhline(value.iloc[0], c=INK, ls="--", lw=1, label="The model's output")
                    ax.axhspan(low.iloc[0], high.iloc[0], color=INK, alpha=0.07, lw=0)
                else:
                    band(ax, LENSES[str(lens)], curve["layer"], value, low, high)
            ax.set_title(title if len(sets) == 1 else f"{name}: {title.lower()}", size=10)
    figure.supxlabel("Layer (bands are 95% intervals)", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_boosts(boosts: pd.DataFrame) -> Figure:
    """A row for each data set, with each lens's boost at a layer picked on other prompts and on the same."""
    names = list(boosts["dataset"].unique())
    figure, axes = panels(1.5 + 0.34 * len(names), 1, 2)
    axes[1].sharex(axes[0])
    for ax, (demos, title) in zip(axes, DEMOS.items(), strict=True):
        for lens, offset in (("oca", -0.18), ("tuned", 0.18)):
            own, look = boosts[(boosts["demos"] == demos) & (boosts["lens"] == lens)], LENSES[lens]
            fair, same = (own[own["picked_on"] == on] for on in ("others", "same"))
            rows = fair["dataset"].map(names.index) + offset
            ax.hlines(rows, 100 * fair["low"], 100 * fair["high"], color=look.color, lw=1)
            ax.plot(
                100 * fair["boost"], rows, c=look.color, marker=look.marker, ms=5, ls="", label=look.label
            )
            ax.scatter(100 * same["boost"], rows, 45, "none", edgecolors=look.color, lw=0.8)
        label_rows(ax, names)
        ax.axvline(0, c=INK, lw=0.8)
        ax.set_title(title, size=10)
    axes[1].tick_params(labelleft=False)
    axes[0].scatter([], [], 45, "none", edgecolors=GREY, label="Layer picked on the same prompts")
    figure.supxlabel("Boost in percentage points, with its 95% interval", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
