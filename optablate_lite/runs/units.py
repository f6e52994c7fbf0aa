"""Units of work: each is computed once, saved whole, and found again after an interruption."""

import json
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.files import atomically
from optablate_lite.runs.provenance import git_commit

CHECKPOINT_SECONDS = 60.0
_WORK_PER_SAVE = 50  # a large state is saved less often, so that saving takes at most 2% of the time

Tensors = dict[str, Tensor]
Unit = Callable[[Checkpoint], Tensors]
# Computes units somewhere else, and gives each one's name and output as soon as it is known.
Elsewhere = Callable[[Mapping[str, Unit]], Iterator[tuple[str, "Output"]]]


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    git_commit: str | None = None


@dataclass(frozen=True)
class Output:
    tensors: Tensors
    cost: Cost

    def save(self, path: Path) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        cost = json.dumps(asdict(self.cost))
        metadata = {"cost": cost, "checksum": _checksum(tensors)}
        with atomically(path) as partial:
            try:  # straight to the file: a checkpoint can be too large to hold twice
                safetensors.torch.save_file(tensors, partial, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(f"Cannot write {path}: {error}") from error

    @classmethod
    def load(cls, path: Path | None, device: torch.device) -> Self | None:
        """What was saved at `path`, or None if that is absent or damaged and must be computed again."""
        if path is None or not path.exists():
            return None
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                # Copied out of the file, since the rounding of a product depends on its operands' alignment.
                tensors = {name: file.get_tensor(name).clone() for name in names}
                metadata = file.metadata()
            cost = Cost(**json.loads(metadata["cost"]))
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            return None
        if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
            return None
        return cls({name: tensor.to(device) for name, tensor in tensors.items()}, cost)


def _checksum(tensors: Tensors) -> str:
    """The CRC-32 of the tensors' names, shapes and bytes, which is fast enough for gigabytes."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(repr((name, tensor.dtype, list(tensor.shape))).encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.detach().flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)


def run_unit(unit: Unit, seconds: float, state: Checkpoint) -> Tensors:
    """Compute a unit, here or on a worker. If it can stop early, it does so after so many `seconds`."""
    state.deadline = time.monotonic() + seconds
    with default_torch_state():
        return unit(state)


class SavedCheckpoint(Checkpoint):
    """A checkpoint that times its unit, reports its progress and, given a path, is saved now and then."""

    def __init__(self, path: Path | None, device: torch.device, report: Callable[[float], None]) -> None:
        saved = Output.load(path, device) or Output({}, Cost())
        super().__init__(saved.tensors)
        self._path, self._report, self._before = path, report, saved.cost
        self._start = time.monotonic()
        self._due = self._start + CHECKPOINT_SECONDS
        self._cpu_start = time.process_time()

    def cost(self) -> Cost:
        return Cost(
            self._before.seconds + time.monotonic() - self._start,
            self._before.cpu_seconds + time.process_time() - self._cpu_start,
            git_commit(),
        )

    def reached(self, share: float) -> None:
        self._report(share)
        if self._path and (before := time.monotonic()) >= self._due:
            Output(dict(self), self.cost()).save(self._path)
            after = time.monotonic()
            self._due = after + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (after - before))
