"""`find_circuit` and `score_circuit`."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from optablate_lite.api.choices import whole_numbers
from optablate_lite.api.circuit_job import CircuitJob
from optablate_lite.api.circuit_report import Curve, Point
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.engine.components import split_names
from optablate_lite.engine.models import same_model
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.formats.circuits import CircuitFile, read_circuit
from optablate_lite.runs import budgets
from optablate_lite.runs.limits import Budget
from optablate_lite.tasks.task import Task


@default_torch_state()
def find_circuit(
    model: Model,
    task: Task,
    ablation: str,
    edges: int | str | Iterable[int] = 500,
    *,
    search: str = "ugs",
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> CircuitResult:
    """Search for a circuit of each size, and measure its loss gap on the test prompts.

    Args:
        model: A TransformerLens model in fp32. It is left as it was.
        task: From `ioi`, `greater_than` or `Task.from_prompts`.
        ablation: What the edges outside the circuit carry: zero, mean, resample, optimal or cf.
        edges: The most edges that the circuit may have, or several such sizes.
        search: ugs, hcgs, eap, eap_ig, acdc, or random for a control.
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the donors, batches and masks. The task has a seed of its own, for its prompts.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    sizes = tuple(whole_numbers("Sizes", "250,500", edges))
    job = CircuitJob(model, task, budgets.resolve(budget, budgets.CIRCUITS), seed)
    curve = Curve(_tidy(search), _tidy(ablation), sizes, job.seed)
    job.plan([curve])
    flags = {"ablation": curve.ablation, "search": curve.search, "edges": list(curve.sizes)}
    return CircuitResult(job.run(job.command("circuit find", flags), out, progress, scheduler))


@default_torch_state()
def score_circuit(
    model: Model,
    task: Task,
    circuit: str | Path | Iterable[str],
    ablation: str | Iterable[str],
    *,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> CircuitResult:
    """Measure a circuit's loss gap on the test prompts. Under optimal ablation, fit its constants first.

    Args:
        circuit: A list of edge names, or the path of a circuit's JSON file. Dangling edges are dropped.
        ablation: One or more of zero, mean, resample, optimal and cf.

    The other arguments are those of `find_circuit`.
    """
    if isinstance(circuit, str | Path):
        file, where = read_circuit(circuit), Path(circuit).name
    else:
        file, where = CircuitFile(list(circuit)), "The circuit"
    job = CircuitJob(model, task, budgets.resolve(budget, budgets.CIRCUITS), seed)
    ours = job.settings["model"]
    if file.model is not None and not same_model(file.model, ours):
        raise ValueError(f"{where} was found in {file.model['name']}, and {ours['name']} has other weights.")
    for key, value in job.cfg.items():
        if file.cfg.get(key, value) != value:
            raise ValueError(
                f"{where} is for a model with {key} {file.cfg[key]!r}, and this one has {value}."
            )
    listed = job.graph.parse(file.edges, where)
    kept = job.graph.prune(listed)
    ablations = list(dict.fromkeys(map(_tidy, split_names(ablation)))) or [""]
    job.plan(given=[Point("given", "given", name, kept) for name in ablations])
    if dangling := job.graph.names(listed & ~kept):
        warnings.warn(
            f"{len(dangling)} edge(s) lie on no path from input to logits, and are dropped (first: "
            f"{dangling[0]}).",
            stacklevel=3,
        )
    return CircuitResult(
        job.run(job.command("circuit score FILE", {"ablation": ablations}), out, progress, scheduler)
    )


def _tidy(name: str) -> str:
    return str(name).strip().lower()
