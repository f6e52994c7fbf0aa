"""A task: prompts to fit on (train), to choose on (validation) and to report on (test).

This file defines `Prompt` and `Task`, splits a user's prompts into a task, and says which of a task's
prompts a run uses. The built-in tasks draw their prompts on demand, as `generated.py` describes.
"""

import hashlib
import operator
import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.text import quote
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.weights import Model

MIN_PROMPTS = 5
TEST_SHARE = 0.25
VALIDATION_SHARE = 0.2  # of what is not for testing
STRAY_SHARE = 0.05

# The first prompts of a generated split identify it, since they fix its templates, words, tokeniser and seed.
_IDENTIFYING_PROMPTS = 30


def stable_hash(*parts: object) -> int:
    """Return a 63-bit hash of the parts' `repr`, which is the same in every process."""
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


class PromptRecord(NamedTuple):
    """A prompt as the user gave it, before it is tokenised."""

    where: str  # its place in a file or a list, for messages
    text: str
    counterfactual: str | None


@dataclass(frozen=True)
class Prompt:
    """A prompt's text and tokens, and its counterfactual's tokens.

    IOI also gives the right next token (`answer`) and the wrong one (`distractor`).
    """

    text: str
    tokens: Tokens
    counterfactual: Tokens | None = None
    answer: int | None = None
    distractor: int | None = None


@dataclass(frozen=True)
class Task:
    """A subtask's prompts. Make one with `ioi`, `greater_than` or `Task.from_prompts`.

    `train`, `validation` and `test` are sequences of prompts. Each has its `text`, its `tokens` and its
    `counterfactual`'s, and in IOI the tokens `answer` and `distractor`.
    """

    name: str
    train: Sequence[Prompt] = field(repr=False)
    validation: Sequence[Prompt] = field(repr=False)
    test: Sequence[Prompt] = field(repr=False)
    encoder: Encoder = field(repr=False)
    seed: int
    # The user chose the test prompts, so no budget trims them, and means are over all the others.
    given_test: bool = field(default=False, repr=False)

    def tokenize(self, text: str) -> Int[Tensor, "1 pos"]:
        """Return one prompt's tokens, after exactly one BOS, as constants and hooks expect them."""
        return torch.tensor([self.encoder(text)], device=self.encoder.device)

    @classmethod
    def from_prompts(
        cls,
        model: Model,
        prompts: Iterable[str],
        counterfactuals: Iterable[str] | None = None,
        *,
        test_prompts: Iterable[str] | None = None,
        test_counterfactuals: Iterable[str] | None = None,
        seed: int = 0,
    ) -> "Task":
        """Make a task of your own prompts.

        Without `test_prompts`, a quarter are held out, with repeats kept on one side.
        """
        test_records = None
        if test_prompts is not None:
            test_records = _prompt_records("test_prompts", test_prompts, test_counterfactuals)
        elif test_counterfactuals is not None:
            raise ValueError("test_counterfactuals need test_prompts.")
        records = _prompt_records("prompts", prompts, counterfactuals)
        return task_from_records(model, "prompts", records, test_records, seed)


def task_to_score(model: Model, prompts: Iterable[str]) -> Task:
    """Return a task whose prompts are all for testing, for constants that were fitted elsewhere."""
    test_records = _prompt_records("prompts", prompts, None)
    # Between this function and the user's call are `score_constants` and its decorator.
    return task_from_records(model, "prompts", [], test_records, seed=0, stacklevel=5)


def task_from_records(
    model: Model,
    source: str,
    records: Sequence[PromptRecord],
    test_records: Sequence[PromptRecord] | None,
    seed: int,
    *,
    stacklevel: int = 3,
) -> Task:
    """Tokenise a user's prompts and split them. The split does not depend on their order.

    Without `test_records`, a quarter of the distinct prompts are for testing. A fifth of the others are for
    validation. `source` names the prompts in messages, and `stacklevel` points warnings at the user's call.
    """
    encoder = Encoder(model)
    seed = operator.index(seed)
    prompts = _encode_prompts(encoder, records)
    # Ordering by a hash of the tokens shuffles the prompts, keeps repeats together and ignores their order.
    prompts.sort(key=lambda prompt: (stable_hash(seed, prompt.tokens), prompt.counterfactual or ()))
    distinct = {prompt.tokens for prompt in prompts}

    if test_records is None:
        if len(distinct) < MIN_PROMPTS:
            raise ValueError(
                f"{source}: {len(distinct)} distinct prompts are too few to split into training, validation "
                f"and test. Give at least {MIN_PROMPTS}, or give the test prompts separately."
            )
        prompts, test = _hold_out(prompts, TEST_SHARE, at_least=2)
    else:
        test = _encode_prompts(encoder, test_records)
        leaked = sum(prompt.tokens in distinct for prompt in test)
        if leaked:
            message = f"{leaked} test prompt(s) are training prompts too, so fitted gaps may be too low."
            warnings.warn(message, stacklevel=stacklevel)
    train, validation = _hold_out(prompts, VALIDATION_SHARE)

    # A budget takes the first few prompts of a split, which must not be copies of one.
    random.Random(seed).shuffle(train)
    random.Random(seed).shuffle(validation)
    if test_records is None:
        random.Random(seed).shuffle(test)

    ending_in_space = [where for where, text, _ in (*records, *(test_records or ())) if text.endswith(" ")]
    if ending_in_space:
        warnings.warn(
            f"{len(ending_in_space)} prompt(s) end in a space (first: {ending_in_space[0]}). They are kept "
            "as they are, but the space changes the last token, and so what the model predicts.",
            stacklevel=stacklevel,
        )
    return Task("prompts", train, validation, test, encoder, seed, given_test=test_records is not None)


