"""Facts for causal tracing: a prompt, the tokens of its subject, and the first token of its answer."""

import itertools
import random
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from optablate_lite.engine.batch import Tokens, batch_indices, pack
from optablate_lite.engine.forward import Engine
from optablate_lite.tasks.task import VALIDATION_SHARE, Encoder, spaced_warning, stable_hash

TEST_SHARE = 0.4
_LETTER = r"[\w\u0300-\u036f]"  # an accent that is typed apart from its letter is inside the word too

# Where a fact came from (for messages), its prompt, its subject and its answer.
FactRow = tuple[str, str, str, str]


@dataclass(frozen=True)
class Fact:
    row: int  # its place among the facts that were given, from 0
    tokens: Tokens
    subject: range  # of positions
    answer: int
    name: str  # the subject in one spelling, by which facts are split

    @property
    def template(self) -> Tokens:
        """The tokens, with -1 for each of the subject's."""
        return tuple(-1 if at in self.subject else token for at, token in enumerate(self.tokens))


def find_subject(where: str, prompt: str, subject: str) -> tuple[int, int]:
    """The characters of `prompt` where `subject` stands as whole words, by preference in its own case."""
    spellings = "|".join(re.escape(unicodedata.normalize(form, subject.strip())) for form in ("NFC", "NFD"))
    pattern = rf"(?<!{_LETTER})(?=({spellings})(?!{_LETTER}))"
    found = list(re.finditer(pattern, prompt)) or list(re.finditer(pattern, prompt, re.IGNORECASE))
    if not found:
        raise ValueError(f"{where}: the subject {subject!r} is not among the words of {prompt!r}.")
    if len(found) > 1:
        raise ValueError(
            f"{where}: the subject {subject!r} is in {prompt!r} {len(found)} times, so corrupting one would "
            "leave another. Reword the prompt."
        )
    return found[0].span(1)


def encode_facts(encoder: Encoder, rows: Sequence[FactRow], seed: int) -> list[Fact]:
    """In an order that is random, keeps each subject's facts together, and ignores the given order."""
    facts = []
    for row, (where, prompt, subject, answer) in enumerate(rows):
        tokens, (start, stop) = encoder(prompt, f"{where}: the prompt"), find_subject(where, prompt, subject)
        encoded = encoder.tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True)
        offsets = enumerate(encoded["offset_mapping"][1 - len(tokens) :], 1)
        if not (covered := [position for position, (a, b) in offsets if a < stop and b > start]):
            raise ValueError(f"{where}: the subject {subject!r} has no token after BOS.")
        first = encoder.continuation(answer.strip(), prompt)
        name = unicodedata.normalize("NFC", subject.strip()).casefold()
        facts.append(Fact(row, tokens, range(covered[0], covered[-1] + 1), first, name))
    if spaced := [where for where, prompt, *_ in rows if prompt.endswith(" ")]:
        warnings.warn(spaced_warning(spaced), stacklevel=4)
    return sorted(facts, key=lambda f: (stable_hash(seed, f.name), f.tokens, f.subject.start, f.answer))


@torch.no_grad()
def completes(engine: Engine, facts: Sequence[Fact]) -> list[bool]:
    """Whether the model's likeliest next token is each fact's answer."""
    prompts, top = [fact.tokens for fact in facts], dict[int, int]()
    for chosen in batch_indices(prompts):
        batch = pack([prompts[index] for index in chosen], engine.device)
        log_probs = engine.log_probs(engine.run_from(0, engine.embed(batch), batch))
        if log_probs.isnan().any():
            raise ValueError("The model's prediction is NaN for some fact.")
        top.update(zip(chosen, log_probs.argmax(-1).tolist(), strict=True))
    return [top[index] == fact.answer for index, fact in enumerate(facts)]


def split_facts(facts: Sequence[Fact], validation: int, test: int, seed: int) -> dict[str, list[Fact]]:
    """By subject. Test and validation take their share of subjects, or stop at so many facts."""
    subjects = [list(group) for _, group in itertools.groupby(facts, lambda fact: fact.name)]
    splits = {}
    for name, share, limit in (("test", TEST_SHARE, test), ("validation", VALIDATION_SHARE, validation)):
        sizes = itertools.accumulate(map(len, subjects[: round(share * len(subjects)) - 1]))
        count = 1 + sum(size < limit for size in sizes)
        splits[name], subjects = list(itertools.chain(*subjects[:count])), subjects[count:]
    splits["train"] = list(itertools.chain(*subjects))
    random.Random(seed).shuffle(splits["train"])
    return splits
