"""Optimal ablation for TransformerLens models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optablate_lite.api.ablation import ablate
    from optablate_lite.api.circuit_results import CircuitResult
    from optablate_lite.api.circuits import find_circuit, score_circuit
    from optablate_lite.api.elicit_results import ElicitResult
    from optablate_lite.api.elicitation import elicit
    from optablate_lite.api.lens_results import LensResult
    from optablate_lite.api.lenses import fit_lens, lens_faithfulness, score_lens
    from optablate_lite.api.loading import load_run
    from optablate_lite.api.rescoring import score_constants
    from optablate_lite.api.results import AblationResult
    from optablate_lite.api.trace_results import TraceResult
    from optablate_lite.api.tracing import trace
    from optablate_lite.engine.models import load_model
    from optablate_lite.tasks.greater_than import greater_than
    from optablate_lite.tasks.ioi import ioi
    from optablate_lite.tasks.task import Task

__all__ = [
    "AblationResult",
    "CircuitResult",
    "ElicitResult",
    "LensResult",
    "Task",
    "TraceResult",
    "ablate",
    "elicit",
    "find_circuit",
    "fit_lens",
    "greater_than",
    "ioi",
    "lens_faithfulness",
    "load_model",
    "load_run",
    "score_circuit",
    "score_constants",
    "score_lens",
    "trace",
]

# Imported on first use, so that `--help` and reading stored results never wait for torch.
_MODULES = {
    "AblationResult": "api.results",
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


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
