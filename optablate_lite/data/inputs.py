"""A model and a task, from the names and files that a command line gives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from optablate_lite.arguments import choose
from optablate_lite.data.greater_than import greater_than
from optablate_lite.data.ioi import ioi
from optablate_lite.data.records import read_records
from optablate_lite.data.tables import JsonObject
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
    """Return a file's prompts with what goes with each. Any column may serve as a span."""
    prompts = []
    optional = ["counterfactual", "answer", "distractor"]
    chats = ["prompt", "counterfactual"]
    for record in read_records(path, ["prompt"], optional, may_be_lists=chats, every_column=True):
        fields: dict[str, Any] = {}
        for column, value in record.fields.items():
            if isinstance(value, list):
                value = [dict(each.items()) if isinstance(each, JsonObject) else each for each in value]
            else:
                require_short_text(value, f"{record.where}: the {column}")
            fields[column] = value
        spans = {name: text for name, text in (record.texts or {}).items() if name not in chats}
        counterfactual, answer, distractor = map(fields.get, optional)
        prompts.append(
            PromptRecord(record.where, fields["prompt"], counterfactual, answer, distractor, spans)
        )
    return prompts
