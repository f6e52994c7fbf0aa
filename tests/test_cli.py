import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import optablate_lite as oa
from optablate_lite.circuits import control
from optablate_lite.cli import app
from optablate_lite.data.examples import SETS
from optablate_lite.experiments import circuits
from optablate_lite.scorecard import measures

NAMES = ["Mary", "John", "Anna", "Paul", "Tom", "Kate"]


@pytest.fixture
def optablate(model_folder, small_budget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        return CliRunner().invoke(
            app, [*command.split(), "--model", str(model_folder()), "--budget", small_budget]
        )

    return run


def test_the_command_does_what_the_function_does_and_so_does_the_one_in_its_manifest(
    optablate, model, model_folder, small_budget
):
    done = optablate(
        "ablate --task ioi --components m0,a1.h1 --methods mean,optimal --constants shared --seed 3"
    )
    options = {"constants": "shared", "budget": small_budget, "seed": 3}
    expected = oa.ablate(model, oa.ioi(model, 3), ["m0", "a1.h1"], ["mean", "optimal"], **options)
    assert done.exit_code == 0
    assert f"{expected.table.gap[0]:.3g} ±" in done.stdout
    assert "score: 100%" in done.stderr
    command = expected.manifest["command"].replace("tiny-gpt2-0", str(model_folder()))
    assert optablate(command.removeprefix("optablate ")).exit_code == 0
    for folder in ("runs/ablate", "DIR"):
        pd.testing.assert_frame_equal(oa.load_run(folder).table, expected.table)


def test_a_file_of_prompts_is_scored_and_none_of_its_text_is_stored(optablate, tmp_path):
    (tmp_path / "train.txt").write_text("".join(f"=zebra </script> ${name}\n" for name in NAMES) + "zebra \n")
    (tmp_path / "test.jsonl").write_text('{"prompt": "zebra to"}\n' * 9)
    done = optablate("ablate --prompts train.txt --test-prompts test.jsonl --components m0 --out run")
    assert done.exit_code == 0
    assert "Warning: 1 prompt(s) end in a space (first: train.txt, row 7)" in done.stderr
    assert "left out" in done.stdout
    assert pd.read_csv("run/gaps.csv").n.tolist() == [9] * 4
    assert not any(b"zebra" in path.read_bytes() for path in (tmp_path / "run").iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ablate", "Give either --task"),
        ("ablate --task ioi --prompts twins.csv", "Give either --task"),
        ("ablate --task sums", "Unknown task 'sums'. Choose from: ioi"),
        ("ablate --prompts absent.csv", "absent.csv: no such file"),
        ("ablate --prompts twins.csv", "twins.csv, row 3: the prompt has 2 tokens"),
        ("ablate --task ioi --components m7", "MLPs m0 to m2"),
        ("ablate --task ioi --device mps", "Cannot use device 'mps'"),
        ("ablate --task ioi --out .", "holds other files"),
        ("ablate --task greater_than", "This tokeniser has 0 such years"),
        ("circuit find --task ioi --ablation cf_mean", "Choose from: zero, mean, resample, optimal, cf"),
        ("circuit find --task ioi --ablation cf --search greedy", "Choose from: ugs, hcgs"),
        ("circuit find --task ioi --ablation cf --edges 20,1e3", "Sizes are whole numbers"),
        ("circuit find --task ioi --ablation cf", "1 to 262 edges"),
        ("circuit score twins.csv --task ioi --ablation cf", "twins.csv, line 1: invalid JSON"),
        ("reproduce table2", "Unknown experiment 'table2'. Choose from: table1"),
    ],
)
def test_a_refusal_is_one_line_with_status_two(optablate, tmp_path, command, message):
    (tmp_path / "twins.csv").write_text("prompt,counterfactual\nThen the,When the\nThen the,When\n")
    done = optablate(command)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["twins.csv"]


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt(), 130), (OSError("No space left"), 2)])
def test_an_interruption_says_how_to_resume(optablate, monkeypatch, fault, status):
    def fail(*_):
        raise fault

    monkeypatch.setattr("optablate_lite.runs.units.Output.save", fail)
    done = optablate("ablate --task ioi --components m0")
    assert done.exit_code == status
    assert "repeat the command" in done.stderr.splitlines()[-1]


def test_table1_follows_from_its_gaps_and_other_data_are_pointed_out(optablate):
    done = optablate("reproduce table1")
    assert done.exit_code == 0
    assert "differ from those of the stored table1" in done.stderr
    gaps = pd.read_csv("runs/table1/gaps.csv").pivot(index="component", columns="method", values="gap")
    table = pd.read_csv("runs/table1/table1.csv").set_index(["statistic", "method"]).value
    assert gaps.shape == (15, 6)
    assert dict(table["rank_correlation"]) == pytest.approx(dict(gaps.corr("spearman").cf))
    assert dict(table["median_ratio"]) == pytest.approx(dict(gaps.rdiv(gaps.optimal, axis=0).median()))


