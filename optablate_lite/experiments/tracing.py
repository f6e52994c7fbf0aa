"""The paper's causal tracing, and the three ways in which it finds optimal ablation sharper than noise."""

import itertools

import numpy as np
import pandas as pd

from optablate_lite.api.trace_job import METHODS, Panel, TraceJob
from optablate_lite.api.trace_report import Cell, by_subject
from optablate_lite.engine.weights import Model
from optablate_lite.formats.facts import SAMPLING, SOURCES
from optablate_lite.runs.budgets import TracingBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.stats import Floats, bootstrap
from optablate_lite.tasks.facts import FactRow
from optablate_lite.tracing.restore import POSITIONS, SITES

HEADLINE = ("attn", "last", 5)
GRID = list(itertools.product(SITES, POSITIONS, (1, 5, 9)))
# The panels of each model. Any other model gets the whole grid.
PANELS: dict[str, list[Panel]] = {
    "gpt2": GRID,
    "gpt2-medium": [("attn", "last", 1), *(panel for panel in GRID if panel[2] == 5)],
    "gpt2-large": [HEADLINE],
}
# On the book's own facts, so that a chapter can check the run without the public corpora.
SAMPLE_PANELS: list[Panel] = [HEADLINE, ("mlp", "last_subject", 5)]
_MIDDLE = (15 / 48, 23 / 48)  # of the depth: the layers of GPT-2 XL in which the paper reads its floor


class Tracing(TraceJob):
    def work(self, runner: Runner) -> Results:
        results = super().work(runner)
        names = ["nothing", *(Cell(*HEADLINE, layer) for layer in range(self.engine.n_layers))]
        facts, losses = results.tables["facts"], results.arrays["losses"]
        lost = [[by_subject(facts, losses[f"{method}/{name}"]) for name in names] for method in METHODS]
        results.tables["sharpness"] = sharpness(np.array(lost), self.seed)
        return results


def sharpness(lost: Floats, seed: int) -> pd.DataFrame:
    """From `[method, nothing and then each layer, subject]`, with 95% intervals over test subjects.

    The `peak` is the highest effect, and the `floor` the mean effect in the middle layers. `concentration` is
    the mean square over the squared mean: 1 for a flat curve, and the number of layers if one has it all.
    """
    low, high = (round(share * (lost.shape[1] - 1)) for share in _MIDDLE)

    def measures(means: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            corrupted = np.where(means[:, :1] > 0, means[:, :1], np.nan)  # else there is nothing to restore
            aie = (1 - means[:, 1:] / corrupted).clip(min=0)
            found = [aie.max(1), aie[:, low : high + 1].mean(1), (aie**2).mean(1) / aie.mean(1) ** 2]
        return np.array([(gnt, oat, oat - gnt) for gnt, oat in found]).flatten()

    index = pd.MultiIndex.from_product(
        [["peak", "floor", "concentration"], [*METHODS, "oat - gnt"]], names=["measure", "method"]
    )
    value, lows, highs = bootstrap(measures, lost, seed=seed)
    return pd.DataFrame({"value": value, "low": lows, "high": highs}, index=index).reset_index()


def samples_job(model: Model, rows: list[FactRow], budget: TracingBudget, seed: int) -> Tracing:
    job = Tracing(model, rows, SAMPLE_PANELS, METHODS, budget, seed)
    job.settings["data"]["source"] = "data/samples/facts.csv"
    return job


def tracing_job(model: Model, name: str, rows: list[FactRow], budget: TracingBudget, seed: int) -> Tracing:
    job = Tracing(model, rows, PANELS.get(name, GRID), METHODS, budget, seed)
    job.settings["data"].update(source=list(SOURCES.values()), sampling=SAMPLING)
    return job
