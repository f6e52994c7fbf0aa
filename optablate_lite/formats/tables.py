"""The rows of a .csv or .tsv file, as a spreadsheet or a script saved it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from optablate_lite.formats.columns import Columns, Pairs, tidy_name
from optablate_lite.formats.text import MAX_BYTES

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
