"""Our optimiser beside the paper's Adam, from the same mean and on the same engine."""

from dataclasses import replace
from typing import Any

import pandas as pd

from optablate_lite.api.sweep import Fits, Sweep
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.loop import Schedule
from optablate_lite.runs.budgets import AblationBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.tasks.ioi import ioi

# Two large effects on which the fast start alone does badly, and the heads of GPT-2 small that rank 32nd,
# 63rd, 94th and 125th by the expansion's estimate of their mean gap, on training prompts.
COMPONENTS = ("m0", "a9.h9", "a0.h10", "a6.h4", "a7.h8", "a1.h1")
# To a budget. The start is smaller than a whole sweep's, since only six components share its cost.
CHANGES: dict[str, dict[str, Any]] = {
    "book": {
        "validation_prompts": 120,
        "start_samples": 1200,
        "fast": Schedule(120, check_every=40, averaged=True, min_gain=0.05),
    }
}


class Optimizers(Sweep):
    def __init__(self, model: Model, budget: AblationBudget, seed: int) -> None:
        budget = replace(budget, **CHANGES.get(budget.name, {}))
        super().__init__(
            model, ioi(model, seed), budget, COMPONENTS, optimizer="fast", methods="mean,optimal", seed=seed
        )

    def work(self, runner: Runner) -> Results:
        means = self.means(runner, self.donor.pool, "prompts")
        adam, fast = self.fit(runner, means, "adam"), self.fit(runner, means, "fast")
        results = self.report(runner, means, fast)
        tables, arrays = results.tables, results.arrays
        losses = self.score(runner, {(c, "adam"): fit["constant"] for c, fit in adam.items()})
        arrays["losses"] |= losses
        arrays["constants"] |= {f"{c}/adam": fit["constant"].cpu().numpy() for c, fit in adam.items()}
        race = _race(runner, fast, adam)
        rows = pd.concat(
            [
                tables["gaps"].query("method == 'optimal'").assign(method="fast"),
                self.gaps(losses, self.notes(adam, "adam", "adam")),
            ]
        )
        seconds = race.groupby(["component", "optimizer"], as_index=False).seconds.max()
        tables.update(optimizers=rows.rename(columns={"method": "optimizer"}).merge(seconds), race=race)
        return results


def _race(runner: Runner, fast: Fits, adam: Fits) -> pd.DataFrame:
    """Validation gaps against processor time. Adam pays for its steps alone, and ours for everything."""
    rows, shared = [], sum(cost.cpu_seconds for cost in runner.costs["start"].values()) / len(fast)
    for component, fit in fast.items():
        name, (mean, start), curve = str(component), fit["starts"].tolist(), fit["curve"].tolist()
        overhead = shared + runner.costs["fit"][name].cpu_seconds
        overhead -= curve[-1][2] if curve else 0
        rows += [(name, optimizer, 0, 0.0, mean) for optimizer in ("fast", "adam")]
        rows += [
            (name, "fast", int(step), overhead + spent, gap) for step, gap, spent in [(0, start, 0), *curve]
        ]
        rows += [
            (name, "adam", int(step), spent, gap) for step, gap, spent in adam[component]["curve"].tolist()
        ]
    return pd.DataFrame(rows, columns=["component", "optimizer", "step", "seconds", "validation"])
