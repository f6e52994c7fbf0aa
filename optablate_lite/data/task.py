"""A subtask: prompts to fit on, to choose on and to report on."""

import hashlib
import operator
import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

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

# Where a prompt came from (for messages), its text, and its counterfactual's.
Row = tuple[str, str, str | None]


@dataclass(frozen=True)
class Prompt:
    """A prompt's text and tokens, and its counterfactual's. IOI also gives the right and wrong token."""

    text: str
    tokens: Tokens
    counterfactual: Tokens | None = None
    answer: int | None = None
    distractor: int | None = None


def stable_hash(*parts: object) -> int:
    """A 63-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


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
        """Tokens of one prompt, after exactly one BOS, as constants and hooks expect them."""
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
    ) -> Self:
        """Your own prompts. Without `test_prompts`, a quarter are held out, with repeats kept on one side."""
        if test_prompts is None and test_counterfactuals is not None:
            raise ValueError("test_counterfactuals need test_prompts.")
        test = None if test_prompts is None else _rows("test_prompts", test_prompts, test_counterfactuals)
        return cls._from_rows(model, "prompts", _rows("prompts", prompts, counterfactuals), test, seed)

    @classmethod
    def _to_score(cls, model: Model, prompts: Iterable[str]) -> Self:
        return cls._from_rows(model, "prompts", [], _rows("prompts", prompts, None), 0)

    @classmethod
    def _from_rows(
        cls, model: Model, source: str, rows: list[Row], test_rows: list[Row] | None, seed: int
    ) -> Self:
        encoder, seed = Encoder(model), operator.index(seed)
        prompts = _encode(encoder, rows)
        # Order by a hash of the tokens: it shuffles, keeps repeats together, and ignores the given order.
        prompts.sort(key=lambda prompt: (stable_hash(seed, prompt.tokens), prompt.counterfactual or ()))
        if test_rows is not None:
            test, known = _encode(encoder, test_rows), {prompt.tokens for prompt in prompts}
            if shared := sum(prompt.tokens in known for prompt in test):
                message = f"{shared} test prompt(s) are training prompts too, so fitted gaps may be too low."
                warnings.warn(message, stacklevel=3)
        elif (distinct := len({prompt.tokens for prompt in prompts})) < MIN_PROMPTS:
            raise ValueError(
                f"{source}: {distinct} distinct prompts are too few to split into training, validation and "
                f"test. Give at least {MIN_PROMPTS}, or give the test prompts separately."
            )
        else:
            prompts, test = _hold_out(prompts, max(2, round(TEST_SHARE * distinct)))
        train, validation = _hold_out(prompts, round(VALIDATION_SHARE * len({p.tokens for p in prompts})))
        for split in (train, validation) if test_rows else (train, validation, test):
            random.Random(seed).shuffle(
                split
            )  # a budget takes the first few, which must not be copies of one
        if spaced := [where for where, text, _ in rows + (test_rows or []) if text.endswith(" ")]:
            warnings.warn(_spaced_warning(spaced), stacklevel=3)
        return cls("prompts", train, validation, test, encoder, seed, given_test=test_rows is not None)


def _spaced_warning(places: Sequence[str]) -> str:
    return (
        f"{len(places)} prompt(s) end in a space (first: {places[0]}). They are kept as they are, but the "
        "space changes the last token, and so what the model predicts."
    )


def _rows(name: str, prompts: Iterable[str], counterfactuals: Iterable[str] | None) -> list[Row]:
    if isinstance(prompts, str) or isinstance(counterfactuals, str):
        raise ValueError(f"Give {name} and their counterfactuals as lists of strings, not as one string.")
    texts = list(prompts)
    twins: Sequence[str | None] = [None] * len(texts) if counterfactuals is None else list(counterfactuals)
    if not texts:
        raise ValueError(
            f"There are no {name}. Give at least {MIN_PROMPTS} to split, or one and a test prompt."
        )
    if len(twins) != len(texts):
        raise ValueError(f"There are {len(texts)} {name} but {len(twins)} counterfactuals.")
    return [
        (f"{name}, row {i}", text, twin) for i, (text, twin) in enumerate(zip(texts, twins, strict=True), 1)
    ]


def _encode(encoder: Encoder, rows: list[Row]) -> list[Prompt]:
    paired = any(twin is not None for _, _, twin in rows)
    prompts = []
    for where, text, twin in rows:
        tokens = encoder(text, f"{where}: the prompt")
        if paired and twin is None:
            raise ValueError(
                f"{where}: the counterfactual is missing. Give one for every prompt, or for none."
            )
        other = None if twin is None else encoder(twin, f"{where}: the counterfactual")
        if other is not None and len(other) != len(tokens):
            raise ValueError(
                f"{where}: the prompt has {len(tokens) - 1} tokens, {quote(encoder.pieces(tokens))}, "
                f"but its counterfactual has {len(other) - 1}, {quote(encoder.pieces(other))}. "
                "They must be equally long."
            )
        prompts.append(Prompt(text, tokens, other))
    return prompts


def _hold_out(prompts: list[Prompt], count: int) -> tuple[list[Prompt], list[Prompt]]:
    """The rest, and every copy of the first `count` distinct prompts."""
    held = set(list(dict.fromkeys(prompt.tokens for prompt in prompts))[:count])
    return [p for p in prompts if p.tokens not in held], [p for p in prompts if p.tokens in held]


_HASHED = 30  # of each generated split; they fix its templates, words, tokeniser and seed
STRAY_SHARE = 0.05


def without_strays(task: Task) -> Task:
    """The task, without the strays among its training and validation prompts.

    A per-position constant has no more rows than its shortest prompt has tokens, so one very short prompt
    would coarsen it for all the others. *Strays* are the shortest of the user's prompts, if those of their
    length and below are no more than one in twenty. Strays among the test prompts are still scored.
    """
    if not isinstance(task.train, list):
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
    limit = _HASHED if not isinstance(task.train, list) else None
    prompts = [prompt for split in (task.train, task.validation, task.test) for prompt in split[:limit]]
    counterfactuals = [prompt.counterfactual for prompt in prompts if prompt.counterfactual]
    return [prompt.tokens for prompt in prompts] + counterfactuals


def describe_task(task: Task) -> dict[str, str | int]:
    """Its source, how it was split, and a hash of its tokens. No text."""
    digest, generated = hashlib.sha256(), not isinstance(task.train, list)
    for split in (task.train, task.validation, task.test):
        prompts = split[:_HASHED] if generated else split
        digest.update(repr([(prompt.tokens, prompt.counterfactual) for prompt in prompts]).encode())
    if generated:
        source, sampling = (
            "the package's templates",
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


def task_from_records(
    model: Model, source: str, records: list[Row], test_records: list[Row] | None, seed: int
) -> Task:
    return Task._from_rows(model, source, records, test_records, seed)


def task_to_score(model: Model, prompts: Iterable[str]) -> Task:
    return Task._to_score(model, prompts)
