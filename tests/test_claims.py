import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from optablate_lite.scorecard import comparison, judge, measures, published, report, verdict, verdicts
from optablate_lite.scorecard.claims import ABBREVIATIONS, CLAIMS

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
    assert lines[:2] == ["Single components", "reproduced    Most of zero ablation's gap is spoofing"]
    assert lines[2].endswith("< 0.5")
    assert lines[3].strip() == "Ours: 0.200 (0.100 to 0.300). The paper: 0.111"
    assert lines[4].strip() == "Setting: the paper's model, at the book budget"
    not_run = lines[lines.index("Causal tracing") + 1 : lines.index("Lenses") - 1]
    assert [line[:17] for line in not_run] == ["not run       OAT"] * 2
    assert "OAT: optimal ablation tracing." in " ".join(lines)


def test_every_abbreviation_in_a_claim_is_spelled_out():
    words = " ".join(f"{claim.says} {claim.measure}" for claim in CLAIMS)
    assert set(re.findall(r"[A-Z]{2,}", words)) == set(ABBREVIATIONS)


def test_no_two_claims_share_a_measure_since_it_names_their_row():
    assert len({claim.measure for claim in CLAIMS}) == len(CLAIMS)


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds no finished run.*such as table1"):
        judge(tmp_path)
    with pytest.raises(ValueError, match="such as circuits/ioi"):
        comparison(tmp_path, chapter=7)


def test_a_chapter_without_claims_is_refused():
    with pytest.raises(ValueError, match=r"Chapter 5 tests no claim\. Those that do are 4, 7, 8, 9, 10, 11"):
        comparison(DATA / "results", chapter=5)


def test_the_published_figures_are_those_of_the_data_folder():
    circuits = pd.read_csv(DATA / "paper/circuits.csv")
    by_curve = circuits.query("mark == 'interpolated'").groupby(["task", "search", "ablation"])
    for task, curves in published.CIRCUIT_GAPS.items():
        for curve, gaps in curves.items():
            rows = by_curve.get_group((task, *curve.split("-")))
            assert dict(zip(rows.edges, rows.gap, strict=True)) == gaps
    hand_found = circuits.query("search == 'manual' and ablation == 'optimal'")
    assert hand_found.set_index("task").gap.to_dict() == published.HAND_FOUND_GAPS
    assert pd.read_csv(DATA / "paper/control.csv", index_col="search").gap.to_dict() == published.CONTROL_GAPS

    large = pd.read_csv(DATA / "paper/lenses.csv").query("model == 'gpt2-large'")
    assert large.pivot(index="layer", columns="lens", values="kl").to_dict() == published.LARGE_KL
    summaries = pd.read_csv(DATA / "paper/summaries.csv", index_col=["statistic", "method"]).value
    assert summaries["summed_kl"][["oca", "tuned"]].to_dict() == published.SUMMED_KL
    assert summaries["faithfulness_wins", "oca"] == published.FAITHFULNESS_WINS
    assert summaries["faithfulness_comparisons", "oca"] == published.FAITHFULNESS_COMPARISONS


def test_the_summaries_that_use_our_gaps_are_of_the_stored_run():
    summaries = pd.read_csv(DATA / "paper/summaries.csv", index_col=["statistic", "method"]).value
    optimal = pd.read_csv(DATA / "results/table1/gaps.csv").query("method == 'optimal'")
    assert optimal.gap.median() == pytest.approx(summaries["our_median_gap", "optimal"], rel=1e-3)


@pytest.fixture
def judge_circuits(tmp_path, monkeypatch):
    """Judges a run on IOI whose circuits have the given gaps, and returns the rows that it can test."""
    folder = tmp_path / "circuits" / "ioi"
    folder.mkdir(parents=True)
    (folder / "manifest.json").touch()
    manifest = {"complete": True, "model": {"name": "gpt2"}, "budget": {"name": "book"}}
    monkeypatch.setattr(verdicts, "read_manifest", lambda folder: manifest)

    def judged(gaps):
        run = SimpleNamespace(
            table=pd.DataFrame({"circuit": [f"circuits/{name}.json" for name in gaps]}),
            losses=lambda name: gaps[name] * np.array([0.5, 1.5]),
            manifest=manifest,
        )
        monkeypatch.setattr(verdicts, "load_run", lambda folder: run)
        return judge(tmp_path).query("verdict != 'not run'").to_dict("records")

    return judged


