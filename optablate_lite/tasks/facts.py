"""Facts for causal tracing: a prompt, the tokens of its subject, and the first token of its answer."""

import itertools
import random
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from optablate_lite.engine.batch import Tokens, batch_indices, pack
from optablate_lite.engine.forward import Engine
from optablate_lite.tasks.checks import quote
from optablate_lite.tasks.encoder import Encoder, Span
from optablate_lite.tasks.spacing import is_whole_words
from optablate_lite.tasks.task import VALIDATION_SHARE, stable_hash

TEST_SHARE = 0.4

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


def subject_spans(prompt: str, subject: str) -> list[Span]:
    """Return each place where `subject` stands in `prompt` as whole words, by preference in its own case."""
    spellings = "|".join(re.escape(unicodedata.normalize(form, subject.strip())) for form in ("NFC", "NFD"))
    pattern = f"(?=({spellings}))"  # a lookahead, so that places may overlap
    for flags in (re.NOFLAG, re.IGNORECASE):
        spans = [match.span(1) for match in re.finditer(pattern, prompt, flags)]
        whole = [span for span in spans if is_whole_words(prompt, *span)]
        if whole:
            return whole
    return []


def find_subject(where: str, prompt: str, subject: str) -> Span:
    """Return the one place where `subject` stands in `prompt`, or refuse the fact."""
    spans = subject_spans(prompt, subject)
    if not spans:
        raise ValueError(f"{where}: the subject {quote(subject)} is not among the words of {quote(prompt)}.")
    if len(spans) > 1:
        raise ValueError(
            f"{where}: the subject {quote(subject)} is in {quote(prompt)} {len(spans)} times, so corrupting "
            "one would leave another. Reword the prompt."
        )
    return spans[0]


def encode_facts(encoder: Encoder, rows: Sequence[FactRow], seed: int) -> list[Fact]:
    """Tokenise facts, in a random order that keeps each subject's together and ignores the given order."""
    facts = [_encode_fact(encoder, index, row) for index, row in enumerate(rows)]
    return sorted(facts, key=lambda f: (stable_hash(seed, f.name), f.tokens, f.subject.start, f.answer))


def _encode_fact(encoder: Encoder, index: int, row: FactRow) -> Fact:
    where, prompt, subject, answer = row
    answered = encoder.with_answer(prompt, answer.strip(), where)
    start, stop = find_subject(where, prompt, subject)
    if answered.answer_span[0] < stop:
        raise ValueError(
            f"{where}: the end of the subject {quote(subject)} and the start of the answer {quote(answer)} "
            "are one token, so the subject cannot be corrupted alone. Reword the prompt."
        )
    positions = [
        position for position, span in enumerate(answered.spans) if span[0] < stop and span[1] > start
    ]
    if not positions:
        raise ValueError(f"{where}: the subject {quote(subject)} has no token after BOS.")
    name = unicodedata.normalize("NFC", subject.strip()).casefold()
    return Fact(index, answered.tokens, range(positions[0], positions[-1] + 1), answered.answer, name)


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
