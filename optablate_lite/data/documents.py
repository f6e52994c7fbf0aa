"""Documents for lenses: from a user's file or list, or from the web, and cut into windows of tokens."""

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

# A sample of OpenWebText (Gokaslan and Cohen 2019), on the Hugging Face hub.
SOURCE = "Elriggs/openwebtext-100k"
WINDOW = 24  # tokens after BOS
SHARES = {"test": 0.2, "validation": 0.1}  # of the documents

Text = str | Path | Iterable[str]  # what a user may give: a file, or a list of documents
Document = tuple[Tokens, ...]  # its windows, in order


@dataclass(frozen=True)
class Windows:
    """Windows from several documents: each one's tokens, and the number of the document that it is from."""

    tokens: Sequence[Tokens]
    documents: Sequence[int]


def read_documents(text: Text) -> list[str]:
    """Return the documents of a file or a list."""
    if isinstance(text, str | Path):
        return [record.fields["text"] for record in read_records(text, ["text"])]
    documents = list(text)
    for number, document in enumerate(documents, 1):
        require_text(document, f"text, row {number}")
    return documents


def web_text(data_dir: Path | None) -> list[str]:
    """Return the paper's web text: from the hub or, given `data_dir`, from its `text/webtext.jsonl`."""
    if data_dir is not None:
        return read_documents(data_dir / "text" / "webtext.jsonl")
    return list(hub_table(SOURCE)["text"])


def encode_documents(encoder: Encoder, texts: Iterable[str]) -> list[Document]:
    """Cut texts into windows, and return the distinct documents, shuffled.

    A text that is too short for a window is joined to the next by a line end. No seed moves the order, so
    that a later job never tests on the documents that a fit trained on.
    """
    if encoder.context <= WINDOW:
        raise ValueError(f"Lenses read {WINDOW + 1} tokens, and the model's context is {encoder.context}.")
    documents: set[Document] = set()
    too_short = ""
    for text in texts:
        windows = tuple(_cut_into_windows(encoder, too_short + text))
        if windows:
            documents.add(windows)
            too_short = ""
        else:
            too_short += f"{text}\n"
    return sorted(documents, key=lambda document: stable_hash(0, document))


def _cut_into_windows(encoder: Encoder, text: str) -> Iterator[Tokens]:
    """Yield BOS and the next `WINDOW` tokens, for as long as the text has so many left."""
    tokens = itertools.dropwhile(lambda token: token == encoder.bos, encoder.stream(text))
    # Python keeps each number in an object of its own. Sharing equal ones saves four fifths of the memory.
    shared: dict[int, int] = {}
    while True:
        window = [shared.setdefault(token, token) for token in itertools.islice(tokens, WINDOW)]
        if len(window) < WINDOW:
            return
        yield (encoder.bos, *window)


def in_turn(documents: Sequence[Document], seed: int, limit: int | None = None) -> Windows:
    """Take a random window of each document, then another of each, and so on, up to `limit` windows.

    That way a few long documents cannot dominate.
    """
    turns = []
    for number, document in enumerate(documents):
        shuffled = random.Random(stable_hash(seed, number)).sample(document, len(document))
        turns += [(turn, number, window) for turn, window in enumerate(shuffled)]
    chosen = sorted(turns)[:limit]
    return Windows(
        tokens=[window for _, _, window in chosen],
        documents=[number for _, number, _ in chosen],
    )


def split_documents(documents: Sequence[Document]) -> dict[str, Sequence[Document]]:
    """Split shuffled documents: the first are for testing, the next for validation, the rest for training."""
    if len(documents) < MIN_PROMPTS:
        raise ValueError(
            f"The text makes {len(documents)} distinct document(s) of {WINDOW} tokens or more. It takes "
            f"{MIN_PROMPTS} to split it into training, validation and test. Each row is a document."
        )
    test, validation = (max(1, round(SHARES[split] * len(documents))) for split in ("test", "validation"))
    rest = documents[test:]
    return {"test": documents[:test], "validation": rest[:validation], "train": rest[validation:]}


def describe_text(documents: Sequence[Document]) -> dict[str, str]:
    """Return a manifest's account of the documents: how they were sampled, and a hash in place of text."""
    sampling = f"windows of {WINDOW} tokens, taken from the documents in turn; split by document"
    digest = hashlib.sha256(repr(documents).encode()).hexdigest()
    return {"name": "text", "source": "the user's text", "sampling": sampling, "sha256": digest}
