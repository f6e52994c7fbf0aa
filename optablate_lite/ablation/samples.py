"""Which of a task's prompts a job uses, and for what. Circuit jobs choose theirs in the same way."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.data.task import Prompt, Task, first_prompts, listed_prompts, mean_prompts, without_strays
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.models import require_usable
from optablate_lite.engine.weights import Model
from optablate_lite.runs.budget import JobBudget


@dataclass(frozen=True)
class TaskBudget(JobBudget):
    """The base of the budgets of jobs on a `Task`."""

    mean_prompts: int
    validation_prompts: int
    test_prompts: int
    # Whether `test_prompts` limits only a built-in task, so that all of a user's own are scored.
    all_own_test_prompts: bool | None = field(default=None, kw_only=True)

    def with_test_prompts(self, count: int) -> Self:
        return replace(self, test_prompts=count)


@dataclass(frozen=True)
class TaskSamples:
    """The prompts that a job fits on, chooses on and reports on."""

    train: Sequence[Prompt]
    for_means: Sequence[Prompt]
    validation: Sequence[Prompt]
    test: Sequence[Prompt]
    donor: RandomDonor  # which draws from `for_means`
    strays: int  # training and validation prompts that were left out as too short

    @classmethod
    def choose(cls, task: Task, budget: TaskBudget, seed: int) -> Self:
        """Take as many of each split as the budget allows."""
        usual = without_strays(task)
        for_means = mean_prompts(usual, budget.mean_prompts)
        wants_all = task.given_test or (budget.all_own_test_prompts and task.name == "prompts")
        scores_all = wants_all and budget.limits.test_prompts is None
        return cls(
            train=usual.train,
            for_means=for_means,
            validation=usual.validation[: budget.validation_prompts],
            test=task.test if scores_all else task.test[: budget.test_prompts],
            donor=RandomDonor([prompt.tokens for prompt in for_means], operator.index(seed)),
            strays=len(task.train) + len(task.validation) - len(usual.train) - len(usual.validation),
        )

    def listed(self, task: Task) -> list[Prompt]:
        """The prompts to check before the work starts: all that it uses, or a built-in task's first ones."""
        if task.name != "prompts":
            return listed_prompts(task)
        return [*self.train, *self.for_means, *self.validation, *self.test]

    def counts(self) -> dict[str, int]:
        """Count them for a manifest."""
        counts = {"means": len(self.for_means), "validation": len(self.validation), "test": len(self.test)}
        return counts | {"strays": self.strays} if self.strays else counts


def checked_prompts(model: Model, task: Task) -> list[Tokens]:
    """Return the prompts to check an engine on, and refuse a model or a task that no job can take."""
    require_usable(model)
    if not isinstance(task, Task):
        raise ValueError("The task must come from `ioi(model)` or `Task.from_prompts(model, prompts)`.")
    task.encoder.require(model)
    return first_prompts(task)


def task_flags(task: Task) -> str:
    """The flags by which a command line names this task."""
    if task.name != "prompts":
        return f"--task {task.name}"
    return "--prompts FILE --test-prompts FILE" if task.given_test else "--prompts FILE"
