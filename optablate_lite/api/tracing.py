"""`trace`: where a model recalls a fact."""

import itertools
import warnings
from collections.abc import Iterable
from pathlib import Path

from optablate_lite.api.choices import select, whole_numbers
from optablate_lite.api.trace_job import METHODS, TraceJob
from optablate_lite.api.trace_results import TraceResult
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.formats.facts import Facts, read_facts
from optablate_lite.runs import budgets
from optablate_lite.runs.limits import Budget
from optablate_lite.tracing.restore import POSITIONS, SITES


@default_torch_state()
def trace(
    model: Model,
    facts: Facts,
    sites: str | Iterable[str] | None = None,
    positions: str | Iterable[str] | None = None,
    windows: int | str | Iterable[int] = 5,
    *,
    methods: str | Iterable[str] | None = None,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> TraceResult:
    """Corrupt each fact's subject, restore a window around each layer, and measure what returns.

    Args:
        model: A TransformerLens model in fp32. It is left as it was.
        facts: The path of a file, or a list of (prompt, subject, answer). Only those that the model completes
            correctly are used.
        sites: Whose outputs to restore: attn, mlp or, by default, each.
        positions: Where: last, last_subject, all_subject or, by default, each.
        windows: How many layers to restore at once: an odd number, or several.
        methods: gnt for Gaussian noise, oat for optimal ablation or, by default, both.
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the split, the noise and the batches.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    sizes = whole_numbers("Windows", "1,5", windows)
    if not sizes or not all(size % 2 for size in sizes):
        raise ValueError("A window is centred on its layer, so its size must be odd, such as 1, 5 or 9.")
    flags = {"sites": select("site", sites, SITES), "positions": select("position", positions, POSITIONS)}
    panels = list(itertools.product(flags["sites"], flags["positions"], sizes))
    chosen, limits = select("method", methods, METHODS), budgets.resolve(budget, budgets.TRACING)
    job = TraceJob(model, read_facts(facts), panels, chosen, limits, seed)
    command = job.command("trace", {**flags, "windows": sizes, "methods": chosen})
    result = TraceResult(job.run(command, out, progress, scheduler))
    for method in result.table[result.table.aie.isna()].method.unique():
        warnings.warn(
            f"Under {method}, corrupting the subject cost the test facts no probability, so there is "
            "nothing to restore and the effects are empty.",
            stacklevel=3,
        )
    return result
