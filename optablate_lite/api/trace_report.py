"""The tables that report a tracing job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from optablate_lite.runs.files import Arrays
from optablate_lite.stats import Floats, margin, ratio_of_means
from optablate_lite.tasks.facts import Fact

CONTROLS = ("inert", "everything")
_NEGLIGIBLE = 1e-3  # a corruption that costs less than this share of the probability is lost in rounding


class Cell(NamedTuple):
    site: str
    position: str
    window: int
    layer: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


def by_subject(facts: pd.DataFrame, lost: ArrayLike) -> Floats:
    """Sums over each test subject's facts, which are not independent."""
    return np.bincount(facts[facts.split == "test"].subject.factorize()[0], np.asarray(lost)).astype(float)


def report(
    cells: Sequence[Cell],
    methods: Sequence[str],
    splits: Mapping[str, Sequence[Fact]],
    p_clean: Sequence[float],
    losses: Arrays,
    curves: Mapping[str, list[list[float]]],
    converged: Mapping[str, bool],
) -> dict[str, pd.DataFrame]:
    """`p_clean` and each of the `losses` are for the test facts, in the order in which they were given.

    `converged` is by vector. An effect rests on two: its window's, and the one for restoring nothing.
    """
    rows = sorted((fact.row, fact.name, split) for split, facts in splits.items() for fact in facts)
    facts = pd.DataFrame(rows, columns=["row", "subject", "split"])
    facts["subject"] = facts.subject.factorize()[0]
    facts.loc[facts.split == "test", "p_clean"] = np.array(p_clean)
    clean, subjects = float(np.mean(p_clean)), len({fact.name for fact in splits["test"]})

    def effect(method: str, name: str) -> dict[str, float | None]:
        restored, corrupted = losses[f"{method}/{name}"], losses[f"{method}/nothing"]
        left, error = ratio_of_means(by_subject(facts, restored), by_subject(facts, corrupted))
        if corrupted.mean() <= _NEGLIGIBLE * clean:
            left = np.nan  # there is nothing to restore
        aie, low, high = (1 - left + margin(error, subjects) * np.array([0, -1, 1])).clip(0, 1)
        shown = {"aie": aie, "low": low, "high": high, "n": len(restored), "p_clean": clean}
        shown |= {"p_corrupted": clean - corrupted.mean(), "p_restored": clean - restored.mean()}
        return shown | {"converged": converged[name] and converged["nothing"] if method == "oat" else None}

    checks = [(name, int(step), loss) for name, curve in curves.items() for step, loss in curve]
    return {
        "effects": pd.DataFrame(
            [{"method": m} | c._asdict() | effect(m, str(c)) for m in methods for c in cells]
        ),
        "controls": pd.DataFrame(
            [{"method": m, "control": c} | effect(m, c) for m in methods for c in CONTROLS]
        ),
        "facts": facts,
        "curves": pd.DataFrame(checks, columns=["vector", "step", "validation"]),
    }