def _prompt_records(
    name: str, prompts: Iterable[str], counterfactuals: Iterable[str] | None
) -> list[PromptRecord]:
    """Pair a list of prompts with their counterfactuals. `name` is the argument that held the prompts."""
    if isinstance(prompts, str) or isinstance(counterfactuals, str):
        raise ValueError(f"Give {name} and their counterfactuals as lists of strings, not as one string.")
    texts = list(prompts)
    others: Sequence[str | None] = [None] * len(texts) if counterfactuals is None else list(counterfactuals)
    if not texts:
        raise ValueError(
            f"There are no {name}. Give at least {MIN_PROMPTS} to split, or one and a test prompt."
        )
    if len(others) != len(texts):
        raise ValueError(f"There are {len(texts)} {name} but {len(others)} counterfactuals.")
    return [
        PromptRecord(f"{name}, row {number}", text, counterfactual)
        for number, (text, counterfactual) in enumerate(zip(texts, others, strict=True), 1)
    ]


def _encode_prompts(encoder: Encoder, records: Sequence[PromptRecord]) -> list[Prompt]:
    """Tokenise prompts, of which all or none have a counterfactual of their own length."""
    have_counterfactuals = any(record.counterfactual is not None for record in records)
    prompts = []
    for where, text, counterfactual_text in records:
        tokens = encoder(text, f"{where}: the prompt")
        if not have_counterfactuals:
            prompts.append(Prompt(text, tokens))
            continue
        if counterfactual_text is None:
            raise ValueError(
                f"{where}: the counterfactual is missing. Give one for every prompt, or for none."
            )
        counterfactual = encoder(counterfactual_text, f"{where}: the counterfactual")
        if len(counterfactual) != len(tokens):
            raise ValueError(
                f"{where}: the prompt has {len(tokens) - 1} tokens, {quote(encoder.pieces(tokens))}, but its "
                f"counterfactual has {len(counterfactual) - 1}, {quote(encoder.pieces(counterfactual))}. "
                "They must be equally long."
            )
        prompts.append(Prompt(text, tokens, counterfactual))
    return prompts


def _hold_out(prompts: list[Prompt], share: float, at_least: int = 0) -> tuple[list[Prompt], list[Prompt]]:
    """Return the prompts that remain, and those held out: every copy of the first `share` of them."""
    distinct = list(dict.fromkeys(prompt.tokens for prompt in prompts))
    count = max(at_least, round(share * len(distinct)))
    held_tokens = set(distinct[:count])
    remaining = [prompt for prompt in prompts if prompt.tokens not in held_tokens]
    held = [prompt for prompt in prompts if prompt.tokens in held_tokens]
    return remaining, held


def without_strays(task: Task) -> Task:
    """Return the task without the strays among its training and validation prompts.

    A per-position constant has no more slots than its shortest prompt has tokens, so one very short prompt
    would coarsen it for all the others. *Strays* are the shortest of the user's prompts, if those of their
    length and below are no more than one in twenty. Strays among the test prompts are still scored.
    """
    if _is_generated(task):
        return task
    prompts = [*task.train, *task.validation]
    if not task.given_test:
        prompts += task.test
    lengths = sorted(map(len, {prompt.tokens for prompt in prompts}))
    shortest_kept = lengths[int(STRAY_SHARE * len(lengths))] if lengths else 0
    train = [prompt for prompt in task.train if len(prompt.tokens) >= shortest_kept]
    validation = [prompt for prompt in task.validation if len(prompt.tokens) >= shortest_kept]
    return replace(task, train=train, validation=validation)


def mean_prompts(task: Task, limit: int) -> Sequence[Prompt]:
    """Return the prompts that means are taken over, and that resampling draws from."""
    if task.given_test:
        return [*task.train, *task.validation]
    return task.train[:limit]


def first_prompts(task: Task) -> list[Tokens]:
    """Return the tokens of all the user's prompts and counterfactuals, or of a built-in task's first few."""
    prompts = [prompt for split in _identifying_prompts(task) for prompt in split]
    counterfactuals = [prompt.counterfactual for prompt in prompts if prompt.counterfactual]
    return [prompt.tokens for prompt in prompts] + counterfactuals


def describe_task(task: Task) -> dict[str, str | int]:
    """Return a manifest's account of a task: its source, how it was split, and a hash in place of text."""
    digest = hashlib.sha256()
    for split in _identifying_prompts(task):
        digest.update(repr([(prompt.tokens, prompt.counterfactual) for prompt in split]).encode())
    if _is_generated(task):
        source = "the package's templates"
        sampling = "drawn at random; a text's hash fixes its split"
    else:
        source = "the user's prompts"
        tested = "test prompts given" if task.given_test else "a quarter for testing"
        sampling = f"{tested}; a fifth of the others for validation"
    return {
        "name": task.name,
        "source": source,
        "sampling": sampling,
        "seed": task.seed,
        "sha256": digest.hexdigest(),
    }


def _is_generated(task: Task) -> bool:
    """Say whether the task draws its prompts on demand, and so has too many of them to list."""
    return not isinstance(task.train, list | tuple)


def _identifying_prompts(task: Task) -> list[Sequence[Prompt]]:
    """Return each split whole or, if the task is generated, the first few prompts of each."""
    limit = _IDENTIFYING_PROMPTS if _is_generated(task) else None
    return [split[:limit] for split in (task.train, task.validation, task.test)]
