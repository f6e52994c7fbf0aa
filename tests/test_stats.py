import numpy as np
import pytest
from scipy import stats

from optablate_lite.stats import (
    bootstrap,
    clearly_lower,
    margin,
    rank_correlation,
    ratio_of_means,
    standard_error,
)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def test_standard_error_matches_a_closed_form_and_scipy(rng):
    assert standard_error([1, 5]) == pytest.approx(2)
    values = rng.exponential(size=37)
    assert standard_error(values) == pytest.approx(stats.sem(values))


@pytest.mark.parametrize("n", [2, 5, 100])
def test_margins_cover_the_mean_95_times_in_100_however_few_the_samples(rng, n):
    samples = rng.normal(size=(4000, n))
    covered = abs(samples.mean(1)) < margin(stats.sem(samples, axis=1), n)
    assert covered.mean() == pytest.approx(0.95, abs=0.015)


@pytest.mark.filterwarnings("error")
def test_undefined_statistics_are_nan_without_a_warning():
    assert np.isnan(standard_error([3.0]))
    assert np.isnan(rank_correlation([1, 1, 1], [1, 2, 3]))
    assert np.isnan(rank_correlation([1, np.nan, 3], [1, 2, 3]))


def test_rank_correlation_matches_the_closed_form():
    # 1 - 6 Σd² / (n (n² - 1)), with Σd² = 4 and n = 5.
    value = rank_correlation([1, 10, 100, 1e3, 1e4], [2, 1, 4, 3, 5])
    assert isinstance(value, float)
    assert value == pytest.approx(0.8)


def test_rank_correlation_matches_scipy_with_ties_on_any_axis(rng):
    a, b = rng.integers(5, size=(2, 4, 30))
    expected = [stats.spearmanr(x, y).statistic for x, y in zip(a, b, strict=True)]
    assert rank_correlation(a, b) == pytest.approx(expected)
    assert rank_correlation(a.T, b.T, axis=0) == pytest.approx(expected)
    assert rank_correlation(a, b[0]) == pytest.approx([stats.spearmanr(x, b[0]).statistic for x in a])


def test_bootstrap_of_a_proportion_gives_the_binomial_quantiles():
    value, low, high = bootstrap(float, [1] * 30 + [0] * 70, draws=10_000)
    assert all(isinstance(number, float) for number in (value, low, high))
    assert value == pytest.approx(0.3)
    assert [low, high] == pytest.approx(stats.binom.ppf([0.025, 0.975], 100, 0.3) / 100, abs=0.0101)


def test_bootstrap_covers_the_true_mean_95_times_in_100(rng):
    losses = rng.normal(3, size=(40, 50, 200))
    value, low, high = bootstrap(lambda means: means, losses)
    assert value == pytest.approx(losses.mean(-1))
    assert ((low < 3) & (high > 3)).mean() == pytest.approx(0.95, abs=0.02)


def test_bootstrap_is_paired(rng):
    losses = rng.exponential(size=50)
    assert bootstrap(lambda means: means[0] / means[1], [losses, 4 * losses]) == pytest.approx([0.25] * 3)


def test_bootstrap_depends_on_its_seed_alone(rng):
    losses = rng.normal(size=20)
    assert bootstrap(float, losses) == bootstrap(float, losses) != bootstrap(float, losses, seed=1)


@pytest.mark.parametrize("losses", [[], [1, np.nan], [1, np.inf]])
def test_bootstrap_refuses_losses_without_a_mean(losses):
    with pytest.raises(ValueError, match="finite"):
        bootstrap(float, losses)


def test_the_error_of_a_ratio_is_its_spread_over_new_samples():
    bottom = np.random.default_rng(0).gamma(2, size=(2000, 200))
    top = bottom * np.random.default_rng(1).uniform(size=bottom.shape)
    ratios, errors = np.array(list(map(ratio_of_means, top, bottom))).T
    assert ratios.mean() == pytest.approx(0.5, abs=0.002)
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.05)
    assert np.isnan(ratio_of_means([0, 0], [0, 0])).all()


@pytest.mark.parametrize(
    ("losses", "baseline", "lower"),
    [
        ([0.1], [9.0], False),  # one prompt cannot show its own noise
        ([0.9, 1.1, 0.8], [1.0, 1.0, 1.0], False),
        ([0.5, 0.55, 0.45], [1.0, 1.0, 1.0], True),
        ([0.5, 0.5, 0.5, 50.0], [1.0, 1.1, 0.9, 100.0], True),  # one prompt holds most of the gain
        ([0.5] * 30 + [100.0], [1.0] * 31, False),  # better on most prompts, but worse on average
        ([0.0, 0.0], [0.0, 0.0], False),
    ],
)
def test_losses_are_clearly_lower_only_beyond_noise(losses, baseline, lower):
    assert clearly_lower(losses, baseline) == lower


def test_equally_good_losses_are_seldom_called_clearly_lower():
    pairs = np.random.default_rng(0).exponential(size=(2000, 2, 6))
    assert np.mean([clearly_lower(*pair) for pair in pairs]) < 0.05
