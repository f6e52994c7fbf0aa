"""How long a job should take, and how a time limit is shared among its units."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """What a stage is expected to take."""

    units: int
    operations: float  # multiplications and additions, of all its units together
    flexible: bool = False  # its units are fits or searches, which can stop early


class Timetable:
    """Follows a job through its `plan`, on a device that does `speed` operations a second."""

    def __init__(self, plan: Mapping[str, Work], speed: float, deadline: float = math.inf) -> None:
        self._plan = {stage: work for stage, work in plan.items() if work.units}
        self._speed = speed
        self._deadline = deadline  # by `time.monotonic`
        self._waiting = {stage: work.units for stage, work in self._plan.items()}

    def finished(self, stage: str, units: int = 1) -> None:
        if stage in self._waiting:
            self._waiting[stage] = max(0, self._waiting[stage] - units)

    def expected_seconds(self) -> float:
        """For all the units that are still waiting."""
        return self.fixed_seconds() + min(self._seconds(flexible=True), max(0, self.spare_seconds()))

    def fixed_seconds(self) -> float:
        """For the waiting units that cannot stop early, such as scoring."""
        return self._seconds(flexible=False)

    def spare_seconds(self) -> float:
        """What the time limit leaves for fits and searches."""
        return self._deadline - time.monotonic() - self.fixed_seconds()

    def allowance(self, stage: str) -> float:
        """The seconds that the stage's next unit may take: its share of the spare ones."""
        work = self._plan.get(stage)
        if work is None or not work.flexible or math.isinf(self._deadline):
            return math.inf
        own = work.operations / work.units / self._speed
        return self.spare_seconds() * own / max(self._seconds(flexible=True), own, 1e-9)

    def _seconds(self, flexible: bool) -> float:
        operations = sum(
            work.operations * self._waiting[stage] / work.units
            for stage, work in self._plan.items()
            if work.flexible == flexible
        )
        return operations / self._speed


def in_words(seconds: float) -> str:
    """A rough duration, such as "25 minutes"."""
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
