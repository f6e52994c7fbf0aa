"""Facts for causal tracing, such as ("Rome is in", "Rome", "Italy"): a prompt, its subject and its answer.

`read_facts` and `public_facts` give facts as text, `encode_facts` tokenises them, and `split_facts` parts
them into training, validation and test.
"""

import io
import itertools
import json
import random
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from optablate_lite.data.encoder import Encoder, Span, find_words
from optablate_lite.data.records import read_records
from optablate_lite.data.tables import Columns
from optablate_lite.data.task import VALIDATION_SHARE, stable_hash
from optablate_lite.data.text import download, quote, require_short_text
from optablate_lite.engine.batch import Tokens

TEST_SHARE = 0.4  # of the subjects
COLUMNS = ("prompt", "subject", "answer")

# The two public collections that the paper uses, and which of their facts are kept.
SOURCES = {
    "known_1000": "https://rome.baulab.info/data/dsets/known_1000.json",  # Meng et al. 2022
    "relations": "https://github.com/evandez/relations/archive/refs/heads/main.zip",  # Hernandez et al. 2024
}
SAMPLING = (
    "each relation's first zero-shot template, without those about bias; one fact for each subject and "
    "answer; none whose prompt holds its answer, or does not hold its subject exactly once"
)

# What a user may give: a file, or a list in which each fact is three texts or a dictionary of the COLUMNS.
Facts = str | Path | Iterable[Sequence[str] | Mapping[str, object]]


class FactRow(NamedTuple):
    """A fact as text, before it is tokenised."""

    where: str  # its place in a file or a list, for messages
    prompt: str
    subject: str
    answer: str


@dataclass(frozen=True)
class Fact:
    """A tokenised fact: its prompt's tokens, its subject's positions, and its answer's first token."""

    row: int  # its place among the facts that were given, from 0
    tokens: Tokens
    subject: range
    answer: int
    name: str  # the subject in one spelling, by which facts are split

    @property
    def template(self) -> Tokens:
        """The tokens, with -1 for each of the subject's."""
        return tuple(-1 if position in self.subject else token for position, token in enumerate(self.tokens))


def read_facts(facts: Facts) -> list[FactRow]:
    """Return the facts of a file or a list. A fact whose subject cannot be found is refused."""
    if isinstance(facts, str | Path):
        checked = _read_file(facts)
    else:
        checked = [_checked_fact(f"facts, row {number}", fact) for number, fact in enumerate(facts, 1)]
    if not checked:
        raise ValueError("There are no facts.")
    for fact in checked:
        find_subject(fact.where, fact.prompt, fact.subject)
    return checked


def _read_file(path: str | Path) -> list[FactRow]:
    return [_checked_fact(record.where, record.fields) for record in read_records(path, COLUMNS)]


def _checked_fact(where: str, fact: object) -> FactRow:
    """Return the fact that three texts or a dictionary hold, or refuse anything else."""
    if isinstance(fact, Mapping):
        fields = Columns(COLUMNS).read(where, fact.items())
        fact = [fields[column] for column in COLUMNS]
    match fact:
        case [str(prompt), str(subject), str(answer)] if subject.strip() and answer.strip():
            for column, text in zip(COLUMNS, (prompt, subject, answer), strict=True):
                require_short_text(text, f"{where}: the {column}")
            return FactRow(where, _fill_in_subject(prompt, subject), subject, answer)
    raise ValueError(
        f"{where}: a fact is three texts, its prompt, subject and answer, and not {quote(fact)}."
    )


def _fill_in_subject(prompt: str, subject: str) -> str:
    """Put the subject in the place of `{}`, unless the prompt has it already, as a line of code might."""
    if prompt.count("{}") != 1:
        return prompt
    spelled = subject.strip()
    if any(prompt[start:stop] == spelled for start, stop in find_words(prompt, subject)):
        return prompt
    return prompt.replace("{}", spelled)


def public_facts(data_dir: Path | None) -> list[FactRow]:
    """Return the paper's facts: from their authors or, given `data_dir`, from its `facts/NAME.jsonl`."""
    parsers = {"known_1000": _parse_known_1000, "relations": _parse_relations}
    kept: dict[tuple[str, str], FactRow] = {}
    for name, parse in parsers.items():
        if data_dir is None:
            collection = list(parse(download(SOURCES[name])))
        else:
            local = _read_file(data_dir / "facts" / f"{name}.jsonl")
            collection = [(fact.prompt, fact.subject, fact.answer) for fact in local]
        for prompt, subject, answer in sorted(collection):
            gives_answer_away = answer.casefold() in prompt.casefold()
            if not gives_answer_away and len(find_words(prompt, subject)) == 1:
                kept.setdefault((subject, answer), FactRow(name, prompt, subject, answer))
    return list(kept.values())


