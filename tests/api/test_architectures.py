"""Every job on each family of model, and on a model in half precision, against plain hooks."""

import warnings

import pytest
import torch
from safetensors.torch import load_file

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.circuits.graph import Graph
from optablate_lite.data.examples import read_examples
from optablate_lite.data.facts import FactRow, encode_facts
from optablate_lite.data.few_shot import draw_groups, label_tokens

WITH_EDGES = [("gpt_neox", True), ("llama", True), ("qwen2", True), ("mistral", True)]
WITH_EDGES += [("qwen3", True), ("qwen3", False)]
WITHOUT_EDGES = [(family, raw) for family in ("gemma2", "gemma3_text", "olmo2") for raw in (True, False)]
# Both modes give one engine, so the slow jobs run in one of them, and are compared with hooks in each.
FAMILIES = ["gpt_neox", "llama", "qwen2", "mistral", "qwen3", "gemma2", "gemma3_text", "olmo2"]
EXAMPLES = [(f"{word} {i}", word) for word in ("school", "store", "Tom") for i in range(4)]


def name_of(param):
    family, raw = param
    return f"{family}-{'raw' if raw else 'compatible'}"


@pytest.fixture(params=WITH_EDGES + WITHOUT_EDGES, ids=name_of)
def each_model(request, load):
    """A model, which the test must leave as it was."""
    model = load(*request.param)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    yield model
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.fixture
def both_modes(each_model, load):
    """The same model, raw and in compatibility mode."""
    return [load(each_model.original_model.config.model_type, raw) for raw in (True, False)]


def test_ablate(each_model, task, small_budget, hooked_gaps):
    result = oa.ablate(each_model, task, ["a1.h2", "m1"], "optimal,cf", budget=small_budget)
    assert "plain_hooks" not in result.manifest["options"]
    for name, method in [("a1.h2", "optimal"), ("m1", "cf")]:
        expected = hooked_gaps(each_model, task.test[:6], result.hooks(name, method))
        assert result.losses(name, method) == pytest.approx(expected, rel=0.005, abs=1e-7)
        assert max(expected) > 1e-4


@pytest.mark.parametrize("each_model", WITH_EDGES, ids=name_of, indirect=True)
def test_circuits(each_model, task, small_budget):
    tokens = torch.tensor([task.test[0].tokens])
    replacements = minimal.values(each_model, torch.tensor([task.test[0].counterfactual]))
    graph = Graph(3, 4, each_model.cfg.parallel_attn_mlp, tokens.device)
    ablated = ["m0->a1.h0<q>", "a0.h1->m1", "a1.h3->a2.h1<q>", "a1.h2->logits"]
    kept = [edge for edge in graph.names(graph.possible) if edge not in ablated]
    gap = oa.score_circuit(each_model, task, kept, "cf", budget=small_budget).losses()[0]
    expected = minimal.edge_gaps(each_model, tokens, dict.fromkeys(ablated, 0), replacements).item()
    assert gap == pytest.approx(expected, rel=0.005)

    empty = minimal.gaps(each_model, tokens, minimal.ablation_hooks("input", replacements["input"])).item()
    assert oa.find_circuit(each_model, task, "cf", 150, budget=small_budget).losses()[0] < empty


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "olmo2"])
def test_circuits_refuse_a_norm_after_attention(load, family, task, small_budget, tmp_path):
    model = load(family)
    reason = f"a {type(model.original_model).__name__}.* an edge from it has no meaning"
    with pytest.raises(ValueError, match=reason):
        oa.find_circuit(model, task, "cf", 150, budget=small_budget, out=tmp_path / "run")
    with pytest.raises(ValueError, match=reason):
        oa.score_circuit(model, task, [], "cf", budget=small_budget)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("each_model", [(family, True) for family in FAMILIES], ids=name_of, indirect=True)
