"""Labelled examples for elicitation: from a user's file or list, or from the paper's 15 data sets."""

import json
import random
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from optablate_lite.data.few_shot import Example, Examples
from optablate_lite.data.records import Record, read_records
from optablate_lite.data.text import (
    hub_table,
    json_values,
    quote,
    read_text,
    require_short_text,
    require_text,
)

# Each data set's `source` on the hub, its `fields` with their captions, its `label` column and its wording.
SETS = json.loads(files("optablate_lite.data").joinpath("few_shot.json").read_text(encoding="utf-8"))
# This set's makers ask for permission, so the stored run is without it, and it is never downloaded.
_BY_PERMISSION = "tweet_eval_hate"
_SAMPLE_SIZE = 2000  # of each set
_LONGEST_TEXT = 2000  # characters; one comment in ETHOS is longer than GPT-2's whole context

# What a user may give: a file, or a list in which each example is a text and its label.
Labelled = str | Path | Iterable[Sequence[str]]


def read_examples(examples: Labelled) -> Examples:
    """Return the distinct examples of a file or a list.

    Labels that differ only in case, Unicode form or a full stop are one label, spelt as it most often is.
    """
    if isinstance(examples, str | Path):
        records = [
            _checked_example(record.where, (record.fields["text"], record.fields["label"]))
            for record in read_records(examples, ["text", "label"])
        ]
    else:
        records = [
            _checked_example(f"examples, row {number}", example) for number, example in enumerate(examples, 1)
        ]
    words = _usual_spellings(record.fields["label"] for record in records)
    labels = {_plain_form(word): label for label, word in enumerate(words)}
    by_text: dict[str, Example] = {}
    for record in records:
        text = record.fields["text"].strip()
        label = labels[_plain_form(record.fields["label"])]
        first = by_text.setdefault(text, Example(record.where, text, label))
        if first.label != label:
            raise ValueError(f"{record.where}: this text has another label at {first.where}. Keep one.")
    return Examples("examples", list(by_text.values()), words)


def _checked_example(where: str, example: object) -> Record:
    """Return a text and its label as a record, or refuse anything else."""
    match example:
        case [str(text), str(label)] if text.strip() and label.strip():
            require_short_text(text, f"{where}: the text")
            require_short_text(label, f"{where}: the label")
            return Record(where, {"text": text, "label": label})
    raise ValueError(f"{where}: an example is two texts, itself and its label, and not {quote(example)}.")


def _plain_form(word: str) -> str:
    """Return the form in which every spelling of one label is the same."""
    return unicodedata.normalize("NFKC", word).strip().removesuffix(".").casefold()


def _usual_spellings(words: Iterable[str]) -> list[str]:
    """Return each label's commonest spelling, in the order of their plain forms."""
    counts = Counter(sorted(word.strip() for word in words))  # sorted, so that the alphabet settles a tie
    usual: dict[str, str] = {}
    for word, _ in counts.most_common():
        usual.setdefault(_plain_form(word), word)
    return [usual[plain] for plain in sorted(usual)]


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
            found.append(_sample_set(name, hub_table(**spec["source"])))
        except ValueError as error:
            warnings.warn(f"{name} is left out. {error}", stacklevel=3)
    return found


def _local_sets(data_dir: Path) -> list[Examples]:
    """Return the sets that `data_dir` has a copy of."""
    found = []
    for name in SETS:
        path = data_dir / "elicitation" / f"{name}.jsonl"
        if not path.exists():
            warnings.warn(f"There is no copy of {name}, so it is left out.", stacklevel=3)
            continue
        table = [value for _, value in json_values(path.name, read_text(path), dict)]
        found.append(_sample_set(name, table))
    return found


def _sample_set(name: str, table: Sequence[Any]) -> Examples:
    """Return a fixed sample of a public set. An example's text is its fields, each after its caption."""
    spec = SETS[name]
    captions = spec["fields"]
    columns = [*captions, spec["label"]]
    indices = random.Random(0).sample(range(len(table)), min(_SAMPLE_SIZE, len(table)))
    by_text: dict[str, Example] = {}
    for index in sorted(indices):
        record = table[index]
        where = f"{name}, row {index + 1}"
        if not isinstance(record, Mapping) or not all(column in record for column in columns):
            raise ValueError(f"{where}: a row needs the columns {', '.join(columns)}.")
        for column in captions:
            require_text(record[column], f"{where}: '{column}'")
        text = "\n".join(f"{caption}: {record[column].strip()}" for column, caption in captions.items())
        label = record[spec["label"]]
        if label in range(len(spec["words"])) and len(text) <= _LONGEST_TEXT:
            by_text.setdefault(text, Example(where, text, int(label)))
    return Examples(name, list(by_text.values()), spec["words"], spec["cue"], spec["instruction"])
