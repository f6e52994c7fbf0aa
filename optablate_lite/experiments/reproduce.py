"""Runs an experiment by name."""

import warnings
from collections.abc import Iterator
from pathlib import Path

from optablate_lite.api.ablation import run_sweep
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.inputs import TASKS
from optablate_lite.api.job import Job
from optablate_lite.api.results import AblationResult
from optablate_lite.engine.models import load_model
from optablate_lite.experiments.circuits import SIZES, curves_job
from optablate_lite.experiments.optimizer import Optimizers
from optablate_lite.experiments.table1 import Table1
from optablate_lite.runs import budgets
from optablate_lite.runs.files import MANIFEST, read_manifest
from optablate_lite.runs.provenance import CHECKOUT

SWEEPS = {"table1": Table1, "optimizer": Optimizers}
# Each experiment with curves, and the subfolder of its run for each task.
CURVES = {"circuits": {task: task for task in SIZES}} | {f"circuits/{task}": {task: ""} for task in SIZES}
STORED = CHECKOUT / "data" / "results"


def reproduce(
    name: str, model: str, device: str | None, budget: str, seed: int, out: Path
) -> Iterator[AblationResult | CircuitResult]:
    """The result of each run folder that the experiment writes."""
    budgets.choose("experiment", name, SWEEPS | CURVES)
    if name in SWEEPS:
        sweep_budget = budgets.choose("budget", budget, budgets.ABLATION)
        sweep = SWEEPS[name](load_model(model, device), sweep_budget, seed)
        yield run_sweep(sweep, _label(sweep, name), out, progress=True)
        return
    chosen, loaded = budgets.choose("budget", budget, budgets.CIRCUITS), load_model(model, device)
    for task in [TASKS[task](loaded, seed) for task in CURVES[name]]:
        job, folder = curves_job(loaded, task, chosen, seed), out / CURVES[name][task.name]
        yield CircuitResult(job.run(_label(job, f"circuits/{task.name}"), folder, progress=True))


def _label(job: Job, name: str) -> str:
    """Marks the job as the experiment, and gives its command."""
    settings = job.settings
    settings["options"]["experiment"] = name
    if (STORED / name / MANIFEST).exists() and read_manifest(STORED / name)["data"] != settings["data"]:
        warnings.warn(
            f"These prompts differ from those of the stored {name}, so the numbers will too.", stacklevel=2
        )
    model, budget = settings["model"]["name"], settings["budget"]["name"]
    return f"reproduce {name} --model {model} --budget {budget} --seed {job.seed}"
