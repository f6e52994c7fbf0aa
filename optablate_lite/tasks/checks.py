"""Checks on a user's text that need no model, and short quotations of that text for messages."""

import re
import reprlib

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
