"""`ablate`: the loss gap of each component under each method."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from optablate_lite.ablation.losses import Loss, kl_divergence
from optablate_lite.api.binding import bind
from optablate_lite.api.results import AblationResult
from optablate_lite.api.sweep import Sweep
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.runs import budgets
from optablate_lite.runs.limits import Budget
from optablate_lite.tasks.task import Task


@default_torch_state()
def ablate(
    model: Model,
    task: Task,
    components: Iterable[str] | None = None,
    methods: Iterable[str] | None = None,
    *,
    constants: str = "per_position",
    loss: Loss | None = None,
    optimizer: str | None = None,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> AblationResult:
    """Ablate each component in turn under each method, and measure the loss gap on the test prompts.

    Args:
        model: A TransformerLens model in fp32. It is left as it was.
        task: From `ioi`, `greater_than` or `Task.from_prompts`.
        components: Heads such as "a9.h9", MLPs such as "m0", hook points such as "blocks.3.hook_resid_pre",
            and sets of these such as "a9.h6+a9.h9". By default, every head and MLP.
        methods: Any of zero, mean, resample, cf_mean, optimal and cf. By default, all that the task allows.
        constants: "per_position", or "shared" for one vector at every position. It applies to means too.
        loss: `loss(full, ablated)` maps two `[prompt, vocab]` log-probabilities to one number a prompt. If it
            has an argument `prompts`, it gets those too. By default, KL(full ‖ ablated).
        optimizer: "fast", or "adam" for the paper's. By default, the budget's.
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the donors and a fit's random draws. The task has a seed of its own, for its prompts.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    chosen = budgets.resolve(budget, budgets.ABLATION)
    sweep = Sweep(model, task, chosen, components, methods, constants, loss or kl_divergence, optimizer, seed)
    flags = {
        "components": None if components is None else sweep.components,
        "methods": sweep.methods,
        "constants": constants,
        "optimizer": sweep.optimizer,
    }
    return run_sweep(sweep, sweep.command("ablate", flags), out, progress, scheduler)


def run_sweep(
    sweep: Sweep, command: str, out: str | Path | None, progress: bool, scheduler: str | None
) -> AblationResult:
    run = sweep.run(command, out, progress, scheduler)
    result = AblationResult(run, bind(run.manifest, sweep.model, sweep.task, sweep.engine))
    unfitted = set(result.table.query("winner == 'mean'").component)
    prompts = len(sweep.task.train)
    starved = [
        str(component)
        for component in sweep.components
        if str(component) in unfitted and prompts < (sweep.slots - 1) * sweep.engine.width(component)
    ]
    if starved:
        warnings.warn(
            f"For {len(starved)} component(s) (first: {starved[0]}), nothing clearly beat the mean on the "
            f"{len(sweep.validation)} validation prompt(s), so 'optimal' is the mean. {prompts} training "
            "prompt(s) are fewer than the numbers in a constant: give more prompts.",
            stacklevel=4,
        )
    return result
