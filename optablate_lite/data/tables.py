"""Tables in users' files: which of their columns we want, and the rows of a .csv or .tsv file.

A column may have our name or the one that another tool gives it. A file may come from a spreadsheet, with a
title above its header and any common separator.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optablate_lite.data.text import MAX_BYTES, require_text

SEPARATORS = ",;\t|"
HEADER_LINES = 50  # the header is looked for among so many
HEADER_CHARACTERS = 100_000  # and in so much of each

# What EAP-IG, auto-circuit, ROME and CounterFact call our columns. A dot leads into a nested object.
OTHER_NAMES = {
    "prompt": ("clean", "requested_rewrite.prompt", "messages"),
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
_MAY_BE_NUMBERS = ("label", "answer", "distractor")

# One record's names and values, in which a name may repeat.
NamedValues = Iterable[tuple[Any, object]]
# Each record of a file, unchecked: its place in the file, and its names and values.
RawRecords = Iterator[tuple[str, NamedValues]]


@dataclass(frozen=True, slots=True)
class JsonObject:
    """An object's keys and values in order, where a dictionary would hide a repeated key."""

    pairs: list[tuple[str, Any]]

    def items(self) -> list[tuple[str, Any]]:
        """Return the keys and values, as a dictionary does."""
        return self.pairs


@dataclass(frozen=True)
class Columns:
    """The lower-case names of the columns that a reader wants."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    may_be_lists: Sequence[str] = ()  # in JSON, of chat messages

    def among(self, names: Collection[str]) -> dict[str, str]:
        """Return the name that each wanted column has among `names`. Our own comes before any other."""
        found = {}
        for column in (*self.required, *self.optional):
            present = [name for name in (column, *OTHER_NAMES.get(column, ())) if name in names]
            if present:
                found[column] = present[0]
        return found

    def read(self, where: str, named_values: NamedValues) -> dict[str, Any]:
        """Return a record's text in each wanted column that is not blank, or refuse the record."""
        values: dict[str, list[object]] = {}
        for name, value in _flatten(named_values):
            values.setdefault(name, []).append(value)
        names = self.among(values)
        fields: dict[str, Any] = {}
        for column, name in names.items():
            if column in self.may_be_lists and len(values[name]) == 1 and isinstance(values[name][0], list):
                fields[column] = values[name][0]
                continue
            text = _only_text(f"{where}: '{name}'", column, values[name])
            if text.strip():
                fields[column] = text
        for column in self.required:
            if column not in names:
                raise ValueError(f"{where}: '{column}' is missing.")
            if column not in fields:
                raise ValueError(f"{where}: '{names[column]}' is empty.")
        return fields


def other_texts(named_values: NamedValues) -> dict[str, str]:
    """Return a record's text in each column whose name it has only once."""
    flattened = list(_flatten(named_values))
    counts = Counter(name for name, _ in flattened)
    return {name: str(value) for name, value in flattened if counts[name] == 1 and type(value) in (str, int)}


def tidy_name(heading: str) -> str:
    """Return a column's name without its padding, its quotes or its capitals."""
    return heading.strip().strip('"').strip().lower()


def _flatten(named_values: NamedValues, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield tidy names and their values, with dotted names for the values inside a `_NESTED` object."""
    for key, value in named_values:
        name = prefix + tidy_name(str(key))
        if name in _NESTED and isinstance(value, JsonObject | Mapping):
            yield from _flatten(value.items(), f"{name}.")
        else:
            yield name, value


def _only_text(where: str, column: str, values: Sequence[object]) -> str:
    """Return a column's one value as text, or refuse a repeated column or a value of another kind."""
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


@dataclass(frozen=True)
class Header:
    """A line of a .csv or .tsv file, read as the header."""

    line: int  # from 1
    separator: str
    headings: list[str]  # as they are written

    @property
    def names(self) -> list[str]:
        """The headings as the names of columns."""
        return [tidy_name(heading) for heading in self.headings]


def table_records(file: str, lines: list[str], columns: Columns, usual_separator: str) -> RawRecords:
    """Yield the records of a .csv or .tsv file, and refuse any that could be read in two ways."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    header = _find_header(lines, columns, declared[1] if declared else usual_separator + SEPARATORS)
    row = header.line - 1 if declared else header.line  # Excel does not show or number the sep= line.
    wanted = _wanted_indices(file, _place(file, row, header.line), header, columns)

    names = header.names
    last_named = max(number for number, name in enumerate(names, 1) if name)
    padded = [index for index in wanted if header.headings[index].startswith(" ")]
    how_to_quote = (
        f'Put text that holds {header.separator!r} or a quote in double quotes, and write "" for a quote.'
    )
    reader = csv.reader(lines[header.line :], delimiter=header.separator, strict=True)
    while True:
        row += 1
        where = _place(file, row, line=header.line + reader.line_num + 1)
        try:
            values = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise ValueError(f"{where}: a quote is unclosed, or text follows it. {how_to_quote}") from None
        if not "".join(values).strip():
            continue
        if any(values[index].startswith(" ") for index in padded if index < len(values)):
            raise ValueError(
                f"{where}: a value and its header both start with a space, which may be padding or text. "
                "Remove the spaces from the header, and from each value that should not keep them."
            )
        # An empty extra value counts too: its separator may be the comma that ends a prompt.
        if len(values) > len(names) or "".join(values[last_named:]).strip():
            cause = f"{len(values)} cells, but the header names {last_named}"
            raise ValueError(f"{where}: {cause}. {how_to_quote}")
        if [tidy_name(value[:HEADER_CHARACTERS]) for value in values] == names:
            raise ValueError(f"{where}: the header appears again. Delete this row.")
        yield where, zip(names, values, strict=False)


def _place(file: str, row: int, line: int) -> str:
    """Name a record by its row in a spreadsheet and, where that differs, by its line in an editor."""
    if line == row:
        return f"{file}, row {row}"
    return f"{file}, row {row} (line {line})"


def _find_header(lines: list[str], columns: Columns, separators: str) -> Header:
    """Return the first line that names the most columns. A title above it may name some too."""

    def merit(header: Header) -> tuple[int, int]:
        found = columns.among(header.names)
        by_our_names = sum(column == name for column, name in found.items())
        return len(found), by_our_names

    candidates = (
        Header(number, separator, next(csv.reader([line[:HEADER_CHARACTERS]], delimiter=separator)))
        for number, line in enumerate(lines[:HEADER_LINES], 1)
        for separator in separators
    )
    return max(candidates, key=merit)


def _wanted_indices(file: str, where: str, header: Header, columns: Columns) -> list[int]:
    """Return each wanted column's index in the header, or refuse a header that lacks or repeats one."""
    names = header.names
    found = columns.among(names)
    for column in columns.required:
        if column not in found:
            needed = ", ".join(columns.required)
            raise ValueError(f"{file}: no column '{column}'. A header row must name {needed}.")
    for name in found.values():
        if names.count(name) > 1:
            raise ValueError(f"{where}: '{name}' appears twice. Keep one.")
    return [names.index(name) for name in found.values()]
