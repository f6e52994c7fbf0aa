"""How much work `trace` does under each named budget."""

from dataclasses import dataclass, replace
from typing import Self

from optablate_lite.optimize.loop import Plateau, Schedule
from optablate_lite.runs.budget import JobBudget
from optablate_lite.tracing.oat import VectorFit

# The rules by which `auto` stops. Under any budget, a window's fit has converged if it meets the second.
FIRST_VECTOR_PLATEAU = Plateau(steps=150, gain=0.01)
VECTOR_PLATEAU = Plateau(steps=30, gain=0.02)  # its gain is a share of the loss with nothing restored


@dataclass(frozen=True)
class TracingBudget(JobBudget):
    """The facts and the steps of one `trace` job."""

    facts: int  # that the model completes
    validation_facts: int
    test_facts: int
    draws: int  # of the noise
    start: VectorFit  # of the first vector: from the mean subject embedding, with nothing restored
    vectors: VectorFit  # of each window's vector: from the first vector or the mean, whichever is better

    def with_steps(self, steps: int) -> Self:
        """The first vector keeps its own schedule, so that more steps go to every window alike."""
        return replace(self, vectors=replace(self.vectors, schedule=self.vectors.schedule.exactly(steps)))

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_facts=count)


BUDGETS = {
    "auto": TracingBudget(
        "auto",
        facts=2000,
        validation_facts=160,
        test_facts=200,
        draws=5,
        start=VectorFit(
            Schedule(2000, check_every=50, averaged=True, plateau=FIRST_VECTOR_PLATEAU), 0.1, "scaled_adam"
        ),
        vectors=VectorFit(Schedule(600, check_every=30, averaged=True, plateau=VECTOR_PLATEAU), 0.012),
    ),
    "quick": TracingBudget(
        "quick",
        facts=480,
        validation_facts=60,
        test_facts=100,
        draws=5,
        start=VectorFit(Schedule(100, check_every=25, averaged=True), 0.1, "scaled_adam"),
        vectors=VectorFit(Schedule(16, check_every=8, averaged=True), 0.012),
    ),
    "book": TracingBudget(
        "book",
        facts=2000,
        validation_facts=160,
        test_facts=200,
        draws=5,
        start=VectorFit(Schedule(400, check_every=50, averaged=True), 0.1, "scaled_adam"),
        vectors=VectorFit(Schedule(60, check_every=30, averaged=True), 0.012),
    ),
    "paper": TracingBudget(
        "paper",
        facts=100_000,
        validation_facts=500,
        test_facts=40_000,
        draws=5,
        start=VectorFit(Schedule(0, check_every=1), 0.0, "adam"),
        vectors=VectorFit(Schedule(1000, check_every=100), 0.001, "adam"),
    ),
}
