"""Figures of causal tracing."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from optablate_lite.viz.figure import band, panels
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
            band(ax, TRACERS[str(method)], curve["layer"], curve["aie"], curve["low"], curve["high"])
        ax.set_title(f"{SITES[site]}, {POSITIONS[position]}", size=10)
        ax.set(ylim=(0, None), visible=len(panel) > 0)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    figure.supxlabel(
        f"Layer at the centre of a window of {effects['window'].iloc[0]} (bands are 95% intervals)", size=10
    )
    figure.supylabel("Lost probability that returns (AIE)", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
