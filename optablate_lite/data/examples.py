"""Labelled examples from a user's file or list, and the paper's 15 data sets."""

import json
import random
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from optablate_lite.data.few_shot import Examples
from optablate_lite.data.records import read_records
from optablate_lite.data.text import (
    hub_table,
    json_values,
    quote,
    read_text,
    require_short_text,
    require_text,
)

# Each one's `source` on the hub, its `fields` with their captions, its `label` column and its wording.
SETS = json.loads(files("optablate_lite.data").joinpath("few_shot.json").read_text(encoding="utf-8"))
# This set's makers ask for permission, so the stored run is without it, and it is never downloaded.
_BY_PERMISSION = "tweet_eval_hate"
_ROWS = 2000  # of each set
_LONGEST = 2000  # characters; one comment in ETHOS is longer than GPT-2's whole context

Labelled = str | Path | Iterable[Sequence[str]]


def read_examples(examples: Labelled) -> Examples:
    """Return the distinct examples of a file or a list.

    Labels that differ only in case, Unicode form or a full stop are one label, spelt as it most often is.
    """
    if isinstance(examples, str | Path):
        records = read_records(examples, ["text", "label"])
        rows = [_row(record.where, (record.fields["text"], record.fields["label"])) for record in records]
    else:
        rows = [_row(f"examples, row {index}", each) for index, each in enumerate(examples, 1)]
    spellings = Counter(sorted(label.strip() for *_, label in rows))
    words = {_plain(word): word for word, _ in reversed(spellings.most_common())}
    classes = {word: index for index, word in enumerate(sorted(words))}
    seen: dict[str, tuple[str, int]] = {}
    for where, text, label in rows:
        own_class = classes[_plain(label)]
        first_place, first_class = seen.setdefault(text.strip(), (where, own_class))
        if first_class != own_class:
            raise ValueError(f"{where}: this text has another label at {first_place}. Keep one.")
    rows_once = [(where, text, label) for text, (where, label) in seen.items()]
    return Examples("examples", rows_once, [words[word] for word in classes])


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().removesuffix(".").casefold()


def _row(where: str, example: object) -> tuple[str, str, str]:
    match example:
        case [str(text), str(label)] if text.strip() and label.strip():
            require_short_text(text, f"{where}: the text")
            require_short_text(label, f"{where}: the label")
            return where, text, label
    raise ValueError(f"{where}: an example is two texts, itself and its label, and not {quote(example)}.")


def public_examples(data_dir: Path | None) -> list[Examples]:
    """Return the sets that can be had: from the hub or, given `data_dir`, from its `elicitation/NAME.jsonl`.

    Each set that is left out gets a warning with the reason.
    """
    found = _downloaded_sets() if data_dir is None else _local_sets(data_dir)
    if not found and data_dir is None:
        raise ValueError("None of the data sets could be downloaded. Give local copies with --data-dir.")
    if not found:
        raise ValueError(f"{data_dir} has none of the data sets, such as elicitation/sst2.jsonl.")
    return found


def _downloaded_sets() -> list[Examples]:
    """Return the stored run's sets, as far as the hub gives them."""
    found = []
    for name, spec in SETS.items():
        if name == _BY_PERMISSION:
            continue
        if spec["source"] is None:
            warnings.warn(f"The hub has no copy of {name}, so it is left out.", stacklevel=3)
            continue
        try:
            found.append(_sample(name, hub_table(**spec["source"])))
        except ValueError as error:
            warnings.warn(f"{name} is left out. {error}", stacklevel=3)
    return found


def _local_sets(data_dir: Path) -> list[Examples]:
    found = []
    for name in SETS:
        path = data_dir / "elicitation" / f"{name}.jsonl"
        if not path.exists():
            warnings.warn(f"There is no copy of {name}, so it is left out.", stacklevel=3)
            continue
        table = [row for _, row in json_values(path.name, read_text(path), dict)]
        found.append(_sample(name, table))
    return found


def _sample(name: str, table: Sequence[Any]) -> Examples:
    """Return a fixed sample of a public set's rows, with their captions."""
    spec = SETS[name]
    columns = [*spec["fields"], spec["label"]]
    rows: dict[str, tuple[str, str, int]] = {}
    for index in sorted(random.Random(0).sample(range(len(table)), min(_ROWS, len(table)))):
        row = table[index]
        where = f"{name}, row {index + 1}"
        if not isinstance(row, Mapping) or not all(column in row for column in columns):
            raise ValueError(f"{where}: a row needs the columns {', '.join(columns)}.")
        for column in spec["fields"]:
            require_text(row[column], f"{where}: '{column}'")
        text = "\n".join(f"{caption}: {row[column].strip()}" for column, caption in spec["fields"].items())
        label = row[spec["label"]]
        if label in range(len(spec["words"])) and len(text) <= _LONGEST:
            rows.setdefault(text, (where, text, label))
    return Examples(name, list(rows.values()), spec["words"], spec["cue"], spec["instruction"])
