"""The paper's circuit results: loss gap against size, under four ablations and for five searches.

Each task has one run folder, and each curve is a part of it. The control has a second folder for each task,
since its constants are fitted for fewer steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from optablate_lite.arguments import choose
from optablate_lite.circuits.budgets import BUDGETS, CircuitBudget
from optablate_lite.circuits.control import (
    CONTROL_CHECK_EVERY,
    CONTROL_STEPS,
    control_entries,
    with_control_table,
)
from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.circuits.job import circuit_job
from optablate_lite.circuits.manual import hand_found
from optablate_lite.circuits.problem import Setup
from optablate_lite.circuits.result import CircuitResult
from optablate_lite.circuits.roles import GPT2_SMALL
from optablate_lite.circuits.search import Curve
from optablate_lite.circuits.tables import Entry
from optablate_lite.data.inputs import TASKS
from optablate_lite.data.task import Task
from optablate_lite.engine.identity import describe
from optablate_lite.engine.models import load_model
from optablate_lite.engine.weights import Model
from optablate_lite.experiments.request import Request, as_experiment
from optablate_lite.runs.folder import MANIFEST, Run, read_manifest, read_run
from optablate_lite.runs.job import Job
from optablate_lite.runs.parts import add_part

SIZES = {"ioi": (100, 250, 500, 1000, 1500), "greater_than": (100, 200, 400)}
# UGS goes on to these, where the authors' circuits do.
SMALLER_SIZES = {("ioi", "cf"): (50,), ("ioi", "optimal"): (25, 50), ("greater_than", "optimal"): (25, 50)}
# Of the other searches' circuits under optimal ablation, each of which takes a fit of its own.
FITTED_SIZES = {"ioi": (250, 500)}
CONTROL_SIZES = {"ioi": 500, "greater_than": 200}

_ABLATIONS = ("cf", "mean", "resample", "optimal")
_OF_BOTH_TASKS = (
    *(f"{search}-{ablation}" for search in ("ugs", "manual", "random") for ablation in _ABLATIONS),
    "hcgs-cf",
    "eap-cf",
    "eap_ig-cf",
)
# A curve is named SEARCH-ABLATION. With "-seeds" it is run with two more seeds, and with "-refitted" its
# circuits are taken from the folder and get optimal constants.
CURVES = {
    "ioi": (*_OF_BOTH_TASKS, "acdc-cf", "hcgs-optimal", "acdc-cf-refitted", "eap_ig-cf-refitted"),
    "greater_than": (*_OF_BOTH_TASKS, "ugs-cf-seeds"),
}
CONTROLS = tuple(f"control-{ablation}" for ablation in _ABLATIONS)
NAMES = (
    "circuits",
    *(f"circuits/{task}" for task in CURVES),
    *(f"circuits/{task}/{part}" for task in CURVES for part in (*CURVES[task], *CONTROLS)),
)

Parts = Iterator[tuple[str, Job[CircuitResult]]]  # each job is made when its turn comes


def curves(request: Request) -> Iterator[CircuitResult]:
    """Run everything for both tasks, everything for one, or one part, as the request's name says."""
    budget = choose("budget", request.budget, BUDGETS)
    model = load_model(request.model or "gpt2", request.device)
    task_name, _, chosen = request.name.removeprefix("circuits").removeprefix("/").partition("/")
    tasks = [TASKS[name](model, request.seed) for name in ([task_name] if task_name else CURVES)]
    for task in tasks:
        folder = request.out if task_name else request.out / task.name
        curve_names = [name for name in CURVES[task.name] if chosen in ("", name)]
        control_names = [name for name in CONTROLS if chosen in ("", name)]
        if curve_names:
            parts = _curves(model, task, Setup(model, task, budget, request.seed), curve_names, folder)
            yield _add_parts(request, task, parts, folder)
        if control_names:
            short = _control_budget(budget)
            parts = _controls(model, task, Setup(model, task, short, request.seed), control_names, folder)
            yield _add_parts(request, task, parts, folder.with_name(f"{folder.name}-control"))


