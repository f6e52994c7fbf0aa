import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import optablate_lite as oa
from optablate_lite.data.examples import public_examples, read_examples
from optablate_lite.data.few_shot import draw_groups, label_tokens
from optablate_lite.engine.transformer import Engine
from optablate_lite.experiments import lenses as experiments
from optablate_lite.lenses import elicitation
from optablate_lite.lenses.budgets import ELICITATION_BUDGETS
from optablate_lite.lenses.elicitation import Elicitation
from optablate_lite.runs import units

ROWS = [(f"{word} {i}", word) for word in ("school", "store", "Tom") for i in range(4)]
pytestmark = pytest.mark.filterwarnings("ignore:.*lose their first demonstrations")


@pytest.fixture(scope="module")
def fitted(model, documents, small_budget):
    return oa.fit_lens(model, documents, "tuned", 2, budget=small_budget)


def test_a_shared_prefix_gives_what_whole_prompts_do(any_model, documents, small_budget, tmp_path):
    fitted = oa.fit_lens(any_model, documents, "oca", 1, budget=small_budget)
    with pytest.warns(UserWarning, match="36 of the 36 prompts lose their first demonstrations"):
        result = oa.elicit(any_model, ROWS, fitted, budget=small_budget, out=tmp_path)
    encoder = oa.ioi(any_model).encoder
    examples = read_examples(ROWS)
    group = draw_groups(encoder, examples, 5, 6, 0)[3]
    labels = label_tokens(encoder, examples)
    stored = load_file(tmp_path / "predictions.safetensors")["examples/permuted"][:, 3]
    for index, query in enumerate(group.queries[:3]):
        logits, cache = any_model.run_with_cache(torch.tensor([group.prefixes[1] + query]))
        whole = torch.cat([logits, fitted.lens()(cache["blocks.1.hook_resid_pre"], 1)])[:, -1, labels]
        assert np.allclose(stored[:, index], whole.log_softmax(-1).detach(), atol=1e-3)
    assert result.table[["lens", "layer", "n"]].to_numpy().tolist() == [["model", 3, 36], ["oca", 1, 36]] * 2
    assert len(oa.load_run(tmp_path).plot().axes) == 2


def test_results_from_two_fits_are_never_mixed(model, fitted, documents, small_budget, tmp_path):
    other = oa.fit_lens(model, documents, "tuned", 2, budget=small_budget, seed=1)
    oa.elicit(model, ROWS, fitted, budget=small_budget, out=tmp_path)
    with pytest.raises(ValueError, match=r"other settings \(options.lenses\)"):
        oa.elicit(model, ROWS, other, budget=small_budget, out=tmp_path)


def test_an_interrupted_run_goes_on_from_its_next_prefix(model, fitted, small_budget, tmp_path, monkeypatch):
    oa.elicit(model, ROWS, fitted, budget=small_budget, out=tmp_path / "unbroken")
    calls = []

    def fail_once(*arguments, query_streams=elicitation.query_streams):
        calls.append(arguments)
        if len(calls) == 9:
            raise KeyboardInterrupt
        return query_streams(*arguments)

    monkeypatch.setattr(units, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(units, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(elicitation, "query_streams", fail_once)
    with pytest.raises(KeyboardInterrupt):
        oa.elicit(model, ROWS, fitted, budget=small_budget, out=tmp_path / "resumed")
    oa.elicit(model, ROWS, fitted, budget=small_budget, out=tmp_path / "resumed")
    assert len(calls) == 2 * 6 + 1  # each condition's six prefixes, and the one that failed
    unbroken, resumed = (tmp_path / name / "predictions.safetensors" for name in ("unbroken", "resumed"))
    assert resumed.read_bytes() == unbroken.read_bytes()


@pytest.mark.parametrize(("tolerance", "used"), [(1, "bf16"), (-1, "fp32")])
def test_the_public_sets_are_read_in_bf16_only_if_the_first_bears_it(
    model, fitted, small_budget, monkeypatch, tmp_path, tolerance, used
):
    exact = oa.elicit(model, ROWS, fitted, budget=small_budget).table.accuracy.tolist()
    monkeypatch.setattr(Engine, "search_dtype", torch.bfloat16)
    monkeypatch.setattr(experiments, "BF16_TOLERANCE", tolerance)
    sets = [replace(read_examples(ROWS), name=name) for name in ("sst2", "ethos")]
    budget = ELICITATION_BUDGETS[small_budget]
    both = Elicitation(model, sets, fitted, budget, 0)
    job = replace(both.job(), work=partial(experiments.in_bf16_if_it_bears_it, both))
    result = job.run(tmp_path / "checked")

    check = result.tables["precision"]
    assert set(zip(check.dataset, check.used, strict=True)) == {("sst2", used)}
    assert check.fp32.tolist() == pytest.approx(exact)
    assert result.table.query("dataset == 'ethos'").accuracy.tolist() == pytest.approx(check[used].tolist())
    Elicitation(model, sets[1:], fitted, budget, 0).job().run(tmp_path / "plain")
    checked, plain = (
        load_file(tmp_path / name / "predictions.safetensors")["ethos/permuted"]
        for name in ("checked", "plain")
    )
    assert np.array_equal(checked, plain) == (used == "fp32")
    assert np.allclose(checked, plain, atol=0.2)


def test_a_public_set_gets_its_captions_and_loses_overlong_rows_and_the_class_with_no_word(tmp_path):
    (tmp_path / "elicitation").mkdir()
    rows = [json.dumps({"verse_text": f" line {label} ", "label": label}) for label in range(4)]
    rows.append(json.dumps({"verse_text": "la " * 1500, "label": 0}))
    (tmp_path / "elicitation/poem_sentiment.jsonl").write_text("\n".join(rows))
    with pytest.warns(UserWarning, match="no copy of") as caught:
        (examples,) = public_examples(tmp_path)
    assert len(caught) == 14
    assert [row[1:] for row in examples.rows] == [(f"Verse: line {label}", label) for label in range(3)]
