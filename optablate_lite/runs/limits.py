"""`Budget`: a named budget with some of its limits changed. Nothing here needs torch."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

_UNITS = {"mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Budget:
    """A named budget with single limits changed, for the argument `budget` of any job.

    Args:
        base: "auto", "quick", "book" or "paper".
        steps: Each fit or search takes this many gradient steps, and does not stop when it has converged.
        test_prompts: At most this many test prompts, facts or windows are scored.
        seconds: Fits and searches stop early, so that the job ends after about this long.
        memory: Batches and caches shrink to stay within this much: gigabytes as in 6, or text as in "6 GB".
    """

    base: str = "auto"
    steps: int | None = None
    test_prompts: int | None = None
    seconds: float | None = None
    memory: float | str | None = None

    def __post_init__(self) -> None:
        for name, least in (("steps", 0), ("test_prompts", 1)):
            count = getattr(self, name)
            if count is not None and not (isinstance(count, Integral) and int(count) >= least):
                raise ValueError(f"A budget's {name} must be a whole number from {least} up, not {count!r}.")
        if self.seconds is not None and not _is_positive(self.seconds):
            raise ValueError(f"A budget's seconds must be a number above 0, not {self.seconds!r}.")
        self.memory_bytes()

    def memory_bytes(self) -> int | None:
        """The memory limit in bytes, or None."""
        if self.memory is None:
            return None
        parts = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d+)?) *(|mb|gb|mib|gib)", str(self.memory).strip().lower())
        if parts and _is_positive(amount := float(parts[1])):
            if parts[2]:
                return int(amount * _UNITS[parts[2]])
            if amount < 1000:
                return int(amount * _UNITS["gb"])
            if amount >= 10**8:  # no machine has so many gigabytes
                return int(amount)
        raise ValueError(f"A budget's memory is a size such as '6 GB' or '500 MB', not {self.memory!r}.")


def _is_positive(number: object) -> bool:
    return isinstance(number, Real) and 0 < float(number) < math.inf
