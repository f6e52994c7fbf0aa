"""The paper's circuit figures: loss gap against size, under four ablations and for five searches."""

from optablate_lite.api.circuit_job import CircuitJob
from optablate_lite.api.circuit_report import Curve, Point
from optablate_lite.circuits.manual import hand_found
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budgets import CircuitBudget
from optablate_lite.tasks.task import Task

GPT2_SMALL = "770c3ba78971b89f"  # the fingerprint of the model that the hand-found circuits belong to
ABLATIONS = ("cf", "mean", "resample", "optimal")
SIZES = {"ioi": (250, 350, 500, 700, 1000), "greater_than": (100, 140, 200, 280, 400)}


def curves_job(model: Model, task: Task, budget: CircuitBudget, seed: int) -> CircuitJob:
    job, sizes = CircuitJob(model, task, budget, seed), SIZES[task.name]
    curves = [Curve("ugs", ablation, sizes, seed) for ablation in ABLATIONS]
    curves += [Curve(search, "cf", sizes, seed) for search in ("hcgs", "eap", "eap_ig")]
    if task.name == "ioi":
        curves.append(Curve("acdc", "cf", sizes, seed))
    else:
        curves += [Curve("ugs", "cf", sizes, seed + more) for more in (1, 2)]
    curves += [Curve("random", ablation, sizes[2::2], seed) for ablation in ABLATIONS]
    given = []
    if job.settings["model"]["fingerprint"] == GPT2_SMALL:
        given = [Point("manual", "manual", name, hand_found(task.name, job.graph)) for name in ABLATIONS]
    job.plan(curves, given)
    return job
