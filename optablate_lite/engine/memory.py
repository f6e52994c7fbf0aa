"""How large a job's batches and caches may be, on this device and within the user's limit."""

from dataclasses import dataclass

import torch

GB = 10**9
_LIBRARIES = 0.8 * GB  # Python, PyTorch and TransformerLens, before any model is loaded
_USUAL = 3.5 * GB  # that a job's batches and caches take together, at their usual sizes
_GPU_SHARE = 0.8  # of a GPU's memory; its driver and fragmentation take the rest
_LARGEST_SCALE = 8.0  # larger batches make no GPU faster


@dataclass(frozen=True)
class Footprint:
    """The bytes that a job cannot do without."""

    weights: int  # every copy of them
    per_token: int  # of the longest prompt, when it is run alone
    longest: int  # tokens
    # With no limit given, what one prompt may take on a CPU. By default, whatever it needs.
    usual_room: float = float("inf")


def memory_scale(footprint: Footprint, device: torch.device, limit: int | None) -> float:
    """The factor by which to change the usual size of every batch and cache.

    It depends on the device's size and not on what is free just now, so a resumed job has the same batches.
    A job whose longest prompt would not fit is refused.
    """
    on_gpu = device.type == "cuda"
    resident = footprint.weights + (0 if on_gpu else _LIBRARIES)
    if limit is not None:
        room = limit - resident
    elif on_gpu:
        room = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory - resident
    else:
        _require_room(footprint, resident, footprint.usual_room)
        return 1.0
    _require_room(footprint, resident, room)
    spare = room - footprint.per_token * footprint.longest
    return min(spare / _USUAL, _LARGEST_SCALE if on_gpu else 1.0)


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
