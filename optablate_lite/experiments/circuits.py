"""The paper's circuit figures: loss gap against size, under four ablations and for five searches."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from optablate_lite.api.circuit_job import CircuitJob
from optablate_lite.api.circuit_report import Curve, Point
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.circuits.graph import Circuit
from optablate_lite.circuits.manual import hand_found
from optablate_lite.engine.weights import Model
from optablate_lite.experiments.second_round import ROUND2, TwoRoundJob
from optablate_lite.runs.budgets import CircuitBudget
from optablate_lite.runs.files import MANIFEST, read_manifest, read_run
from optablate_lite.tasks.task import Task

GPT2_SMALL = "770c3ba78971b89f"  # the fingerprint of the model that the hand-found circuits belong to
SIZES = {"ioi": (250, 350, 500, 700, 1000), "greater_than": (100, 140, 200, 280, 400)}
_ABLATIONS = ("cf", "mean", "resample", "optimal")
_BOTH = [f"{search}-{ablation}" for search in ("ugs", "manual", "random") for ablation in _ABLATIONS]
_BOTH += ["hcgs-cf", "eap-cf", "eap_ig-cf"]
# Each is a part of its task's run, named SEARCH-ABLATION. With "-seeds" it is run with two more seeds.
CURVES = {
    "ioi": (*_BOTH, "acdc-cf", *(f"{ROUND2}-{ablation}" for ablation in _ABLATIONS[1:])),
    "greater_than": (*_BOTH, "ugs-cf-seeds", f"{ROUND2}-optimal"),
}


def curve_jobs(
    model: Model, task: Task, names: Sequence[str], budget: CircuitBudget, seed: int, folder: Path
) -> Iterator[tuple[str, CircuitJob]]:
    """One job, planned for each curve in turn, so that they share the full model's runs.

    A second round reads the first from `folder`, when its turn comes.
    """
    job, sizes = TwoRoundJob(model, task, budget, seed), SIZES[task.name]
    for name in names:
        search, ablation, *again = name.split("-")
        if search == ROUND2:
            job.plan_again(Curve(search, ablation, sizes[2::2], seed), _first_round(job, folder))
        elif search != "manual":
            asked = sizes[2::2] if search == "random" else sizes
            job.plan([Curve(search, ablation, asked, seed + more) for more in ((1, 2) if again else (0,))])
        elif job.settings["model"]["fingerprint"] == GPT2_SMALL:
            job.plan(given=[Point(name, search, ablation, hand_found(task.name, job.graph))])
        elif len(names) > 1:
            continue
        else:
            raise ValueError("The hand-found circuits belong to GPT-2 small, and this is another model.")
        yield name, job


def _first_round(job: CircuitJob, folder: Path) -> dict[str, Circuit]:
    task, curves = job.task.name, [f"ugs-{ablation}" for ablation in _ABLATIONS]
    held = read_manifest(folder).get("parts", {}) if (folder / MANIFEST).exists() else {}
    if missing := [f"circuits/{task}/{curve}" for curve in curves if curve not in held]:
        raise ValueError(
            f"A second round starts from the first. Reproduce these into {folder}: {', '.join(missing)}."
        )
    run, names = CircuitResult(read_run(folder)), [f"{curve}-{n}" for curve in curves for n in SIZES[task]]
    return {name: job.graph.parse(run.edges(name)) for name in names}
