"""Optimal ablation for TransformerLens models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optablate_lite.api.ablation import ablate as ablate
    from optablate_lite.api.circuit_results import CircuitResult as CircuitResult
    from optablate_lite.api.circuits import find_circuit as find_circuit
    from optablate_lite.api.circuits import score_circuit as score_circuit
    from optablate_lite.api.elicit_results import ElicitResult as ElicitResult
    from optablate_lite.api.elicitation import elicit as elicit
    from optablate_lite.api.lens_results import LensResult as LensResult
    from optablate_lite.api.lenses import fit_lens as fit_lens
    from optablate_lite.api.lenses import lens_faithfulness as lens_faithfulness
    from optablate_lite.api.lenses import score_lens as score_lens
    from optablate_lite.api.loading import load_run as load_run
    from optablate_lite.api.rescoring import score_constants as score_constants
    from optablate_lite.api.results import AblationResult as AblationResult
    from optablate_lite.api.trace_results import TraceResult as TraceResult
    from optablate_lite.api.tracing import trace as trace
    from optablate_lite.engine.models import load_model as load_model
    from optablate_lite.runs.limits import Budget as Budget
    from optablate_lite.tasks.greater_than import greater_than as greater_than
    from optablate_lite.tasks.ioi import ioi as ioi
    from optablate_lite.tasks.task import Task as Task

# Imported on first use, so that `--help` and reading stored results never wait for torch.
_MODULES = {
    "AblationResult": "api.results",
    "Budget": "runs.limits",
    "CircuitResult": "api.circuit_results",
    "ElicitResult": "api.elicit_results",
    "LensResult": "api.lens_results",
    "Task": "tasks.task",
    "TraceResult": "api.trace_results",
    "ablate": "api.ablation",
    "elicit": "api.elicitation",
    "find_circuit": "api.circuits",
    "fit_lens": "api.lenses",
    "greater_than": "tasks.greater_than",
    "ioi": "tasks.ioi",
    "lens_faithfulness": "api.lenses",
    "load_model": "engine.models",
    "load_run": "api.loading",
    "score_circuit": "api.circuits",
    "score_constants": "api.rescoring",
    "score_lens": "api.lenses",
    "trace": "api.tracing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
