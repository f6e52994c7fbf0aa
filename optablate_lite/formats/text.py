"""A user's file as text, or a ValueError that says why not."""

import re
from pathlib import Path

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
