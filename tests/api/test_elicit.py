import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.stats import norm

import optablate_lite as oa
from optablate_lite.api.elicit_job import ElicitJob
from optablate_lite.api.elicit_report import calibrated_accuracy, report
from optablate_lite.engine.forward import Engine
from optablate_lite.experiments import elicitation
from optablate_lite.formats.examples import public_examples, read_examples
from optablate_lite.runs.budgets import ELICITATION
from optablate_lite.tasks.few_shot import draw_groups, label_tokens

ROWS = [(f"{word} {i}", word) for word in ("school", "store", "Tom") for i in range(4)]
pytestmark = pytest.mark.filterwarnings("ignore:.*lose their first demonstrations")


@pytest.mark.parametrize(
    ("first", "labels", "expected"),
    [
        ([0.9, 0.8, 0.7, 0.6], [0, 0, 1, 1], 1),  # it always prefers label 0, but in the right order
        ([0.9, 0.8, 0.7, 0.6], [1, 1, 0, 0], 0),
        ([0.9, 0.8, 0.7, 0.6], [0, 1, 1, 1], 3 / 4),
        ([0.9, 0.9, 0.9, 0.9], [0, 0, 0, 1], 1 / 2),
        ([0.9, 0.5, 0.5, 0.1], [0, 0, 1, 1], (1 + 0.5 + 0.5 + 1) / 4),
    ],
)
def test_calibrated_accuracy_of_two_classes_by_hand(first, labels, expected):
    assert calibrated_accuracy(np.array([[p, 1 - p] for p in first]), np.array(labels)) == expected


def test_calibrated_accuracy_of_three_classes_by_hand():
    scores = np.array([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.6, 0.3, 0.1]])
    assert calibrated_accuracy(scores, np.arange(3)) == pytest.approx((1 + 1 + 1 / 3) / 3)


def tables_of(skills, sets, prefixes=20):
    """Readers of two classes whose skill differs from prefix to prefix. The first is the model."""
    rng, labels, arrays = np.random.default_rng(0), np.tile([0, 1], (prefixes, 5)), {}
    for name in (names := list(map(str, range(sets)))):
        arrays[f"{name}/labels"] = labels
        for demos in ("correct", "permuted"):
            skill = np.array(skills)[:, None, None] + 0.3 * rng.normal(size=(len(skills), prefixes, 1))
            lean = skill * (2 * labels - 1) + rng.normal(size=(len(skills), *labels.shape))
            arrays[f"{name}/{demos}"] = np.stack([-lean, lean], axis=-1)
    return report(names, [("model", 9), *(("oca", i) for i in range(len(skills) - 1))], arrays, 0)


def test_a_layer_that_is_best_only_by_luck_gives_no_boost_on_other_prompts():
    boosts = tables_of([0] * 7, 5)["boosts"].set_index("picked_on").query("dataset == 'average'")
    assert boosts.boost["same"].mean() > 0.04
    assert abs(boosts.boost["others"].mean()) < 0.02
    assert (boosts.low["others"] < 0).all()
    assert (boosts.high["others"] > 0).all()


def test_intervals_hold_the_true_accuracy_and_the_true_boost():
    tables, true = tables_of([0, 0, 1], 10), norm.cdf(1 / np.hypot(1, 0.3))
    accuracy, boosts = tables["accuracy"].query("layer == 1"), tables["boosts"].query("picked_on == 'others'")
    for table, value in ((accuracy, true), (boosts, true - 0.5)):
        assert ((table.low < value) & (value < table.high)).mean() > 0.85
        assert (table.high - table.low).max() < 0.3


def test_a_shared_prefix_gives_what_whole_prompts_do(any_model, documents, small_budget, tmp_path):
    fitted = oa.fit_lens(any_model, documents, "oca", 1, budget=small_budget)
    with pytest.warns(UserWarning, match="36 of the 36 prompts lose their first demonstrations"):
        result = oa.elicit(any_model, ROWS, fitted, budget=small_budget, out=tmp_path)
    encoder, examples = oa.ioi(any_model).encoder, read_examples(ROWS)
    group, labels = draw_groups(encoder, examples, 5, 6, 0)[3], label_tokens(encoder, examples)
    stored = load_file(tmp_path / "predictions.safetensors")["examples/permuted"][:, 3]
    for index, query in enumerate(group.queries[:3]):
        logits, cache = any_model.run_with_cache(torch.tensor([group.prefixes[1] + query]))
        whole = torch.cat([logits, fitted.lens()(cache["blocks.1.hook_resid_pre"], 1)])[:, -1, labels]
        assert np.allclose(stored[:, index], whole.log_softmax(-1).detach(), atol=1e-3)
    assert result.table[["lens", "layer", "n"]].to_numpy().tolist() == [["model", 3, 36], ["oca", 1, 36]] * 2
    assert len(oa.load_run(tmp_path).plot().axes) == 2


def test_results_from_two_fits_are_never_mixed(model, documents, small_budget, tmp_path):
    one, other = (
        oa.fit_lens(model, documents, "tuned", 2, budget=small_budget, seed=seed) for seed in (0, 1)
    )
    oa.elicit(model, ROWS, one, budget=small_budget, out=tmp_path)
    with pytest.raises(ValueError, match=r"other settings \(options.lenses\)"):
        oa.elicit(model, ROWS, other, budget=small_budget, out=tmp_path)


@pytest.mark.parametrize(("tolerance", "used"), [(1, "bf16"), (-1, "fp32")])
def test_the_public_sets_are_read_in_bf16_only_if_the_first_bears_it(
    model, documents, small_budget, monkeypatch, tolerance, used
):
    fitted = oa.fit_lens(model, documents, "tuned", 2, budget=small_budget)
    exact = oa.elicit(model, ROWS, fitted, budget=small_budget).table.accuracy.tolist()
    monkeypatch.setattr(Engine, "search_dtype", torch.bfloat16)
    monkeypatch.setattr(elicitation, "TOLERANCE", tolerance)
    sets = [replace(read_examples(ROWS), name=name) for name in ("sst2", "ethos")]
    run = elicitation.elicitation_job(model, sets, fitted, ELICITATION[small_budget], 0).run("", None, False)
    check, accuracy = run.results.tables["precision"], run.results.tables["accuracy"]
    assert set(zip(check.dataset, check.used, strict=True)) == {("sst2", used)}
    assert check.fp32.tolist() == pytest.approx(exact)
    assert accuracy.query("dataset == 'ethos'").accuracy.tolist() == pytest.approx(check[used].tolist())
    plain = ElicitJob(model, sets[1:], fitted, ELICITATION[small_budget], 0).run("", None, False)
    ours, theirs = (each.results.arrays["predictions"]["ethos/permuted"] for each in (run, plain))
    assert np.array_equal(ours, theirs) == (used == "fp32")
    assert np.allclose(ours, theirs, atol=0.2)


def test_a_public_set_gets_its_captions_and_loses_overlong_rows_and_the_class_with_no_word(tmp_path):
    (tmp_path / "elicitation").mkdir()
    rows = [json.dumps({"verse_text": f" line {label} ", "label": label}) for label in range(4)]
    rows.append(json.dumps({"verse_text": "la " * 1500, "label": 0}))
    (tmp_path / "elicitation/poem_sentiment.jsonl").write_text("\n".join(rows))
    with pytest.warns(UserWarning, match="no copy of") as caught:
        (examples,) = public_examples(tmp_path)
    assert len(caught) == 14
    assert [row[1:] for row in examples.rows] == [(f"Verse: line {label}", label) for label in range(3)]
