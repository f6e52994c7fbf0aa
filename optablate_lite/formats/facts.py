"""Facts from a user's file or list, and the two public collections that the paper uses."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from optablate_lite.formats.columns import Columns
from optablate_lite.formats.download import download
from optablate_lite.formats.records import read_records
from optablate_lite.tasks.checks import quote, require_short_text
from optablate_lite.tasks.facts import FactRow, find_subject, subject_spans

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
