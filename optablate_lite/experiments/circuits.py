"""The paper's circuit figures: loss gap against size, under four ablations and for five searches."""

from collections.abc import Iterator, Sequence

from optablate_lite.api.circuit_job import CircuitJob
from optablate_lite.api.circuit_report import Curve, Point
from optablate_lite.circuits.manual import hand_found
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import CircuitBudget
from optablate_lite.tasks.task import Task

GPT2_SMALL = "770c3ba78971b89f"  # the fingerprint of the model that the hand-found circuits belong to
ABLATIONS = ("cf", "mean", "resample", "optimal")
SIZES = {"ioi": (250, 350, 500, 700, 1000), "greater_than": (100, 140, 200, 280, 400)}


def curve_jobs(
    model: Model, task: Task, ablations: Sequence[str], budget: CircuitBudget, seed: int
) -> Iterator[CircuitJob]:
    """One job, planned for each ablation in turn, so that they share the full model's runs."""
    job = CircuitJob(model, task, budget, seed)
    known = job.settings["model"]["fingerprint"] == GPT2_SMALL
    for ablation in ablations:
        given = [Point("manual", "manual", ablation, hand_found(task.name, job.graph))] if known else []
        job.plan(_curves(task.name, ablation, seed), given)
        yield job


def _curves(task: str, ablation: str, seed: int) -> list[Curve]:
    searches = [("ugs", seed)]
    if ablation == "cf":
        searches += [("hcgs", seed), ("eap", seed), ("eap_ig", seed)]
        searches += [("acdc", seed)] if task == "ioi" else [("ugs", seed + 1), ("ugs", seed + 2)]
    curves = [Curve(search, ablation, SIZES[task], own) for search, own in searches]
    return [*curves, Curve("random", ablation, SIZES[task][2::2], seed)]
