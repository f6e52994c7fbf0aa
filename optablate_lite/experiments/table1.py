"""Table 1: every head and MLP on IOI, under all six ablations."""

import numpy as np
import pandas as pd

from optablate_lite.api.sweep import Sweep
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import AblationBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.stats import Floats, bootstrap, rank_correlation
from optablate_lite.tasks.ioi import ioi


class Table1(Sweep):
    def __init__(self, model: Model, budget: AblationBudget, seed: int) -> None:
        super().__init__(model, ioi(model, seed), budget, seed=seed)

    def work(self, runner: Runner) -> Results:
        results = super().work(runner)
        losses = [[results.arrays["losses"][f"{c}/{m}"] for c in self.components] for m in self.methods]
        results.tables["table1"] = summarize(np.array(losses), self.methods, self.seed)
        return results


def summarize(losses: Floats, methods: list[str], seed: int) -> pd.DataFrame:
    """Both rows of the table from `[method, component, prompt]`, with 95% intervals over test prompts."""

    def rows(gaps: Floats) -> Floats:
        correlations = rank_correlation(gaps, gaps[methods.index("cf")])
        return np.concatenate([correlations, np.median(gaps[methods.index("optimal")] / gaps, axis=1)])

    index = pd.MultiIndex.from_product(
        [["rank_correlation", "median_ratio"], methods], names=["statistic", "method"]
    )
    value, low, high = bootstrap(rows, losses, seed=seed)
    return pd.DataFrame({"value": value, "low": low, "high": high}, index=index).reset_index()
