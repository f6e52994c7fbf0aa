"""`minimal.py` against answers known from elsewhere, and against the package's public functions."""

import ast
import itertools
import math
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import optablate_lite as oa
from optablate_lite import minimal

PAGE = Path(__file__).parents[1] / "book/reference/minimal.md"
TOKENS = torch.tensor([[0, 5, 6, 7, 8, 9], [0, 15, 16, 17, 18, 19], [0, 25, 6, 27, 8, 29]])
COUNTERFACTUALS = torch.tensor([[0, 5, 6, 11, 8, 12], [0, 13, 14, 17, 18, 19], [0, 25, 6, 30, 31, 32]])
PATHS = ["input->m0", "m0->a1.h2<v>", "input->a1.h2<q>", "a1.h2->m2", "m2->logits", "m0->logits"]


def seeded():
    return torch.Generator().manual_seed(0)


def one_by_one(prompts, field="tokens"):
    """Return a batch for each prompt, since their lengths differ."""
    return [torch.tensor([getattr(prompt, field)]) for prompt in prompts]


def assert_close(found, expected, atol=1e-5):
    found = torch.as_tensor(found).detach().double()
    torch.testing.assert_close(found, torch.as_tensor(expected).detach().double(), rtol=0.005, atol=atol)


# The file as a whole.


def test_it_imports_only_torch_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(minimal.__file__).read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


def test_the_books_example_runs(model, capsys):
    loading, example = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert 'component = "a9.h9"' in loading
    exec(example, {"oa": oa, "minimal": minimal, "torch": torch, "model": model, "component": "a2.h1"})
    printed = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert list(printed) == ["zero", "mean", "resample", "cf_mean", "optimal", "cf"]
    assert all(float(gap) > 0 for gap in printed.values())


@torch.no_grad()
def test_every_fit_runs_without_grad_mode_and_leaves_the_model_as_it_was(any_model):
    def state():
        flags = [(weight.requires_grad, weight.grad is None) for weight in any_model.parameters()]
        switches = [any_model.cfg.use_split_qkv_input, any_model.cfg.use_hook_mlp_in]
        return flags, switches, any_model(TOKENS).tolist()

    before = state()
    minimal.optimal_constant(any_model, [TOKENS], "a1.h2", steps=1)
    minimal.find_circuit(any_model, [TOKENS], edge_cost=0.001, steps=1)
    minimal.optimal_subject(any_model, [(TOKENS, [2, 3])], "mlp", "last", [1], steps=1)
    minimal.five_lenses(any_model, [TOKENS], 1, COUNTERFACTUALS, steps=1)
    with pytest.raises(KeyError, match="m0"):
        minimal.edge_gaps(any_model, TOKENS, {"m0->logits": 0}, {})
    assert state() == before


def test_a_switch_that_was_on_stays_on(model):
    with minimal.separate_inputs(model):
        minimal.edge_gaps(model, TOKENS, {}, {})
        assert model.cfg.use_split_qkv_input
        assert model.cfg.use_hook_mlp_in


# The loss gap and the six ablations.


def test_kl_is_from_the_full_model_and_is_accurate_when_tiny():
    full = torch.tensor([0.5, 0.5]).log()
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert_close(minimal.kl_divergence(full, torch.tensor([0.9, 0.1]).log()), expected)
    # Moving one of two equal logits by d gives KL ≈ d² / 8.
    nearly = torch.tensor([1e-4, 0]).log_softmax(-1)
    assert_close(minimal.kl_divergence(full, nearly), 1e-8 / 8, atol=1e-11)


def test_under_squared_loss_the_best_constant_is_the_mean():
    batches = [torch.tensor([1.0, 2.0]), torch.tensor([3.0, 6.0])]
    best = minimal.minimize(lambda constant, x: (constant - x) ** 2, torch.tensor(0.0), batches, 1000, 0.02)
    assert float(best) == pytest.approx(3, abs=0.02)


def test_the_last_slot_serves_all_later_positions_and_bos_keeps_its_value():
    replaced = minimal.replace(torch.full((1, 5, 1), 7.0), torch.tensor([[0.0], [1.0], [2.0]]))
    assert replaced.flatten().tolist() == [7, 1, 2, 2, 2]


