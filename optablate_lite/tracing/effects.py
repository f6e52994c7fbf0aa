"""The average indirect effect of restoring a window, its interval, and the tables that hold them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from optablate_lite.data.facts import Fact
from optablate_lite.runs.folder import Arrays
from optablate_lite.stats import Floats, margin, ratio_of_means
from optablate_lite.tracing.result import window_name

CONTROLS = ("inert", "everything")
_NEGLIGIBLE = 1e-3  # a corruption that costs less than this share of the probability is lost in rounding


class WindowKey(NamedTuple):
    """The four columns by which the table of effects names a window."""

    site: str
    position: str
    window: int  # its size, in layers
    layer: int  # its centre


class Effect(NamedTuple):
    """An average indirect effect, and the two ends of its 95% interval."""

    aie: float
    low: float
    high: float


def average_indirect_effect(
    restored: NDArray[Any], corrupted: NDArray[Any], subjects: ArrayLike, p_clean: float
) -> Effect:
    """Compute the share of the lost probability that returns when a window is restored:

        AIE = 1 − E max(0, p_clean − p_restored) ÷ E max(0, p_clean − p_corrupted).

    Its interval is AIE ± t · s, where s is the standard error of the ratio by the delta method, and t is from
    Student's distribution. Facts about one subject are not independent, so both count each subject as one
    sample. All three numbers are clipped to [0, 1], and are NaN if there is nothing to restore.

    Args:
        restored: The probability that each fact loses with the window restored.
        corrupted: The probability that each loses with nothing restored.
        subjects: A label for each fact's subject.
        p_clean: The mean probability of the answers in the clean run.
    """
    if corrupted.mean() <= _NEGLIGIBLE * p_clean:
        return Effect(np.nan, np.nan, np.nan)
    restored_sums = sum_by_subject(restored, subjects)
    still_lost, stderr = ratio_of_means(restored_sums, sum_by_subject(corrupted, subjects))
    aie = 1 - still_lost
    half_width = margin(stderr, len(restored_sums))
    return Effect(*np.clip([aie, aie - half_width, aie + half_width], 0, 1))


def sum_by_subject(lost: ArrayLike, subjects: ArrayLike) -> Floats:
    """Add up the losses of each subject's facts. Subjects are in the order in which they first appear."""
    numbers, _ = pd.factorize(np.asarray(subjects))
    return np.bincount(numbers, weights=np.asarray(lost)).astype(float)


def facts_table(splits: Mapping[str, Sequence[Fact]], p_clean: Sequence[float]) -> pd.DataFrame:
    """List the facts in the order in which they were given. `p_clean` is for the test facts, in that order.

    A subject is written as a number, so that a run's folder holds none of the user's text.
    """
    entries = sorted((fact.row, fact.name, split) for split, facts in splits.items() for fact in facts)
    table = pd.DataFrame(entries, columns=["row", "subject", "split"])
    table["subject"] = table.subject.factorize()[0]
    table.loc[table.split == "test", "p_clean"] = np.array(p_clean)
    return table


def effects_tables(
    keys: Sequence[WindowKey],
    methods: Sequence[str],
    facts: pd.DataFrame,
    losses: Arrays,
    converged: Mapping[str, bool],
) -> dict[str, pd.DataFrame]:
    """Tabulate each method's effects: one table for the windows with these `keys`, and one for the controls.

    Args:
        facts: From `facts_table`.
        losses: The probability that each test fact loses, by "METHOD/WINDOW".
        converged: Whether the fit of each window's vector has.
    """
    test = facts[facts.split == "test"]
    p_clean = float(test.p_clean.to_numpy().mean())

    def columns(method: str, name: str) -> dict[str, Any]:
        restored = losses[f"{method}/{name}"]
        corrupted = losses[f"{method}/nothing"]
        return average_indirect_effect(restored, corrupted, test.subject, p_clean)._asdict() | {
            "n": len(restored),
            "p_clean": p_clean,
            "p_corrupted": p_clean - corrupted.mean(),
            "p_restored": p_clean - restored.mean(),
            # An effect rests on two vectors: its window's, and the one for restoring nothing.
            "converged": (converged[name] and converged["nothing"]) if method == "oat" else None,
        }

    effects = [
        {"method": method} | key._asdict() | columns(method, window_name(key))
        for method in methods
        for key in keys
    ]
    controls = [
        {"method": method, "control": control} | columns(method, control)
        for method in methods
        for control in CONTROLS
    ]
    return {"effects": pd.DataFrame(effects), "controls": pd.DataFrame(controls)}
