"""The screen's estimates against exact gaps, and what a result gives for a paper."""

import numpy as np
import pytest
import scipy.stats
import torch
from matplotlib.figure import Figure
from typer.testing import CliRunner

import optablate_lite as oa
from optablate_lite.ablation import screening
from optablate_lite.cli import app
from optablate_lite.optimize.fisher import Regressions, SampleSums, expand_sums

pytestmark = pytest.mark.filterwarnings("ignore:For . component")
VECTORS = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)) / 6
FEATURES = oa.Features("blocks.1.hook_mlp_out", lambda x: 0.1 * (x @ VECTORS.T).relu(), VECTORS, name="sae")


@pytest.mark.parametrize("score_at", ["last", "all"])
def test_the_estimate_of_a_small_effect_is_its_gap(model, task, score_at):
    """Each estimate is a mean of 420 squares of one probe, so it has a sampling error of its own."""
    direction = oa.Direction("blocks.2.hook_resid_pre", VECTORS[0])
    components = ["m0.n3", "m1.n5", "m2.n7", "m1.n9@last", "m0.n3@4", FEATURES[1], direction]
    arguments = (model, task, components, "zero,mean,cf")
    estimates = oa.screen(*arguments, score_at=score_at).table
    gaps = oa.ablate(*arguments, score_at=score_at).table
    assert estimates[["component", "method"]].equals(gaps[["component", "method"]])
    assert (abs(estimates.estimate - gaps.gap) < 3 * estimates.stderr + 0.15 * gaps.gap + 1e-8).all()
    assert np.median(estimates.estimate / gaps.gap) == pytest.approx(1, abs=0.1)
    assert np.median(estimates.stderr / estimates.estimate) < 0.2


@pytest.mark.parametrize("sample_bytes", [10**9, 0])
def test_the_optimal_estimate_is_held_out_and_lower_than_the_means(model, task, monkeypatch, sample_bytes):
    monkeypatch.setattr(screening, "SAMPLE_BYTES", sample_bytes)
    wide = oa.screen(model, task, "m2.n*", "mean,optimal").wide()
    assert (wide.optimal / wide["mean"]).max() < 1.5
    assert wide.optimal.sum() < wide["mean"].sum()
    top = wide["mean"].nlargest(3).index
    gaps = oa.ablate(model, task, top, "optimal").wide().optimal
    assert wide.optimal[top].tolist() == pytest.approx(gaps[top].tolist(), rel=0.4)


@pytest.mark.parametrize("unknowns", [9, 90])
def test_the_regression_for_many_members_is_the_fast_starts(unknowns):
    generator = torch.Generator().manual_seed(0)
    g = torch.randn(2, 40, unknowns, generator=generator).bfloat16().float()
    y = torch.randn(2, 40, generator=generator)
    g[1] = 0
    sums = SampleSums.empty(unknowns, g.device)
    sums.add(g[0], y[0])
    regressions = Regressions()
    regressions.add(g[:, :7], y[:, :7])
    regressions.add(g[:, 7:], y[:, 7:])
    expected = torch.stack([expand_sums([sums]).best_shift(3), torch.zeros(unknowns)])
    torch.testing.assert_close(regressions.best_shifts(3), expected, atol=1e-4, rtol=1e-3)


def test_the_top_names_go_to_ablate_and_large_estimates_are_marked(model, task, small_budget, tmp_path):
    result = oa.screen(model, task, ["m*", FEATURES], budget=small_budget, out=tmp_path)
    table = result.table
    assert table.columns.tolist() == ["component", "method", "estimate", "stderr", "n", "too_large"]
    assert table.too_large[table.estimate > 0.1].all()
    assert not table.too_large[table.component.str.startswith("sae")].any()
    assert "too large for the expansion" in result.summary()
    top = result.top(5, "mean")
    assert top == result.wide()["mean"].nlargest(5).index.tolist() == oa.load_run(tmp_path).top(5, "mean")
    assert set(oa.ablate(model, task, top, "zero", budget=small_budget).table.component) == set(top)


def test_the_command_screens_every_neuron(model_folder, small_budget, tmp_path):
    command = f"screen --task ioi --components m*.n* --model {model_folder()} --budget {small_budget}"
    done = CliRunner().invoke(app, [*command.split(), "--out", str(tmp_path)])
    assert "10 of 384 components" in done.stdout
    assert "--components m*.n*" in oa.load_run(tmp_path).manifest["command"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "m0+m1"}, "one at a time"),
        ({"components": "blocks.0.attn.hook_k"}, "Only `ablate` can take"),
        ({"methods": "resample"}, "Choose from: zero, mean, optimal, cf"),
    ],
)
def test_what_the_screen_cannot_estimate_is_refused(model, task, options, message):
    with pytest.raises(ValueError, match=message):
        oa.screen(model, task, **options)


@pytest.fixture(scope="module")
def result(model, task, small_budget):
    return oa.ablate(model, task, "m1,a0.h1,m0.n3", budget=small_budget)


def test_a_comparison_is_a_paired_t_interval(result):
    test = scipy.stats.ttest_rel(result.losses("m1", "zero"), result.losses("a0.h1"))
    found = result.compare(("m1", "zero"), "a0.h1")
    assert (found.low, found.high) == pytest.approx(tuple(test.confidence_interval()), rel=1e-4)


def test_a_wide_table_keeps_the_order_of_the_run(result):
    wide = result.wide()
    assert wide.index.tolist() == ["a0.h1", "m1", "m0.n3"]
    assert wide.columns.tolist() == ["zero", "mean", "resample", "cf_mean", "optimal", "cf"]
    assert wide.loc["m1", "cf"] == pytest.approx(result.losses("m1", "cf").mean())


def test_a_plot_goes_on_given_axes_and_marks_a_fit_that_is_only_the_mean(result, tmp_path):
    left, right = Figure().subplots(1, 2)
    assert result.plot(ax=right, methods="mean,optimal") is right.figure
    labels = {text.get_text() for text in right.get_legend().get_texts()}
    assert {"Mean", "Optimal", "Optimal is only the mean"} <= labels
    assert "Zero" not in labels
    assert not left.has_data()
    result.plot().savefig(tmp_path / "figure.pdf")
    assert b"/Type3" not in (tmp_path / "figure.pdf").read_bytes()
