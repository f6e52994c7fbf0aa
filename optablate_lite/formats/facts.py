"""Facts from a user's file or list, and the two public collections that the paper uses."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from optablate_lite.formats.download import download
from optablate_lite.formats.records import read_records
from optablate_lite.tasks.facts import FactRow, find_subject

COLUMNS = ("prompt", "subject", "answer")
SOURCES = {
    "known_1000": "https://rome.baulab.info/data/dsets/known_1000.json",  # Meng et al. 2022
    "relations": "https://github.com/evandez/relations/archive/refs/heads/main.zip",  # Hernandez et al. 2024
}
SAMPLING = (
    "each relation's first zero-shot template, without those about bias; one fact for each subject and "
    "answer; none whose prompt holds its answer, or does not hold its subject exactly once"
)

Facts = str | Path | Iterable[Sequence[str] | Mapping[str, str]]


def read_facts(facts: Facts) -> list[FactRow]:
    """Refuses a row whose subject cannot be found, which takes no model."""
    if isinstance(facts, str | Path):
        given = [(record.where, record.fields) for record in read_records(facts, COLUMNS)]
        rows = [_row(where, fields) for where, fields in given]
    elif not (rows := [_row(f"facts, row {index}", each) for index, each in enumerate(facts, 1)]):
        raise ValueError("There are no facts.")
    for where, prompt, subject, _ in rows:
        find_subject(where, prompt, subject)
    return rows


def _row(where: str, fact: object) -> FactRow:
    match [fact.get(column) for column in COLUMNS] if isinstance(fact, Mapping) else fact:
        case [str(prompt), str(subject), str(answer)] if subject.strip() and answer.strip():
            return where, prompt, subject, answer
    raise ValueError(f"{where}: a fact is three texts, its prompt, subject and answer, and not {fact!r}.")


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
            if answer.casefold() not in prompt.casefold() and _has_subject(prompt, subject):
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


def _has_subject(prompt: str, subject: str) -> bool:
    try:
        find_subject("", prompt, subject)
    except ValueError:
        return False
    return True
