"""Checks of arguments that name a choice, and that may be one value, a list, or a string with commas."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

Choice = TypeVar("Choice")


def choose(kind: str, name: str, known: Mapping[str, Choice]) -> Choice:
    """Return what `name` stands for, or refuse it with a list of the `known` names."""
    if name not in known:
        raise ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(known)}.")
    return known[name]


def split_names(names: Iterable[str]) -> list[str]:
    """Return a list of names that was given as a list, or as one string with commas."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()]
    return [str(name) for name in names]


def select(kind: str, names: str | Iterable[str] | None, known: Collection[str]) -> list[str]:
    """Return the chosen names in the order of `known`. None chooses them all."""
    if names is None:
        return list(known)
    wanted = [name.strip().lower() for name in split_names(names)]
    for name in wanted or [""]:  # an empty list is refused too
        choose(kind, name, dict.fromkeys(known))
    return [name for name in known if name in wanted]


def whole_numbers(what: str, example: str, numbers: int | str | Iterable[int]) -> list[int]:
    """Return the numbers from the least to the greatest, each once."""
    if isinstance(numbers, str):
        written = split_names(numbers)
    elif isinstance(numbers, Iterable):
        written = [str(number) for number in numbers]
    else:
        written = [str(numbers)]
    if not all(number.isdecimal() for number in written):
        raise ValueError(f"{what} are whole numbers, such as {example}, and not {','.join(written)}.")
    return sorted({int(number) for number in written})
