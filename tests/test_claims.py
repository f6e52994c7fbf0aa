import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from optablate_lite.scorecard import judge, measures, report, verdict, verdicts

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(
    ("side", "low", "high", "refutable", "expected"),
    [
        ("<", 0.2, 0.9, False, "reproduced"),
        ("<", 0.9, 1.1, True, "inconclusive"),
        ("<", 1.1, 1.2, True, "differs"),
        ("<", 1.1, 1.2, False, "inconclusive"),
        (">", 1.1, 1.2, True, "reproduced"),
        (">", 0.2, 0.9, True, "differs"),
        (">", 1.0, 1.2, True, "inconclusive"),
        (">", np.nan, np.nan, True, "inconclusive"),
    ],
)
def test_a_verdict_goes_by_the_whole_interval(side, low, high, refutable, expected):
    assert verdict(side, 1, low, high, refutable) == expected


@pytest.mark.parametrize(
    ("edit", "expected"),
    [({}, "differs"), ({"model": "gpt2-medium"}, "inconclusive"), ({"budget": "quick"}, "inconclusive")],
)
def test_only_the_papers_model_and_a_full_budget_refute(tmp_path, edit, expected):
    folder = Path(shutil.copytree(DATA / "results" / "table1", tmp_path / "table1"))
    pd.read_csv(folder / "table1.csv").assign(value=0.7, low=0.6, high=0.8).to_csv(folder / "table1.csv")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest |= {key: manifest[key] | {"name": name} for key, name in edit.items()}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    card = judge(tmp_path)
    assert list(card.verdict[:5]) == [expected] * 3 + ["reproduced", "not run"]
    correlations = pd.read_csv(DATA / "results/table1/table1.csv").value
    assert card.ours[3] == pytest.approx(correlations[4] - correlations[:4].max())


def test_the_report_writes_a_claims_numbers_and_setting_only_if_it_was_run(tmp_path):
    folder = Path(shutil.copytree(DATA / "results" / "table1", tmp_path / "table1"))
    pd.read_csv(folder / "table1.csv").assign(value=0.2, low=0.1, high=0.3).to_csv(folder / "table1.csv")
    lines = report(str(tmp_path)).splitlines()
    assert lines[0] == "reproduced    Most of zero ablation's gap is spoofing"
    assert lines[1].endswith("< 0.5: ours 0.200 (0.100 to 0.300), the paper 0.111")
    assert lines[2].strip() == "Setting: the paper's model, at the book budget"
    assert lines[-3] == "not run       OCA elicits more, after false labels"


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no finished run"):
        judge(tmp_path)


def test_the_published_gaps_are_those_of_the_data_folder():
    paper = pd.read_csv(DATA / "paper" / "circuits.csv").query("search == 'ugs'")
    for (task, size), gaps in measures.PUBLISHED_GAPS.items():
        rows = paper[(paper.task == task) & (paper.edges == size)]
        assert dict(zip(rows.ablation, rows.gap, strict=True)) == gaps


def circuit_run(gaps):
    manifest = {"model": {"name": "gpt2"}, "budget": {"name": "book"}, "parts": {}}
    return SimpleNamespace(
        losses=lambda name: gaps[name] * np.array([0.5, 1.5]),
        manifest=manifest | {"complete": True},
    )


def test_a_circuit_is_held_against_its_best_rival_and_against_the_papers():
    gaps = {"ugs-cf-500": 0.34, "acdc-cf-500": 0.68, "eap-cf-500": 3.0}
    run = circuit_run(gaps)
    ratio = measures.gap_ratio(["ugs-cf-500", "eap-cf-500", "acdc-cf-500"], run)
    assert ratio == pytest.approx((0.5, 0.5, 0.5))
    assert "2.0 times" in measures.weak_search("ioi", "ugs-cf-500", run)
    gaps["ugs-cf-500"] = 0.2
    assert measures.weak_search("ioi", "ugs-cf-500", run) == ""


def test_ablations_are_compared_once_all_four_have_run(tmp_path, monkeypatch):
    gaps = {"ugs-optimal": 0.01, "ugs-cf": 0.04, "ugs-mean": 0.02, "ugs-resample": 0.08}
    run = circuit_run({f"{curve}-200": gap for curve, gap in gaps.items()} | {"manual-optimal": 0.1})
    monkeypatch.setattr(verdicts, "load_run", lambda folder: run)
    monkeypatch.setattr(verdicts, "read_manifest", lambda folder: run.manifest)
    folder = tmp_path / "circuits" / "greater_than"
    folder.mkdir(parents=True)
    (folder / "manifest.json").touch()
    run.manifest["parts"] = ["manual-optimal"]
    found = []
    for curve in gaps:
        run.manifest["parts"].append(curve)
        found.append(list(judge(tmp_path).ours.dropna().round(6)))
    assert found == [[0.1]] * 3 + [[0.5, 0.1]]


@pytest.mark.parametrize(("tuned_kl", "expected"), [(1.21, "reproduced"), (1.23, "inconclusive")])
def test_a_poorly_fitted_lens_leaves_their_comparison_open(tmp_path, monkeypatch, tuned_kl, expected):
    kl = pd.read_csv(DATA / "paper" / "lenses.csv").query("model == 'gpt2-large'")
    assert {k: dict(zip(x.layer, x.kl, strict=True)) for k, x in kl.groupby("lens")} == measures.PUBLISHED_KL
    kl = kl.assign(kl=kl.kl.replace(0.96, tuned_kl), dataset="average")
    rows = pd.MultiIndex.from_product(
        [["correct", "permuted"], ["oca", "oca - tuned"]], names=["demos", "lens"]
    )
    boosts = rows.to_frame().assign(dataset="average", picked_on="others", boost=0.2, low=0.1, high=0.3)
    manifest = {"complete": True, "model": {"name": "gpt2-large"}, "budget": {"name": "book"}}
    run = SimpleNamespace(table=kl, tables={"boosts": boosts}, manifest=manifest)
    folder = tmp_path / "elicitation" / "gpt2-large"
    folder.mkdir(parents=True)
    (folder / "manifest.json").touch()
    monkeypatch.setattr(verdicts, "load_run", lambda folder: run)
    monkeypatch.setattr(verdicts, "read_manifest", lambda folder: manifest)
    assert list(judge(tmp_path).verdict[-3:]) == ["reproduced", expected, expected]


def test_overlapping_intervals_widen_the_share_of_wins():
    values = {"oca": [0.9, 0.55, 0.45, 0.1], "tuned": [0.5] * 4}
    rows = [(lens, i, "", "", x, x - 0.1, x + 0.1) for lens, xs in values.items() for i, x in enumerate(xs)]
    table = pd.DataFrame(rows, columns=["lens", "layer", "intervention", "metric", "value", "low", "high"])
    assert measures.share_more_faithful(SimpleNamespace(tables={"faithfulness": table})) == (0.5, 0.25, 0.75)
