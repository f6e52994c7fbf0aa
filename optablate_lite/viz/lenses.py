"""Figures of lenses, layer by layer."""

import pandas as pd
from matplotlib.figure import Figure

from optablate_lite.stats import unconverged
from optablate_lite.viz.figure import band, margins, mark_unconverged, panels, plain_ticks
from optablate_lite.viz.style import GREY, LENSES

INTERVENTIONS = {
    "perturb_random": "Perturb along a random direction",
    "perturb_basis": "Perturb along a basis direction",
    "project_random": "Project out a random direction",
    "project_basis": "Project out a basis direction",
    "resample_basis": "Resample the top basis directions",
}
METRICS = {"magnitude_correlation": "Magnitude correlation", "direction_similarity": "Direction similarity"}


def plot_lenses(kl: pd.DataFrame, paper: pd.DataFrame | None = None) -> Figure:
    """Both tables have the columns lens, layer and kl; the first also stderr."""
    figure, (ax,) = panels(4.4)
    for lens, curve in kl.groupby("lens", sort=False):
        margin = margins(curve)
        band(ax, LENSES[str(lens)], curve["layer"], curve["kl"], curve["kl"] - margin, curve["kl"] + margin)
    short = kl[unconverged(kl)]
    mark_unconverged(ax, short["layer"], short["kl"])
    if paper is not None:
        colors = [LENSES[lens].color for lens in paper["lens"]]
        ax.scatter(paper["layer"], paper["kl"], 50, "none", edgecolors=colors, lw=0.8, zorder=3)
        ax.scatter([], [], 50, "none", edgecolors=GREY, label="The paper (≈)")
    ax.set(xlabel="Layer", ylabel="KL(model ‖ lens) in nats,\nwith its 95% interval", yscale="log")
    plain_ticks(ax.yaxis, kl["kl"].max() / max(kl["kl"].min(), 1e-9))
    figure.legend(loc="outside upper center", ncols=6, frameon=False, columnspacing=1, handletextpad=0.4)
    return figure


def plot_lens_fits(curves: pd.DataFrame) -> Figure:
    """A panel for each layer, from the columns lens, layer, seconds and validation."""
    layers = curves.groupby("layer")
    figure, axes = panels(2.9, 1, len(layers))
    for ax, (layer, panel) in zip(axes, layers, strict=True):
        for lens, curve in panel.groupby("lens"):
            look = LENSES[str(lens)]
            ax.plot(
                curve["seconds"],
                curve["validation"],
                c=look.color,
                marker=look.marker,
                ms=3,
                label=look.label,
            )
        ax.set_title(f"Layer {layer}", size=10)
        ax.set_ylim(0)
        ax.grid(axis="y")
    axes[0].set_ylabel("Validation KL (nats)")
    figure.supxlabel("Processor seconds of gradient steps", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_faithfulness(table: pd.DataFrame) -> Figure:
    """A row for each intervention and a column for each metric."""
    metrics = table["metric"].unique()
    figure, axes = panels(8.5, len(INTERVENTIONS), len(metrics))
    for ax, (kind, metric) in zip(
        axes, pd.MultiIndex.from_product([list(INTERVENTIONS), metrics]), strict=True
    ):
        for lens, curve in table[(table["intervention"] == kind) & (table["metric"] == metric)].groupby(
            "lens"
        ):
            band(ax, LENSES[str(lens)], curve["layer"], curve["value"], curve["low"], curve["high"])
        ax.set_title(INTERVENTIONS[kind], size=10)
        ax.set(ylim=(None, 1.02), ylabel=metric.replace("_", "\n").capitalize())
    figure.supxlabel("Layer (bands are 95% intervals)", size=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure
