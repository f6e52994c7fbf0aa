"""The engine on a real model of each other family."""

import pytest
import torch
from safetensors.torch import load_file

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.ablation.budgets import BUDGETS
from optablate_lite.ablation.job import Sweep
from optablate_lite.data.facts import FactRow, encode_facts
from optablate_lite.engine.batch import pack
from optablate_lite.engine.layers import search_dtype
from optablate_lite.engine.models import checked_engine
from optablate_lite.experiments.request import SAMPLES, as_experiment
from optablate_lite.tracing.oat import lost_with
from optablate_lite.tracing.restore import CleanFacts, Window

PYTHIA, SMOLLM = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = ["Anna Baker", "David Fisher", "Maria Cooper", "Peter Reed", "Laura Foster", "James Hunt"]
TEXTS = [f"This report is by {name}. For details, contact {name.split()[0]}" for name in PAIRS]


@pytest.fixture(scope="module", params=[PYTHIA, SMOLLM])
def real(request):
    return oa.load_model(request.param, "cpu")


@pytest.fixture(scope="module")
def task(real):
    twins = [text.replace(name.split()[1], "Green") for text, name in zip(TEXTS, PAIRS, strict=True)]
    return oa.Task.from_prompts(real, TEXTS, twins)


@pytest.mark.filterwarnings("ignore:.*nothing clearly beat the mean")
def test_gaps_are_those_of_plain_hooks(real, task, small_budget, hooked_gaps):
    result = oa.ablate(real, task, "a3.h3,m4", budget=small_budget)
    assert "plain_hooks" not in result.manifest["options"]
    for row in result.table.itertuples():
        gaps = hooked_gaps(real, task.test, result.hooks(row.component, row.method))
        assert row.gap == pytest.approx(sum(gaps) / len(gaps), rel=0.005, abs=2e-7), row
    assert result.table.gap.max() > 0.01


@torch.no_grad()
def test_the_empty_circuit_is_the_twins_run(real, task, small_budget):
    own, twin = real(torch.tensor([task.test[0].tokens, task.test[0].counterfactual]))[:, -1].log_softmax(-1)
    empty = oa.score_circuit(real, task, [], "cf", budget=small_budget).losses()[0]
    assert empty == pytest.approx(float(own.exp() @ (own - twin)), rel=0.005)


def test_a_trace_is_that_of_plain_hooks(real, task):
    rows = [(f"He was born in {city}, the capital of", city) for city in ("Paris", "Rome", "Buenos Aires")]
    rows = [
        (*row, real.tokenizer.decode(real(task.tokenize(row[0]))[0, -1].argmax()).strip()) for row in rows
    ]
    engine, facts = checked_engine(real), encode_facts(task.encoder, [FactRow("", *row) for row in rows], 0)
    clean, vector = CleanFacts(engine, facts), engine.weights.embed[100]
    lost = lost_with(engine, clean, vector, Window(("mlp",), "last_subject", range(1, 3)))
    restored = vector.expand_as, "mlp", "last_subject", [1, 2]
    expected = [
        minimal.lost_probability(real, torch.tensor([fact.tokens]), fact.subject, *restored).item()
        for fact in facts
    ]
    assert lost.tolist() == pytest.approx(expected, rel=0.005, abs=2e-4)
    assert max(expected) > 0.01


def test_a_fitted_oca_lens_is_the_model_with_its_attention_hooked(real, task, small_budget, tmp_path):
    layer, tokens = real.cfg.n_layers - 2, torch.tensor([task.test[0].tokens])
    texts = [prompt.text for prompt in oa.ioi(real).train[:600]]
    documents = [". ".join(texts[i::60]) for i in range(60)]
    result = oa.fit_lens(real, documents, "mean,oca", layer, budget=small_budget, out=tmp_path)
    vectors = load_file(tmp_path / "lenses.safetensors")[f"oca/{layer}"].float()
    hooks = [
        (f"blocks.{i}.hook_attn_out", lambda output, hook, vector=vector: vector.expand_as(output))
        for i, vector in enumerate(vectors, layer)
    ]
    with torch.no_grad():
        stream = real.run_with_cache(tokens)[1][f"blocks.{layer}.hook_resid_pre"][0, -1]
        hooked = real.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].log_softmax(-1)
    assert torch.allclose(result.lens("oca")(stream, layer), hooked, atol=2e-3)
    assert result.losses("oca", layer).mean() < result.losses("mean", layer).mean()


