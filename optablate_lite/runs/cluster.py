"""Units on a Dask cluster. Workers get the weights and each stage's inputs from the scheduler."""

import io
import pickle
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import cloudpickle
import dask
import torch
from distributed import Client, KilledWorker

from optablate_lite.engine.weights import Model, Weights
from optablate_lite.runs.units import Output, SavedCheckpoint, Unit

# What a worker has unpacked: the latest weights, and the latest stage. A stage's units share its caches, so
# a process runs one at a time.
_HELD: dict[str, tuple[str, Any]] = {}
_BUSY = threading.Lock()


@dataclass(frozen=True)
class Parcel:
    key: str
    content: bytes


class Cluster:
    """`weights` are sent once. `model` is never sent, since units run on the engine."""

    def __init__(self, client: Client, weights: Weights, model: Model, device: torch.device) -> None:
        self._client, self._device, self._weights = client, device, weights
        self._left_out = {id(model): "model", id(weights): "weights"}
        self._sent: Any = None

    def compute(self, units: Mapping[str, Unit]) -> Iterator[tuple[str, Output]]:
        if not units:
            return
        self._sent = self._sent or self._send(self._weights, {})
        stage = self._send(dict(units), self._left_out)
        submit = self._client.get_executor(pure=False).submit
        names = {submit(_compute, self._sent, stage, name, self._device): name for name in units}
        try:
            yield from ((names[future], future.result()) for future in as_completed(names))
        except KilledWorker as error:
            raise OSError("Several workers in turn died on one unit, perhaps for want of memory") from error

    def _send(self, what: object, left_out: Mapping[int, str]) -> Any:
        """As a task's result, which the scheduler can make again if every worker that held it dies."""

        class Packer(cloudpickle.Pickler):
            def persistent_id(self, each: object) -> str | None:
                return left_out.get(id(each))

        try:
            Packer(buffer := io.BytesIO()).dump(what)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ValueError(f"This job's loss cannot be sent to workers ({error}).") from error
        return self._client.submit(Parcel, key := uuid.uuid4().hex, buffer.getvalue(), key=f"parcel-{key}")


@contextmanager
def connected(address: str, weights: Weights, model: Model, device: torch.device) -> Iterator[Cluster]:
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"No Dask scheduler answers at {address} ({error}).") from error
    with client, dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
        found, ours = client.run(version, "optablate-lite", on_error="return"), version("optablate-lite")
        if others := [worker for worker, theirs in found.items() if theirs != ours]:
            raise ValueError(
                f"The worker at {others[0]} does not have optablate-lite {ours}. Install it there."
            )
        if not found:
            warnings.warn(f"The scheduler at {address} has no workers yet. Waiting for one.", stacklevel=2)
        yield Cluster(client, weights, model, device)


def _compute(weights: Parcel, stage: Parcel, name: str, device: torch.device) -> Output:
    with _BUSY:
        units = _unpacked("stage", stage, {"weights": _unpacked("weights", weights, {})})
        checkpoint = SavedCheckpoint(None, device, lambda _: None)
        return Output(units[name](checkpoint), checkpoint.cost())


def _unpacked(kind: str, parcel: Parcel, left_out: Mapping[str, object]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return left_out.get(name)

    if kind not in _HELD or _HELD[kind][0] != parcel.key:
        _HELD.pop(kind, None)  # first, so that two are never in memory
        _HELD[kind] = parcel.key, Unpacker(io.BytesIO(parcel.content)).load()
    return _HELD[kind][1]
