"""How much work the lens functions and `elicit` do under each named budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from optablate_lite.optimize.loop import Plateau, Schedule
from optablate_lite.runs.budget import JobBudget

# The rules by which `auto` stops. Under any budget, a fit is reported as converged if it meets its rule.
PLATEAUS = {"tuned": Plateau(steps=160, gain=0.015), "oca": Plateau(steps=40, gain=0.015)}


@dataclass(frozen=True)
class LensFitBudget:
    """The steps and the samples that fit one lens at one layer."""

    schedule: Schedule
    # A step solves for so many unknowns for each sample in its batch. See `curvature.damped_gains`.
    unknowns_per_sample: float = field(metadata={"saved_as": "unknowns"})
    start_samples: int  # for the regression from which the tuned lens starts
    curvature_samples: int


@dataclass(frozen=True)
class LensBudget(JobBudget):
    """The windows of text and the steps of one lens job."""

    train_windows: int  # the steps go round so many
    positions: int  # the last so many of each training window are samples
    batch_size: int = field(metadata={"saved_as": "batch"})  # in samples
    shortlist: int  # how many tokens of the vocabulary a step reads
    mean_windows: int
    validation_windows: int
    test_windows: int
    fits: Mapping[str, LensFitBudget]  # by lens
    directions: int  # of each intervention
    intervened_windows: int

    def with_steps(self, steps: int) -> Self:
        fits = {lens: replace(fit, schedule=fit.schedule.exactly(steps)) for lens, fit in self.fits.items()}
        return replace(self, fits=fits)

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_windows=count)


def _fits(tuned: Schedule, oca: Schedule, curvature_samples: int) -> dict[str, LensFitBudget]:
    """Give both lenses their schedules. A step of the tuned lens is much the cheaper, so it takes more."""
    start_samples = 16 * curvature_samples
    return {
        "tuned": LensFitBudget(tuned, 3.0, start_samples, curvature_samples),
        "oca": LensFitBudget(oca, 0.4, start_samples, curvature_samples),
    }


_BOOK = LensBudget(
    "book",
    train_windows=12_800,
    positions=24,
    batch_size=384,
    shortlist=4096,
    mean_windows=2048,
    validation_windows=512,
    test_windows=1024,
    fits=_fits(
        tuned=Schedule(960, check_every=160, averaged=True),
        oca=Schedule(120, check_every=20, averaged=True),
        curvature_samples=3072,
    ),
    directions=64,
    intervened_windows=64,
)

BUDGETS = {
    "auto": replace(
        _BOOK,
        name="auto",
        fits=_fits(
            tuned=Schedule(9600, check_every=80, averaged=True, plateau=PLATEAUS["tuned"]),
            oca=Schedule(1200, check_every=20, averaged=True, plateau=PLATEAUS["oca"]),
            curvature_samples=3072,
        ),
    ),
    "quick": LensBudget(
        "quick",
        train_windows=384,
        positions=24,
        batch_size=256,
        shortlist=4096,
        mean_windows=256,
        validation_windows=128,
        test_windows=256,
        fits=_fits(
            tuned=Schedule(72, check_every=36, averaged=True),
            oca=Schedule(32, check_every=16, averaged=True),
            curvature_samples=1024,
        ),
        directions=16,
        intervened_windows=16,
    ),
    "book": _BOOK,
    "paper": LensBudget(
        "paper",
        train_windows=3_000_000,
        positions=1,
        batch_size=128,
        shortlist=10**6,
        mean_windows=10_000,
        validation_windows=1024,
        test_windows=10_000,
        fits=_fits(
            tuned=Schedule(60_000, check_every=2000, averaged=True),
            oca=Schedule(30_000, check_every=1000, averaged=True),
            curvature_samples=12_800,
        ),
        directions=256,
        intervened_windows=256,
    ),
}


@dataclass(frozen=True)
class ElicitBudget(JobBudget):
    """The prompts of one `elicit` job, for each data set."""

    prefixes: int
    queries: int  # that share each prefix

    def with_test_prompts(self, count: int) -> Self:
        """Intervals are over prefixes, so it is their queries that become fewer."""
        prefixes = max(2, min(self.prefixes, count))
        queries = max(1, min(self.queries, count // prefixes))
        return replace(self, prefixes=max(2, count // queries), queries=queries)


ELICITATION_BUDGETS = {
    "auto": ElicitBudget("auto", prefixes=20, queries=20),
    "quick": ElicitBudget("quick", prefixes=12, queries=10),
    "book": ElicitBudget("book", prefixes=20, queries=20),
    "paper": ElicitBudget("paper", prefixes=2000, queries=1),
}
