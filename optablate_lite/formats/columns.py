"""The columns of a row, under our names or under those that other tools give them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optablate_lite.formats.json_values import JsonObject
from optablate_lite.tasks.checks import require_text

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
