"""What every job has: a checked engine, and the settings for its manifest."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Generic, TypeVar

from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.api.report import REPORT, write_report
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import describe
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import AblationBudget, Budget, CircuitBudget
from optablate_lite.runs.files import Manifest, Results, Run
from optablate_lite.runs.runner import Runner, run_job
from optablate_lite.runs.units import Elsewhere
from optablate_lite.tasks.samples import describe_task, mean_prompts, scored_prompts
from optablate_lite.tasks.task import Task

Runs = TypeVar("Runs", bound=AnyEngine)


class Job(ABC, Generic[Runs]):
    """Making one checks every argument; `work` is the long part."""

    inputs: str  # the flags that name its data

    def __init__(self, name: str, model: Model, engine: Runs, budget: Budget, seed: int) -> None:
        self.model, self.engine, self.seed = model, engine, operator.index(seed)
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

    def run(self, command: str, out: str | Path | None, progress: bool, scheduler: str | None = None) -> Run:
        settings = self.settings | {"command": f"optablate {command} --out DIR"}
        with self._elsewhere(scheduler) as elsewhere:
            run = run_job(settings, self.work, out, self.engine.device, progress, elsewhere)
        if out is not None and not Path(out, REPORT).exists():
            write_report(run, Path(out))
        return run

    @contextmanager
    def _elsewhere(self, scheduler: str | None) -> Iterator[Elsewhere | None]:
        if scheduler is None:
            yield None
            return
        try:
            from optablate_lite.runs.cluster import connected
        except ImportError as error:
            raise ValueError(
                "A scheduler needs Dask. Install the package with its `cluster` extra."
            ) from error
        if not isinstance(self.engine, Engine):
            raise ValueError(
                "Plain hooks need the model itself, which cannot be sent to a scheduler's workers."
            )
        with connected(scheduler, self.engine.weights, self.model, self.engine.device) as cluster:
            yield cluster.compute

    def command(self, start: str, flags: Mapping[str, object]) -> str:
        """The command line that does this job, as nearly as one can. A flag that is None is left out."""
        words = [start, self.inputs]
        model, budget = (self.settings[key]["name"] for key in ("model", "budget"))
        for flag, value in (
            {"model": model, **flags, "budget": budget, "seed": self.seed} | dict(flags)
        ).items():
            if value is not None:
                words.append(f"--{flag} {','.join(map(str, value)) if isinstance(value, list) else value}")
        return " ".join(words)


class SubtaskJob(Job[Runs]):
    """A job on the prompts of a `Task`."""

    def __init__(
        self,
        name: str,
        model: Model,
        engine: Runs,
        task: Task,
        budget: AblationBudget | CircuitBudget,
        seed: int,
    ) -> None:
        if not isinstance(task, Task):
            raise ValueError("The task must come from `ioi(model)` or `Task.from_prompts(model, prompts)`.")
        super().__init__(name, model, engine, budget, seed)
        task.encoder.require(model)
        self.task, self.pool = task, mean_prompts(task, budget.mean_prompts)
        self.validation = task.validation[: budget.validation_prompts]
        self.test = scored_prompts(task, budget.test_prompts)
        self.donor = RandomDonor([prompt.tokens for prompt in self.pool], self.seed)
        files = "--prompts FILE" + " --test-prompts FILE" * task.given_test
        self.inputs = files if task.name == "prompts" else f"--task {task.name}"
        samples = {"means": len(self.pool), "validation": len(self.validation), "test": len(self.test)}
        self.settings.update(data=describe_task(task), samples=samples)
