"""The JSON values in a user's file, or a ValueError that says where the JSON is wrong."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_NOT_SPACE = re.compile(r"\S")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')
_TOO_DEEP = 100  # levels: more than any real file has, and fewer than the parser can read


@dataclass(frozen=True, slots=True)
class JsonObject:
    """An object's keys and values in order, where a dictionary would hide a repeated key."""

    pairs: list[tuple[str, Any]]

    def items(self) -> list[tuple[str, Any]]:
        """Return the keys and values, as a dictionary does."""
        return self.pairs


def json_values(
    file: str, text: str, make_object: Callable[[list[tuple[str, Any]]], Any]
) -> Iterator[tuple[int, Any]]:
    """Yield the line and the value of each: JSON has one value, and JSON Lines has one on each line."""
    decoder = json.JSONDecoder(object_pairs_hook=make_object, parse_int=_integer)
    unit = "row" if file.lower().endswith(".jsonl") else "line"
    line = 1
    start = 0
    end = 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = "" if error.lineno == line else f", in the value that starts on line {line}"
            cause = f"invalid JSON at character {error.colno}{begun} ({error.msg})"
            raise ValueError(f"{file}, {unit} {error.lineno}: {cause}.") from None
        except RecursionError:
            deep_line = 1 + text.count("\n", 0, _where_too_deep(text, start))
            raise ValueError(f"{file}, {unit} {deep_line}: the JSON is nested too deeply.") from None
        yield line, value


def _integer(digits: str) -> int | float:
    """Read a long run of digits as a float, since `int` refuses thousands of them without saying where."""
    return int(digits) if len(digits) < 100 else float(digits)


def _where_too_deep(text: str, start: int) -> int:
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        if match[0] in ("[", "{"):
            depth += 1
        elif match[0] in ("]", "}"):
            depth -= 1
        if depth > _TOO_DEEP:
            return match.start()
    return start
