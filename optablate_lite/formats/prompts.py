"""A user's file of prompts."""

from pathlib import Path

from optablate_lite.formats.records import read_records
from optablate_lite.tasks.checks import require_short_text
from optablate_lite.tasks.task import Row


def read_prompts(path: str | Path) -> list[Row]:
    """Return each row's place in the file, its prompt, and its counterfactual if it has one."""
    records = read_records(path, ["prompt"], ["counterfactual"])
    for record in records:
        for column, text in record.fields.items():
            require_short_text(text, f"{record.where}: the {column}")
    return [(each.where, each.fields["prompt"], each.fields.get("counterfactual")) for each in records]
