"""Run chapters as Colab would: in an empty folder, where the set-up cell fetches and installs the book.

`make colab-check` runs this in an environment that starts with Colab's versions, which must then stay.
"""

import os
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[1]
AS_COLAB = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.ModuleSpec("google.colab", None)  # other libraries look for one
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
"""


def run(chapter: Path, home: str) -> None:
    notebook = nbformat.read(chapter, as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r'(?m)^REPOSITORY = ".*"$', f"REPOSITORY = {ROOT.as_uri()!r}", cell.source)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(AS_COLAB))
    # The clone goes to a new home, and models stay where they were downloaded.
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    NotebookClient(notebook, timeout=1800).execute(
        cwd=home, env=os.environ | {"HOME": home, "HF_HOME": models, "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:]:
            run(Path(name), folder)
            print(name, "runs", flush=True)
    held = re.findall(r"(?m)^([\w-]+)==(.+)$", (ROOT / "scripts" / "colab.txt").read_text())
    if moved := [name for name, wanted in held if version(name).partition("+")[0] != wanted]:
        raise SystemExit(f"The set-up cell changed {', '.join(moved)}, so Colab would ask for a restart.")
