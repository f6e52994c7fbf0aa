"""Which of a task's prompts a run uses, and how a manifest identifies them."""

import hashlib
from collections.abc import Sequence

from optablate_lite.tasks.generated import Generated
from optablate_lite.tasks.task import Prompt, Task

_HASHED = 30  # of each generated split; they fix its templates, words, tokeniser and seed


def mean_prompts(task: Task, limit: int) -> Sequence[Prompt]:
    """The prompts that means are taken over, and that resampling draws from."""
    return [*task.train, *task.validation] if task.given_test else task.train[:limit]


def scored_prompts(task: Task, limit: int) -> Sequence[Prompt]:
    return task.test if task.given_test else task.test[:limit]


def describe_task(task: Task) -> dict[str, str | int]:
    """Its source, how it was split, and a hash of its tokens. No text."""
    digest, generated = hashlib.sha256(), isinstance(task.train, Generated)
    for split in (task.train, task.validation, task.test):
        prompts = split[:_HASHED] if generated else split
        digest.update(repr([(prompt.tokens, prompt.counterfactual) for prompt in prompts]).encode())
    if generated:
        source, sampling = (
            "templates in optablate_lite.tasks",
            "drawn at random; a text's hash fixes its split",
        )
    elif task.given_test:
        source, sampling = "the user's prompts", "test prompts given; a fifth of the others for validation"
    else:
        source, sampling = "the user's prompts", "a quarter for testing; a fifth of the others for validation"
    return {
        "name": task.name,
        "source": source,
        "sampling": sampling,
        "seed": task.seed,
        "sha256": digest.hexdigest(),
    }
