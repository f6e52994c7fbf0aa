"""Figures of causal tracing."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from optablate_lite.viz.figure import panels
from optablate_lite.viz.style import TRACERS

SITES = {"attn": "Attention", "mlp": "MLP"}
POSITIONS = {"last": "last token", "last_subject": "last subject token", "all_subject": "all subject tokens"}


def plot_effects(effects: pd.DataFrame) -> Figure:
    """A row for each position and a column for each site, from the effects of one window size."""
    positions, sites = effects["position"].unique(), effects["site"].unique()
    figure, axes = panels(1.3 + 1.8 * len(positions), len(positions), len(sites))
    for ax, (position, site) in zip(axes, pd.MultiIndex.from_product([positions, sites]), strict=True):
        panel = effects[(effects["position"] == position) & (effects["site"] == site)]
        for method, curve in panel.groupby("method"):
            style = TRACERS[str(method)]
            ax.plot(curve["layer"], curve["aie"], c=style.color, marker=style.marker, ms=3, label=style.label)
            ax.fill_between(curve["layer"], curve["low"], curve["high"], color=style.color, alpha=0.2, lw=0)
        ax.set_title(f"{SITES[site]}, {POSITIONS[position]}", size=10)
        ax.set(ylim=(0, None), visible=len(panel) > 0)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.grid(axis="y")
    figure.supxlabel(f"Layer at the centre of a window of {effects['window'].iloc[0]}", size=10)
    figure.supylabel("Lost probability that returns (AIE),\nwith its 95% interval", size=10, ha="center")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
