"""Labelled examples from a user's file or list, and the paper's 15 data sets."""

import json
import random
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from optablate_lite.formats.download import hub_table
from optablate_lite.formats.records import read_records
from optablate_lite.formats.text import read_text
from optablate_lite.tasks.few_shot import Examples

# Each one's `source` on the hub, its `fields` with their captions, its `label` column and its wording.
SETS = json.loads(files("optablate_lite.tasks").joinpath("few_shot.json").read_text(encoding="utf-8"))
_ROWS = 2000  # of each set
_LONGEST = 2000  # characters; one comment in ETHOS is longer than GPT-2's whole context

Labelled = str | Path | Iterable[Sequence[str]]


def read_examples(examples: Labelled) -> Examples:
    """Labels that differ only in case, Unicode form or a full stop are one, spelt as it most often is."""
    if isinstance(examples, str | Path):
        rows = [
            (r.where, r.fields["text"], r.fields["label"]) for r in read_records(examples, ["text", "label"])
        ]
    else:
        rows = [_row(f"examples, row {index}", each) for index, each in enumerate(examples, 1)]
    spellings = Counter(sorted(label.strip() for *_, label in rows))
    words = {_plain(word): word for word, _ in reversed(spellings.most_common())}
    index, seen = {word: i for i, word in enumerate(sorted(words))}, dict[str, tuple[str, int]]()
    for where, text, label in rows:
        first, own = seen.setdefault(text.strip(), (where, new := index[_plain(label)]))
        if own != new:
            raise ValueError(f"{where}: this text has another label at {first}. Keep one.")
    rows_once = [(where, text, label) for text, (where, label) in seen.items()]
    return Examples("examples", rows_once, [words[word] for word in index])


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().removesuffix(".").casefold()


def _row(where: str, example: object) -> tuple[str, str, str]:
    match example:
        case [str(text), str(label)] if text.strip() and label.strip():
            return where, text, label
    raise ValueError(f"{where}: an example is two texts, itself and its label, and not {example!r}.")


def public_examples(data_dir: Path | None) -> list[Examples]:
    """From the hub or, given `data_dir`, from its `elicitation/NAME.jsonl`. Absent sets are left out."""
    found = []
    for name, spec in SETS.items():
        if data_dir is not None and (path := data_dir / "elicitation" / f"{name}.jsonl").exists():
            table = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        elif data_dir is None and spec["source"]:
            table = hub_table(**spec["source"])
        else:
            warnings.warn(f"There is no copy of {name}, so it is left out.", stacklevel=2)
            continue
        rows: dict[str, tuple[str, str, int]] = {}
        for index in sorted(random.Random(0).sample(range(len(table)), min(_ROWS, len(table)))):
            row = table[index]
            text = "\n".join(
                f"{caption}: {row[column].strip()}" for column, caption in spec["fields"].items()
            )
            if (label := row[spec["label"]]) in range(len(spec["words"])) and len(text) <= _LONGEST:
                rows.setdefault(text, (f"{name}, row {index + 1}", text, label))
        found.append(Examples(name, list(rows.values()), spec["words"], spec["cue"], spec["instruction"]))
    if not found:
        raise ValueError(f"{data_dir} has none of the data sets, such as elicitation/sst2.jsonl.")
    return found
