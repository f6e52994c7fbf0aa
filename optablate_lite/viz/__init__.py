"""Tables in; figures, browser explorers and live widgets out.

A `gaps` table has the columns component, method, gap, stderr and n, for any components and methods.
"""

from optablate_lite.viz.curves import accuracy_explorer, effects_explorer, faithfulness_explorer, kl_explorer
from optablate_lite.viz.effects import plot_effects
from optablate_lite.viz.elicitation import plot_accuracy, plot_boosts
from optablate_lite.viz.exercises import checking, expect
from optablate_lite.viz.explorers import attention_frame, circuit_explorer, head_explorer, toy_explorer
from optablate_lite.viz.figure import show
from optablate_lite.viz.frontier import plot_frontier, plot_searches
from optablate_lite.viz.gaps import plot_claim, plot_gaps, scatter_matrix
from optablate_lite.viz.lens_explorers import response_explorer, token_explorer
from optablate_lite.viz.lenses import plot_faithfulness, plot_lens_fits, plot_lenses
from optablate_lite.viz.style import STYLES
from optablate_lite.viz.summaries import plot_curves, plot_lines, plot_optimizers, plot_split, plot_table1
from optablate_lite.viz.widgets import figure_widget, knockout_widget, prediction_widget

__all__ = [
    "STYLES",
    "accuracy_explorer",
    "attention_frame",
    "checking",
    "circuit_explorer",
    "effects_explorer",
    "expect",
    "faithfulness_explorer",
    "figure_widget",
    "head_explorer",
    "kl_explorer",
    "knockout_widget",
    "plot_accuracy",
    "plot_boosts",
    "plot_claim",
    "plot_curves",
    "plot_effects",
    "plot_faithfulness",
    "plot_frontier",
    "plot_gaps",
    "plot_lens_fits",
    "plot_lenses",
    "plot_lines",
    "plot_optimizers",
    "plot_searches",
    "plot_split",
    "plot_table1",
    "prediction_widget",
    "response_explorer",
    "scatter_matrix",
    "show",
    "token_explorer",
    "toy_explorer",
]
