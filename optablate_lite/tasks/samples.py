"""Which of a task's prompts a run uses, and how a manifest identifies them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from optablate_lite.engine.batch import Tokens
from optablate_lite.tasks.generated import Generated
from optablate_lite.tasks.task import Prompt, Task

_HASHED = 30  # of each generated split; they fix its templates, words, tokeniser and seed
STRAY_SHARE = 0.05


def without_strays(task: Task) -> Task:
    """The task, without the strays among its training and validation prompts.

    A per-position constant has no more rows than its shortest prompt has tokens, so one very short prompt
    would coarsen it for all the others. *Strays* are the shortest of the user's prompts, if those of their
    length and below are no more than one in twenty. Strays among the test prompts are still scored.
    """
    if isinstance(task.train, Generated):
        return task
    listed = [*task.train, *task.validation, *(() if task.given_test else task.test)]
    lengths = sorted(map(len, {prompt.tokens for prompt in listed}))
    shortest = lengths[int(STRAY_SHARE * len(lengths))] if lengths else 0
    train = [prompt for prompt in task.train if len(prompt.tokens) >= shortest]
    validation = [prompt for prompt in task.validation if len(prompt.tokens) >= shortest]
    return replace(task, train=train, validation=validation)


def mean_prompts(task: Task, limit: int) -> Sequence[Prompt]:
    """The prompts that means are taken over, and that resampling draws from."""
    return [*task.train, *task.validation] if task.given_test else task.train[:limit]


def first_prompts(task: Task) -> list[Tokens]:
    """The tokens of all the user's prompts and counterfactuals, or of a built-in task's first few."""
    limit = _HASHED if isinstance(task.train, Generated) else None
    prompts = [prompt for split in (task.train, task.validation, task.test) for prompt in split[:limit]]
    counterfactuals = [prompt.counterfactual for prompt in prompts if prompt.counterfactual]
    return [prompt.tokens for prompt in prompts] + counterfactuals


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
