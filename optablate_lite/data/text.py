"""A user's file as text, or a ValueError that says why not."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

MAX_BYTES = 100_000_000
_RESAVE = "Save it as UTF-8 (in Excel: Save As, 'CSV UTF-8')."


def read_text(path: Path) -> str:
    try:
        if not path.is_file():
            raise ValueError(f"{path}: {'a folder, not a file' if path.is_dir() else 'no such file'}.")
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"{path.name}: over the limit of {MAX_BYTES // 10**6} MB. Use a sample of it.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path.name}: not UTF-8 text. {_RESAVE}") from None
    except OSError as error:
        raise ValueError(f"{path}: cannot be read ({error.strerror}).") from None
    if "\0" in text:
        row = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path.name}, row {row}: a NUL character, which is not plain text. {_RESAVE}")
    # Text pasted with its Markdown fence: the fence's lines become empty, so rows keep their numbers.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


MAX_CHARACTERS = 1_000_000  # of a prompt, a fact or an example: some 250,000 tokens

_SURROGATE = re.compile(r"[\ud800-\udfff]")

_QUOTER = reprlib.Repr()
_QUOTER.maxstring = 120
_QUOTER.maxlist = 40
_QUOTER.maxlevel = 2
_LONGEST_QUOTE = 600


def quote(value: object) -> str:
    """Return the value's `repr`, shortened so that a message stays readable however large the value is."""
    quoted = _QUOTER.repr(value)
    if len(quoted) > _LONGEST_QUOTE:
        return f"{quoted[:_LONGEST_QUOTE]}..."
    return quoted


def require_text(value: object, where: str) -> None:
    """Refuse anything but a string of whole characters, which is all that a tokeniser can read."""
    if not isinstance(value, str):
        raise ValueError(f"{where}: expected text, not {quote(value)}.")
    if surrogate := _SURROGATE.search(value):
        raise ValueError(
            f"{where} holds {surrogate[0]!r} at character {surrogate.start() + 1}, which is half of a "
            "character (a lone surrogate). Remove it."
        )


def require_short_text(value: str, where: str) -> None:
    """Refuse a text that is too long to be any model's prompt, before any work is spent on it."""
    require_text(value, where)
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"{where} has {len(value):,} characters, over the limit of {MAX_CHARACTERS:,}.")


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


_LOCAL = "Give a local copy with --data-dir."


def download(url: str) -> bytes:
    """Return the content at an address."""
    try:
        with urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, HTTPException) as error:
        raise ValueError(f"Cannot download {url} ({error}). {_LOCAL}") from error


def hub_table(path: str, **options: str) -> Any:
    """Return the training split of a data set."""
    from datasets import load_dataset

    try:
        return load_dataset(path, split="train", **options)
    except Exception as error:  # the hub's client, its HTTP library and Arrow each raise their own kinds
        raise ValueError(f"Cannot download {path} ({error}). {_LOCAL}") from error