def test_the_inputs_mean_is_that_of_the_embeddings_with_late_positions_pooled(model):
    batches = [TOKENS, COUNTERFACTUALS[:1, :4]]
    embedded = [model.W_E[prompt] + model.W_pos[: len(prompt)] for batch in batches for prompt in batch]
    early = torch.stack([each[:3] for each in embedded]).mean(0)
    late = torch.cat([each[3:] for each in embedded]).mean(0, keepdim=True)
    assert_close(minimal.mean_values(model, batches)["input"], torch.cat([early, late]))


def test_a_donor_is_another_prompt_padded_on_the_left_or_cut():
    short = torch.tensor([[0, 1, 2]])
    long = torch.tensor([[0, 3, 4, 5, 6]])
    assert minimal.draw_donors(long.repeat(9, 1), [short, long], seeded()).tolist() == [[0, 0, 0, 1, 2]] * 9
    assert minimal.draw_donors(short.repeat(9, 1), [short, long], seeded()).tolist() == [[0, 3, 4]] * 9


def test_the_input_of_another_prompt_gives_that_prompts_prediction(any_model):
    hooks = minimal.ablation_hooks("input", minimal.values(any_model, COUNTERFACTUALS)["input"])
    assert_close(minimal.predict(any_model, TOKENS, hooks), any_model(COUNTERFACTUALS)[:, -1].log_softmax(-1))


@pytest.mark.filterwarnings("ignore:.*nothing clearly beat the mean")
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_the_six_ablations_are_the_packages(load, architecture, small_budget):
    model = load(architecture)
    task = oa.ioi(model)
    task = replace(task, train=task.train[:3], validation=task.train[:3] * 10, test=task.test[:2])
    train = one_by_one(task.train)
    train_counterfactuals = one_by_one(task.train, "counterfactual")
    (tokens,) = one_by_one(task.test[:1])
    (counterfactual,) = one_by_one(task.test[:1], "counterfactual")
    result = oa.ablate(model, task, "a1.h2,m0", budget=small_budget)
    for component in ("a1.h2", "m0"):

        def gap(replacement, component=component):
            return minimal.gaps(model, tokens, minimal.ablation_hooks(component, replacement)).item()

        ours = minimal.six_replacements(
            model, component, tokens, counterfactual, train, train_counterfactuals, steps=0
        )
        for method in ("zero", "mean", "cf_mean", "cf"):
            assert_close(gap(ours[method]), result.losses(component, method)[0])
        for method in ("mean", "cf_mean"):
            assert_close(ours[method], result.constant(component, method))
        assert_close(gap(torch.tensor(result.constant(component))), result.losses(component)[0])

        # Each draws a training prompt in its own way, so both gaps must be among those of the three.
        donors = [minimal.draw_donors(tokens, [prompt]) for prompt in train]
        possible = [gap(minimal.values(model, donor)[component]) for donor in donors]
        for found in (gap(ours["resample"]), result.losses(component, "resample")[0]):
            assert pytest.approx(found, rel=0.005) in possible


def test_adam_from_the_mean_finds_the_constant_that_the_packages_adam_does(model, task):
    # Three prompts fill a batch of the paper's optimiser, so both take the same ones at every step.
    prompts = [prompt for prompt in task.train[:100] if len(prompt.tokens) == len(task.train[0].tokens)][:3]
    task = replace(task, train=prompts, validation=prompts * 10, test=prompts)
    result = oa.ablate(model, task, "m1", "mean,optimal", budget=oa.Budget("paper", steps=10))
    mean = torch.tensor(result.constant("m1", "mean"))
    expected = torch.tensor(result.constant("m1")) - mean
    found = minimal.optimal_constant(model, [torch.cat(one_by_one(prompts))], "m1", steps=10) - mean
    assert (found - expected).norm() < 0.05 * expected.norm()


# Circuits.


@pytest.mark.parametrize(
    ("architecture", "count"),
    # Layer i reads 1 + 5i sources, at 12 head inputs (8 with shared keys and values) and an MLP, which also
    # reads its layer's 4 heads unless it runs beside them. The logits read all 16 sources.
    [("gpt2", 13 * 18 + 12 + 16), ("gpt_neox", 13 * 18 + 16), ("llama", 9 * 18 + 12 + 16)],
)
def test_the_graph_has_an_edge_from_each_source_to_each_later_reader(load, architecture, count):
    assert len(set(minimal.edges(load(architecture)))) == count


def test_all_edges_are_the_model_and_none_are_the_counterfactuals_run(any_model):
    replacements = minimal.values(any_model, COUNTERFACTUALS)
    for share, prompts in ((1, TOKENS), (0, COUNTERFACTUALS)):
        alpha = dict.fromkeys(minimal.edges(any_model), share)
        found = minimal.predict_with_edges(any_model, TOKENS, alpha, replacements)
        assert_close(found, any_model(prompts)[:, -1].log_softmax(-1))


@pytest.mark.parametrize("source", ["a0.h3", "m1"])
def test_a_share_on_all_of_a_sources_edges_mixes_its_value(any_model, source):
    shares = torch.tensor([0, 0.3, 1])
    other = minimal.values(any_model, COUNTERFACTUALS.roll(1, 0))
    mixed = other[source].lerp(minimal.values(any_model, TOKENS)[source], shares[:, None, None])
    alpha = {edge: shares for edge in minimal.edges(any_model) if edge.startswith(f"{source}->")}
    expected = minimal.gaps(any_model, TOKENS, minimal.ablation_hooks(source, mixed))
    assert expected[1] > 1e-5
    assert_close(minimal.edge_gaps(any_model, TOKENS, alpha, other), expected, atol=1e-7)


def test_the_slope_in_alpha_is_that_of_finite_differences(any_model):
    replacements = minimal.values(any_model, COUNTERFACTUALS)

    def gap(shares):
        return minimal.edge_gaps(any_model, TOKENS, dict(zip(PATHS, shares, strict=True)), replacements).sum()

    shares = torch.tensor([0.5, 0.2, 0, 0.7, 1, 0.4], requires_grad=True)
    (slopes,) = torch.autograd.grad(gap(shares), shares)
    expected = [(gap(shares + step) - gap(shares - step)) / 0.02 for step in 0.01 * torch.eye(len(PATHS))]
    assert_close(slopes, torch.stack(expected), atol=1e-4)


def test_a_constant_takes_gradient_only_through_edges_that_are_wholly_ablated(model):
    constant = minimal.mean_values(model, [TOKENS])["m0"].requires_grad_()

    def gradient(gaps):
        return torch.autograd.grad(gaps.sum(), constant)[0]

    def through_edges(share):
        alpha = {edge: share for edge in minimal.edges(model) if edge.startswith("m0->")}
        return gradient(minimal.edge_gaps(model, TOKENS, alpha, {"m0": constant}))

    expected = gradient(minimal.gaps(model, TOKENS, minimal.ablation_hooks("m0", constant)))
    assert_close(through_edges(0), expected)
    assert not through_edges(0.01).any()


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"])
def test_a_circuits_gaps_are_the_packages(load, architecture, small_budget):
    model = load(architecture)
    task = oa.ioi(model)
    task = replace(task, train=task.train[:30], validation=task.validation[:15], test=task.test[:2])
    result = oa.score_circuit(model, task, PATHS, "mean,optimal,cf", budget=small_budget)
    alpha = {edge: float(edge in PATHS) for edge in minimal.edges(model)}
    (tokens,) = one_by_one(task.test[:1])
    replacements = {
        "mean": minimal.mean_values(model, one_by_one(task.train)),
        "optimal": {source: torch.tensor(x) for source, x in result.constants(ablation="optimal").items()},
        "cf": minimal.values(model, torch.tensor([task.test[0].counterfactual])),
    }
    for method, replacement in replacements.items():
        assert_close(minimal.edge_gaps(model, tokens, alpha, replacement), result.losses(ablation=method)[:1])


def midpoints(count):
    """Return evenly spaced numbers in (0, 1), which stand in for uniform draws."""
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count


def test_alpha_is_one_uniform_or_zero_with_the_papers_probabilities():
    alpha = minimal.sample_alpha(torch.tensor(0.8), midpoints(10_000))
    assert_close((alpha == 1).double().mean(), 0.8 - 0.16 / 2)
    assert_close(alpha[(alpha > 0) & (alpha < 1)].flip(0), midpoints(1600))


