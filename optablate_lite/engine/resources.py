"""The memory and the arithmetic that a job needs, and how much of each the device has."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import torch

from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.layers import Affine
from optablate_lite.engine.plain import AnyEngine
from optablate_lite.engine.transformer import Engine
from optablate_lite.engine.weights import Model

GB = 10**9
_LIBRARIES = 0.8 * GB  # Python, PyTorch and TransformerLens, before any model is loaded
_USUAL_WORKSPACE = 3.5 * GB  # that a job's batches and caches take together, at their usual sizes
_GPU_SHARE = 0.8  # of a GPU's memory; its driver and fragmentation take the rest
_LARGEST_SCALE = 8.0  # larger batches make no GPU faster
_KEPT_WIDTHS = 20  # what a backward pass keeps of one token in one layer, in units of the stream's width
_EFFICIENCY = 0.65  # the share of the plain rate for matrix products that whole jobs reach
_TRIAL_SECONDS = 0.05


@dataclass(frozen=True)
class Footprint:
    """The bytes that a job cannot do without."""

    fixed: int  # for every copy of the weights, and whatever else does not grow with the prompts
    per_token: int  # of the longest prompt, when it is run alone
    longest: int  # tokens
    usual_room: float = math.inf  # what one prompt may take on a CPU, if the user gives no limit

    @classmethod
    def of(cls, model: Model, engine: AnyEngine, prompts: Sequence[Tokens]) -> Self:
        """The footprint of a forward and a backward pass."""
        # The model's own weights, compatibility mode's and the engine's. Each is counted in fp32.
        copies = 3 if isinstance(engine, Engine) else 2
        return cls(
            fixed=copies * 4 * sum(parameter.numel() for parameter in model.parameters()),
            per_token=4 * _KEPT_WIDTHS * model.cfg.d_model * model.cfg.n_layers,
            longest=max(map(len, prompts), default=1),
        )


def memory_scale(footprint: Footprint, device: torch.device, limit: int | None) -> float:
    """The factor by which to change the usual size of every batch and cache.

    It depends on the device's size and not on what is free just now, so a resumed job has the same batches.
    A job whose longest prompt would not fit is refused.
    """
    on_gpu = device.type == "cuda"
    resident = footprint.fixed + (0 if on_gpu else _LIBRARIES)
    if limit is not None:
        room = limit - resident
    elif on_gpu:
        room = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory - resident
    else:
        _require_room(footprint, resident, footprint.usual_room)
        return 1.0
    _require_room(footprint, resident, room)
    spare = room - footprint.per_token * footprint.longest
    return min(spare / _USUAL_WORKSPACE, _LARGEST_SCALE if on_gpu else 1.0)


def _require_room(footprint: Footprint, resident: float, room: float) -> None:
    needed = footprint.per_token * footprint.longest
    if needed <= room:
        return
    total = (resident + needed) / GB + 0.1  # rounded up
    tokens = int(room // footprint.per_token)
    fitting = (
        f"Prompts of up to {tokens:,} tokens would fit." if tokens > 1 else "The model alone needs more."
    )
    raise ValueError(
        f"With a prompt of {footprint.longest:,} tokens, this job needs about {total:.1f} GB of memory, and "
        f"its limit is {(resident + room) / GB:.1f} GB. {fitting} If the device has the memory, allow it "
        f"with Budget(memory={total:.1f}) or --memory {total:.1f}."
    )


class HasBytes(Protocol):
    """Anything that knows its own size."""

    @property
    def nbytes(self) -> int: ...


Cached = TypeVar("Cached", bound=HasBytes | Sequence[HasBytes])


class Cache(Generic[Cached]):
    """Keeps the first values that fit in `room` bytes, and computes the rest each time.

    Batches come round in a cycle, so putting out old values for new ones would never give a hit.
    """

    def __init__(self, room: float) -> None:
        self._room = room
        self._kept: dict[Hashable, Cached] = {}

    def get(self, key: Hashable, compute: Callable[[], Cached]) -> Cached:
        """Return the value that is kept under `key`, or else compute it."""
        if key in self._kept:
            return self._kept[key]
        value = compute()
        size = _size(value)
        if size <= self._room:
            self._kept[key] = value
            self._room -= size
        return value


def _size(value: HasBytes | Sequence[HasBytes]) -> int:
    return sum(map(_size, value)) if isinstance(value, Sequence) else value.nbytes


@dataclass(frozen=True)
class Operations:
    """A model's multiplications and additions. A backward pass takes as many as a forward one."""

    block: float  # for one token
    unembed: float  # for one token
    n_layers: int
    mean_length: float  # of the job's prompts
    mean_scored: float = 1  # of their positions

    @classmethod
    def of(cls, model: Model, prompts: Sequence[Tokens], mean_scored: float = 1) -> Self:
        """Count them from the model's shape."""
        cfg = model.cfg
        mlp_widths = (3 if cfg.gated_mlp else 2) * (cfg.d_mlp or 4 * cfg.d_model)
        attention_widths = 4 * cfg.n_heads * cfg.d_head
        return cls(
            block=2 * cfg.d_model * (attention_widths + mlp_widths),
            unembed=2 * cfg.d_model * cfg.d_vocab,
            n_layers=cfg.n_layers,
            mean_length=sum(map(len, prompts)) / max(1, len(prompts)),
            mean_scored=mean_scored,
        )

    def forward(self, tokens: float | None = None, layers: float | None = None) -> float:
        """The operations for one prediction: by default of an average prompt, through all the layers."""
        tokens = self.mean_length if tokens is None else tokens
        layers = self.n_layers if layers is None else layers
        return tokens * self.block * layers + self.mean_scored * self.unembed


@torch.no_grad()
def operations_per_second(device: torch.device) -> float:
    """The rate that a job can expect on this device, timed on one product like an MLP's."""
    affine = Affine(torch.ones(768, 3072, device=device), torch.ones(3072, device=device))
    rows = torch.ones(256, 768, device=device)
    affine.forward(rows)[0, 0].item()  # the first call sets up its kernel
    began = time.perf_counter()
    calls = 0
    elapsed = 0.0
    while elapsed < _TRIAL_SECONDS:
        affine.forward(rows)[0, 0].item()  # reading a number waits for a GPU
        calls += 1
        elapsed = time.perf_counter() - began
    return _EFFICIENCY * calls * 2 * len(rows) * affine.weight.numel() / elapsed
