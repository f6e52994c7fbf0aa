"""Copy chapters to a folder, set so that nbmake also tries each exercise's stub and solution on its check.

An exercise is four cells: its text, a stub, a cell tagged `check`, and the folded solution. The extra code
goes in the check's metadata, so it leaves nothing in the rendered book.
"""

import re
import sys
import textwrap
from pathlib import Path

import nbformat

CHECKING = "with viz.checking():\n"


def trial(check: str, solution: str) -> str:
    """Code that fails unless the stub stops the check, and the solution passes it."""
    body = check.removeprefix(CHECKING)
    (code,) = re.findall(r"```python\n(.*?)```", solution, re.DOTALL)
    return f"import pytest\nwith pytest.raises(NotImplementedError):\n{body}\n{code}\n{textwrap.dedent(body)}"


def with_trials(chapter: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(chapter, as_version=4)
    for check, solution in zip(notebook.cells, notebook.cells[1:], strict=False):
        if "check" in check.metadata.get("tags", []):
            check.metadata["nbmake"] = {"post_cell_execute": [trial(check.source, solution.source)]}
    return notebook


if __name__ == "__main__":
    *chapters, folder = map(Path, sys.argv[1:])
    for chapter in chapters:
        nbformat.write(with_trials(chapter), folder / chapter.name)