def test_ugs_expects_the_gradient_of_the_loss_enumerated_over_circuits():
    # The loss is curved in the first edge's share, which matters more when the others are kept. It is linear
    # in theirs, so to the first edge their uniform draws are as good as coins.
    def loss(alpha):
        first, second, third = alpha.unbind(-1)
        return (1 - first) ** 3 * (1 + 2 * second * third) + second

    logits = torch.tensor([0.5, -1.0, 1.5], dtype=torch.float64, requires_grad=True)
    theta = logits.sigmoid()
    circuits = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
    chances = torch.where(circuits == 1, theta, 1 - theta).prod(1)
    (expected,) = torch.autograd.grad((chances * loss(circuits)).sum(), logits)

    noise = torch.cartesian_prod(midpoints(1000), midpoints(30), midpoints(30))
    alpha = minimal.sample_alpha(theta.detach(), noise).requires_grad_()
    (slopes,) = torch.autograd.grad(loss(alpha).sum(), alpha)
    assert float(minimal.ugs_gradient(alpha, slopes)[0]) == pytest.approx(float(expected[0]), rel=0.02)


def test_on_a_model_ugs_expects_what_an_edge_is_worth(model):
    means = minimal.mean_values(model, [TOKENS])

    def gaps(shares):
        return minimal.edge_gaps(model, TOKENS[:1].repeat(len(shares), 1), {"m1->logits": shares}, means)

    kept, ablated = gaps(torch.tensor([1, 0]))
    alpha = minimal.sample_alpha(torch.tensor(0.5), midpoints(200)[:, None]).requires_grad_()
    (slopes,) = torch.autograd.grad(gaps(alpha).sum(), alpha)
    assert_close(minimal.ugs_gradient(alpha, slopes)[0], 0.25 * (kept - ablated))


def test_a_search_finds_a_planted_circuit_and_trains_its_constants(model, monkeypatch):
    def planted_gaps(model, tokens, alpha, constants):
        """Each edge of PATHS is worth 1 and any other 0.001, and the best constants are all ones."""
        lost = sum((1 if edge in PATHS else 0.001) * (1 - share) for edge, share in alpha.items())
        return lost + sum((constant - 1).square().sum() for constant in constants.values())

    monkeypatch.setattr(minimal, "edge_gaps", planted_gaps)
    circuit, constants = minimal.find_circuit(
        model, [TOKENS], 0.1, 100, constant_rate=0.1, generator=seeded()
    )
    assert sorted(circuit) == sorted(PATHS)
    assert_close(constants["m1"], torch.ones(2, 32), atol=0.05)


def test_a_searched_circuit_beats_random_ones_of_its_size(model):
    names = minimal.edges(model)
    batch = TOKENS.repeat(4, 1)
    circuit, constants = minimal.find_circuit(model, [batch], 0.003, 25, rate=0.3, generator=seeded())

    def gap(shares):
        return minimal.edge_gaps(model, TOKENS, dict(zip(names, shares, strict=True)), constants).mean()

    kept = torch.tensor([float(name in circuit) for name in names])
    generator = seeded()
    shuffled = [kept[torch.randperm(len(kept), generator=generator)] for _ in range(3)]
    assert len(circuit) < len(names) / 2
    assert gap(kept) < 0.5 * min(map(gap, shuffled))


# Causal tracing.


def test_another_subjects_embeddings_give_the_other_prompts_probability(any_model):
    other = TOKENS.clone()
    other[:, 2:4] = torch.tensor([40, 41])
    p_clean, answers = any_model(TOKENS)[:, -1].softmax(-1).max(-1)
    p = any_model(other)[:, -1].softmax(-1)[range(3), answers]
    lost = partial(minimal.lost_probability, any_model, TOKENS, [2, 3], any_model.W_E[[40, 41]].expand_as)
    assert (p_clean > p).any()
    assert_close(lost(), (p_clean - p).clamp(min=0))
    # The corruption can reach the last token only through attention, and the last MLP feeds no later token.
    assert_close(lost("attn", "last", [0, 1, 2]), torch.zeros(3))
    assert_close(lost("mlp", "all_subject", [2]), lost())


def test_noise_has_three_times_each_coordinates_spread(model):
    noisy = minimal.add_noise(model, torch.ones(100, 100, 32), seeded())
    torch.testing.assert_close(
        (noisy - 1).square().mean((0, 1)).sqrt(), 3 * model.W_E.std(0), rtol=0.04, atol=0
    )


