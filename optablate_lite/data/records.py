"""Rows of text from a user's .txt, .csv, .tsv, .json or .jsonl file, exactly as typed."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from optablate_lite.data.tables import HEADER_CHARACTERS, SEPARATORS, Columns, Pairs, table_rows, tidy_name
from optablate_lite.data.text import JsonObject, json_values, read_text

MAX_ROWS = 1_000_000
ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl")

# Each row is its place in the file, and its names and values.
Rows = Iterator[tuple[str, Pairs]]


@dataclass(frozen=True)
class Record:
    """One row: `where` names it in messages, and `fields` holds the columns asked for that are not blank."""

    where: str
    fields: dict[str, str]


def read_records(path: str | Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    """Return a file's rows under these lower-case column names, or refuse it by file, row and cause."""
    path = Path(path)
    columns = Columns(required, optional)
    records = []
    for where, pairs in _rows(path, columns):
        records.append(Record(where, columns.read(where, pairs)))
        _require_few_rows(path.name, len(records))
    if not records:
        raise ValueError(f"{path.name}: the file has no rows of data.")
    if odd := next((each for each in records if "\xa0" in "".join(each.fields.values())), None):
        warnings.warn(
            f"{odd.where}: a no-break space, which is kept. A model reads it as other tokens than a space.",
            stacklevel=2,
        )
    return records


def _rows(path: Path, columns: Columns) -> Rows:
    ending = path.suffix.lower()
    if path.is_file() and ending not in ENDINGS:
        raise ValueError(f"{path.name}: the file must be .txt, .csv, .tsv, .json or .jsonl.")
    text = read_text(path)
    if not text.strip():
        return iter(())
    if ending in (".json", ".jsonl"):
        return _json_rows(path.name, text, columns)
    # Counted as lines, so that the file is refused before it is parsed.
    _require_few_rows(path.name, text.count("\n", 0, -1) + 1)
    # str.splitlines would also split at form feeds and Unicode's line separators.
    lines = re.findall(r"[^\n]+\n?|\n", text)
    if ending == ".txt":
        return _text_rows(path.name, lines, columns)
    return table_rows(path.name, lines, columns, "\t" if ending == ".tsv" else ",")


def _require_few_rows(file: str, count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(f"{file}: over the limit of {MAX_ROWS:,} rows. Use a sample of it.")


def _text_rows(file: str, lines: list[str], columns: Columns) -> Rows:
    """Give each line as the one required column."""
    if len(columns.required) != 1:
        needed = ", ".join(columns.required)
        raise ValueError(f"{file}: a .txt file cannot hold {needed}. Use .csv, .tsv, .json or .jsonl.")
    (column,) = columns.required
    rows = [(row, line.removesuffix("\n")) for row, line in enumerate(lines, 1) if line.strip()]
    row, first = rows[0]
    names = {tidy_name(cell) for cell in re.split(f"[{SEPARATORS}]", first[:HEADER_CHARACTERS])}
    found = columns.among(names)
    if len(found) == len(names) or ("\t" in first and column in found):
        raise ValueError(f"{file}, row {row}: a header in a .txt file. Delete it, or name the file .csv.")
    return ((f"{file}, row {row}", [(column, line)]) for row, line in rows)


def _json_rows(file: str, text: str, columns: Columns) -> Rows:
    """Give each object as a row. One on its own is numbered by its line, and one in an array by its place."""
    for line, value in json_values(file, text, JsonObject):
        items = _array_of_rows(value, columns)
        if items is None:
            yield _json_row(f"{file}, row {line}", value, columns)
            continue
        array = "" if line == 1 else f" of the array on line {line}"
        for index, item in enumerate(items, 1):
            yield _json_row(f"{file}, row {index}{array}", item, columns)


def _array_of_rows(value: object, columns: Columns) -> list[object] | None:
    """Return the value if it is an array, or the array that auto-circuit keeps under `prompts`."""
    if isinstance(value, JsonObject):
        entries = {tidy_name(key): entry for key, entry in value.items()}
        is_row = columns.required[0] in columns.among(entries)
        value = None if is_row else entries.get("prompts")
    return value if isinstance(value, list) else None


def _json_row(where: str, value: object, columns: Columns) -> tuple[str, Pairs]:
    if not isinstance(value, JsonObject):
        example = ", ".join(f'"{column}": "..."' for column in columns.required)
        raise ValueError(f"{where}: not an object. Each row must be one, such as {{{example}}}.")
    return where, value.items()
