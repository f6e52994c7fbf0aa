"""Arguments that may be one value, a list, or a string with commas."""

from collections.abc import Iterable, Sequence

from optablate_lite.engine.components import split_names
from optablate_lite.runs.budgets import choose


def select(kind: str, names: str | Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """In the order of `known`, and all of those by default."""
    wanted = known if names is None else [name.lower() for name in split_names(names)] or [""]
    for name in wanted:
        choose(kind, name, dict.fromkeys(known))
    return [name for name in known if name in wanted]


def whole_numbers(what: str, example: str, numbers: int | str | Iterable[int]) -> list[int]:
    """From the least to the greatest, each once."""
    named = split_names(numbers) if isinstance(numbers, Iterable) else [str(numbers)]  # type: ignore[arg-type]
    if not all(name.isdecimal() for name in named):
        raise ValueError(f"{what} are whole numbers, such as {example}, and not {','.join(named)}.")
    return sorted(set(map(int, named)))
