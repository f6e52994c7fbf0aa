import contextlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.data.facts import encode_facts, read_facts
from optablate_lite.runs import units
from optablate_lite.tracing.budgets import BUDGETS
from optablate_lite.tracing.oat import VectorFitter


@pytest.fixture(scope="module")
def trace(model, facts_of, small_budget):
    def trace(facts=None, sites="mlp", positions="all_subject", windows=1, **options):
        facts = facts_of(model) if facts is None else facts
        return oa.trace(model, facts, sites, positions, windows, **{"budget": small_budget} | options)

    return trace


@pytest.fixture(scope="module")
def result(trace):
    return trace(sites=None, positions="last,all_subject")


@torch.no_grad()
def test_an_effect_is_what_hooks_give_with_the_stored_vectors(result, model, task, facts_of):
    given = [facts_of(model)[row] for row in result.tables["facts"].query("split == 'test'").row]
    facts = sorted(encode_facts(task.encoder, read_facts(given), 0), key=lambda fact: fact.row)
    row = result.table.query("method == 'oat' and aie < 0.99").sort_values("aie").iloc[-1]
    key = (row.site, row.position, row.window, row.layer)

    def lost(name, layers):
        corrupt = torch.tensor(result.vector(name)).expand_as
        window = (row.site, row.position, layers)
        return torch.cat(
            [
                minimal.lost_probability(model, torch.tensor([fact.tokens]), fact.subject, corrupt, *window)
                for fact in facts
            ]
        )

    restored = lost(key, [row.layer])
    corrupted = lost("nothing", [])
    assert result.losses(key) == pytest.approx(restored.tolist(), rel=0.005, abs=1e-6)
    assert 0 < row.aie == pytest.approx(float(minimal.indirect_effect(restored, corrupted)), rel=0.005)
    assert row.low <= row.aie < row.high
    assert row.p_clean - row.p_corrupted == pytest.approx(float(corrupted.mean()), rel=0.005)


def test_the_controls_score_nothing_and_everything(result):
    controls = result.tables["controls"].set_index(["control", "method"]).aie
    assert controls["everything"].tolist() == pytest.approx([1, 1], abs=1e-4)
    assert controls["inert", "gnt"] == pytest.approx(0, abs=1e-4)
    assert controls["inert", "oat"] < 0.1


def test_a_window_that_cannot_matter_gains_nothing_from_its_own_training(result):
    assert not np.allclose(result.vector("nothing"), result.vector("mean"))
    assert result.losses(("mlp", "all_subject", 1, 2)) == pytest.approx(result.losses("nothing"), abs=1e-5)


def test_training_beats_the_mean_on_test_facts(trace, monkeypatch):
    small = BUDGETS["test"]
    longer = replace(small.start, schedule=replace(small.start.schedule, steps=30, check_every=10))
    monkeypatch.setitem(BUDGETS, "test", replace(small, start=longer))
    result = trace(methods="oat")
    assert result.losses().mean() < 0.9 * result.losses(method="mean").mean()


def test_each_window_starts_from_whichever_vector_suits_it_better(trace, monkeypatch):
    begun = []

    def recorded(fitter, start, start_loss, window, *rest, fit=VectorFitter.fit):
        begun.append((fitter, start, start_loss, window))
        return fit(fitter, start, start_loss, window, *rest)

    monkeypatch.setattr(VectorFitter, "fit", recorded)
    result = trace(sites=None, positions=None, windows=[1, 3], methods="oat")
    vectors = [torch.tensor(result.vector(name)) for name in ("start", "mean")]
    for fitter, start, start_loss, window in begun[1:]:
        own, *offered = (float(fitter.validation_losses(vector, [window])) for vector in (start, *vectors))
        assert [own, min(offered)] == pytest.approx([start_loss, start_loss], abs=1e-4)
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


def test_a_run_interrupted_at_every_checkpoint_is_the_same_and_stores_no_text(trace, tmp_path, monkeypatch):
    # Small batches of facts, so that the search for known facts and the grids have several checkpoints.
    monkeypatch.setattr("optablate_lite.tracing.known._TRIED_AT_ONCE", 40)
    monkeypatch.setattr("optablate_lite.tracing.restore.RECORDED_TOKENS", 80)
    monkeypatch.setitem(BUDGETS, "test", BUDGETS["test"].with_steps(2))
    trace(out=tmp_path / "unbroken")
    seen = set()

    def interrupt(self, share, reached=units.SavedCheckpoint.reached):
        reached(self, share)
        if (self._path, share) not in seen:
            seen.add((self._path, share))
            raise KeyboardInterrupt

    monkeypatch.setattr(units, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(units, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(units.SavedCheckpoint, "reached", interrupt)
    resumed = None
    while resumed is None:
        with contextlib.suppress(KeyboardInterrupt):
            resumed = trace(out=tmp_path / "resumed")
    stages = {path.name.partition(".")[0] for path, share in seen if 0 < share < 1}
    assert stages == {"known", "start", "vectors", "mean", "noise"}
    for name in resumed.manifest["files"]:
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert not any(b"went" in path.read_bytes() for path in (tmp_path / "resumed").iterdir())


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
    panels = result.plot().axes
    assert len(panels) == 4
    assert panels[0].lines[0].get_ydata().tolist() == result.table.aie[:3].tolist()
