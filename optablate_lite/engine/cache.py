"""Work that is worth keeping, while there is room."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized | Sequence[Sized])


class Cache(Generic[Value]):
    """Keeps the first values that fit in `room` bytes, and computes the rest each time.

    Batches come round in a cycle, so putting out old values for new ones would never give a hit.
    """

    def __init__(self, room: float) -> None:
        self._room, self._kept = room, dict[Hashable, Value]()

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key in self._kept:
            return self._kept[key]
        if (size := _size(value := compute())) <= self._room:
            self._kept[key], self._room = value, self._room - size
        return value


def _size(value: Sized | Sequence[Sized]) -> int:
    return sum(map(_size, value)) if isinstance(value, Sequence) else value.nbytes
