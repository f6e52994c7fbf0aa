"""Documents from a user's file or list, and the web text that the paper uses."""

from collections.abc import Iterable
from pathlib import Path

from optablate_lite.formats.download import hub_table
from optablate_lite.formats.records import read_records
from optablate_lite.tasks.checks import require_text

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
