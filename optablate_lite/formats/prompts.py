"""A user's file of prompts."""

from pathlib import Path

from optablate_lite.formats.records import read_records
from optablate_lite.tasks.task import Row


def read_prompts(path: str | Path) -> list[Row]:
    records = read_records(path, ["prompt"], ["counterfactual"])
    return [(each.where, each.fields["prompt"], each.fields.get("counterfactual")) for each in records]
