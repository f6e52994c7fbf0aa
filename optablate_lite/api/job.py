"""What every job has: a checked engine, and the settings for its manifest."""

import math
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.api.report import REPORT, write_report
from optablate_lite.engine.batch import Tokens, spread_by_length
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.cores import sharing_cores
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.memory import Footprint, memory_scale
from optablate_lite.engine.models import CHECKED_PROMPTS, describe, predictions, require_usable
from optablate_lite.engine.speed import Operations, operations_per_second
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import AblationBudget, CircuitBudget, JobBudget, describe_budget
from optablate_lite.runs.files import Manifest, Results, Run
from optablate_lite.runs.runner import Runner, run_job
from optablate_lite.runs.timetable import Timetable, Work
from optablate_lite.runs.units import Elsewhere
from optablate_lite.tasks.encoder import Encoder
from optablate_lite.tasks.samples import describe_task, first_prompts, mean_prompts, without_strays
from optablate_lite.tasks.task import Prompt, Task

Runs = TypeVar("Runs", bound=AnyEngine)
_KEPT_WIDTHS = 20  # what a backward pass keeps of one token in one layer, in units of the stream's width
_ENGINE_COPIES = 3.0  # of the weights: the model's, compatibility mode's and the engine's


class Job(ABC, Generic[Runs]):
    """Making one checks every argument; `work` is the long part."""

    inputs: str  # the flags that name its data

    def __init__(
        self, name: str, model: Model, engine: Runs, budget: JobBudget, seed: int, prompts: Sequence[Tokens]
    ) -> None:
        """The `engine` has been checked against the model on the job's `prompts`."""
        self.model, self.engine, self.seed = model, engine, operator.index(seed)
        self.asked = budget.asked
        self.operations = Operations.of(model)
        self.mean_length = sum(map(len, prompts)) / max(1, len(prompts))
        self.longest = max(map(len, prompts), default=1)
        self.weight_bytes = _weight_bytes(model, engine)
        self.sample_predictions = predictions(engine, spread_by_length(prompts, CHECKED_PROMPTS))
        self.settings: Manifest = {
            "job": name,
            "model": describe(self.engine) | {"bos": Encoder(model).bos},
            "data": {},
            "seed": self.seed,
            "budget": describe_budget(budget),
            "options": {},
            "samples": {},
            "signatures": {"model": _signature(self.sample_predictions)},
        }

    @abstractmethod
    def work(self, runner: Runner) -> Results: ...

    @abstractmethod
    def forecast(self) -> dict[str, Work]:
        """Roughly what each of the long stages will take."""

    def footprint(self) -> Footprint:
        """The memory that the job cannot do without: by default, for a forward and a backward pass."""
        per_token = 4 * _KEPT_WIDTHS * self.operations.d_model * self.operations.n_layers
        return Footprint(self.weight_bytes, per_token, self.longest)

    def run(self, command: str, out: str | Path | None, progress: bool, scheduler: str | None = None) -> Run:
        device = self.engine.device
        self.engine.memory_scale = memory_scale(self.footprint(), device, self.asked.memory_bytes())
        deadline = time.monotonic() + (self.asked.seconds or math.inf)
        timetable = Timetable(self.forecast(), operations_per_second(device), deadline)
        settings = self.settings | {"command": f"optablate {command} --out DIR"}
        with self._elsewhere(scheduler) as elsewhere, sharing_cores():
            run = run_job(settings, self.work, out, device, progress, elsewhere, timetable)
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
        limits = {
            "steps": self.asked.steps,
            "max-test-prompts": self.asked.test_prompts,
            "seconds": self.asked.seconds,
        }
        usual = {"model": model, **flags, "budget": budget, **limits, "seed": self.seed}
        for flag, value in (usual | dict(flags)).items():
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
        super().__init__(name, model, engine, budget, seed, first_prompts(task))
        self.task, usual = task, without_strays(task)
        self.train = usual.train
        self.pool = mean_prompts(usual, budget.mean_prompts)
        self.validation = usual.validation[: budget.validation_prompts]
        self.test = _scored_prompts(task, budget)
        self.donor = RandomDonor([prompt.tokens for prompt in self.pool], self.seed)
        files = "--prompts FILE" + " --test-prompts FILE" * task.given_test
        self.inputs = files if task.name == "prompts" else f"--task {task.name}"
        samples = {"means": len(self.pool), "validation": len(self.validation), "test": len(self.test)}
        if strays := len(task.train) + len(task.validation) - len(usual.train) - len(usual.validation):
            samples["strays"] = strays
        self.settings.update(data=describe_task(task), samples=samples)


def checked_prompts(model: Model, task: Task) -> list[Tokens]:
    """The prompts to check an engine on. It refuses a model or a task that no job can take."""
    require_usable(model)
    if not isinstance(task, Task):
        raise ValueError("The task must come from `ioi(model)` or `Task.from_prompts(model, prompts)`.")
    task.encoder.require(model)
    return first_prompts(task)


def _scored_prompts(task: Task, budget: AblationBudget | CircuitBudget) -> Sequence[Prompt]:
    everything = task.given_test or (budget.all_own_test_prompts and task.name == "prompts")
    if everything and budget.asked.test_prompts is None:
        return task.test
    return task.test[: budget.test_prompts]


def _signature(log_probs: Float[Tensor, "prompt vocab"]) -> list[float]:
    """Each prediction's entropy and its mean log-probability, by which a hook or a setting would show."""
    entropies = -(log_probs.exp() * log_probs).sum(-1)
    return [round(value, 5) for value in torch.cat([entropies, log_probs.mean(-1)]).tolist()]


def _weight_bytes(model: Model, engine: AnyEngine) -> int:
    """The model's weights, and the engine's copies of them."""
    own = sum(parameter.nbytes for parameter in model.parameters())
    return int(own * (_ENGINE_COPIES if isinstance(engine, Engine) else 2))
