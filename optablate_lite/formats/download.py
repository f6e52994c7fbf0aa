"""A public corpus, from its authors' address or from the Hugging Face hub."""

from typing import Any
from urllib.request import urlopen

_LOCAL = "Give a local copy with --data-dir."


def download(url: str) -> bytes:
    try:
        with urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except OSError as error:
        raise ValueError(f"Cannot download {url} ({error}). {_LOCAL}") from error


def hub_table(path: str, **options: str) -> Any:
    """The training split of a data set."""
    from datasets import load_dataset

    try:
        return load_dataset(path, split="train", **options)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"Cannot download {path} ({error}). {_LOCAL}") from error
