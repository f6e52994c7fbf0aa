"""Prompts that are drawn on demand, for tasks with more of them than anyone would list.

Such a task is a function `draw(index, rng)`, which fills in a template at random. `generated_task` turns it
into three splits that share no text.
"""

import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.task import Prompt, Task, stable_hash

# Of every ten possible texts, eight are for training, one for validation and one for testing.
_SPLIT_BY_HASH = ("train",) * 8 + ("validation", "test")
_SPLIT_SIZES = {"train": 1_000_000, "validation": 10_000, "test": 10_000}


class Candidate(NamedTuple):
    """A text that was drawn, and how to make its prompt.

    A text that belongs to another split is thrown away, so tokenising waits until the text is accepted.
    """

    text: str
    make_prompt: Callable[[], Prompt]


Draw = Callable[[int, random.Random], Candidate]


@dataclass(frozen=True)
class GeneratedSplit(Sequence[Prompt]):
    """One split's prompts. Each depends only on the seed, the split and its index.

    A text's hash fixes its split, so no text is in two splits, even under different seeds.
    """

    draw: Draw
    split: str
    seed: int

    def __len__(self) -> int:
        return _SPLIT_SIZES[self.split]

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        indices = range(len(self))  # which resolves a negative index, and refuses one past the end
        if isinstance(index, slice):
            return [self._prompt(each) for each in indices[index]]
        return self._prompt(indices[index])

    def _prompt(self, index: int) -> Prompt:
        """Draw texts until one belongs to this split."""
        rng = random.Random(stable_hash(self.seed, self.split, index))
        while True:
            text, make_prompt = self.draw(index, rng)
            if _SPLIT_BY_HASH[stable_hash(text) % len(_SPLIT_BY_HASH)] == self.split:
                return make_prompt()


def generated_task(name: str, draw: Draw, encoder: Encoder, seed: int) -> Task:
    """Return the task whose prompts come from `draw`.

    For every index, `draw` must be able to give a few hundred texts, so that each split is sure to own some.
    """
    seed = operator.index(seed)
    train = GeneratedSplit(draw, "train", seed)
    validation = GeneratedSplit(draw, "validation", seed)
    test = GeneratedSplit(draw, "test", seed)
    return Task(name, train, validation, test, encoder, seed)
