"""Rows of text from a user's .txt, .csv, .tsv or .jsonl file, exactly as typed."""

import csv
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from optablate_lite.formats.text import MAX_BYTES, read_text

MAX_ROWS = 1_000_000  # Counted as lines, so that a file is refused before it is parsed.
HEADER_ROWS = 50
SEPARATORS = ",;\t|"

# Each row is its place in the file and its (column, value) pairs, in which a column may repeat.
Rows = Iterator[tuple[str, Iterable[tuple[str, object]]]]


@dataclass(frozen=True)
class Record:
    """One row: `where` names it in messages, and `fields` holds the columns asked for that are not blank."""

    where: str
    fields: dict[str, str]


def read_records(path: str | Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    """The rows of a file under these lower-case column names, or a ValueError naming file, row and cause."""
    path = Path(path)
    suffix, columns = path.suffix.lower(), [*required, *optional]
    lines = _read_lines(path)
    if suffix == ".txt":
        rows = _text_rows(path.name, lines, required, columns)
    elif suffix == ".jsonl":
        rows = _json_rows(path.name, lines)
    else:
        rows = _table_rows(path.name, lines, required, columns, "\t" if suffix == ".tsv" else ",")
    records = [_record(where, pairs, required, columns) for where, pairs in rows]
    if not records:
        raise ValueError(f"{path.name}: the file has no rows of data.")
    if odd := next((each for each in records if "\xa0" in "".join(each.fields.values())), None):
        warnings.warn(
            f"{odd.where}: a no-break space, which is kept. A model reads it as other tokens than a space.",
            stacklevel=2,
        )
    return records


def _read_lines(path: Path) -> list[str]:
    """The file's lines, each with its line end as a newline."""
    if path.is_file() and path.suffix.lower() not in (".txt", ".csv", ".tsv", ".jsonl"):
        raise ValueError(f"{path.name}: the file must be .txt, .csv, .tsv or .jsonl.")
    text = read_text(path)
    if text.count("\n", 0, -1) >= MAX_ROWS:
        raise ValueError(f"{path.name}: over the limit of {MAX_ROWS:,} rows. Use a sample of it.")
    if not text.strip():
        raise ValueError(f"{path.name}: the file has no rows of data.")
    # str.splitlines would also split at form feeds and Unicode's line separators.
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _name(cell: str) -> str:
    return cell.strip().strip('"').strip().lower()


def _record(
    where: str, pairs: Iterable[tuple[str, object]], required: Sequence[str], columns: Sequence[str]
) -> Record:
    fields: dict[str, str] = {}
    for key, value in pairs:
        if (column := _name(key)) not in columns:
            continue
        if column in fields:
            raise ValueError(f"{where}: '{column}' appears twice. Keep one.")
        if value is not None and not isinstance(value, str):
            raise ValueError(f"{where}: '{column}' must be text in double quotes.")
        fields[column] = value or ""
        if "\0" in fields[column]:  # JSON can spell one
            raise ValueError(f"{where}: '{column}' holds a NUL character, which is not plain text.")
    for column in required:
        if not fields.get(column, "").strip():
            raise ValueError(f"{where}: '{column}' is {'empty' if column in fields else 'missing'}.")
    return Record(where, {column: fields[column] for column in columns if fields.get(column, "").strip()})


def _text_rows(file: str, lines: list[str], required: Sequence[str], columns: Sequence[str]) -> Rows:
    if len(required) != 1:
        raise ValueError(f"{file}: a .txt file cannot hold {', '.join(required)}. Use .csv, .tsv or .jsonl.")
    rows = [(row, line.removesuffix("\n")) for row, line in enumerate(lines, 1) if line.strip()]
    row, first = rows[0]
    names = set(map(_name, re.split(f"[{SEPARATORS}]", first)))
    if names <= set(columns) or ("\t" in first and required[0] in names):
        raise ValueError(f"{file}, row {row}: a header in a .txt file. Delete it, or name the file .csv.")
    return ((f"{file}, row {row}", [(required[0], line)]) for row, line in rows)


def _json_rows(file: str, lines: list[str]) -> Rows:
    # Objects become tuples of pairs, where a dict would hide a repeated key.
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    for row, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where, rule = f"{file}, row {row}", "Each line must be one JSON object"
        try:
            pairs = decoder.decode(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: invalid JSON at character {error.pos + 1}. {rule}.") from None
        if not isinstance(pairs, tuple):
            raise ValueError(f"{where}: not an object. {rule}.")
        yield where, pairs


def _table_rows(
    file: str, lines: list[str], required: Sequence[str], columns: Sequence[str], usual: str
) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    hidden = 1 if declared else 0  # Excel does not show or number the sep= line.
    # The header is the first line that names the most columns; a title above it may name some too.
    start, separator, header = max(
        (
            (index, separator, next(csv.reader([line], delimiter=separator)))
            for index, line in enumerate(lines[:HEADER_ROWS])
            for separator in (declared[1] if declared else usual + SEPARATORS)
        ),
        key=lambda candidate: len(set(map(_name, candidate[2])) & set(columns)),
    )
    names = [_name(cell) for cell in header]
    row, line = start + 1 - hidden, start + 1

    def where() -> str:
        return f"{file}, row {row}" + (f" (line {line})" if line != row else "")

    for column in columns:
        if column in required and column not in names:
            raise ValueError(f"{file}: no column '{column}'. A header row must name {', '.join(required)}.")
        if names.count(column) > 1:
            raise ValueError(f"{where()}: '{column}' appears twice. Keep one.")
    named = max(index for index, name in enumerate(names, 1) if name)
    padded = [index for index, cell in enumerate(header) if names[index] in columns and cell[0] == " "]
    quoting = f'Put text that holds {separator!r} or a quote in double quotes, and write "" for a quote.'

    reader = csv.reader(lines[start + 1 :], delimiter=separator, strict=True)
    while True:
        row, line = row + 1, start + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise ValueError(f"{where()}: a quote is unclosed, or text follows it. {quoting}") from None
        if not "".join(cells).strip():
            continue
        if any(cells[index].startswith(" ") for index in padded if index < len(cells)):
            raise ValueError(
                f"{where()}: a value and its header both start with a space, which may be padding or text. "
                "Remove the spaces from the header, and from each value that should not keep them."
            )
        # An empty extra cell counts too: it may be the comma that ends a prompt.
        if len(cells) > len(header) or "".join(cells[named:]).strip():
            raise ValueError(f"{where()}: {len(cells)} cells, but the header names {named}. {quoting}")
        if [_name(cell) for cell in cells] == names:
            raise ValueError(f"{where()}: the header appears again. Delete this row.")
        yield where(), zip(names, cells, strict=False)
