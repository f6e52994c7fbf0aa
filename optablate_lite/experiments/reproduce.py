"""Runs an experiment by name."""

import warnings
from pathlib import Path

from optablate_lite.api.ablation import run_sweep
from optablate_lite.api.results import AblationResult
from optablate_lite.engine.models import load_model
from optablate_lite.experiments.optimizer import Optimizers
from optablate_lite.experiments.table1 import Table1
from optablate_lite.runs import budgets
from optablate_lite.runs.files import MANIFEST, read_manifest
from optablate_lite.runs.provenance import CHECKOUT

EXPERIMENTS = {"table1": Table1, "optimizer": Optimizers}
STORED = CHECKOUT / "data" / "results"


def reproduce(name: str, model: str, device: str | None, budget: str, seed: int, out: Path) -> AblationResult:
    recipe = budgets.choose("experiment", name, EXPERIMENTS)
    chosen = budgets.choose("budget", budget, budgets.ABLATION)
    sweep = recipe(load_model(model, device), chosen, seed)
    sweep.settings["options"]["experiment"] = name
    if (STORED / name / MANIFEST).exists() and read_manifest(STORED / name)["data"] != sweep.settings["data"]:
        warnings.warn(
            f"These prompts differ from those of the stored {name}, so the numbers will too.", stacklevel=2
        )
    command = f"reproduce {name} --model {sweep.settings['model']['name']} --budget {budget} --seed {seed}"
    return run_sweep(sweep, sweep.work, command, out, progress=True)