def four_ablations(size, *gaps):
    ablations = ["optimal", "cf", "mean", "resample"]
    return {f"ugs-{ablation}-{size}": gap for ablation, gap in zip(ablations, gaps, strict=False)}


def test_ablations_are_compared_at_the_papers_sizes_that_have_all_four(judge_circuits):
    gaps = four_ablations(100, 0.1, 0.9, 0.5, 3.0) | four_ablations(250, 0.1, 0.25, 0.5, 2.0)
    gaps |= four_ablations(350, 9.0, 1.0, 1.0, 1.0)  # not a size of the paper's
    gaps |= four_ablations(1000, 9.0, 1.0, 1.0)  # without resampling
    [row] = judge_circuits(gaps)
    assert row["ours"] == pytest.approx(0.1 / 0.25)
    assert row["paper"] == pytest.approx(0.0982 / 0.349)
    assert row["verdict"] == "reproduced"


@pytest.mark.parametrize(
    ("gap", "expected", "setting"),
    [(0.06, "differs", "the paper's model"), (0.1116, "inconclusive", "1,000 edges has 2.00 times")],
)
def test_one_lost_size_refutes_unless_our_search_is_weak(judge_circuits, gap, expected, setting):
    gaps = four_ablations(250, 0.1, 0.25, 0.5, 2.0) | four_ablations(1000, gap, 0.05, 0.1, 0.5)
    [row] = judge_circuits(gaps)
    assert row["ours"] == pytest.approx(gap / 0.05)
    assert row["verdict"] == expected
    assert setting in row["setting"]


def test_only_the_single_search_is_held_against_the_hand_found_circuit(judge_circuits):
    [row] = judge_circuits({"ugs-optimal-500": 0.08, "ugs_other-optimal-500": 0.01, "manual-optimal": 0.1})
    assert row["ours"] == pytest.approx(0.8)
    assert row["paper"] == pytest.approx(0.0708 / 0.0806)


def test_a_fully_fitted_random_circuit_is_not_taken_for_the_papers_control(judge_circuits):
    [row] = judge_circuits({"ugs-optimal-500": 0.08, "random-optimal-500": 2.0, "manual-optimal": 0.1})
    assert "hand-found" in row["claim"]


def test_the_papers_control_is_paired_at_equal_steps_of_fitting(tmp_path):
    folder = shutil.copytree(DATA / "results/circuits/ioi-control", tmp_path / "circuits/ioi-control")
    [row] = judge(tmp_path).query("verdict != 'not run'").to_dict("records")
    control = pd.read_csv(folder / "control.csv", index_col="ablation").loc["optimal"]
    assert row["ours"] == pytest.approx(control.gap / control.random_mean)
    assert row["paper"] == pytest.approx(0.176 / 2.723)
    assert row["mark"] == "†"
    budget = json.loads((folder / "manifest.json").read_text())["budget"]
    assert set(pd.read_csv(DATA / "paper/control.csv").steps) == {budget["constants"]["schedule"]["steps"]}


def control_run(ablation, gap):
    """A control whose UGS circuit has this gap, beside two random circuits with a mean gap of 3."""
    gaps = {"ugs": gap, "random-0": 2.0, "random-1": 4.0}
    table = pd.DataFrame({"circuit": list(gaps), "search": ["ugs", "random", "random"], "ablation": ablation})
    return SimpleNamespace(table=table, losses=lambda name, ablation: gaps[name] * np.array([0.5, 1.5]))


def test_a_control_without_constants_cannot_test_the_claim():
    assert measures.has_fitted_control(control_run("optimal", 0.1))
    assert not measures.has_fitted_control(control_run("cf", 0.1))


def test_a_control_is_weak_if_our_circuit_is_far_behind_the_papers():
    assert measures.weak_control(control_run("optimal", 0.2)) == ""
    assert "2.00 times" in measures.weak_control(control_run("optimal", 0.352))


@pytest.mark.parametrize(("tuned_kl", "expected"), [(1.21, "reproduced"), (1.23, "inconclusive")])
def test_a_poorly_fitted_lens_leaves_their_comparison_open(tmp_path, monkeypatch, tuned_kl, expected):
    kl = pd.read_csv(DATA / "paper" / "lenses.csv").query("model == 'gpt2-large'")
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
