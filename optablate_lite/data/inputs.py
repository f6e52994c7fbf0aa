"""A model and a task from the names and files that a command line gives."""

from pathlib import Path

from optablate_lite.arguments import choose
from optablate_lite.data.greater_than import greater_than
from optablate_lite.data.ioi import ioi
from optablate_lite.data.records import read_records
from optablate_lite.data.task import Row, Task
from optablate_lite.data.text import require_short_text
from optablate_lite.engine.models import load_model
from optablate_lite.engine.weights import Model

TASKS = {"ioi": ioi, "greater_than": greater_than}


def load_inputs(
    model: str,
    device: str | None,
    task: str | None,
    prompts: Path | None,
    test_prompts: Path | None,
    seed: int,
    split: bool = True,
) -> tuple[Model, Task]:
    """Files are read first, so that a bad one is refused without waiting for the model.

    Unless they are to be `split`, all of a file's prompts are for testing.
    """
    if task is not None and prompts is None and test_prompts is None:
        make = choose("task", task, TASKS)
        loaded = load_model(model, device)
        return loaded, make(loaded, seed)
    if task is not None or prompts is None:
        raise ValueError(
            f"Give either --task ({', '.join(TASKS)}), or --prompts FILE and perhaps --test-prompts FILE."
        )
    rows, test_rows = read_prompts(prompts), None if test_prompts is None else read_prompts(test_prompts)
    loaded = load_model(model, device)
    if not split:
        rows, test_rows = [], rows
    return loaded, Task._from_rows(loaded, prompts.name, rows, test_rows, seed)


def read_prompts(path: str | Path) -> list[Row]:
    """Return each row's place in the file, its prompt, and its counterfactual if it has one."""
    records = read_records(path, ["prompt"], ["counterfactual"])
    for record in records:
        for column, text in record.fields.items():
            require_short_text(text, f"{record.where}: the {column}")
    return [(each.where, each.fields["prompt"], each.fields.get("counterfactual")) for each in records]
