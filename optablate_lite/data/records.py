"""Records of text from a user's .txt, .csv, .tsv, .json or .jsonl file, exactly as typed.

A *record* is one prompt, fact, document or example. Messages call it a row, as a spreadsheet does.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optablate_lite.data.tables import (
    HEADER_CHARACTERS,
    SEPARATORS,
    Columns,
    JsonObject,
    NamedValues,
    RawRecords,
    other_texts,
    table_records,
    tidy_name,
)
from optablate_lite.data.text import json_values, read_text

MAX_RECORDS = 1_000_000
ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl")
_NO_BREAK_SPACE = "\xa0"


@dataclass(frozen=True)
class Record:
    """One record: `where` names it in messages, and `fields` holds the wanted columns that are not blank."""

    where: str
    fields: dict[str, Any]  # text, or a list of chat messages where the reader allows one
    texts: dict[str, str] | None = None  # of every column, where the reader asks for them


def read_records(
    path: str | Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    may_be_lists: Sequence[str] = (),
    every_column: bool = False,
) -> list[Record]:
    """Return a file's records under these lower-case column names, or refuse it by file, row and cause."""
    path = Path(path)
    columns = Columns(required, optional, may_be_lists)
    records = []
    for where, named_values in _raw_records(path, columns):
        named_values = list(named_values)
        texts = other_texts(named_values) if every_column else None
        records.append(Record(where, columns.read(where, named_values), texts))
        _require_few_records(path.name, len(records))
    if not records:
        raise ValueError(f"{path.name}: the file has no rows of data.")
    for record in records:
        if _NO_BREAK_SPACE in "".join(map(str, record.fields.values())):
            effect = "A model reads it as other tokens than a space."
            warnings.warn(f"{record.where}: a no-break space, which is kept. {effect}", stacklevel=2)
            break
    return records


def _raw_records(path: Path, columns: Columns) -> RawRecords:
    """Parse a file in the format that its ending names."""
    ending = path.suffix.lower()
    if path.is_file() and ending not in ENDINGS:
        raise ValueError(f"{path.name}: the file must be .txt, .csv, .tsv, .json or .jsonl.")
    text = read_text(path)
    if not text.strip():
        return iter(())
    if ending in (".json", ".jsonl"):
        return _json_records(path.name, text, columns)
    # Lines are counted in place of records, so that a huge file is refused before it is parsed.
    _require_few_records(path.name, text.count("\n", 0, -1) + 1)
    # str.splitlines would also split at form feeds and Unicode's line separators.
    lines = re.findall(r"[^\n]+\n?|\n", text)
    if ending == ".txt":
        return _line_records(path.name, lines, columns)
    return table_records(path.name, lines, columns, "\t" if ending == ".tsv" else ",")


def _require_few_records(file: str, count: int) -> None:
    if count > MAX_RECORDS:
        raise ValueError(f"{file}: over the limit of {MAX_RECORDS:,} rows. Use a sample of it.")


def _line_records(file: str, lines: list[str], columns: Columns) -> RawRecords:
    """Give each line that is not blank as a record of the one required column."""
    if len(columns.required) != 1:
        needed = ", ".join(columns.required)
        raise ValueError(f"{file}: a .txt file cannot hold {needed}. Use .csv, .tsv, .json or .jsonl.")
    (column,) = columns.required
    numbered = [(number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip()]
    number, first_line = numbered[0]
    names = {tidy_name(part) for part in re.split(f"[{SEPARATORS}]", first_line[:HEADER_CHARACTERS])}
    found = columns.among(names)
    is_header = len(found) == len(names) or ("\t" in first_line and column in found)
    if is_header:
        raise ValueError(f"{file}, row {number}: a header in a .txt file. Delete it, or name the file .csv.")
    return ((f"{file}, row {number}", [(column, line)]) for number, line in numbered)


def _json_records(file: str, text: str, columns: Columns) -> RawRecords:
    """Give each object as a record, numbered by its line or, if it is in an array, by its place there."""
    for line, value in json_values(file, text, JsonObject):
        items = _array_of_records(value, columns)
        if items is None:
            yield _json_record(f"{file}, row {line}", value, columns)
            continue
        which_array = "" if line == 1 else f" of the array on line {line}"
        for number, item in enumerate(items, 1):
            yield _json_record(f"{file}, row {number}{which_array}", item, columns)


def _array_of_records(value: object, columns: Columns) -> list[object] | None:
    """Return the value if it is an array, or the array that auto-circuit keeps under `prompts`."""
    if isinstance(value, JsonObject):
        entries = {tidy_name(key): entry for key, entry in value.items()}
        is_record = columns.required[0] in columns.among(entries)
        value = None if is_record else entries.get("prompts")
    return value if isinstance(value, list) else None


def _json_record(where: str, value: object, columns: Columns) -> tuple[str, NamedValues]:
    if not isinstance(value, JsonObject):
        example = ", ".join(f'"{column}": "..."' for column in columns.required)
        raise ValueError(f"{where}: not an object. Each row must be one, such as {{{example}}}.")
    return where, value.items()
