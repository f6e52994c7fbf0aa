"""Standard errors, rank correlations and bootstrap intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def standard_error(values: ArrayLike) -> float:
    """The standard error of the mean of `values`; NaN for fewer than two."""
    sample = np.asarray(values, dtype=np.float64)
    if sample.size < 2:
        return float("nan")
    return float(sample.std(ddof=1) / np.sqrt(sample.size))


def margin(stderr: Any, n: Any) -> Any:
    """Half the width of a 95% interval, by Student's t for `n` independent samples."""
    from scipy.special import stdtrit  # Slow to import, and most commands never need it.

    return stderr * stdtrit(n - 1, 0.975)


def clearly_lower(losses: ArrayLike, baseline: ArrayLike) -> bool:
    """Whether paired `losses` are below their `baseline` on average, by more than sampling noise.

    The 95% interval of the gains must lie above 0. A few prompts often hold most of a gain, which widens that
    interval, so it is also enough that the gains relative to each prompt's own losses pass the same test.
    """
    new, old = (np.asarray(side, dtype=np.float64) for side in (losses, baseline))
    gains = old - new
    if gains.size < 2 or gains.mean() <= 0:
        return False
    relative = gains / (abs(old) + abs(new)).clip(min=np.finfo(np.float64).tiny)
    return any(each.mean() > margin(standard_error(each), each.size) for each in (gains, relative))


def unconverged(table: pd.DataFrame) -> NDArray[np.bool_]:
    """Which rows of a result's table were fitted, and did not converge."""
    if "converged" not in table:
        return np.zeros(len(table), dtype=bool)
    return ~table["converged"].astype("boolean").to_numpy(dtype=bool, na_value=True)


def ratio_of_means(top: ArrayLike, bottom: ArrayLike) -> tuple[float, float]:
    """The ratio of paired samples' means, and its standard error by the delta method. NaN if it has none."""
    a, b = (np.asarray(side, dtype=np.float64) for side in (top, bottom))
    if b.mean() == 0:
        return float("nan"), float("nan")
    ratio = float(a.mean() / b.mean())
    return ratio, standard_error(a - ratio * b) / abs(float(b.mean()))


def rank_correlation(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Any:
    """Spearman's correlation along `axis`: a float, or an array over the other axes, which broadcast.

    Ties share their average rank. The result is NaN where either side is constant or holds a NaN.
    """
    from scipy.stats import rankdata  # Slow to import, and most commands never need it.

    x, y = (rankdata(side, axis=axis) for side in (a, b))
    x, y = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        return (x * y).sum(axis) / np.sqrt((x * x).sum(axis) * (y * y).sum(axis))


def bootstrap(
    statistic: Callable[[Floats], ArrayLike], losses: ArrayLike, *, draws: int = 1000, seed: int = 0
) -> tuple[Any, Any, Any]:
    """A statistic of mean losses, and the two ends of its 95% percentile interval.

    `losses` is [..., prompt], and `statistic` maps the means [...] to a float or an array, which is the form
    of each of the three results. A draw resamples the prompts once for all leading axes, so that a
    comparison between methods or components is paired.
    """
    sample = np.asarray(losses, dtype=np.float64)
    if sample.size == 0 or not np.isfinite(sample).all():
        raise ValueError("The bootstrap needs at least one prompt, and losses that are all finite.")
    prompts = sample.shape[-1]
    counts = np.random.default_rng(seed).multinomial(prompts, np.full(prompts, 1 / prompts), size=draws)
    means = (counts @ sample.reshape(-1, prompts).T / prompts).reshape(draws, *sample.shape[:-1])
    resampled = np.array([statistic(mean) for mean in means], dtype=np.float64)
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    return np.asarray(statistic(sample.mean(-1)), dtype=np.float64)[()], low, high
