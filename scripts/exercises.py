"""Copy chapters to a folder, set so that nbmake also tests each exercise's check.

An exercise is four cells: its text, a stub, a cell tagged `check`, and the folded solution. The check must
stop at the stub, refuse each wrong answer in tests/book/wrong_answers.toml, and then pass the solution. The
extra code goes in the check's metadata, so it leaves nothing in the rendered book.
"""

import re
import sys
import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path

import nbformat

CHECKING = "with viz.checking():\n"
WRONG_ANSWERS = Path(__file__).parents[1] / "tests" / "book" / "wrong_answers.toml"


def trial(check: str, wrong_answers: Sequence[dict[str, str]], solution: str) -> str:
    """Code that fails unless the check stops at the stub, refuses each wrong answer and passes the solution.

    The solution goes last, which shows that a wrong answer leaves nothing behind to fail a right one.
    """
    body = check.removeprefix(CHECKING)
    steps = ["import pytest", f"with pytest.raises(NotImplementedError):\n{body}"]
    for answer in wrong_answers:
        message = f"(?s)^Expected .*{re.escape(answer['says'])}"
        steps.append(answer["code"])
        steps.append(f"with pytest.raises(AssertionError, match={message!r}):\n{body}")
    (code,) = re.findall(r"```python\n(.*?)```", solution, re.DOTALL)
    steps.append(code)
    steps.append(textwrap.dedent(body))
    return "\n".join(steps)


def with_trials(chapter: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(chapter, as_version=4)
    wrong_answers = tomllib.loads(WRONG_ANSWERS.read_text(encoding="utf-8"))
    for index, cell in enumerate(notebook.cells):
        if "check" in cell.metadata.get("tags", []):
            stub, _, solution = notebook.cells[index - 1 : index + 2]
            (function,) = re.findall(r"(?m)^def (\w+)", stub.source)
            code = trial(cell.source, wrong_answers[chapter.stem][function], solution.source)
            cell.metadata["nbmake"] = {"post_cell_execute": [code]}
    return notebook


if __name__ == "__main__":
    *chapters, folder = map(Path, sys.argv[1:])
    for chapter in chapters:
        nbformat.write(with_trials(chapter), folder / chapter.name)
