"""Documents as windows of tokens, for lenses."""

import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from optablate_lite.data.encoder import Encoder
from optablate_lite.data.records import read_records
from optablate_lite.data.task import MIN_PROMPTS, stable_hash
from optablate_lite.data.text import hub_table, require_text
from optablate_lite.engine.batch import Tokens

WINDOW = 24  # tokens after BOS
SHARES = {"test": 0.2, "validation": 0.1}

Document = tuple[Tokens, ...]


@dataclass(frozen=True)
class Windows:
    """Each of the `tokens` is from the document with that number in `documents`."""

    tokens: Sequence[Tokens]
    documents: Sequence[int]


def encode_documents(encoder: Encoder, texts: Iterable[str]) -> list[Document]:
    """The distinct documents, shuffled. A text too short for a window is joined to the next by a line end.

    No seed moves the order, so that a later job never tests on the documents that a fit trained on.
    """
    if encoder.context <= WINDOW:
        raise ValueError(f"Lenses read {WINDOW + 1} tokens, and the model's context is {encoder.context}.")
    documents = set[Document]()
    short = ""
    for text in texts:
        windows = tuple(_windows(encoder, short + text))
        if windows:
            documents.add(windows)
            short = ""
        else:
            short += f"{text}\n"
    return sorted(documents, key=lambda document: stable_hash(0, document))


def _windows(encoder: Encoder, text: str) -> Iterator[Tokens]:
    """Yield BOS and the next `WINDOW` tokens, for as long as the text has so many left."""
    tokens = itertools.dropwhile(lambda token: token == encoder.bos, encoder.stream(text))
    # Python keeps each number in an object of its own, unless they are shared: four fifths of the memory.
    shared: dict[int, int] = {}
    while len(window := list(itertools.islice(tokens, WINDOW))) == WINDOW:
        yield (encoder.bos, *map(shared.setdefault, window, window))


def in_turn(documents: Sequence[Document], seed: int, limit: int | None = None) -> Windows:
    """A random window of each document, then another, and so on, so that a few long ones cannot dominate."""
    order = [
        (turn, number, window)
        for number, document in enumerate(documents)
        for turn, window in enumerate(
            random.Random(stable_hash(seed, number)).sample(document, len(document))
        )
    ]
    chosen = sorted(order)[:limit]
    return Windows([window for *_, window in chosen], [number for _, number, _ in chosen])


def split_documents(documents: Sequence[Document]) -> dict[str, Sequence[Document]]:
    if len(documents) < MIN_PROMPTS:
        raise ValueError(
            f"The text makes {len(documents)} distinct document(s) of {WINDOW} tokens or more. It takes "
            f"{MIN_PROMPTS} to split it into training, validation and test. Each row is a document."
        )
    test, validation = (max(1, round(share * len(documents))) for share in SHARES.values())
    rest = documents[test:]
    return {"test": documents[:test], "validation": rest[:validation], "train": rest[validation:]}


def describe_text(documents: Sequence[Document]) -> dict[str, str]:
    sampling = f"windows of {WINDOW} tokens, taken from the documents in turn; split by document"
    digest = hashlib.sha256(repr(documents).encode()).hexdigest()
    return {"name": "text", "source": "the user's text", "sampling": sampling, "sha256": digest}


SOURCE = (
    "Elriggs/openwebtext-100k"  # on the Hugging Face hub: a sample of OpenWebText (Gokaslan and Cohen 2019)
)

Text = str | Path | Iterable[str]


def read_documents(text: Text) -> list[str]:
    """Return the documents of a file or a list."""
    if isinstance(text, str | Path):
        return [record.fields["text"] for record in read_records(text, ["text"])]
    documents = list(text)
    for row, document in enumerate(documents, 1):
        require_text(document, f"text, row {row}")
    return documents


def web_text(data_dir: Path | None) -> list[str]:
    """From the hub or, given `data_dir`, from its `text/webtext.jsonl`."""
    if data_dir is not None:
        return read_documents(data_dir / "text" / "webtext.jsonl")
    return list(hub_table(SOURCE)["text"])