def test_both_optimisers_start_from_one_mean_and_are_scored_alike(optablate, monkeypatch):
    monkeypatch.setattr("optablate_lite.experiments.ablations.COMPARED", ["m1"])
    assert optablate("reproduce optimizer").exit_code == 0
    adam = optablate("ablate --task ioi --components m1 --methods optimal --optimizer adam --out adam")
    assert adam.exit_code == 0
    tables = oa.load_run("runs/optimizer").tables
    expected = {"fast": tables["gaps"].gap[1], "adam": oa.load_run("adam").table.gap[0]}
    assert dict(tables["optimizers"].set_index("optimizer").gap) == expected
    steps = tables["race"].groupby("optimizer").step.agg(list)
    assert dict(steps) == {"fast": [0, 0, 2, 4], "adam": [0, 3, 6]}
    assert tables["race"].query("seconds == 0").validation.tolist() == [tables["curves"].validation[0]] * 2


def test_a_circuit_that_was_found_scores_the_same_from_its_file(optablate):
    found = optablate("circuit find --task ioi --ablation optimal --edges 40,20")
    assert found.exit_code == 0
    row = pd.read_csv("runs/circuit-find/frontier.csv").iloc[1]
    assert f"{row.gap:.3g} ±" in found.stdout
    scored = optablate(f"circuit score runs/circuit-find/{row.circuit} --task ioi --ablation optimal,cf")
    assert scored.exit_code == 0
    table = oa.load_run("runs/circuit-score").table
    assert table.ablation.tolist() == ["optimal", "cf"]
    assert (table.edges[0], table.gap[0]) == (row.edges, row.gap)
    command = oa.load_run("runs/circuit-find").manifest["command"].replace("DIR", "runs/circuit-find")
    assert optablate(command.removeprefix("optablate ")).stdout == found.stdout


def test_the_circuit_experiment_has_every_curve_and_control(optablate, monkeypatch):
    monkeypatch.setitem(circuits.SIZES, "ioi", (220, 240))
    monkeypatch.setattr(circuits, "SMALLER_SIZES", {("ioi", "optimal"): (200,)})
    monkeypatch.setitem(circuits.FITTED_SIZES, "ioi", (220,))
    monkeypatch.setitem(circuits.CONTROL_SIZES, "ioi", 240)
    monkeypatch.setattr(control, "RANDOM_CIRCUITS", 3)
    assert optablate("reproduce circuits/ioi/hcgs-cf").exit_code == 0
    first = oa.load_run("runs/circuits/ioi")
    assert "other settings (data" in optablate("reproduce circuits/ioi/eap-cf --seed 1").stderr
    assert "belong to GPT-2 small" in optablate("reproduce circuits/ioi/manual-cf").stderr
    assert "circuits/ioi/acdc-cf" in optablate("reproduce circuits/ioi/acdc-cf-refitted").stderr
    assert "circuits/ioi/ugs-mean" in optablate("reproduce circuits/ioi/control-mean").stderr

    assert optablate("reproduce circuits/ioi").exit_code == 0
    run, four = oa.load_run("runs/circuits/ioi"), ["cf", "mean", "optimal", "resample"]
    assert dict(run.table.groupby("search").ablation.agg(lambda names: sorted(set(names)))) == {
        **dict.fromkeys(["ugs", "random"], four),
        **{search: ["cf", "optimal"] for search in ("hcgs", "eap_ig", "acdc")},
        "eap": ["cf"],
    }
    assert run.edges("acdc-optimal-220") == run.edges("acdc-cf-220")
    assert run.table.query("max_edges == 200").circuit.tolist() == ["circuits/ugs-optimal-200.json"]
    assert (run.table.edges <= run.table.max_edges).all()
    assert run.edges("random-cf-240") == run.edges("random-optimal-240") != run.edges("ugs-cf-240")
    assert run.manifest["parts"]["hcgs-cf"] == first.manifest["parts"]["hcgs-cf"]

    assert run.table.query("search == 'hcgs' and ablation == 'optimal'").max_edges.tolist() == [220]
    spent = run.tables["curves"].groupby(["search", "ablation", "max_edges"]).prompts.max()
    for ablation in ("cf", "optimal"):
        assert spent["hcgs", ablation, 220] == spent["ugs", ablation, 220] > spent["ugs", ablation, 240]

    controls = oa.load_run("runs/circuits/ioi-control")
    assert controls.edges("ugs-mean-240") == run.edges("ugs-mean-240")
    assert sorted(controls.tables["control"].ablation) == four
    random = [controls.losses(f"random-240-{draw}", "mean").mean() for draw in range(3)]
    z = (run.losses("ugs-mean-240").mean() - np.mean(random)) / np.std(random, ddof=1)
    assert controls.tables["control"].set_index("ablation").z["mean"] == pytest.approx(z, rel=1e-3)

    assert optablate("reproduce circuits/ioi/ugs-mean --out alone").exit_code == 0
    among = run.table.query("search == 'ugs' and ablation == 'mean'").reset_index(drop=True)
    pd.testing.assert_frame_equal(oa.load_run("alone").table, among)


