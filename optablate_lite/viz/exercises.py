"""The verdict on a reader's answer to an exercise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_WRITTEN = 16  # numbers of an array, in one message


@contextmanager
def checking() -> Iterator[None]:
    """A wrong answer raises as usual. A stub does not, so that a chapter runs from top to bottom."""
    try:
        yield
    except NotImplementedError:
        print("Not tried yet. Fill in the cell above, run it, and run this one again.")
    else:
        print("Correct.")


def expect(
    what: str, found: Any, expected: Any, hint: str = "", *, rtol: float = 0.005, atol: float = 1e-6
) -> None:
    """Fail, with a message that gives both values, unless `found` is close to `expected`.

    Each may be a number, an array, a tensor on any device or a list of those. `what` names the quantity,
    as in "the zero gap", and `hint` points to the likeliest mistake.
    """
    wanted = _as_array(expected)
    if found is None:
        raise AssertionError(f"Expected {what} to be {_written(wanted)}, but got None. Is a return missing?")
    given = _as_array(found)
    if given.shape != wanted.shape:
        problem = f"to have the shape {wanted.shape}, but got the shape {given.shape}"
    elif (close := np.isclose(given, wanted, rtol=rtol, atol=atol)).all():
        return
    elif wanted.size <= _MOST_WRITTEN:
        problem = f"to be {_written(wanted)}, but got {_written(given)}"
    else:
        first = np.argwhere(~close)[0].tolist()
        problem = f"to have {wanted[*first]:.4g} at index {first}, but got {given[*first]:.4g}"
    raise AssertionError(f"Expected {what} {problem}. {hint}".strip())


def _as_array(value: Any) -> NDArray[np.float64]:
    if isinstance(value, list | tuple):
        return np.array([_as_array(each) for each in value])
    # Unlike NumPy's own conversion, `tolist` also takes a tensor that is on a GPU or has a gradient.
    return np.array(value.tolist() if hasattr(value, "tolist") else value, dtype=np.float64)


def _written(numbers: NDArray[np.float64]) -> str:
    """One line, with four significant digits of each number, and only the ends of a long array."""
    formatter: Any = {"float_kind": "{:.4g}".format}
    text = np.array2string(numbers, separator=", ", threshold=_MOST_WRITTEN, edgeitems=2, formatter=formatter)
    return " ".join(text.split())
