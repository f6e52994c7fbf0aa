"""How much work a job does. A budget is data: every one of them runs the same code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

Budget = TypeVar("Budget")


@dataclass(frozen=True)
class AblationBudget:
    """Upper limits: a task with fewer prompts uses all that it has."""

    name: str
    mean_prompts: int
    test_prompts: int


ABLATION = {
    budget.name: budget
    for budget in (
        AblationBudget("quick", mean_prompts=240, test_prompts=30),
        AblationBudget("book", mean_prompts=1200, test_prompts=420),
        AblationBudget("paper", mean_prompts=10_000, test_prompts=10_000),
    )
}


def choose(kind: str, name: str, known: Mapping[str, Budget]) -> Budget:
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
    return known[name]
