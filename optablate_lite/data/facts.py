"""Facts for causal tracing: a prompt, the tokens of its subject, and the first token of its answer."""

import io
import itertools
import json
import random
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from optablate_lite.data.encoder import Encoder, Span, is_whole_words
from optablate_lite.data.records import read_records
from optablate_lite.data.tables import Columns
from optablate_lite.data.task import VALIDATION_SHARE, stable_hash
from optablate_lite.data.text import download, quote, require_short_text
from optablate_lite.engine.batch import Tokens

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


COLUMNS = ("prompt", "subject", "answer")
SOURCES = {
    "known_1000": "https://rome.baulab.info/data/dsets/known_1000.json",  # Meng et al. 2022
    "relations": "https://github.com/evandez/relations/archive/refs/heads/main.zip",  # Hernandez et al. 2024
}
SAMPLING = (
    "each relation's first zero-shot template, without those about bias; one fact for each subject and "
    "answer; none whose prompt holds its answer, or does not hold its subject exactly once"
)

Facts = str | Path | Iterable[Sequence[str] | Mapping[str, object]]


def read_facts(facts: Facts) -> list[FactRow]:
    """Return the facts of a file or a list. A fact whose subject cannot be found is refused."""
    if isinstance(facts, str | Path):
        rows = [_row(record.where, record.fields) for record in read_records(facts, COLUMNS)]
    else:
        rows = [_row(f"facts, row {index}", fact) for index, fact in enumerate(facts, 1)]
    if not rows:
        raise ValueError("There are no facts.")
    for where, prompt, subject, _ in rows:
        find_subject(where, prompt, subject)
    return rows


def _row(where: str, fact: object) -> FactRow:
    if isinstance(fact, Mapping):
        fields = Columns(COLUMNS).read(where, fact.items())
        fact = [fields[column] for column in COLUMNS]
    match fact:
        case [str(prompt), str(subject), str(answer)] if subject.strip() and answer.strip():
            for column, text in zip(COLUMNS, (prompt, subject, answer), strict=True):
                require_short_text(text, f"{where}: the {column}")
            return where, _fill_in(prompt, subject), subject, answer
    raise ValueError(
        f"{where}: a fact is three texts, its prompt, subject and answer, and not {quote(fact)}."
    )


def _fill_in(prompt: str, subject: str) -> str:
    """Put the subject in the place of `{}`, unless the prompt has it already, as a line of code might."""
    if prompt.count("{}") != 1:
        return prompt
    spelled = subject.strip()
    if any(prompt[start:stop] == spelled for start, stop in subject_spans(prompt, subject)):
        return prompt
    return prompt.replace("{}", spelled)


def public_facts(data_dir: Path | None) -> list[FactRow]:
    """From their authors or, given `data_dir`, from its `facts/NAME.jsonl`."""
    rows: dict[tuple[str, str], FactRow] = {}
    for name, parse in (("known_1000", _known), ("relations", _relations)):
        if data_dir is None:
            found = list(parse(download(SOURCES[name])))
        else:
            records = read_records(data_dir / "facts" / f"{name}.jsonl", COLUMNS)
            found = [_row(record.where, record.fields)[1:] for record in records]
        for prompt, subject, answer in sorted(found):
            if answer.casefold() not in prompt.casefold() and len(subject_spans(prompt, subject)) == 1:
                rows.setdefault((subject, answer), (name, prompt, subject, answer))
    return list(rows.values())


def _known(content: bytes) -> Iterator[tuple[str, str, str]]:
    return ((fact["prompt"], fact["subject"], fact["attribute"].strip()) for fact in json.loads(content))


def _relations(content: bytes) -> Iterator[tuple[str, str, str]]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    for path in map(PurePosixPath, archive.namelist()):
        if path.match("data/*/*.json") and path.parent.name != "bias":
            relation = json.loads(archive.read(str(path)))
            for fact in relation["samples"]:
                yield (
                    relation["prompt_templates_zs"][0].format(fact["subject"]),
                    fact["subject"],
                    fact["object"],
                )
