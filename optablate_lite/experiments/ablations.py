"""The experiments on single components of IOI: the paper's Table 1, and our optimiser beside its Adam."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from optablate_lite.ablation.budgets import BUDGETS
from optablate_lite.ablation.job import Fits, Sweep
from optablate_lite.ablation.result import AblationResult
from optablate_lite.ablation.scoring import Ablation, score
from optablate_lite.arguments import choose
from optablate_lite.data.ioi import ioi
from optablate_lite.engine.models import load_model
from optablate_lite.experiments.request import Request
from optablate_lite.optimize.loop import Check, Schedule
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.runner import Runner
from optablate_lite.stats import Floats, bootstrap, rank_correlation

# The optimisers are compared on two large effects, on which the fast start alone does badly, and on the heads
# of GPT-2 small that rank 32nd, 63rd, 94th and 125th by the expansion's estimate of their mean gap.
COMPARED = ("m0", "a9.h9", "a0.h10", "a6.h4", "a7.h8", "a1.h1")
# How that comparison changes a budget. Only six components share the fast start's cost, so it is smaller.
COMPARISON_CHANGES: dict[str, dict[str, Any]] = {
    "book": {
        "validation_prompts": 120,
        "start_samples": 1200,
        "fast": Schedule(120, check_every=40, averaged=True, min_gain=0.05),
    }
}


def table1(request: Request) -> Iterator[AblationResult]:
    """Ablate every head and MLP under all six methods."""
    budget = choose("budget", request.budget, BUDGETS)
    model = load_model(request.model or "gpt2", request.device)
    sweep = Sweep(model, ioi(model, request.seed), budget, seed=request.seed, metrics=())

    def work(runner: Runner) -> Contents:
        contents = sweep.work(runner)
        stored = contents.arrays["losses"]
        losses = [[stored[Ablation(each, method).key] for each in sweep.targets] for method in sweep.methods]
        return contents.with_tables(table1=summarize(np.array(losses), sweep.methods, sweep.seed))

    yield request.run(replace(sweep.job(), work=work))


def summarize(losses: Floats, methods: list[str], seed: int) -> pd.DataFrame:
    """Compute Table 1's two rows from `[method, component, prompt]`, with 95% intervals over prompts."""

    def statistics(gaps: Floats) -> Floats:
        correlations = rank_correlation(gaps, gaps[methods.index("cf")])
        median_ratios = np.median(gaps[methods.index("optimal")] / gaps, axis=1)
        return np.concatenate([correlations, median_ratios])

    index = pd.MultiIndex.from_product(
        [["rank_correlation", "median_ratio"], methods], names=["statistic", "method"]
    )
    value, low, high = bootstrap(statistics, losses, seed=seed)
    return pd.DataFrame({"value": value, "low": low, "high": high}, index=index).reset_index()


def optimizers(request: Request) -> Iterator[AblationResult]:
    """Fit six constants with our optimiser and with the paper's, from the same mean on the same engine."""
    budget = choose("budget", request.budget, BUDGETS)
    budget = replace(budget, **COMPARISON_CHANGES.get(budget.name, {}))
    model = load_model(request.model or "gpt2", request.device)
    task = ioi(model, request.seed)
    sweep = Sweep(
        model, task, budget, COMPARED, "mean,optimal", optimizer="fast", seed=request.seed, metrics=()
    )
    yield request.run(replace(sweep.job(), work=lambda runner: _compare(sweep, runner)))


def _compare(sweep: Sweep, runner: Runner) -> Contents:
    means = sweep.means(runner, "prompts")
    adam_fits = sweep.fit(runner, means, "adam")
    fast_fits = sweep.fit(runner, means, "fast")
    contents = sweep.score(runner, means, fast_fits)

    adam_constants = {Ablation(target, "adam"): fit.constant for target, fit in adam_fits.items()}
    of_adam = score(runner, sweep.scorer, adam_constants, sweep.notes(adam_fits, "adam", "adam"))
    arrays = {name: own | of_adam.arrays[name] for name, own in contents.arrays.items()}
    fast_rows = contents.tables["gaps"].query("method == 'optimal'").assign(method="fast")
    adam_rows = of_adam.tables["gaps"]
    race = _race(runner, fast_fits, adam_fits)
    seconds = race.groupby(["component", "optimizer"], as_index=False).seconds.max()
    table = pd.concat([fast_rows, adam_rows]).rename(columns={"method": "optimizer"}).merge(seconds)
    return replace(contents, arrays=arrays).with_tables(optimizers=table, race=race)


def _race(runner: Runner, fast_fits: Fits, adam_fits: Fits) -> pd.DataFrame:
    """Tabulate validation gaps against processor time.

    Adam pays for its steps alone. Our optimiser pays for its validation too, and a share of the fast start.
    """
    share_of_start = sum(cost.cpu_seconds for cost in runner.costs["start"].values()) / len(fast_fits)
    rows = []
    for target, fit in fast_fits.items():
        name = str(target)
        at_mean, at_fast_start = fit.starts
        stepping = fit.curve[-1].seconds if fit.curve else 0
        overhead = share_of_start + runner.costs["fit"][name].cpu_seconds - stepping
        rows += [(name, optimizer, 0, 0.0, at_mean) for optimizer in ("fast", "adam")]
        for check in [Check(0, at_fast_start), *fit.curve]:
            rows.append((name, "fast", check.step, overhead + check.seconds, check.loss))
        for check in adam_fits[target].curve:
            rows.append((name, "adam", check.step, check.seconds, check.loss))
    return pd.DataFrame(rows, columns=["component", "optimizer", "step", "seconds", "validation"])