def test_the_controls_short_fits_are_checked_on_the_way():
    schedule = circuits._control_budget(circuits.BUDGETS["book"]).constants.schedule
    assert (schedule.steps, schedule.check_every, schedule.plateau) == (200, 50, None)


def test_facts_are_traced_from_a_file_and_from_the_corpora(optablate, model, facts_of, tmp_path):
    facts = pd.DataFrame(facts_of(model), columns=["prompt", "subject", "answer"])
    facts.to_csv("facts.csv")
    done = optablate("trace --facts facts.csv --sites mlp --positions last --windows 1,3 --methods gnt")
    assert "The model completes 70 of the 70 facts tried (80 given)" in done.stdout
    assert pd.read_csv("runs/trace/effects.csv").window.tolist() == [1, 1, 1, 3, 3, 3]

    (tmp_path / "facts").mkdir()
    for name in ("known_1000", "relations"):
        facts.to_json(f"facts/{name}.jsonl", orient="records", lines=True)
    assert "concentration" in optablate("reproduce tracing --data-dir .").stdout
    run = oa.load_run("runs/tracing/tiny-gpt2-0")
    assert len(run.table) == 2 * 18 * 3
    peaks = (
        run.table.query("site == 'attn' and position == 'last' and window == 5").groupby("method").aie.max()
    )
    assert measures.sharpness("peak", run)[0] == pytest.approx(peaks["oat"] - peaks["gnt"], abs=1e-6)


def test_lenses_are_fitted_scored_and_tested(optablate, documents, tmp_path):
    (tmp_path / "text").mkdir()
    pd.DataFrame({"text": documents}).to_json("text/webtext.jsonl", orient="records", lines=True)
    assert "on 40 windows" in optablate("lens fit --text text/webtext.jsonl --lenses oca --layers 2").stdout
    fitted = "--text text/webtext.jsonl --from runs/lens-fit"
    assert optablate(f"lens score {fitted}").exit_code == 0
    assert pd.read_csv("runs/lens-score/kl.csv").lens.value_counts()[["oca", "logit"]].tolist() == [1, 3]
    assert "direction_similarity" in optablate(f"lens faithfulness {fitted}").stdout
    assert optablate("reproduce lenses --data-dir .").exit_code == 0
    run = oa.load_run("runs/lenses/tiny-gpt2-0")
    assert len(run.tables["faithfulness"]) == 2 * 3 * 5 * 2
    kl = run.table.groupby("lens").kl.sum()
    assert measures.kl_ratio(run)[0] == pytest.approx(kl["oca"] / kl["tuned"], rel=1e-4)


def test_labels_are_elicited_from_a_file_and_from_the_corpora(optablate, documents, tmp_path, monkeypatch):
    for folder in ("text", "elicitation"):
        (tmp_path / folder).mkdir()
    pd.DataFrame({"text": documents}).to_json("text/webtext.jsonl", orient="records", lines=True)
    examples = pd.DataFrame({"text": NAMES, "label": [0, 1] * 3})
    examples.to_json("elicitation/ethos.jsonl", orient="records", lines=True)
    monkeypatch.setitem(SETS, "ethos", SETS["ethos"] | {"instruction": "", "words": ["school", "store"]})
    assert "oca - tuned" in optablate("reproduce elicitation --data-dir .").stdout
    run = oa.load_run("runs/elicitation/tiny-gpt2-0")
    oca, tuned, lead = (measures.boost(lens, "permuted", run)[0] for lens in ("oca", "tuned", "oca - tuned"))
    assert lead == pytest.approx(oca - tuned)
    examples.assign(label=["school", "store"] * 3).to_csv("examples.csv")
    assert (
        optablate("elicit --examples examples.csv --from runs/elicitation/tiny-gpt2-0-lenses").exit_code == 0
    )
    assert pd.read_csv("runs/elicit/accuracy.csv").lens.value_counts().to_dict() == {
        "tuned": 6,
        "oca": 6,
        "model": 2,
    }
