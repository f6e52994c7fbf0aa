"""How much work a job does. A budget is data: every one of them runs the same code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from optablate_lite.optimize.loop import Schedule

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class AblationBudget:
    """Upper limits: a task with fewer prompts uses all that it has."""

    name: str
    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    optimizer: str  # unless the user names the other
    start_samples: int
    min_gap: float  # in nats; where the mean costs less, the fast start is left as it is
    fast: Schedule
    adam: Schedule


ABLATION = {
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


def choose(kind: str, name: str, known: Mapping[str, Choice]) -> Choice:
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
    return known[name]