def test_tracing(each_model, both_modes, task, small_budget, facts_of):
    facts = facts_of(each_model)
    traced = oa.trace(each_model, facts, "attn", "last", 1, budget=small_budget)
    rows = traced.tables["facts"].query("split == 'test'").row
    tested = [encode_facts(task.encoder, [FactRow("", *facts[row])], 0)[0] for row in rows]
    restored = torch.tensor(traced.vector("mean")).expand_as, "attn", "last", [1]
    found = traced.losses(("attn", "last", 1, 1), "mean")
    for model in both_modes:
        expected = [
            minimal.lost_probability(model, torch.tensor([fact.tokens]), fact.subject, *restored).item()
            for fact in tested
        ]
        assert found == pytest.approx(expected, rel=0.005, abs=1e-6)
    assert max(found) > 1e-4
    assert max(len(fact.tokens) for fact in tested) > 5  # the sliding window


@pytest.mark.filterwarnings("ignore:.*lose their first demonstrations")
@pytest.mark.parametrize("each_model", [(family, True) for family in FAMILIES], ids=name_of, indirect=True)
def test_lenses_and_elicitation(each_model, both_modes, task, small_budget, documents, tmp_path):
    fitted = oa.fit_lens(each_model, documents, "logit,oca", 2, budget=small_budget, out=tmp_path / "fit")
    kl = fitted.table.set_index("lens").kl
    assert kl["oca"] < kl["logit"]

    oa.elicit(each_model, EXAMPLES, fitted, budget=small_budget, out=tmp_path / "elicit")
    examples = read_examples(EXAMPLES)
    group = draw_groups(task.encoder, examples, 5, 6, 0)[3]
    tokens = torch.tensor([group.prefixes[1] + group.queries[0]])
    outputs = load_file(tmp_path / "fit" / "lenses.safetensors")["oca/2"].float()
    stored = load_file(tmp_path / "elicit" / "predictions.safetensors")["examples/permuted"]
    for model in both_modes:
        stream = minimal.last_activations(model, tokens, "hook_resid_pre")[2]
        by_lens = minimal.attention_lens(model, outputs, stream)
        torch.testing.assert_close(fitted.lens("oca")(stream, 2), by_lens, atol=1e-3, rtol=0)
        expected = torch.cat([minimal.predict(model, tokens), by_lens])
        expected = expected[:, label_tokens(task.encoder, examples)].log_softmax(-1)
        torch.testing.assert_close(stored[[0, -1], 3, 0].float(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "dtype", "compatible"),
    [
        ("gpt2", torch.bfloat16, True),
        ("qwen3", torch.bfloat16, False),
        ("gemma2", torch.float16, True),
    ],
)
def test_half_precision_gives_what_the_same_weights_do_in_fp32(
    model_folder, family, dtype, compatible, task, small_budget, hooked_gaps
):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(str(model_folder(family)), device="cpu", dtype=dtype).eval()
    if compatible:
        with warnings.catch_warnings(action="ignore"):
            model.enable_compatibility_mode(disable_warnings=True)

    def on_the_engine_and_under_plain_hooks():
        fast = oa.ablate(model, task, "a0.h2", "optimal,cf", budget=small_budget)
        assert "plain_hooks" not in fast.manifest["options"]
        with pytest.warns(UserWarning, match="plain hooks"):
            slow = oa.ablate(model, task, "blocks.1.attn.hook_v", "optimal", budget=small_budget)
        return fast, slow

    tokens = torch.tensor([task.test[0].tokens])
    logits = model(tokens)
    parameters = list(model.parameters())
    in_half = on_the_engine_and_under_plain_hooks()
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert model(tokens).dtype == dtype
    assert torch.equal(model(tokens), logits)
    for result in in_half:
        for row in result.table.itertuples():
            hooked = hooked_gaps(model, task.test[:6], result.hooks(row.component, row.method))
            assert hooked == pytest.approx(result.losses(row.component, row.method), rel=0.2, abs=0.003)

    model.to(torch.float32)
    for half, full in zip(in_half, on_the_engine_and_under_plain_hooks(), strict=True):
        assert half.table.equals(full.table)
        assert half.manifest["model"] == full.manifest["model"]
