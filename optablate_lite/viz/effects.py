"""Figures of causal tracing."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import band, mark_unconverged, panels
from optablate_lite.viz.style import TRACERS

SITES = {"attn": "Attention", "mlp": "MLP"}
POSITIONS = {"last": "last token", "last_subject": "last subject token", "all_subject": "all subject tokens"}


def plot_effects(effects: pd.DataFrame) -> Figure:
    """A panel for each site and position, from the effects of one window size, which may lack intervals."""
    pairs = sorted(
        effects.groupby(["position", "site"]), key=lambda pair: list(POSITIONS).index(str(pair[0][0]))
    )
    columns = min(len(pairs), 2)
    rows = -(-len(pairs) // columns)
    figure, axes = panels(1.3 + 1.8 * rows, rows, columns)
    top = effects.get("high", effects["aie"]).fillna(0).max()
    for ax, ((position, site), panel) in zip(axes, pairs, strict=False):
        for method, curve in panel.groupby("method"):
            low, high = (curve.get(end, curve["aie"]) for end in ("low", "high"))
            band(ax, TRACERS[str(method)], curve["layer"], curve["aie"], low, high)
        short = panel[unconverged(panel)]
        mark_unconverged(ax, short["layer"], short["aie"])
        ax.set_title(f"{SITES[str(site)]}, {POSITIONS[str(position)]}", size=10)
        ax.set(ylim=(0, 1.05 * top or 1))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    for ax in axes[len(pairs) :]:
        ax.set_axis_off()
    bands = " (bands are 95% intervals)" * ("low" in effects)
    figure.supxlabel(f"Layer at the centre of a window of {effects['window'].iloc[0]}{bands}", size=10)
    figure.supylabel("Lost probability that returns (AIE)", size=10)
    entries = max((ax.get_legend_handles_labels() for ax in axes), key=lambda found: len(found[0]))
    figure.legend(*entries, loc="outside upper center", ncols=3, frameon=False)
    return figure
