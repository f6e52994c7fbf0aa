"""What a job needs of a Dask cluster's workers: the same code, room for the weights, and to be at work."""

import hashlib
import platform
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import dask
import torch
from distributed import Client

# How long every worker may be paused or gone. A worker that has died is restarted well within this time.
PATIENCE_SECONDS = 60.0
_COPIES = 2  # of the weights on a worker: as they were sent, and unpacked
_FINISHED = {"memory", "error", "released", "forgotten"}  # the states of tasks that need no more work
_GB = 10**9

Environment = dict[str, str]
Workers = Mapping[str, Mapping[str, Any]]  # the scheduler's report on each worker, by its address


def source_hash(package: Path) -> str:
    """A hash of the package's code. Unlike the version number, it changes with every commit to the code."""
    sources = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    texts = [(name, sources[name].read_text(encoding="utf-8")) for name in sorted(sources)]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:12]


# Taken on import, so that a worker which was left running through an upgrade reports the code that it runs.
_SOURCE_HASH = source_hash(Path(__file__).parents[1])


def environment() -> Environment:
    """The versions that must be the same in every process. CPU and CUDA builds of one PyTorch may mix."""
    return {
        "Python": _minor_version(platform.python_version()),
        "PyTorch": str(torch.__version__).partition("+")[0],
        "optablate-lite": f"with source hash {_SOURCE_HASH}",
    }


def require_same(worker: str, theirs: Environment, ours: Environment) -> None:
    """Refuse a worker whose environment differs from that of the process which runs the job."""
    for name, version in theirs.items():
        if version != ours[name]:
            raise ValueError(
                f"The worker at {worker} has {name} {version}, and this job has {name} {ours[name]}. "
                "Install the same there, and restart the worker."
            )


def require_same_environments(client: Client, addresses: Collection[str]) -> None:
    """Ask these workers for their versions, and refuse any that differ. One that has left is passed over."""
    ours = environment()
    for address in addresses:
        # Python first, since a worker with another Python may not be able to import anything of ours.
        python = _ask(client, address, platform.python_version)
        if isinstance(python, str):
            require_same(address, {"Python": _minor_version(python)}, ours)
        theirs = _ask(client, address, environment)
        if isinstance(theirs, dict):
            require_same(address, theirs, ours)
        elif not isinstance(theirs, OSError):
            raise ValueError(
                f"The worker at {address} does not have this version of optablate-lite ({theirs}). "
                "Install the same there, and restart the worker."
            )


def require_memory(workers: Workers, weight_bytes: int) -> None:
    """Refuse a cluster in which the weights alone would take every worker to where Dask pauses it."""
    limits = [worker["memory_limit"] for worker in workers.values()]
    if not limits or not all(limits):  # a limit of 0 means none
        return
    pause_share = dask.config.get("distributed.worker.memory.pause") or 1.0
    needed = _COPIES * weight_bytes / pause_share
    if max(limits) < needed:
        raise ValueError(
            f"No worker can hold the model: its weights alone need a memory limit of {needed / _GB:.2g} GB, "
            f"and the largest is {max(limits) / _GB:.2g} GB. Start the workers with --memory-limit 0."
        )


class Watchdog:
    """Ends a job that would wait for ever, because its workers are paused for memory or have all gone."""

    def __init__(self) -> None:
        self._had_workers = False
        self._stalled_since: float | None = None

    def reset(self) -> None:
        """Note that a unit has finished, so that there are workers and they are not stalled."""
        self._had_workers = True
        self._stalled_since = None

    def check(self, workers: Workers) -> None:
        """Raise an error if the cluster has been stalled at every check for `PATIENCE_SECONDS`."""
        self._had_workers = self._had_workers or bool(workers)
        cause = self._stall(workers)
        if cause is None:
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() - self._stalled_since >= PATIENCE_SECONDS:
            raise OSError(cause)

    def _stall(self, workers: Workers) -> str | None:
        if not workers:
            return "Every worker has left the cluster" if self._had_workers else None
        paused = [address for address, worker in workers.items() if worker["status"] == "paused"]
        if not paused or any(map(_is_working, workers.values())):
            return None
        limit = workers[paused[0]]["memory_limit"] or 0
        return (
            f"Dask has paused the worker at {paused[0]}, which is near its memory limit of {limit / _GB:.2g} "
            "GB, and no other is working. Start the workers with --memory-limit 0"
        )


def _is_working(worker: Mapping[str, Any]) -> bool:
    """Whether the worker has tasks that it will get on with. A paused one finishes what it has begun."""
    states = {state for state, count in worker["metrics"].get("task_counts", {}).items() if count}
    if worker["status"] == "paused":
        return "executing" in states
    return bool(states - _FINISHED)


def _ask(client: Client, address: str, question: Any) -> object:
    """What the function `question` gives on one worker, or else the error that asking raised."""
    try:
        return client.run(question, workers=[address])[address]
    except Exception as error:  # importing a broken installation can raise anything
        return error


def _minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
