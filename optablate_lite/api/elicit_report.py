"""Calibrated accuracy, and the tables that report an elicitation job."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.runs.files import Arrays
from optablate_lite.stats import Floats
from optablate_lite.tasks.few_shot import CONDITIONS

Reader = tuple[str, int]  # a lens and a layer; the first is the model
_DRAWS = 300


def calibrated_accuracy(scores: Floats, labels: NDArray[np.int64]) -> Floats:
    """From `[..., query, label]`: how often the right label scores above its own (k − 1)/k quantile.

    A tie counts 1/k, so a reader that ignores the query scores chance.
    """
    k, queries = scores.shape[-1], np.arange(len(labels))
    own, bar = scores[..., queries, labels], np.quantile(scores, (k - 1) / k, axis=-2)[..., labels]
    return ((own > bar) + (own == bar) / k).mean(-1)


def report(
    names: Sequence[str], readers: Sequence[Reader], arrays: Arrays, seed: int
) -> dict[str, pd.DataFrame]:
    """Intervals are from redrawing prefixes. Several data sets get rows for their `average` too."""
    lenses, accuracy, boosts = np.array([lens for lens, _ in readers]), [], []
    for demos in CONDITIONS:
        found = {
            name: _draws(arrays[f"{name}/{demos}"], arrays[f"{name}/labels"], lenses, seed + i)
            for i, name in enumerate(names)
        }
        counts = {name: arrays[f"{name}/labels"].size for name in names}
        if len(names) > 1:
            found["average"], counts["average"] = (
                pd.concat(found.values()).groupby(level=0).mean(),
                sum(counts.values()),
            )
        for name, draws in found.items():
            ends = np.percentile(draws[1:], [2.5, 97.5], axis=0)
            rows = list(zip(draws.columns, draws.iloc[0], *ends, strict=True))
            accuracy += [
                (name, demos, *r, *row[1:], counts[name]) for r, row in zip(readers, rows, strict=False)
            ]
            boosts += [(name, demos, *key.split("/"), *rest) for key, *rest in rows[len(readers) :]]
    return {
        "accuracy": pd.DataFrame(
            accuracy, columns=["dataset", "demos", "lens", "layer", "accuracy", "low", "high", "n"]
        ),
        "boosts": pd.DataFrame(
            boosts, columns=["dataset", "demos", "lens", "picked_on", "boost", "low", "high"]
        ),
    }


def _draws(scores: Floats, labels: NDArray[np.int64], lenses: NDArray[np.str_], seed: int) -> pd.DataFrame:
    """Each reader's accuracy and then each boost: first on the prefixes as they are, then on redrawn ones."""
    rng, halves, rows = np.random.default_rng(seed), np.array_split(np.arange(len(labels)), 2), []

    def accuracy(prefixes: NDArray[np.int64]) -> Floats:
        return calibrated_accuracy(
            scores[:, prefixes].reshape(len(scores), -1, scores.shape[-1]), labels[prefixes].flatten()
        )

    for parts in [halves, *([rng.choice(half, len(half)) for half in halves] for _ in range(_DRAWS))]:
        whole, (one, other) = accuracy(np.concatenate(parts)), map(accuracy, parts)
        row = dict(zip(map(str, range(len(whole))), whole, strict=True))
        for picked_on, pairs in (("same", [(whole, whole)]), ("others", [(one, other), (other, one)])):
            for lens in dict.fromkeys(lenses[1:]):
                own = lenses == lens
                row[f"{lens}/{picked_on}"] = np.mean([to[own][on[own].argmax()] - to[0] for on, to in pairs])
            if {"oca", "tuned"} <= set(lenses):
                row[f"oca - tuned/{picked_on}"] = row[f"oca/{picked_on}"] - row[f"tuned/{picked_on}"]
        rows.append(row)
    return pd.DataFrame(rows)
