"""The verdict on a reader's answer to an exercise."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def checking() -> Iterator[None]:
    """A wrong answer raises as usual. A stub does not, so that a chapter runs from top to bottom."""
    try:
        yield
    except NotImplementedError:
        print("Not tried yet. Fill in the cell above, run it, and run this one again.")
    else:
        print("Correct.")
