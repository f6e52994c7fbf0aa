"""`score_constants`: a run's constants on other prompts."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch

from optablate_lite.ablation.losses import Loss, describe_loss, kl_divergence
from optablate_lite.api.binding import bind, targets_of
from optablate_lite.api.job import checked_prompts
from optablate_lite.api.results import AblationResult
from optablate_lite.api.sweep import Scoring
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.models import checked_engine, plain_engine
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.runs import budgets
from optablate_lite.runs.budgets import AblationBudget
from optablate_lite.runs.files import Results, Run, read_run
from optablate_lite.runs.limits import Budget
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.tasks.task import Task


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
    task = prompts if isinstance(prompts, Task) else Task._to_score(model, prompts)
    job = Rescoring(model, task, source, loss or kl_divergence, budgets.resolve(budget, budgets.ABLATION))
    run = job.run(job.command("score --from DIR", {"seed": None}), out, progress, scheduler)
    return AblationResult(run, bind(run.manifest, model, task, job.engine))


class Rescoring(Scoring):
    def __init__(self, model: Model, task: Task, source: Run, loss: Loss, budget: AblationBudget) -> None:
        if source.manifest["job"] != "ablate" or not source.results.arrays["constants"]:
            raise ValueError(
                "That run holds no constants. Give a run of `ablate` with mean or optimal ablation."
            )
        prompts, self.targets = checked_prompts(model, task), targets_of(source.manifest)
        if source.manifest["options"].get("plain_hooks"):
            engine: AnyEngine = plain_engine(model, list(self.targets.values()), prompts)
        else:
            engine = checked_engine(model, prompts)
        super().__init__("ablate", model, engine, task, budget, task.seed)
        bind(source.manifest, model, None, engine)
        self.loss, self.constants, options = (
            loss,
            source.results.arrays["constants"],
            source.manifest["options"],
        )
        self.methods = [m for m in options["methods"] if f"{options['components'][0]}/{m}" in self.constants]
        digest = hashlib.sha256(b"".join(self.constants[key].tobytes() for key in sorted(self.constants)))
        self.inputs, self.settings["samples"] = self.inputs.partition(" --test")[0], {"test": len(self.test)}
        self.settings["options"] = options | {
            "methods": self.methods,
            "loss": describe_loss(loss, self.test[:2], engine.d_vocab, engine.device),
            "given": digest.hexdigest()[:16],
        }
        self.sign_loss()

    def forecast(self) -> dict[str, Work]:
        return {"score": self.scoring_work(list(self.targets.values()), len(self.methods))}

    def work(self, runner: Runner) -> Results:
        values = {
            (target, method): torch.tensor(self.constants[f"{name}/{method}"], device=self.engine.device)
            for name, target in self.targets.items()
            for method in self.methods
        }
        losses = self.score(runner, values)
        return Results({"gaps": self.gaps(losses, {})}, {"constants": self.constants, "losses": losses})
