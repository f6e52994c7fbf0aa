"""The paper's causal tracing, and the three ways in which it finds optimal ablation sharper than noise."""

import gc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from optablate_lite.arguments import choose
from optablate_lite.data.facts import SAMPLING, SOURCES, FactRow, public_facts, read_facts
from optablate_lite.engine.models import load_raw
from optablate_lite.experiments.request import SAMPLES, Request
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.job import Job
from optablate_lite.runs.runner import Runner
from optablate_lite.stats import Floats, bootstrap
from optablate_lite.tracing.budgets import BUDGETS, TracingBudget
from optablate_lite.tracing.effects import sum_by_subject
from optablate_lite.tracing.job import METHODS, Panel, Tracing
from optablate_lite.tracing.restore import POSITIONS, SITES
from optablate_lite.tracing.result import TraceResult, window_name

HEADLINE: Panel = ("attn", "last", 5)  # the panel whose sharpness is measured
GRID: list[Panel] = list(itertools.product(SITES, POSITIONS, (1, 5, 9)))
# The panels of each model. Any other model gets the whole grid.
PANELS: dict[str, list[Panel]] = {
    "gpt2": GRID,
    "gpt2-medium": [("attn", "last", 1), *itertools.product(SITES, POSITIONS, [5])],
    "gpt2-large": [HEADLINE],
}
SAMPLE_PANELS: list[Panel] = [HEADLINE, ("mlp", "last_subject", 5)]
_MIDDLE = (15 / 48, 23 / 48)  # of the depth: the layers of GPT-2 XL in which the paper reads its floor


def public_facts_traced(request: Request) -> Iterator[TraceResult]:
    """Trace the paper's two collections of facts, in a folder for each model."""
    budget = choose("budget", request.budget, BUDGETS)
    facts = public_facts(request.data_dir)
    data = {"source": list(SOURCES.values()), "sampling": SAMPLING}
    for model in request.models(list(PANELS)):
        name = Path(model).resolve().name
        yield request.run(_job(request, model, facts, PANELS.get(name, GRID), budget), name, data)
        gc.collect()  # frees this model's engine before the next model is loaded


def samples_traced(request: Request) -> Iterator[TraceResult]:
    """Trace the book's own facts, so that a chapter can check the run without the public collections."""
    budget = choose("budget", request.budget, BUDGETS)
    facts = read_facts((request.data_dir or SAMPLES) / "facts.csv")
    job = _job(request, request.model or "gpt2", facts, SAMPLE_PANELS, budget)
    yield request.run(job, data={"source": "data/samples/facts.csv"})


def _job(
    request: Request, model: str, facts: Sequence[FactRow], panels: Sequence[Panel], budget: TracingBudget
) -> Job[TraceResult]:
    """Make the job that traces the panels under both methods, and adds the table `sharpness`."""
    tracing = Tracing(load_raw(model, request.device), facts, panels, METHODS, budget, request.seed)
    names = ["nothing", *(window_name((*HEADLINE, layer)) for layer in range(tracing.engine.n_layers))]

    def work(runner: Runner) -> Contents:
        contents = tracing.work(runner)
        subjects = contents.tables["facts"].query("split == 'test'").subject
        losses = contents.arrays["losses"]
        lost = [
            [sum_by_subject(losses[f"{method}/{name}"], subjects) for name in names] for method in METHODS
        ]
        return contents.with_tables(sharpness=sharpness(np.array(lost), tracing.seed))

    return replace(tracing.job(), work=work)


def sharpness(lost: Floats, seed: int) -> pd.DataFrame:
    """Measure how sharp each method's curve of effects is, with 95% intervals over the test subjects.

    The `peak` is the highest effect, and the `floor` the mean effect in the middle layers. `concentration` is
    the mean square over the squared mean: 1 for a flat curve, and the number of layers if one has it all.

    Args:
        lost: `[method, window, subject]`. The first window restores nothing, and then each layer has one.
    """
    n_layers = lost.shape[1] - 1
    first, last = (round(share * n_layers) for share in _MIDDLE)

    def measures(means: Floats) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            corrupted = np.where(means[:, :1] > 0, means[:, :1], np.nan)  # else there is nothing to restore
            aie = (1 - means[:, 1:] / corrupted).clip(min=0)
            peak = aie.max(1)
            floor = aie[:, first : last + 1].mean(1)
            concentration = (aie**2).mean(1) / aie.mean(1) ** 2
        return np.array([(gnt, oat, oat - gnt) for gnt, oat in (peak, floor, concentration)]).flatten()

    index = pd.MultiIndex.from_product(
        [["peak", "floor", "concentration"], [*METHODS, "oat - gnt"]], names=["measure", "method"]
    )
    value, low, high = bootstrap(measures, lost, seed=seed)
    return pd.DataFrame({"value": value, "low": low, "high": high}, index=index).reset_index()
