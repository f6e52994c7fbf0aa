"""What a manifest says about the code and the machine."""

import os
import platform
import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

CHECKOUT = Path(__file__).parents[2]
_LIBRARIES = ("optablate-lite", "torch", "transformer-lens", "transformers", "numpy")


@cache
def git_commit() -> str | None:
    """The commit of the checkout that the package runs from; None for an installed copy."""
    if not (CHECKOUT / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return (
        subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False).stdout.strip()
        or None
    )


def provenance(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "git_commit": git_commit(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "hardware": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "processor": processor,
            "cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
        },
    }
