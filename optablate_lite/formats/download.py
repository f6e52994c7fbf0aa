"""A public corpus, from its authors' address or from the Hugging Face hub."""

from http.client import HTTPException
from typing import Any
from urllib.request import urlopen

_LOCAL = "Give a local copy with --data-dir."


def download(url: str) -> bytes:
    """Return the content at an address."""
    try:
        with urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except (OSError, HTTPException) as error:
        raise ValueError(f"Cannot download {url} ({error}). {_LOCAL}") from error


def hub_table(path: str, **options: str) -> Any:
    """Return the training split of a data set."""
    from datasets import load_dataset

    try:
        return load_dataset(path, split="train", **options)
    except Exception as error:  # the hub's client, its HTTP library and Arrow each raise their own kinds
        raise ValueError(f"Cannot download {path} ({error}). {_LOCAL}") from error
