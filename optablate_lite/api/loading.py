"""`load_run`: any job's result, read back from its folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.elicit_results import ElicitResult
from optablate_lite.api.lens_results import LensResult
from optablate_lite.api.results import AblationResult
from optablate_lite.api.trace_results import TraceResult
from optablate_lite.runs.files import Run, read_run

if TYPE_CHECKING:
    from optablate_lite.api.binding import Binding
    from optablate_lite.tasks.task import Task

AnyResult = AblationResult | CircuitResult | TraceResult | LensResult | ElicitResult


def load_run(folder: str | Path, model: Any = None, task: "Task | None" = None) -> AnyResult:
    """Open a finished run folder.

    With `model`, a run from any other model is refused, and hooks suit this one in or out of compatibility
    mode. Hooks for `resample` and `cf` need the run's `task` as well.
    """
    run, binding = read_run(Path(folder)), None
    if model is not None:
        from optablate_lite.api.binding import bind

        binding = bind(run.manifest, model, task)
    elif task is not None:
        raise ValueError("Give the model along with the task.")
    return result_of(run, binding)


def result_of(run: Run, binding: "Binding | None" = None) -> AnyResult:
    match run.manifest["job"]:
        case "ablate":
            return AblationResult(run, binding)
        case "circuit":
            return CircuitResult(run)
        case "trace":
            return TraceResult(run)
        case "elicit":
            return ElicitResult(run)
        case "lens":
            return LensResult(run, binding)
    raise ValueError("This run was written by a newer optablate-lite. Upgrade to open it.")
