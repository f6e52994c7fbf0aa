"""Standard errors, rank correlations and bootstrap intervals. Nothing here needs torch.

SciPy is imported where it is used, since it is slow to import and most commands never need it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


def standard_error(values: ArrayLike) -> float:
    """Return the standard error s ÷ √n of the mean of `values`, or NaN if there are fewer than two."""
    sample = np.asarray(values, dtype=np.float64)
    if sample.size < 2:
        return float("nan")
    return float(sample.std(ddof=1) / np.sqrt(sample.size))


def margin(stderr: Any, n: Any) -> Any:
    """Return half the width of the 95% interval of a mean of `n` independent samples.

    That is `stderr` times the 97.5th percentile of Student's t with n − 1 degrees of freedom. Each argument
    may be a number, an array or a table's column.
    """
    from scipy.special import stdtrit

    return stderr * stdtrit(n - 1, 0.975)


class Difference(NamedTuple):
    """A mean difference between paired samples, with its 95% interval from `low` to `high`."""

    difference: float
    low: float
    high: float
    stderr: float
    n: int


def paired_difference(a: ArrayLike, b: ArrayLike) -> Difference:
    """Return the mean of a − b. Pairing cancels what the two share, such as which prompts are hard."""
    differences = np.asarray(a, dtype=np.float64) - np.asarray(b, dtype=np.float64)
    mean = float(differences.mean())
    stderr = standard_error(differences)
    half_width = float(margin(stderr, differences.size))
    return Difference(mean, mean - half_width, mean + half_width, stderr, differences.size)


def clearly_lower(losses: ArrayLike, baseline: ArrayLike) -> bool:
    """Say whether paired `losses` are below their `baseline` on average, by more than sampling noise.

    The 95% interval of the gains must lie above 0. A few prompts often hold most of a gain, which widens that
    interval, so it is also enough that the gains relative to each prompt's own losses pass the same test.
    """
    new = np.asarray(losses, dtype=np.float64)
    old = np.asarray(baseline, dtype=np.float64)
    gains = old - new
    if gains.size < 2 or gains.mean() <= 0:
        return False
    relative_gains = gains / (abs(old) + abs(new)).clip(min=np.finfo(np.float64).tiny)
    return _clearly_positive(gains) or _clearly_positive(relative_gains)


def _clearly_positive(sample: Floats) -> bool:
    return bool(sample.mean() > margin(standard_error(sample), sample.size))


def unconverged(table: pd.DataFrame) -> NDArray[np.bool_]:
    """Say for each row of a result's table whether it was fitted and did not converge."""
    if "converged" not in table:
        return np.zeros(len(table), dtype=bool)
    # A row that needed no fit has no value in this column.
    converged = table["converged"].astype("boolean").to_numpy(dtype=bool, na_value=True)
    return ~converged


def ratio_of_means(top: ArrayLike, bottom: ArrayLike) -> tuple[float, float]:
    """Return r = mean(top) ÷ mean(bottom) for paired samples, and its standard error by the delta method.

    That is the standard error of top − r · bottom, divided by the size of mean(bottom). Both results are NaN
    if mean(bottom) is zero.
    """
    numerators = np.asarray(top, dtype=np.float64)
    denominators = np.asarray(bottom, dtype=np.float64)
    denominator = float(denominators.mean())
    if denominator == 0:
        return float("nan"), float("nan")
    ratio = float(numerators.mean() / denominator)
    return ratio, standard_error(numerators - ratio * denominators) / abs(denominator)


def rank_correlation(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Any:
    """Return Spearman's correlation along `axis`: a float, or an array over the other axes, which broadcast.

    Ties share their average rank. The result is NaN where either side is constant or holds a NaN.
    """
    x = _centred_ranks(a, axis)
    y = _centred_ranks(b, axis)
    with np.errstate(invalid="ignore"):
        return (x * y).sum(axis) / np.sqrt((x * x).sum(axis) * (y * y).sum(axis))


def _centred_ranks(values: ArrayLike, axis: int) -> Floats:
    from scipy.stats import rankdata

    ranks = rankdata(values, axis=axis)
    return ranks - ranks.mean(axis, keepdims=True)


def bootstrap(
    statistic: Callable[[Floats], ArrayLike], losses: ArrayLike, *, draws: int = 1000, seed: int = 0
) -> tuple[Any, Any, Any]:
    """Return a statistic of mean losses, and the two ends of its 95% percentile interval.

    `losses` is `[..., prompt]`, and `statistic` maps the means `[...]` to a float or an array, which is the
    form of each of the three results. A draw resamples the prompts once for all leading axes, so that a
    comparison between methods or components is paired.
    """
    sample = np.asarray(losses, dtype=np.float64)
    if sample.size == 0 or not np.isfinite(sample).all():
        raise ValueError("The bootstrap needs at least one prompt, and losses that are all finite.")
    *leading_shape, n_prompts = sample.shape
    # A draw is how often each prompt was picked, so one product gives the means of all draws.
    chances = np.full(n_prompts, 1 / n_prompts)
    counts = np.random.default_rng(seed).multinomial(n_prompts, chances, size=draws)  # [draw, prompt]
    means = (counts @ sample.reshape(-1, n_prompts).T / n_prompts).reshape(draws, *leading_shape)
    resampled = np.array([statistic(mean) for mean in means], dtype=np.float64)
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    value = np.asarray(statistic(sample.mean(-1)), dtype=np.float64)
    return value[()], low, high  # The empty index turns an array with no axes into a float.
