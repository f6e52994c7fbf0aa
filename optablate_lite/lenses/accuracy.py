"""Calibrated accuracy, and the *boost*: by how much a lens at its best layer is more accurate than the model.

A layer that is picked on the "same" prompts that score it may be best only by luck. So a boost is also given
for a layer picked on "others": one half of the prefixes picks it, and the other half scores it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from optablate_lite.data.few_shot import CONDITIONS
from optablate_lite.lenses.lens import Reader
from optablate_lite.runs.folder import Arrays
from optablate_lite.stats import Floats, margin

_SPLITS = 50  # ways to halve the prefixes
_DRAWS = 6  # times that the prefixes are redrawn within each split's halves

Integers = NDArray[np.int64]


def calibrated_accuracy(scores: Floats, labels: Integers) -> Floats:
    """Compute how often the true label scores above its own (k − 1)/k quantile over all the queries.

    `scores` is `[..., query, label]`, for k labels. The quantile cancels a liking for any one label. A tie
    counts 1/k, so a reader that ignores the query scores chance.
    """
    k = scores.shape[-1]
    of_true_label = scores[..., np.arange(len(labels)), labels]
    threshold = np.quantile(scores, (k - 1) / k, axis=-2)[..., labels]
    return ((of_true_label > threshold) + (of_true_label == threshold) / k).mean(-1)


@dataclass(frozen=True)
class AccuracyEstimates:
    """The *measures* of one data set under one condition: each reader's accuracy, and then each boost.

    Of the `moves`, only the spread is of use. Their centre is off: with repeated prefixes, calibration
    flatters a reader more, and a layer is picked less well.
    """

    values: pd.Series  # [measure]
    moves: pd.DataFrame  # [draw, measure], how far redrawing the prefixes moves each value
    prefixes: int
    queries: int

    def intervals(self) -> Floats:
        """Return `[measure, 3]`: each value, and the low and the high end of its 95% interval."""
        half_width = margin(self.moves.std(), self.prefixes)
        return np.stack([self.values, self.values - half_width, self.values + half_width], axis=1)


def accuracy_tables(
    names: Sequence[str], readers: Sequence[Reader], predictions: Arrays, seed: int
) -> dict[str, pd.DataFrame]:
    """Tabulate the accuracies and the boosts of the named data sets and, if there are several, their average.

    Args:
        readers: The model, and then the lenses.
        predictions: For each data set, `NAME/labels` is `[prefix, query]`, and `NAME/CONDITION` holds the
            scores `[reader, prefix, query, label]`.
    """
    lenses = [reader.lens for reader in readers]
    accuracies = []
    boosts = []
    for demos in CONDITIONS:
        by_name = {
            name: _estimate(
                predictions[f"{name}/{demos}"], predictions[f"{name}/labels"], lenses, seed + index
            )
            for index, name in enumerate(names)
        }
        if len(names) > 1:
            by_name["average"] = _average(list(by_name.values()))
        for name, estimates in by_name.items():
            of_readers, of_boosts = np.split(estimates.intervals(), [len(readers)])
            for reader, interval in zip(readers, of_readers.clip(0, 1), strict=True):
                accuracies.append((name, demos, *reader, *interval, estimates.queries))
            for boost, interval in zip(_boost_names(lenses), of_boosts, strict=True):
                boosts.append((name, demos, *boost, *interval))
    accuracy_columns = ["dataset", "demos", "lens", "layer", "accuracy", "low", "high", "n"]
    boost_columns = ["dataset", "demos", "lens", "picked_on", "boost", "low", "high"]
    return {
        "accuracy": pd.DataFrame(accuracies, columns=accuracy_columns),
        "boosts": pd.DataFrame(boosts, columns=boost_columns),
    }


def _estimate(scores: Floats, labels: Integers, lenses: Sequence[str], seed: int) -> AccuracyEstimates:
    """Average the measures over many splits of the prefixes, and see how redrawing each half moves them."""
    generator = np.random.default_rng(seed)
    boost_names = _boost_names(lenses)

    def accuracy(prefixes: Integers) -> Floats:
        by_query = scores[:, prefixes].reshape(len(scores), -1, scores.shape[-1])
        return calibrated_accuracy(by_query, labels[prefixes].flatten())

    def measures(halves: Sequence[Integers]) -> list[float]:
        whole = accuracy(np.concatenate(halves))
        first, second = map(accuracy, halves)
        pairings = {"same": [(whole, whole)], "others": [(first, second), (second, first)]}
        return [*whole, *(_boost(lens, lenses, pairings[picked_on]) for lens, picked_on in boost_names)]

    def redrawn(halves: Sequence[Integers]) -> list[Integers]:
        return [generator.choice(half, len(half)) for half in halves]

    splits = [np.array_split(generator.permutation(len(labels)), 2) for _ in range(_SPLITS)]
    by_split = pd.DataFrame([measures(halves) for halves in splits])
    moves = [pd.DataFrame([measures(redrawn(halves)) for halves in splits]) - by_split for _ in range(_DRAWS)]
    return AccuracyEstimates(by_split.mean(), pd.concat(moves, ignore_index=True), len(labels), labels.size)


def _boost_names(lenses: Sequence[str]) -> list[tuple[str, str]]:
    """List each boost's lens, and what its layer is picked on. `lenses` has the lens of each reader."""
    compared = list(dict.fromkeys(lenses[1:]))
    if "oca" in compared and "tuned" in compared:
        compared.append("oca - tuned")
    return [(lens, picked_on) for picked_on in ("same", "others") for lens in compared]


def _boost(lens: str, lenses: Sequence[str], pairings: Sequence[tuple[Floats, Floats]]) -> float:
    """Compute a lens's mean boost. A pairing is two lists of accuracies: one picks a layer, one scores it."""
    if lens == "oca - tuned":
        return _boost("oca", lenses, pairings) - _boost("tuned", lenses, pairings)
    own = np.array(lenses) == lens
    gains = [scoring[own][picking[own].argmax()] - scoring[0] for picking, scoring in pairings]
    return float(np.mean(gains))


def _average(parts: Sequence[AccuracyEstimates]) -> AccuracyEstimates:
    """Average several data sets' estimates. Their draws are independent, so the moves average too."""
    return AccuracyEstimates(
        values=pd.concat([part.values for part in parts]).groupby(level=0).mean(),
        moves=pd.concat([part.moves for part in parts]).groupby(level=0).mean(),
        prefixes=sum(part.prefixes for part in parts),
        queries=sum(part.queries for part in parts),
    )
