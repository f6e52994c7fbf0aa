"""Units of work: each is computed once, saved whole, and found again after an interruption."""

import json
import math
import shutil
import subprocess
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import safetensors.torch
import torch

from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.optimize.checkpoint import Checkpoint, Tensors, from_tensors, to_tensors
from optablate_lite.runs.folder import atomically

CHECKOUT = Path(__file__).parents[2]
CHECKPOINT_SECONDS = 60.0
_WORK_PER_SAVE = 50  # a large state is saved less often, so that saving takes at most 2% of the time
CHECKPOINT_SUFFIX = ".checkpoint.safetensors"
MILESTONE_SUFFIX = ".milestone.safetensors"
_CHECKPOINT_LAYOUT = "3"  # a checkpoint with any other layout is passed over, and its unit starts again

Found = TypeVar("Found")
# A unit computes one value, which may be anything that `to_tensors` takes. It seeds its own random draws,
# so that the order of units does not matter.
Unit = Callable[[Checkpoint], Found]


@cache
def git_commit() -> str | None:
    """The commit of the checkout that the package runs from, or None for an installed copy."""
    if not (CHECKOUT / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    described = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    return described.stdout.strip() or None


@dataclass(frozen=True)
class Cost:
    """How long a unit took, and which code computed it."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0
    git_commit: str | None = None


def total_cost(costs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up some costs, as a manifest holds them."""
    return {key: round(sum(cost[key] for cost in costs), 1) for key in ("seconds", "cpu_seconds")}


@dataclass(frozen=True)
class Output:
    """A unit's value and its cost."""

    value: Any
    cost: Cost

    def save(self, path: Path) -> None:
        """Write it whole, or not at all."""
        _write(path, to_tensors(self.value), {"cost": json.dumps(asdict(self.cost))})

    @classmethod
    def load(cls, path: Path | None, kind: object, device: torch.device) -> Self | None:
        """Read a value of this `kind`, or return None if it is absent or damaged and must be computed.

        A kind whose tensors have been renamed since a release has a function `upgraded` for the old names.
        """
        try:
            tensors, metadata = _read(path, device)
            if hasattr(kind, "upgraded"):
                tensors = kind.upgraded(tensors)
            return cls(from_tensors(kind, tensors), Cost(**json.loads(metadata["cost"])))
        except (KeyError, TypeError, ValueError):
            return None


class SavedCheckpoint(Checkpoint):
    """A checkpoint that times its unit, reports its progress, and is saved now and then.

    Args:
        path: Where the unit's output will go. The checkpoint and the latest milestone are saved beside it.
    """

    def __init__(
        self, path: Path | None, device: torch.device, seconds: float, report: Callable[[float], None]
    ) -> None:
        tensors, metadata = _read(path and path.with_suffix(CHECKPOINT_SUFFIX), device)
        if not tensors:
            tensors, metadata = _read(path and path.with_suffix(MILESTONE_SUFFIX), device)
        resumes = metadata.get("layout") == _CHECKPOINT_LAYOUT
        super().__init__(tensors if resumes else None, seconds)
        self._earlier_cost = Cost(**json.loads(metadata["cost"])) if resumes else Cost()
        self._path = path
        self._report = report
        self._began = time.monotonic()
        self._began_cpu = time.process_time()
        self._due = self._began + CHECKPOINT_SECONDS

    def cost(self) -> Cost:
        """The unit's cost so far, with that of its earlier attempts."""
        return Cost(
            seconds=self._earlier_cost.seconds + time.monotonic() - self._began,
            cpu_seconds=self._earlier_cost.cpu_seconds + time.process_time() - self._began_cpu,
            git_commit=git_commit(),
        )

    def reached(self, share: float) -> None:
        self._report(share)
        before = time.monotonic()
        if self._path is None or before < self._due:
            return
        self._save(self._path.with_suffix(CHECKPOINT_SUFFIX), self.tensors())
        after = time.monotonic()
        self._due = after + max(CHECKPOINT_SECONDS, _WORK_PER_SAVE * (after - before))

    def milestone(self, **states: object) -> None:
        if self._path is not None:
            self._save(self._path.with_suffix(MILESTONE_SUFFIX), to_tensors(states))

    def _save(self, path: Path, tensors: Tensors) -> None:
        _write(path, tensors, {"cost": json.dumps(asdict(self.cost())), "layout": _CHECKPOINT_LAYOUT})


@dataclass(frozen=True)
class TimedUnit:
    """A unit with all that it needs to run, here or on a worker."""

    unit: Unit[Any]
    device: torch.device
    seconds: float = math.inf  # after which it stops early, if it can

    def compute(
        self, path: Path | None = None, report: Callable[[float], None] = lambda share: None
    ) -> Output:
        """Compute the unit whose output belongs at `path`, going on from its checkpoint if it has one."""
        with default_torch_state():
            checkpoint = SavedCheckpoint(path, self.device, self.seconds, report)
            return Output(self.unit(checkpoint), checkpoint.cost())


def _write(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    on_cpu: Tensors = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # Safetensors refuses tensors that share memory, as two parts of one state may.
        storage = tensor.untyped_storage().data_ptr()
        on_cpu[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with atomically(path) as partial:
        try:  # straight to the file, since a checkpoint can be too large to hold twice
            safetensors.torch.save_file(on_cpu, partial, metadata | {"checksum": _checksum(on_cpu)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error


def _read(path: Path | None, device: torch.device) -> tuple[Tensors, dict[str, str]]:
    """Read a file's tensors and metadata. Both are empty if it is absent or damaged."""
    if path is None or not path.exists():
        return {}, {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            # Copied out of the file, since the rounding of a product depends on its operands' alignment.
            tensors = {name: file.get_tensor(name).clone() for name in names}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError:
        return {}, {}
    if "checksum" in metadata and metadata["checksum"] != _checksum(tensors):
        return {}, {}
    return {name: tensor.to(device) for name, tensor in tensors.items()}, metadata


def _checksum(tensors: Tensors) -> str:
    """The CRC-32 of the tensors' names, shapes and bytes, which is fast enough for gigabytes."""
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(repr((name, tensor.dtype, list(tensor.shape))).encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, crc)
    return str(crc)