def test_the_subjects_vector_starts_at_the_mean_embedding_and_learns_for_its_window(model):
    facts = [(TOKENS, [2, 3]), (COUNTERFACTUALS[:1], [1])]
    start = minimal.optimal_subject(model, facts, steps=0)
    assert_close(start, model.W_E[[6, 7, 16, 17, 6, 27, 5]].mean(0))
    window = "mlp", "last_subject", [0]
    fitted = minimal.optimal_subject(model, facts[:1], *window, steps=20, rate=0.02)
    before, after = (
        minimal.lost_probability(model, *facts[0], x.expand_as, *window) for x in (start, fitted)
    )
    assert after.mean() < 0.5 * before.mean()


def test_a_trace_is_the_packages(model, task, facts_of, small_budget):
    facts = facts_of(model)
    result = oa.trace(model, facts, windows=1, methods="oat", budget=small_budget)
    tested = []
    for row in result.tables["facts"].query("split == 'test'").row:
        prompt, subject, _ = facts[row]
        start = prompt.index(subject)
        first = task.tokenize(prompt[:start].rstrip()).shape[1] if start else 1
        stop = task.tokenize(prompt[: start + len(subject)]).shape[1]
        tested.append((task.tokenize(prompt), range(first, stop)))

    def lost(name, *window):
        corrupt = torch.tensor(result.vector(name)).expand_as
        return torch.cat([minimal.lost_probability(model, *fact, corrupt, *window) for fact in tested])

    corrupted = lost("nothing")
    assert_close(corrupted, result.losses("nothing"))
    rows = result.table.sort_values("aie").drop_duplicates(["site", "position"], keep="last")
    assert rows.aie.max() > 0.05
    for row in rows.itertuples():
        cell = row.site, row.position, row.window, row.layer
        restored = lost(cell, row.site, row.position, [row.layer])
        assert_close(restored, result.losses(cell))
        assert_close(minimal.indirect_effect(restored, corrupted), row.aie, atol=1e-3)


# Lenses.


def test_with_each_prompts_own_attention_outputs_a_lens_is_the_model(any_model):
    for layer in (0, 2):
        lenses = minimal.five_lenses(any_model, [TOKENS], layer, donors=TOKENS, steps=0)
        assert minimal.lens_gaps(any_model, TOKENS, layer, lenses["resample"]).max() < 1e-9
        assert minimal.lens_gaps(any_model, TOKENS, layer, lenses["mean"]).min() > 1e-4
    final = minimal.last_activations(any_model, TOKENS, "hook_resid_post")[-1]
    assert_close(minimal.logit_lens(any_model, final), any_model(TOKENS)[:, -1].log_softmax(-1))


def test_the_learned_lenses_start_as_the_logit_and_mean_lenses_and_improve_on_them(model):
    def gaps(steps):
        lenses = minimal.five_lenses(model, [TOKENS, COUNTERFACTUALS], 1, TOKENS.roll(1, 0), steps, rate=0.01)
        prompts = torch.cat([TOKENS, COUNTERFACTUALS])
        names = ["logit", "tuned", "mean", "oca"]
        return {name: minimal.lens_gaps(model, prompts, 1, lenses[name]).mean().item() for name in names}

    start = gaps(0)
    assert start["tuned"] == pytest.approx(start["logit"])
    assert start["oca"] == pytest.approx(start["mean"])
    end = gaps(16)
    assert end["tuned"] < 0.9 * end["logit"]
    assert end["oca"] < 0.95 * end["mean"]


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_the_lenses_are_the_packages(load, architecture, documents, small_budget, tmp_path):
    model = load(architecture)
    result = oa.fit_lens(model, documents[:10], layers=1, budget=small_budget, out=tmp_path)
    stored = {name: x.float() for name, x in load_file(tmp_path / "lenses.safetensors").items()}
    lenses = {
        "logit": partial(minimal.logit_lens, model),
        "tuned": partial(minimal.tuned_lens, model, stored["tuned/1"]),
        "mean": partial(minimal.attention_lens, model, stored["mean"][1:]),
        "resample": partial(minimal.attention_lens, model, stored["resample"][1:, :3]),
        "oca": partial(minimal.attention_lens, model, stored["oca/1"]),
    }
    stream = minimal.last_activations(model, TOKENS, "hook_resid_pre")[1]
    for name, lens in lenses.items():
        assert_close(lens(stream), result.lens(name)(stream, 1))
