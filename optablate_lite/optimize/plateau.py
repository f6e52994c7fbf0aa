"""When a fit has converged."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plateau:
    """A fit has converged once its last `steps` lowered the best validation loss by under a share `gain`."""

    steps: int
    gain: float
    floor: float = 1e-7  # a loss below this counts as this large, so that a vanishing loss converges too

    def reached(self, checks: Sequence[Sequence[float]]) -> bool:
        """Each of the `checks` begins with a step and the validation loss there. The first is the start."""
        if not checks:
            return False
        earlier = [loss for step, loss, *_ in checks if step <= checks[-1][0] - self.steps]
        if not earlier:
            return False
        best = min(loss for _, loss, *_ in checks)
        return min(earlier) - best < self.gain * max(abs(min(earlier)), self.floor)
