"""A public corpus, from its authors' address."""

from urllib.request import urlopen


def download(url: str) -> bytes:
    try:
        with urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except OSError as error:
        raise ValueError(f"Cannot download {url} ({error}). Give a local copy with --data-dir.") from error
