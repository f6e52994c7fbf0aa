"""Calibrated accuracy, and the tables that report an elicitation job."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.runs.files import Arrays
from optablate_lite.stats import Floats, margin
from optablate_lite.tasks.few_shot import CONDITIONS

Reader = tuple[str, int]  # a lens and a layer; the first is the model
Indices = NDArray[np.int64]
_SPLITS, _DRAWS = 50, 6  # ways to halve the prefixes, and redraws within each


def calibrated_accuracy(scores: Floats, labels: Indices) -> Floats:
    """From `[..., query, label]`: how often the right label scores above its own (k − 1)/k quantile.

    A tie counts 1/k, so a reader that ignores the query scores chance.
    """
    k, queries = scores.shape[-1], np.arange(len(labels))
    own, bar = scores[..., queries, labels], np.quantile(scores, (k - 1) / k, axis=-2)[..., labels]
    return ((own > bar) + (own == bar) / k).mean(-1)


def report(
    names: Sequence[str], readers: Sequence[Reader], arrays: Arrays, seed: int
) -> dict[str, pd.DataFrame]:
    """Several data sets get rows for their `average` too."""
    lenses, accuracy, boosts = np.array([lens for lens, _ in readers]), [], []
    for demos in CONDITIONS:
        labels = {name: arrays[f"{name}/labels"] for name in names}
        found = {
            name: _estimates(arrays[f"{name}/{demos}"], labels[name], lenses, seed + i)
            for i, name in enumerate(names)
        }
        sizes = {name: np.array([len(x), x.size]) for name, x in labels.items()}
        if len(names) > 1:
            found["average"] = pd.concat(found.values()).groupby(level=0).mean()
            sizes["average"] = np.sum(list(sizes.values()), axis=0)
        for name, table in found.items():
            (prefixes, n), value = sizes[name], table.iloc[0]
            half = margin(table[1:].std(), prefixes)
            rows = list(zip(value.index, value, value - half, value + half, strict=True))
            accuracy += [
                (name, demos, *reader, *np.clip(row[1:], 0, 1), n)
                for reader, row in zip(readers, rows, strict=False)
            ]
            boosts += [(name, demos, *key, *rest) for key, *rest in rows[len(readers) :]]
    return {
        "accuracy": pd.DataFrame(
            accuracy, columns=["dataset", "demos", "lens", "layer", "accuracy", "low", "high", "n"]
        ),
        "boosts": pd.DataFrame(
            boosts, columns=["dataset", "demos", "lens", "picked_on", "boost", "low", "high"]
        ),
    }


def _estimates(scores: Floats, labels: Indices, lenses: NDArray[np.str_], seed: int) -> pd.DataFrame:
    """A row of each reader's accuracy and each boost, and then rows of how far redrawn prefixes move them.

    Only the moves' spread is of use. Their centre is off: with repeated prefixes, calibration flatters a
    reader more, and a layer is picked less well.
    """
    rng = np.random.default_rng(seed)

    def accuracy(prefixes: Indices) -> Floats:
        return calibrated_accuracy(
            scores[:, prefixes].reshape(len(scores), -1, scores.shape[-1]), labels[prefixes].flatten()
        )

    def measures(halves: Sequence[Indices]) -> dict[object, float]:
        whole, (one, other) = accuracy(np.concatenate(halves)), map(accuracy, halves)
        row = dict[object, float](enumerate(whole))
        for picked_on, pairs in (("same", [(whole, whole)]), ("others", [(one, other), (other, one)])):
            for lens in dict.fromkeys(lenses[1:]):
                own = lenses == lens
                row[lens, picked_on] = np.mean([to[own][on[own].argmax()] - to[0] for on, to in pairs])
            if {"oca", "tuned"} <= set(lenses):
                row["oca - tuned", picked_on] = row["oca", picked_on] - row["tuned", picked_on]
        return row

    splits = [np.array_split(rng.permutation(len(labels)), 2) for _ in range(_SPLITS)]
    found = pd.DataFrame(map(measures, splits))
    moves = [
        pd.DataFrame(measures([rng.choice(half, len(half)) for half in halves]) for halves in splits) - found
        for _ in range(_DRAWS)
    ]
    return pd.concat([found.mean().to_frame().T, *moves], ignore_index=True)