def _parse_known_1000(content: bytes) -> Iterator[tuple[str, str, str]]:
    """Yield the prompt, subject and answer of each fact in ROME's JSON file."""
    for fact in json.loads(content):
        yield fact["prompt"], fact["subject"], fact["attribute"].strip()


def _parse_relations(content: bytes) -> Iterator[tuple[str, str, str]]:
    """Yield the prompt, subject and answer of each fact in an archive with a JSON file for each relation."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    for path in map(PurePosixPath, archive.namelist()):
        if path.match("data/*/*.json") and path.parent.name != "bias":
            relation = json.loads(archive.read(str(path)))
            for fact in relation["samples"]:
                prompt = relation["prompt_templates_zs"][0].format(fact["subject"])
                yield prompt, fact["subject"], fact["object"]


def find_subject(where: str, prompt: str, subject: str) -> Span:
    """Return the one place where `subject` stands in `prompt`, or refuse the fact."""
    spans = find_words(prompt, subject)
    if not spans:
        raise ValueError(f"{where}: the subject {quote(subject)} is not among the words of {quote(prompt)}.")
    if len(spans) > 1:
        raise ValueError(
            f"{where}: the subject {quote(subject)} is in {quote(prompt)} {len(spans)} times, so corrupting "
            "one would leave another. Reword the prompt."
        )
    return spans[0]


def encode_facts(encoder: Encoder, given: Sequence[FactRow], seed: int) -> list[Fact]:
    """Tokenise facts, in a random order that keeps each subject's together and ignores the given order."""
    facts = [_encode_fact(encoder, index, fact) for index, fact in enumerate(given)]
    facts.sort(key=lambda fact: (stable_hash(seed, fact.name), fact.tokens, fact.subject.start, fact.answer))
    return facts


def _encode_fact(encoder: Encoder, index: int, fact: FactRow) -> Fact:
    """Tokenise one fact. Its subject's tokens are those that hold any of the subject's characters."""
    where, prompt, subject, answer = fact
    answered = encoder.with_answer(prompt, answer.strip(), where)
    subject_start, subject_stop = find_subject(where, prompt, subject)
    answer_start, _ = answered.answer_span
    if answer_start < subject_stop:
        raise ValueError(
            f"{where}: the end of the subject {quote(subject)} and the start of the answer {quote(answer)} "
            "are one token, so the subject cannot be corrupted alone. Reword the prompt."
        )
    positions = [
        position
        for position, (start, stop) in enumerate(answered.spans)
        if start < subject_stop and stop > subject_start
    ]
    if not positions:
        raise ValueError(f"{where}: the subject {quote(subject)} has no token after BOS.")
    name = unicodedata.normalize("NFC", subject.strip()).casefold()
    return Fact(index, answered.tokens, range(positions[0], positions[-1] + 1), answered.answer, name)


def split_facts(facts: Sequence[Fact], validation: int, test: int, seed: int) -> dict[str, list[Fact]]:
    """Split facts, in the order of `encode_facts`, so that no subject is in two splits.

    Test takes its share of the subjects, and validation its share of the rest. Each stops sooner once it
    has the number of facts that is given for it.
    """
    subjects = [list(group) for _, group in itertools.groupby(facts, lambda fact: fact.name)]
    test_facts, subjects = _hold_out_subjects(subjects, TEST_SHARE, test)
    validation_facts, subjects = _hold_out_subjects(subjects, VALIDATION_SHARE, validation)
    train_facts = list(itertools.chain(*subjects))
    random.Random(seed).shuffle(train_facts)
    return {"test": test_facts, "validation": validation_facts, "train": train_facts}


def _hold_out_subjects(
    subjects: list[list[Fact]], share: float, enough: int
) -> tuple[list[Fact], list[list[Fact]]]:
    """Return the facts of the first subjects, and the subjects that remain.

    The first subject is always taken, and each further one of the `share` while there are not `enough` facts.
    """
    all_but_last = subjects[: round(share * len(subjects)) - 1]
    facts_so_far = itertools.accumulate(map(len, all_but_last))
    count = 1 + sum(total < enough for total in facts_so_far)
    return list(itertools.chain(*subjects[:count])), subjects[count:]
