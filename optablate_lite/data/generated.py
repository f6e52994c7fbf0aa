"""Prompts that are made on demand, for subtasks with more of them than anyone would list."""

import itertools
import operator
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import overload

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.task import Prompt, Task, stable_hash

# Of every ten possible texts, eight are for training, one for validation and one for testing.
_SPLITS = ("train",) * 8 + ("validation", "test")
_SIZES = {"train": 1_000_000, "validation": 10_000, "test": 10_000}

# A text, and how to make its prompt. Most texts belong to another split, and are never tokenised.
Drawn = tuple[str, Callable[[], Prompt]]
Draw = Callable[[int, random.Random], Drawn]


@dataclass(frozen=True)
class Generated(Sequence[Prompt]):
    """Prompt `i` depends only on the seed, the split and `i`, and no text is in two splits."""

    draw: Draw
    split: str
    seed: int

    def __len__(self) -> int:
        return _SIZES[self.split]

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        rng = random.Random(stable_hash(self.seed, self.split, index))
        drawn = (self.draw(index, rng) for _ in itertools.count())
        return next(make() for text, make in drawn if _SPLITS[stable_hash(text) % len(_SPLITS)] == self.split)


def generated_task(name: str, draw: Draw, encoder: Encoder, seed: int) -> Task:
    seed = operator.index(seed)
    train, validation, test = (Generated(draw, split, seed) for split in _SIZES)
    return Task(name, train, validation, test, encoder, seed)
