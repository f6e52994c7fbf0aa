"""A model and a task, from the names and files that a command line gives."""

from collections.abc import Callable
from pathlib import Path

from optablate_lite.arguments import choose
from optablate_lite.data.greater_than import greater_than
from optablate_lite.data.ioi import ioi
from optablate_lite.data.records import read_records
from optablate_lite.data.task import PromptRecord, Task, task_from_records
from optablate_lite.data.text import require_short_text
from optablate_lite.engine.models import load_model
from optablate_lite.engine.weights import Model

# The built-in tasks, by the name that --task takes. Each is made from a model and a seed.
TASKS: dict[str, Callable[[Model, int], Task]] = {
    "ioi": ioi,
    "greater_than": greater_than,
}


def load_inputs(
    model: str,
    device: str | None,
    task: str | None,
    prompts: Path | None,
    test_prompts: Path | None,
    seed: int,
    split: bool = True,
) -> tuple[Model, Task]:
    """Load a model, and make either the built-in `task` or a task of the files of prompts.

    Unless they are to be `split`, all of `prompts` are for testing. Files are read first, so that a bad one
    is refused without waiting for the model.
    """
    if task is not None and prompts is None and test_prompts is None:
        make_task = choose("task", task, TASKS)
        loaded = load_model(model, device)
        return loaded, make_task(loaded, seed)
    if task is not None or prompts is None:
        raise ValueError(
            f"Give either --task ({', '.join(TASKS)}), or --prompts FILE and perhaps --test-prompts FILE."
        )
    records = read_prompts(prompts)
    test_records = None if test_prompts is None else read_prompts(test_prompts)
    loaded = load_model(model, device)
    if split:
        return loaded, task_from_records(loaded, prompts.name, records, test_records, seed)
    return loaded, task_from_records(loaded, prompts.name, [], records, seed)


def read_prompts(path: str | Path) -> list[PromptRecord]:
    """Return a file's prompts, each with its counterfactual if it has one."""
    prompts = []
    for record in read_records(path, ["prompt"], ["counterfactual"]):
        for column, text in record.fields.items():
            require_short_text(text, f"{record.where}: the {column}")
        counterfactual = record.fields.get("counterfactual")
        prompts.append(PromptRecord(record.where, record.fields["prompt"], counterfactual))
    return prompts
