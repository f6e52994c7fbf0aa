"""Optimal ablation for TransformerLens models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optablate_lite.api.ablation import ablate
    from optablate_lite.api.circuit_results import CircuitResult
    from optablate_lite.api.circuits import find_circuit, score_circuit
    from optablate_lite.api.loading import load_run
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
    "Task",
    "TraceResult",
    "ablate",
    "find_circuit",
    "greater_than",
    "ioi",
    "load_model",
    "load_run",
    "score_circuit",
    "trace",
]

# Imported on first use, so that `--help` and reading stored results never wait for torch.
_MODULES = {
    "AblationResult": "api.results",
    "CircuitResult": "api.circuit_results",
    "Task": "tasks.task",
    "TraceResult": "api.trace_results",
    "ablate": "api.ablation",
    "find_circuit": "api.circuits",
    "greater_than": "tasks.greater_than",
    "ioi": "tasks.ioi",
    "load_model": "engine.models",
    "load_run": "api.loading",
    "score_circuit": "api.circuits",
    "trace": "api.tracing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