@pytest.mark.filterwarnings("error:These prompts differ")
@pytest.mark.parametrize("real", [PYTHIA], indirect=True)
def test_pythias_table1_is_compared_with_its_own_stored_run(real):
    def settings(seed):
        return as_experiment(Sweep(real, oa.ioi(real, seed), BUDGETS["quick"]).settings, "table1")

    assert PYTHIA in settings(0).command
    with pytest.warns(UserWarning, match="These prompts differ"):
        settings(1)


@torch.no_grad()
def test_a_search_uses_bf16_only_where_the_predictions_survive_it(real, task):
    engine = checked_engine(real)
    batch = pack([prompt.tokens for prompt in task.train], engine.device)
    exact = engine.predict(batch)
    rough = engine.low_precision.predict(batch)
    assert (exact.exp() * (exact - rough)).sum(-1).mean() < 5e-3
    assert engine.search_dtype == (
        torch.float32 if real.cfg.model_name == PYTHIA else search_dtype(engine.device)
    )


@pytest.mark.parametrize("real", [PYTHIA], indirect=True)
def test_a_trained_dictionarys_top_feature_has_the_gap_of_plain_hooks(real, small_budget):
    point, generator = "blocks.2.hook_resid_pre", torch.Generator().manual_seed(0)
    lines = (SAMPLES / "text.txt").read_text(encoding="utf-8").splitlines()[:24]
    text = oa.Task.from_prompts(real, lines)
    with torch.no_grad():
        runs = [real.run_with_cache(text.tokenize(each.text), names_filter=point)[1] for each in text.train]
    streams = torch.cat([cache[point][0, 1:] for cache in runs])
    decoder = (torch.randn(64, streams.shape[1], generator=generator) / 20).requires_grad_()
    adam = torch.optim.Adam([decoder], lr=0.003)
    for _ in range(100):
        adam.zero_grad()
        values = (streams @ decoder.T).relu()
        ((values @ decoder - streams).square().sum(1) + 0.3 * values.sum(1)).mean().backward()
        adam.step()

    features = oa.Features(point, lambda x: (x @ decoder.T).relu(), decoder, name="sae")
    (top,) = oa.screen(real, text, features, "zero", score_at="all", budget=small_budget).top(1)
    result = oa.ablate(real, text, top, "zero", score_at="all", budget=small_budget)
    row = decoder[int(top.removeprefix("sae.f"))].detach()

    def without(stream, hook):
        stream[:, 1:] -= (stream[:, 1:] @ row).relu()[..., None] * row

    tokens = text.tokenize(text.test[0].text)
    with torch.no_grad():
        runs = real(tokens), real.run_with_hooks(tokens, fwd_hooks=[(point, without)])
    expected = minimal.kl_divergence(*runs)[0, 1:].mean().item()
    assert result.losses(top, "zero")[0] == pytest.approx(expected, rel=0.005)
    assert expected > 1e-3


@pytest.mark.parametrize("real", [SMOLLM], indirect=True)
def test_a_chat_has_the_templates_own_tokens_and_its_answer_no_space(real):
    chats = [[{"role": "user", "content": f"What follows {number}?"}] for number in range(6)]
    (prompt,) = oa.Task.from_prompts(real, chats[1:], test_prompts=chats[:1], test_answers=["One"]).test
    written = real.tokenizer.apply_chat_template(chats[0], tokenize=False, add_generation_prompt=True)
    assert [*prompt.tokens, *prompt.answer_tokens] == real.tokenizer.encode(
        written + "One", add_special_tokens=False
    )