def _add_parts(request: Request, task: Task, parts: Parts, folder: Path) -> CircuitResult:
    experiment = f"circuits/{task.name}"
    for name, job in parts:
        shared = as_experiment(replace(job.settings, options={}), experiment)
        part = replace(request, name=f"{experiment}/{name}")
        run = add_part(folder, shared, name, partial(_run_part, part, job))
    result = CircuitResult(run)
    result._write_report(folder)
    return result


def _run_part(request: Request, job: Job[CircuitResult], folder: Path) -> Run:
    return replace(request, out=folder).run(job)._run


def _curves(model: Model, task: Task, setup: Setup, names: Sequence[str], folder: Path) -> Parts:
    for name in names:
        search, ablation, *variant = name.split("-")
        if variant == ["refitted"]:
            yield name, circuit_job(model, task, setup, given=_refitted(task.name, search, setup, folder))
        elif name == "hcgs-optimal":
            scored = FITTED_SIZES[task.name]
            curve = Curve(search, ablation, _sizes_down_to(task.name, min(scored)), setup.seed)
            yield name, circuit_job(model, task, setup, curves=[curve], scored_sizes=scored)
        elif search != "manual":
            seeds = [setup.seed + 1, setup.seed + 2] if variant == ["seeds"] else [setup.seed]
            own_curves = [
                Curve(search, ablation, _sizes(task.name, search, ablation), seed) for seed in seeds
            ]
            yield name, circuit_job(model, task, setup, curves=own_curves)
        elif describe(setup.engine)["fingerprint"] == GPT2_SMALL:
            entry = Entry(name, search, ablation, hand_found(task.name, setup.graph))
            yield name, circuit_job(model, task, setup, given=[entry])
        elif len(names) == 1:
            raise ValueError("The hand-found circuits belong to GPT-2 small, and this is another model.")


def _sizes(task: str, search: str, ablation: str) -> tuple[int, ...]:
    """HCGS takes UGS's sizes under cf, so that the two walk the same way with the same compute."""
    if search == "random":
        return (CONTROL_SIZES[task],)
    smaller = SMALLER_SIZES.get((task, ablation), ()) if search in ("ugs", "hcgs") else ()
    return (*smaller, *SIZES[task])


def _sizes_down_to(task: str, smallest: int) -> tuple[int, ...]:
    """All that UGS walks through on its way to this size. A rival that does so too has had the same steps."""
    return tuple(size for size in SIZES[task] if size >= smallest)


def _refitted(task: str, search: str, setup: Setup, folder: Path) -> list[Entry]:
    """A search's circuits under cf, to be scored under optimal ablation. The paper seems to do the same."""
    return [
        Entry(
            name=f"{search}-optimal-{size}",
            search=search,
            ablation="optimal",
            circuit=_found_earlier(task, f"{search}-cf", size, setup.graph, folder),
            max_edges=size,
            seed=setup.seed,
        )
        for size in FITTED_SIZES[task]
    ]


def _controls(model: Model, task: Task, setup: Setup, names: Sequence[str], folder: Path) -> Parts:
    size = CONTROL_SIZES[task.name]
    for name in names:
        ablation = name.removeprefix("control-")
        found = _found_earlier(task.name, f"ugs-{ablation}", size, setup.graph, folder)
        entries = control_entries(found, size, ablation, setup.graph, setup.seed)
        job = circuit_job(model, task, setup, given=entries)
        yield name, replace(job, work=partial(with_control_table, job.work))


def _control_budget(budget: CircuitBudget) -> CircuitBudget:
    """The same budget, in which every fit of constants has the control's few steps."""
    steps = min(CONTROL_STEPS, budget.constants.schedule.steps)
    fit = budget.with_steps(steps).constants
    schedule = replace(fit.schedule, check_every=min(CONTROL_CHECK_EVERY, fit.schedule.check_every))
    return replace(budget, constants=replace(fit, schedule=schedule))


def _found_earlier(task: str, curve: str, size: int, graph: Graph, folder: Path) -> Circuit:
    """Read a circuit from the task's folder, and refuse a folder that lacks its curve."""
    held = read_manifest(folder).get("parts", {}) if (folder / MANIFEST).exists() else {}
    if curve not in held:
        raise ValueError(f"This needs the circuits of circuits/{task}/{curve}. Reproduce that into {folder}.")
    return graph.parse(CircuitResult(read_run(folder)).edges(f"{curve}-{size}"))
