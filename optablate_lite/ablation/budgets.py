"""How much work `ablate` and `screen` do under each named budget."""

from dataclasses import dataclass, replace
from typing import Self

from optablate_lite.ablation.samples import TaskBudget
from optablate_lite.optimize.loop import Plateau, Schedule

# The rules by which `auto` stops. Under any budget, a fit is reported as converged if it meets its rule.
COMPONENT_PLATEAU = Plateau(steps=20, gain=0.03)
SET_PLATEAU = Plateau(steps=60, gain=0.03)  # with no fast start, the first steps are the least sure
ADAM_PLATEAU = Plateau(steps=500, gain=0.02)


@dataclass(frozen=True)
class AblationBudget(TaskBudget):
    """The prompts and the steps of one `ablate` job."""

    optimizer: str  # unless the user names the other
    start_samples: int  # of the fast start
    min_gap: float  # in nats; where the mean costs less, the fast start is left as it is
    fast: Schedule  # for steps after a fast start
    adam: Schedule
    stepwise: Schedule | None = None  # for sets and plain hooks; by default, as many steps as Adam's
    # The start serves all components at once, so it pays to take this many samples for each, if that is more.
    start_samples_each: int | None = None

    def with_steps(self, steps: int) -> Self:
        fast = self.fast.exactly(steps)
        return replace(self, fast=fast, adam=self.adam.exactly(steps), stepwise=fast, min_gap=0.0)

    def stepwise_schedule(self) -> Schedule:
        """The schedule for a target that has no fast start."""
        return self.stepwise or replace(self.adam, averaged=True, min_gain=self.fast.min_gain)


BUDGETS = {
    "auto": AblationBudget(
        "auto",
        mean_prompts=600,
        validation_prompts=120,
        test_prompts=420,
        optimizer="fast",
        start_samples=1200,
        min_gap=0.0,
        fast=Schedule(1000, check_every=20, averaged=True, plateau=COMPONENT_PLATEAU),
        adam=Schedule(10_000, check_every=250, plateau=ADAM_PLATEAU),
        stepwise=Schedule(2000, check_every=20, averaged=True, plateau=SET_PLATEAU),
        start_samples_each=77,
        all_own_test_prompts=True,
    ),
    "quick": AblationBudget(
        "quick",
        mean_prompts=240,
        validation_prompts=30,
        test_prompts=30,
        optimizer="fast",
        start_samples=1200,
        min_gap=0.01,
        fast=Schedule(24, check_every=8, averaged=True, min_gain=0.02),
        adam=Schedule(100, check_every=25),
    ),
    "book": AblationBudget(
        "book",
        mean_prompts=1200,
        validation_prompts=240,
        test_prompts=420,
        optimizer="fast",
        start_samples=48_000,
        min_gap=0.0,
        fast=Schedule(200, check_every=40, averaged=True, min_gain=0.01),
        adam=Schedule(2000, check_every=250),
    ),
    "paper": AblationBudget(
        "paper",
        mean_prompts=10_000,
        validation_prompts=1200,
        test_prompts=10_000,
        optimizer="adam",
        start_samples=120_000,
        min_gap=0.0,
        fast=Schedule(2000, check_every=200, averaged=True),
        adam=Schedule(10_000, check_every=1000),
    ),
}


@dataclass(frozen=True)
class ScreenBudget(TaskBudget):
    """The prompts of one `screen` job, which takes no steps."""

    fit_samples: int  # for the regression that gives the optimal constants


SCREEN_BUDGETS = {
    "auto": ScreenBudget("auto", 300, 90, 420, fit_samples=600, all_own_test_prompts=True),
    "quick": ScreenBudget("quick", 120, 30, 120, fit_samples=240),
    "book": ScreenBudget("book", 1200, 240, 420, fit_samples=900),
    "paper": ScreenBudget("paper", 10_000, 1200, 10_000, fit_samples=1800),
}
