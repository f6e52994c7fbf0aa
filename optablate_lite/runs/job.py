"""A job, and how it is run: in memory, or in a folder that can be resumed.

Each application checks its arguments and makes a `Job`, so a bad one is refused before any file is written.
"""

import math
import operator
import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from optablate_lite.data.encoder import Encoder
from optablate_lite.engine.batch import Tokens, spread_by_length
from optablate_lite.engine.identity import describe, predictions
from optablate_lite.engine.models import CHECKED_PROMPTS
from optablate_lite.engine.plain import AnyEngine, PlainEngine
from optablate_lite.engine.resources import Footprint, memory_scale, operations_per_second
from optablate_lite.engine.torch_state import sharing_cores
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budget import JobBudget
from optablate_lite.runs.folder import Contents, Manifest, Run, read_run, write_manifest, write_run
from optablate_lite.runs.result import REPORT, Result
from optablate_lite.runs.reuse import LOCK, Settings, claimed, is_complete
from optablate_lite.runs.runner import UNITS, RemoteExecutor, Runner, Timetable, Work
from optablate_lite.runs.units import git_commit

_LIBRARIES = ("optablate-lite", "torch", "transformer-lens", "transformers", "numpy")

Outcome = TypeVar("Outcome", bound=Result)
SomeEngine = TypeVar("SomeEngine", bound=Engine | PlainEngine)


@dataclass(frozen=True)
class Job(Generic[Outcome]):
    """Everything that it takes to compute one run. It holds an engine and not the model."""

    result_type: type[Outcome]
    settings: Settings
    engine: AnyEngine
    work: Callable[[Runner], Contents]  # the long part, which hands its units to the runner
    forecast: Mapping[str, Work]  # of the long stages, by name

    def run(self, out: str | Path | None, progress: bool = True, scheduler: str | None = None) -> Outcome:
        """Do whatever the folder `out` still lacks, and return the result."""
        device = self.engine.device
        deadline = time.monotonic() + self.settings.budget.get("seconds", math.inf)
        timetable = Timetable(self.forecast, operations_per_second(device), deadline)
        folder = None if out is None else Path(out)
        with _workers(scheduler, self.engine) as remote, sharing_cores():
            run = run_in_folder(self.settings, self.work, Runner(folder, device, progress, remote, timetable))
        result = self.result_type(run)
        if folder is not None and not (folder / REPORT).exists():
            result._write_report(folder)
        return result


def run_in_folder(settings: Settings, work: Callable[[Runner], Contents], runner: Runner) -> Run:
    """Do the work, unless the runner's folder holds it finished, and return the run."""
    manifest = settings.manifest() | _provenance(runner.device)
    folder = runner.folder

    def compute() -> Run:
        runner.announce()
        contents = work(runner)
        counts = {"counts": contents.counts} if contents.counts else {}
        finished = {"complete": True, "compute": runner.spent(), "files": list(contents.files())}
        return Run(manifest | counts | finished, contents)

    if folder is None:
        return compute()
    with claimed(folder, manifest):
        if not is_complete(folder, manifest):
            write_manifest(folder, manifest)
            (folder / UNITS).mkdir(exist_ok=True)
            write_run(folder, compute())
        shutil.rmtree(folder / UNITS, ignore_errors=True)
    (folder / LOCK).unlink(missing_ok=True)
    return read_run(folder)


def within_memory(engine: SomeEngine, footprint: Footprint, budget: JobBudget) -> SomeEngine:
    """The engine, with batches and caches sized for the device and the user's limit. It may refuse."""
    scale = memory_scale(footprint, engine.device, budget.limits.memory_bytes())
    return replace(engine, memory_scale=scale)


def job_settings(
    kind: type[Result],
    model: Model,
    engine: AnyEngine,
    prompts: Sequence[Tokens],
    budget: JobBudget,
    seed: int,
    *,
    command: str,
    flags: Mapping[str, object],
    data: Mapping[str, Any],
    options: Mapping[str, Any],
    samples: Mapping[str, Any],
    signatures: Mapping[str, list[float]] | None = None,
) -> Settings:
    """Gather a job's settings.

    Args:
        prompts: Those on which the engine was checked against the model.
        command: How the command line that does this job begins, such as "trace --facts FILE".
        flags: The rest of it, apart from the model, the budget and the seed. One that is None is left out.
        signatures: Any beyond the model's.
    """
    described = describe(engine) | {"bos": Encoder(model).bos}
    seed = operator.index(seed)
    every_flag = {
        "model": described["name"],
        **flags,
        "budget": budget.name,
        "steps": budget.limits.steps,
        "max-test-prompts": budget.limits.test_prompts,
        "seconds": budget.limits.seconds,
        "seed": flags.get("seed", seed),
    }
    return Settings(
        job=kind._JOB,
        model=described,
        data=data,
        seed=seed,
        budget=budget.describe(),
        options=options,
        samples=samples,
        signatures={"model": _signature(sample_predictions(engine, prompts)), **(signatures or {})},
        command=command_line(command, every_flag),
    )


def command_line(command: str, flags: Mapping[str, object]) -> str:
    """Write out a command, for a manifest. A flag that is None is left out."""
    words = ["optablate", command]
    for flag, value in flags.items():
        if isinstance(value, list):
            value = ",".join(map(str, value))
        if value is not None:
            words.append(f"--{flag} {value}")
    return " ".join([*words, "--out DIR"])


def sample_predictions(engine: AnyEngine, prompts: Sequence[Tokens]) -> LogProbs:
    """The model's predictions on a few of a job's prompts, from the shortest to the longest."""
    return predictions(engine, spread_by_length(prompts, CHECKED_PROMPTS))


def _signature(log_probs: LogProbs) -> list[float]:
    """Each prediction's entropy and its mean log-probability, by which a hook or a setting would show."""
    entropies = -(log_probs.exp() * log_probs).sum(-1)
    return [round(value, 5) for value in torch.cat([entropies, log_probs.mean(-1)]).tolist()]


def _provenance(device: torch.device) -> Manifest:
    """What a manifest says about the code and the machine."""
    return {
        "git_commit": git_commit(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
        },
    }


@contextmanager
def _workers(scheduler: str | None, engine: AnyEngine) -> Iterator[RemoteExecutor | None]:
    """Connect to a Dask scheduler, if there is one."""
    if scheduler is None:
        yield None
        return
    try:
        from optablate_lite.runs.cluster import connected
    except ImportError as error:
        raise ValueError("A scheduler needs Dask. Install the package with its `cluster` extra.") from error
    if not isinstance(engine, Engine):
        raise ValueError("Plain hooks need the model itself, which cannot be sent to a scheduler's workers.")
    with connected(scheduler, engine.weights) as cluster:
        yield cluster.compute
