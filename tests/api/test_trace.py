from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import optablate_lite as oa
from optablate_lite.experiments.tracing import sharpness
from optablate_lite.runs import budgets, units
from optablate_lite.tasks.facts import encode_facts
from optablate_lite.tracing.oat import Trainer


@pytest.fixture(scope="module")
def trace(model, facts_of, small_budget):
    def trace(facts=None, sites="mlp", positions="all_subject", windows=1, **options):
        facts = facts_of(model) if facts is None else facts
        return oa.trace(model, facts, sites, positions, windows, **{"budget": small_budget} | options)

    return trace


@pytest.fixture(scope="module")
def result(trace):
    return trace(sites=None, positions="last,all_subject")


def test_an_effect_is_what_hooks_give_with_the_stored_vectors(result, model, task, facts_of, hooked_loss):
    rows = [("", *facts_of(model)[row]) for row in result.tables["facts"].query("split == 'test'").row]
    facts = sorted(encode_facts(task.encoder, rows, 0), key=lambda fact: fact.row)
    row = result.table.query("method == 'oat' and aie < 0.99").sort_values("aie").iloc[-1]
    cell = row.site, row.position, row.window, row.layer
    lost = [
        [hooked_loss(model, f, torch.tensor(result.vector(name)).expand_as, *cell[:2], layers) for f in facts]
        for name, layers in ((cell, [row.layer]), ("nothing", []))
    ]
    assert result.losses(cell) == pytest.approx(lost[0], rel=0.005, abs=1e-6)
    assert 0 < row.aie == pytest.approx(1 - sum(lost[0]) / sum(lost[1]), rel=0.005)
    assert row.low <= row.aie < row.high
    assert row.p_clean - row.p_corrupted == pytest.approx(np.mean(lost[1]), rel=0.005)


def test_the_controls_score_nothing_and_everything(result):
    controls = result.tables["controls"].set_index(["control", "method"]).aie
    assert controls["everything"].tolist() == pytest.approx([1, 1], abs=1e-4)
    assert controls["inert", "gnt"] == pytest.approx(0, abs=1e-4)
    assert controls["inert", "oat"] < 0.1


def test_a_window_that_cannot_matter_gains_nothing_from_its_own_training(result):
    assert not np.allclose(result.vector("nothing"), result.vector("mean"))
    assert result.losses(("mlp", "all_subject", 1, 2)) == pytest.approx(result.losses("nothing"), abs=1e-5)


def test_training_beats_the_mean_on_test_facts(trace, monkeypatch):
    small = budgets.TRACING["test"]
    longer = replace(small.start, schedule=replace(small.start.schedule, steps=30, check_every=10))
    monkeypatch.setitem(budgets.TRACING, "test", replace(small, start=longer))
    result = trace(methods="oat")
    assert result.losses().mean() < 0.9 * result.losses(method="mean").mean()


def test_each_window_starts_from_whichever_vector_suits_it_better(trace, monkeypatch):
    begun, fit = [], Trainer.fit

    def recorded(self, start, first, window, *rest):
        begun.append((self, start, first, window))
        return fit(self, start, first, window, *rest)

    monkeypatch.setattr(Trainer, "fit", recorded)
    result = trace(sites=None, positions=None, windows=[1, 3], methods="oat")
    vectors = [torch.tensor(result.vector(name)) for name in ("start", "mean")]
    for trainer, start, first, window in begun[1:]:
        losses = [float(trainer.validation_losses(vector, [window])) for vector in (start, *vectors)]
        assert [losses[0], min(losses[1:])] == pytest.approx([first, first], abs=1e-4)
    assert all(any(start.equal(vector) for _, start, _, _ in begun[1:]) for vector in vectors)


def test_a_panel_depends_neither_on_the_others_nor_on_the_order_of_facts(result, trace, model, facts_of):
    among = result.table.query("site == 'mlp' and position == 'all_subject'").reset_index(drop=True)
    pd.testing.assert_frame_equal(trace(facts_of(model)[::-1]).table, among, atol=1e-4)


def test_only_facts_that_the_model_completes_are_used(trace, model, facts_of):
    right = facts_of(model)[::2]
    wrong = [(prompt, subject, "zzz") for prompt, subject, _ in facts_of(model)[1::2]]
    result = trace(wrong + right, methods="gnt")
    assert result.tables["facts"].row.tolist() == list(range(40, 80))
    assert [result.manifest["counts"][key] for key in ("tried", "known")] == [80, 40]
    with pytest.raises(ValueError, match=r"in 1 of the 41 facts, about 1 subject"):
        trace([*wrong, right[0]])


def test_an_interrupted_run_resumes_to_the_same_numbers_and_stores_no_text(trace, tmp_path, monkeypatch):
    calls = iter(range(10**6))

    def interrupt(self, share, reached=units.SavedCheckpoint.reached):
        reached(self, share)
        if next(calls) in (1, 6, 12):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(units, "CHECKPOINT_SECONDS", 0)
        patch.setattr(units.SavedCheckpoint, "reached", interrupt)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                trace(out=tmp_path)
    trace(out=tmp_path)
    pd.testing.assert_frame_equal(oa.load_run(tmp_path).table, trace().table, check_dtype=False)
    assert not any(b"went" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": "resid"}, "Unknown site 'resid'. Choose from: attn, mlp"),
        ({"positions": []}, "Unknown position ''"),
        ({"methods": "noise"}, "Choose from: gnt, oat"),
        ({"windows": [1, 4]}, "must be odd"),
        ({"windows": -1}, "Windows are whole numbers"),
        ({"facts": []}, "There are no facts"),
        ({"facts": [("Tom" + " went" * 60, "Tom", "to")]}, "row 1: the prompt has .* context is 48"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(trace, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        trace(**options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_plot_has_a_panel_for_each_site_and_position(result):
    (line, _), *_ = lines = [ax.lines for ax in result.plot().axes]
    assert len(lines) == 4
    assert line.get_ydata().tolist() == result.table.aie[:3].tolist()


def test_sharpness_of_a_flat_curve_and_a_single_peak():
    effects = np.array([[0] + [0.2] * 12, [0] + [0] * 9 + [0.5, 0, 0]])
    table = sharpness((1 - effects)[..., None] * [1, 2, 3], seed=0)
    assert table.value.tolist() == pytest.approx([0.2, 0.5, 0.3, 0.2, 0, -0.2, 1, 12, 11])
