"""`score_constants`: the loss gaps of a finished run's constants on other prompts."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch

from optablate_lite.ablation.budgets import BUDGETS, AblationBudget
from optablate_lite.ablation.hooks import targets_of
from optablate_lite.ablation.job import loss_signatures
from optablate_lite.ablation.losses import Loss, describe_loss, kl_divergence
from optablate_lite.ablation.result import AblationResult
from optablate_lite.ablation.samples import TaskSamples, checked_prompts, task_flags
from optablate_lite.ablation.scoring import Ablation, Scorer, gaps_table, score, scoring_work
from optablate_lite.data.task import Task, describe_task, task_to_score
from optablate_lite.engine.models import checked_engine, plain_engine
from optablate_lite.engine.resources import Footprint, Operations
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.runs.binding import bind, require_same_model
from optablate_lite.runs.budget import Budget, resolve
from optablate_lite.runs.folder import Contents, Run, read_run
from optablate_lite.runs.job import Job, job_settings, within_memory
from optablate_lite.runs.runner import Runner


@default_torch_state()
def score_constants(
    model: Model,
    prompts: Task | Iterable[str],
    fitted: AblationResult | str | Path,
    *,
    loss: Loss | None = None,
    budget: str | Budget = "auto",
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> AblationResult:
    """Measure the loss gaps of a run's constants on other prompts, without fitting anything.

    Args:
        prompts: A list of prompts, which are all scored, or a task, whose test prompts are.
        fitted: What `ablate` returned, or its folder. Of its methods, those with constants are scored.
        budget: Limits how many of a task's test prompts are scored.

    The other arguments are those of `ablate`.
    """
    source = fitted._run if isinstance(fitted, AblationResult) else read_run(Path(fitted))
    task = prompts if isinstance(prompts, Task) else task_to_score(model, prompts)
    job = _rescoring_job(model, task, source, loss or kl_divergence, resolve(budget, BUDGETS))
    return bind(job.run(out, progress, scheduler), model, task, job.engine)


def _rescoring_job(
    model: Model, task: Task, source: Run, loss: Loss, budget: AblationBudget
) -> Job[AblationResult]:
    if source.manifest["job"] != "ablate" or not source.contents.arrays["constants"]:
        raise ValueError("That run holds no constants. Give a run of `ablate` with mean or optimal ablation.")
    constants = source.contents.arrays["constants"]
    options = source.manifest["options"]
    targets = list(targets_of(source.manifest).values())
    methods = [method for method in options["methods"] if Ablation(targets[0], method).key in constants]
    ablations = [Ablation(target, method) for target in targets for method in methods]

    prompts = checked_prompts(model, task)
    samples = TaskSamples.choose(task, budget, task.seed)
    uses_hooks = options.get("plain_hooks")
    engine = plain_engine(model, targets, prompts) if uses_hooks else checked_engine(model, prompts)
    require_same_model(source.manifest, engine)
    engine = within_memory(engine, Footprint.of(model, engine, prompts), budget)

    def work(runner: Runner) -> Contents:
        given = {each: torch.tensor(constants[each.key], device=engine.device) for each in ablations}
        losses = score(runner, Scorer(engine, samples.test, loss), given)
        return Contents({"gaps": gaps_table(losses, {})}, {"constants": constants, "losses": losses})

    digest = hashlib.sha256(b"".join(constants[key].tobytes() for key in sorted(constants)))
    own_options = {
        "methods": methods,
        "loss": describe_loss(loss, samples.test, engine),
        "given": digest.hexdigest()[:16],
    }
    settings = job_settings(
        AblationResult,
        model,
        engine,
        prompts,
        budget,
        task.seed,
        command=f"score --from DIR {task_flags(task).removesuffix(' --test-prompts FILE')}",
        flags={"seed": None},
        data=describe_task(task),
        options=options | own_options,
        samples={"test": len(samples.test)},
        signatures=loss_signatures(loss, samples, engine, prompts),
    )
    scoring = scoring_work(engine, Operations.of(model, prompts), targets, len(methods), len(samples.test))
    return Job(AblationResult, settings, engine, work, {"score": scoring})
