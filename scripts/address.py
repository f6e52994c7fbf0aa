"""Write the repository's address into the book: its Colab buttons, and each chapter's set-up cell."""

import json
import re
import sys
from pathlib import Path


def write_address(root: Path, url: str) -> None:
    url = url.removesuffix("/").removesuffix(".git")
    if not re.fullmatch(r"https://github\.com/[\w.-]+/[\w.-]+", url):
        raise SystemExit(
            f"Colab opens notebooks from GitHub. Give https://github.com/OWNER/NAME, not {url!r}."
        )
    for chapter in sorted(root.glob("book/*.ipynb")):
        line = json.dumps(f'REPOSITORY = "{url}"\n')
        _replace(chapter, r'"REPOSITORY = \\".*\\"\\n"', line)
    _replace(root / "_config.yml", r"(?m)^  url: .*", f"  url: {url}")
    _replace(root / "_config.yml", r"(?m)^  colab_url: .*", "  colab_url: https://colab.research.google.com")


def _replace(path: Path, pattern: str, text: str) -> None:
    path.write_text(re.sub(pattern, lambda _: text, path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    write_address(Path(__file__).parents[1], " ".join(sys.argv[1:]))
