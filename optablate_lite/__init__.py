"""Optimal ablation for TransformerLens models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optablate_lite.api.ablation import ablate
    from optablate_lite.api.results import AblationResult, load_run
    from optablate_lite.engine.models import load_model
    from optablate_lite.tasks.ioi import ioi
    from optablate_lite.tasks.task import Task

__all__ = ["AblationResult", "Task", "ablate", "ioi", "load_model", "load_run"]

# Imported on first use, so that `--help` and reading stored results never wait for torch.
_MODULES = {
    "AblationResult": "api.results",
    "Task": "tasks.task",
    "ablate": "api.ablation",
    "ioi": "tasks.ioi",
    "load_model": "engine.models",
    "load_run": "api.results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
