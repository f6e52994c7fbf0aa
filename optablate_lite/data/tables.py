"""The columns of a row, under our names or under those that other tools give them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optablate_lite.data.text import MAX_BYTES, JsonObject, require_text

# What EAP-IG, auto-circuit, ROME and CounterFact call our columns. A dot leads into a nested object.
OTHER_NAMES = {
    "prompt": ("clean", "requested_rewrite.prompt"),
    "counterfactual": ("corrupted", "corrupt"),
    "subject": ("requested_rewrite.subject",),
    "answer": (
        "attribute",
        "requested_rewrite.target_true.str",
        "requested_rewrite.target_true",
        "target_true.str",
        "target_true",
    ),
}
_NESTED = ("requested_rewrite", "requested_rewrite.target_true", "target_true")
# A class or a year is often a whole number in JSON, which has only one spelling as text.
_MAY_BE_NUMBERS = ("label", "answer")

# A row's names and values, in which a name may repeat.
Pairs = Iterable[tuple[Any, object]]


@dataclass(frozen=True)
class Columns:
    """The lower-case names of the columns that a reader wants."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    def among(self, names: Collection[str]) -> dict[str, str]:
        """Return the name that each wanted column has among `names`. Our own comes before any other."""
        found = {}
        for column in (*self.required, *self.optional):
            present = [name for name in (column, *OTHER_NAMES.get(column, ())) if name in names]
            if present:
                found[column] = present[0]
        return found

    def read(self, where: str, pairs: Pairs) -> dict[str, str]:
        """Return the row's text in each wanted column that is not blank, or refuse the row."""
        values: dict[str, list[object]] = {}
        for name, value in _flatten(pairs):
            values.setdefault(name, []).append(value)
        names = self.among(values)
        fields = {}
        for column, name in names.items():
            text = _only_text(f"{where}: '{name}'", column, values[name])
            if text.strip():
                fields[column] = text
        for column in self.required:
            if column not in names:
                raise ValueError(f"{where}: '{column}' is missing.")
            if column not in fields:
                raise ValueError(f"{where}: '{names[column]}' is empty.")
        return fields


def tidy_name(cell: str) -> str:
    """Return a column's name without its padding, its quotes or its capitals."""
    return cell.strip().strip('"').strip().lower()


def _flatten(pairs: Pairs, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in pairs:
        name = prefix + tidy_name(str(key))
        if name in _NESTED and isinstance(value, JsonObject | Mapping):
            yield from _flatten(value.items(), f"{name}.")
        else:
            yield name, value


def _only_text(where: str, column: str, values: Sequence[object]) -> str:
    if len(values) > 1:
        raise ValueError(f"{where} appears twice. Keep one.")
    value = values[0]
    if value is None:
        return ""
    if column in _MAY_BE_NUMBERS and type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{where} must be text in double quotes.")
    if "\0" in value:  # JSON can spell one
        raise ValueError(f"{where} holds a NUL character, which is not plain text.")
    require_text(value, where)
    return value


SEPARATORS = ",;\t|"
HEADER_ROWS = 50
HEADER_CHARACTERS = 100_000


@dataclass(frozen=True)
class Header:
    """A line of the file, read as the header."""

    index: int  # among the lines, from 0
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [tidy_name(cell) for cell in self.cells]


def table_rows(file: str, lines: list[str], columns: Columns, usual: str) -> Iterator[tuple[str, Pairs]]:
    """Yield each row's place in the file and its cells by name. `usual` is the separator to try first."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    header = _find_header(lines, columns, declared[1] if declared else usual + SEPARATORS)
    names = header.names
    line = header.index + 1
    row = line - 1 if declared else line  # Excel does not show or number the sep= line.

    def where() -> str:
        return f"{file}, row {row}" + (f" (line {line})" if line != row else "")

    found = columns.among(names)
    for column in columns.required:
        if column not in found:
            needed = ", ".join(columns.required)
            raise ValueError(f"{file}: no column '{column}'. A header row must name {needed}.")
    for name in found.values():
        if names.count(name) > 1:
            raise ValueError(f"{where()}: '{name}' appears twice. Keep one.")
    named = max(index for index, name in enumerate(names, 1) if name)
    wanted = [names.index(name) for name in found.values()]
    padded = [index for index in wanted if header.cells[index].startswith(" ")]
    quoting = (
        f'Put text that holds {header.separator!r} or a quote in double quotes, and write "" for a quote.'
    )

    reader = csv.reader(lines[header.index + 1 :], delimiter=header.separator, strict=True)
    while True:
        row += 1
        line = header.index + 2 + reader.line_num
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
        if len(cells) > len(names) or "".join(cells[named:]).strip():
            raise ValueError(f"{where()}: {len(cells)} cells, but the header names {named}. {quoting}")
        if [tidy_name(cell[:HEADER_CHARACTERS]) for cell in cells] == names:
            raise ValueError(f"{where()}: the header appears again. Delete this row.")
        yield where(), zip(names, cells, strict=False)


def _find_header(lines: list[str], columns: Columns, separators: str) -> Header:
    """Return the first line that names the most columns. A title above it may name some too."""

    def merit(header: Header) -> tuple[int, int]:
        found = columns.among(header.names)
        by_our_names = sum(column == name for column, name in found.items())
        return len(found), by_our_names

    candidates = (
        Header(index, separator, next(csv.reader([line[:HEADER_CHARACTERS]], delimiter=separator)))
        for index, line in enumerate(lines[:HEADER_ROWS])
        for separator in separators
    )
    return max(candidates, key=merit)
