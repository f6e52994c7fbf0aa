"""Figures of lenses, layer by layer."""

import pandas as pd
from matplotlib.figure import Figure

from optablate_lite.viz.figure import band, panels
from optablate_lite.viz.style import INK, LENSES

INTERVENTIONS = {
    "perturb_random": "Perturb along a random direction",
    "perturb_basis": "Perturb along a basis direction",
    "project_random": "Project out a random direction",
    "project_basis": "Project out a basis direction",
    "resample_basis": "Resample the top basis directions",
}
METRICS = {"magnitude_correlation": "Magnitude correlation", "direction_similarity": "Direction similarity"}
DEMOS = {"correct": "True labels", "permuted": "False labels"}


def plot_lenses(kl: pd.DataFrame) -> Figure:
    """`kl` has the columns lens, layer, kl and stderr."""
    figure, (ax,) = panels(3.8)
    for lens, curve in kl.groupby("lens", sort=False):
        margin = 1.96 * curve["stderr"]
        band(ax, LENSES[str(lens)], curve["layer"], curve["kl"], curve["kl"] - margin, curve["kl"] + margin)
    ax.set(xlabel="Layer", ylabel="KL(model ‖ lens) in nats,\nwith its 95% interval", yscale="log")
    ax.yaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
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


def plot_accuracy(accuracy: pd.DataFrame) -> Figure:
    """One data set, with a panel for each kind of demonstration and the model's own accuracy as a line."""
    figure, axes = panels(3.4, 1, 2)
    axes[1].sharey(axes[0])
    for ax, (demos, title) in zip(axes, DEMOS.items(), strict=True):
        for lens, curve in accuracy[accuracy["demos"] == demos].groupby("lens", sort=False):
            if lens == "model":
                ax.axhline(curve["accuracy"].iloc[0], c=INK, ls="--", lw=1, label="The model's output")
                ax.axhspan(curve["low"].iloc[0], curve["high"].iloc[0], color=INK, alpha=0.07, lw=0)
            else:
                band(ax, LENSES[str(lens)], curve["layer"], curve["accuracy"], curve["low"], curve["high"])
        ax.set(title=title, xlabel="Layer")
    axes[0].set_ylabel("Calibrated accuracy,\nwith its 95% interval")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
