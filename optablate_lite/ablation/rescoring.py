"""`score_constants`: the loss gaps of a finished run's constants on other prompts."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from optablate_lite.ablation.budgets import BUDGETS, AblationBudget
from optablate_lite.ablation.losses import Loss, describe_loss, kl_divergence
from optablate_lite.ablation.manifest import (
    as_flags,
    describe_targets,
    scoring_choices,
    signatures,
    target_of,
    with_directions,
)
from optablate_lite.ablation.metrics import Metrics, select_metrics
from optablate_lite.ablation.positions import Positions
from optablate_lite.ablation.result import AblationResult
from optablate_lite.ablation.samples import TaskSamples, checked_prompts, task_flags
from optablate_lite.ablation.scoring import Ablation, answer_scorer, score, scoring_work
from optablate_lite.data.task import Task, describe_task, task_to_score
from optablate_lite.engine.directions import Features, as_dictionaries
from optablate_lite.engine.models import engine_for_members, plain_engine
from optablate_lite.engine.resources import Footprint, Operations
from optablate_lite.engine.targets import members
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
    score_at: str | None = None,
    metrics: Metrics | None = None,
    features: Features | Sequence[Features] | None = None,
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
        score_at: By default, that of the fit.
        features: The dictionaries of a folder's features, whose encoders are not saved with it.
        budget: Limits how many of a task's test prompts are scored.

    The other arguments are those of `ablate`.
    """
    source = fitted._run if isinstance(fitted, AblationResult) else read_run(Path(fitted))
    task = prompts if isinstance(prompts, Task) else task_to_score(model, prompts)
    dictionaries = as_dictionaries(features)
    if isinstance(fitted, AblationResult) and fitted._binding is not None:
        dictionaries += fitted._binding.dictionaries
    limits = resolve(budget, BUDGETS)
    job = _rescoring_job(model, task, source, dictionaries, score_at, metrics, loss or kl_divergence, limits)
    return bind(job.run(out, progress, scheduler), model, task, job.engine, dictionaries)


def _rescoring_job(
    model: Model,
    task: Task,
    source: Run,
    dictionaries: Sequence[Features],
    score_at: str | None,
    metrics: Metrics | None,
    loss: Loss,
    budget: AblationBudget,
) -> Job[AblationResult]:
    if source.manifest["job"] != "ablate" or not source.contents.arrays["constants"]:
        raise ValueError("That run holds no constants. Give a run of `ablate` with mean or optimal ablation.")
    constants = source.contents.arrays["constants"]
    options = source.manifest["options"]
    targets = [target_of(source, name, dictionaries) for name in options["components"]]
    methods = [method for method in options["methods"] if Ablation(targets[0], method).key in constants]
    ablations = [Ablation(target, method) for target in targets for method in methods]

    prompts = checked_prompts(model, task)
    samples = TaskSamples.choose(task, budget, task.seed)
    score_at = score_at or options.get("score_at", "last")
    positions = Positions.checked(score_at, targets, task.encoder, samples.test)
    parts = [member for target in targets for member in members(target)]
    uses_hooks = options.get("plain_hooks")
    engine = (
        plain_engine(model, targets, prompts) if uses_hooks else engine_for_members(model, parts, prompts)
    )
    require_same_model(source.manifest, engine)
    engine = within_memory(engine, Footprint.of(model, engine, prompts), budget)
    scorer = answer_scorer(engine, samples.test, loss, positions, select_metrics(metrics, samples.test))

    def work(runner: Runner) -> Contents:
        given = {each: torch.tensor(constants[each.key], device=engine.device) for each in ablations}
        return with_directions(score(runner, scorer, given), targets)

    digest = hashlib.sha256(b"".join(constants[key].tobytes() for key in sorted(constants)))
    choices = scoring_choices(scorer, metrics)
    of_the_fit = {name: value for name, value in options.items() if name not in ("score_at", "metrics")}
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
        flags=as_flags(choices) | {"seed": None},
        data=describe_task(task),
        options=of_the_fit
        | describe_targets(engine, targets, positions, samples.test)
        | choices
        | own_options,
        samples={"test": len(samples.test)},
        signatures=signatures(scorer, targets, samples, prompts),
    )
    operations = Operations.of(model, prompts, positions.mean_scored(samples.test))
    scoring = scoring_work(engine, operations, targets, len(methods), len(samples.test))
    return Job(AblationResult, settings, engine, work, {"score": scoring})
