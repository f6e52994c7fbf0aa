"""The tables that report a lens job."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from optablate_lite.runs.files import Arrays
from optablate_lite.runs.units import Tensors
from optablate_lite.stats import Floats, ratio_of_means

METRICS = ("magnitude_correlation", "direction_similarity")
_DRAWS = 500


def kl_table(
    cells: Sequence[tuple[str, int]], kl: Floats, documents: Sequence[int], converged: Mapping[str, bool]
) -> pd.DataFrame:
    """Standard errors are over documents, since one document's windows are not independent.

    `converged` has each `lens/layer` that this run fitted.
    """
    rows = [
        (*cell, *ratio_of_means(np.bincount(documents, each), np.bincount(documents)), len(each))
        for cell, each in zip(cells, kl, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["lens", "layer", "kl", "stderr", "n"])
    return table.assign(
        converged=pd.array([converged.get(f"{lens}/{layer}") for lens, layer in cells], "boolean")
    )


def curves_table(fits: Mapping[str, Tensors]) -> pd.DataFrame:
    rows = [(*key.split("/"), *check) for key, fit in fits.items() for check in fit["curve"].tolist()]
    table = pd.DataFrame(rows, columns=["lens", "layer", "step", "validation", "seconds"])
    return table.astype({"layer": int, "step": int}).sort_values(["lens", "layer", "step"], ignore_index=True)


def metrics(responses: Floats) -> tuple[float, float]:
    """From `[3, window, direction]`: the model's KL shift, the lens's, and their changes' cosine."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.corrcoef(np.log(responses[:2].mean(1).clip(min=1e-12)))[0, 1], responses[2].mean()


def faithfulness_table(responses: Arrays, seed: int) -> pd.DataFrame:
    """With 95% intervals from redrawing both the windows and the directions."""
    rows = []
    for key, found in responses.items():
        lens, layer, intervention = key.split("/")
        # Resampling has no directions, so its magnitudes are compared across windows.
        found = (found.swapaxes(1, 2) if intervention == "resample_basis" else found).astype(float)
        rng, (_, n, m) = np.random.default_rng(seed), found.shape
        draws = [
            metrics(found[:, rng.integers(n, size=(n, 1)), rng.integers(m, size=m)]) for _ in range(_DRAWS)
        ]
        for cells in zip(METRICS, metrics(found), *np.nanpercentile(draws, [2.5, 97.5], axis=0), strict=True):
            rows.append((lens, int(layer), intervention, *cells))
    return pd.DataFrame(rows, columns=["lens", "layer", "intervention", "metric", "value", "low", "high"])
