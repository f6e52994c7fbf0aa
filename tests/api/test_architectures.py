"""Every job on each family of model, as a user might have loaded it."""

import pytest
import torch

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.data.facts import FactRow, encode_facts


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "qwen2", "mistral"])
def test_each_job_agrees_with_the_model_and_leaves_it_alone(
    load, architecture, small_budget, hooked_gaps, facts_of, documents
):
    model = load(architecture, raw=True)
    task, before = oa.ioi(model), {name: x.clone() for name, x in model.state_dict().items()}
    ablated = oa.ablate(model, task, "a1.h2", "optimal", budget=small_budget)
    assert "plain_hooks" not in ablated.manifest["options"]
    expected = hooked_gaps(model, task.test[:6], ablated.hooks("a1.h2"))
    assert ablated.losses("a1.h2") == pytest.approx(expected, rel=0.005)

    empty = oa.score_circuit(model, task, [], "cf", budget=small_budget).losses()[0]
    with torch.no_grad():
        own, twin = model(torch.tensor([task.test[0].tokens, task.test[0].counterfactual]))[
            :, -1
        ].log_softmax(-1)
    assert empty == pytest.approx(float(own.exp() @ (own - twin)), rel=0.005)
    assert oa.find_circuit(model, task, "cf", 150, budget=small_budget).losses()[0] < empty

    facts = facts_of(model)
    traced = oa.trace(model, facts, "mlp", "last", 1, budget=small_budget)
    rows = traced.tables["facts"].query("split == 'test'").row
    tested = [encode_facts(task.encoder, [FactRow("", *facts[row])], 0)[0] for row in rows]
    vector = torch.tensor(traced.vector("mean"))
    restored = vector.expand_as, "mlp", "last", [1]
    expected = [
        minimal.lost_probability(model, torch.tensor([fact.tokens]), fact.subject, *restored).item()
        for fact in tested
    ]
    assert traced.losses(("mlp", "last", 1, 1), "mean") == pytest.approx(expected, rel=0.005, abs=1e-6)
    assert max(expected) > 1e-4

    lens = oa.fit_lens(model, documents, "logit,oca", 2, budget=small_budget).table.set_index("lens").kl
    assert lens["oca"] < lens["logit"]
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())


def test_a_prompt_past_a_sliding_window_is_refused(load):
    with pytest.raises(ValueError, match="context is 40"):
        oa.ioi(load("mistral", raw=True)).tokenize(" Mary" * 42)
