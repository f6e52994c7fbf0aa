"""What every job has: a checked engine, and the settings for its manifest."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.engine.models import checked_engine, describe
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import AblationBudget, Budget, CircuitBudget
from optablate_lite.runs.files import Manifest, Results, Run
from optablate_lite.runs.runner import Runner, run_job
from optablate_lite.tasks.samples import describe_task, mean_prompts, scored_prompts
from optablate_lite.tasks.task import Task


class Job(ABC):
    """Making one checks every argument; `work` is the long part."""

    inputs: str  # the flags that name its data

    def __init__(self, name: str, model: Model, budget: Budget, seed: int) -> None:
        self.model, self.seed = model, operator.index(seed)
        self.engine = checked_engine(model)
        self.settings: Manifest = {
            "job": name,
            "model": describe(self.engine),
            "data": {},
            "seed": self.seed,
            "budget": asdict(budget),
            "options": {},
            "samples": {},
        }

    @abstractmethod
    def work(self, runner: Runner) -> Results: ...

    def run(self, command: str, out: str | Path | None, progress: bool) -> Run:
        settings = self.settings | {"command": f"optablate {command} --out DIR"}
        return run_job(settings, self.work, out, self.engine.device, progress)

    def command(self, start: str, flags: Mapping[str, object]) -> str:
        """The command line that does this job, as nearly as one can. A flag that is None is left out."""
        words = [start, self.inputs]
        model, budget = (self.settings[key]["name"] for key in ("model", "budget"))
        for flag, value in {"model": model, **flags, "budget": budget, "seed": self.seed}.items():
            if value is not None:
                words.append(f"--{flag} {','.join(map(str, value)) if isinstance(value, list) else value}")
        return " ".join(words)


class SubtaskJob(Job):
    """A job on the prompts of a `Task`."""

    def __init__(
        self, name: str, model: Model, task: Task, budget: AblationBudget | CircuitBudget, seed: int
    ) -> None:
        if not isinstance(task, Task):
            raise ValueError("The task must come from `ioi(model)` or `Task.from_prompts(model, prompts)`.")
        super().__init__(name, model, budget, seed)
        task.encoder.require(model)
        self.task, self.pool = task, mean_prompts(task, budget.mean_prompts)
        self.validation = task.validation[: budget.validation_prompts]
        self.test = scored_prompts(task, budget.test_prompts)
        self.donor = RandomDonor([prompt.tokens for prompt in self.pool], self.seed)
        files = "--prompts FILE" + " --test-prompts FILE" * task.given_test
        self.inputs = files if task.name == "prompts" else f"--task {task.name}"
        samples = {"means": len(self.pool), "validation": len(self.validation), "test": len(self.test)}
        self.settings.update(data=describe_task(task), samples=samples)
