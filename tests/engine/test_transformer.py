import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from optablate_lite.engine import batch, layers
from optablate_lite.engine.layers import ACTIVATIONS
from optablate_lite.engine.models import checked_engine
from optablate_lite.engine.names import parse_target
from optablate_lite.engine.plain import PlainEngine, clean_run
from optablate_lite.engine.targets import CleanRun, all_components

CPU = torch.device("cpu")
PROMPTS = [(0, 5, 6, 7, 8), (0, 5, 6), (0, 9), (0, 5, 6, 7, 8), (0, 5, 11, 7, 8, 12, 13)]
# Few different tokens, so that prompts often open alike or repeat.
prompt_lists = st.lists(
    st.lists(st.integers(1, 3), min_size=1, max_size=6).map(lambda x: (0, *x)), min_size=1
)


def log_probs(engine, prompts):
    return CleanRun(engine, batch.pack(prompts, CPU)).log_probs()


@torch.no_grad()
def test_log_probabilities_match_the_model(any_model):
    expected = torch.stack([any_model(torch.tensor([prompt]))[0, -1].log_softmax(-1) for prompt in PROMPTS])
    torch.testing.assert_close(log_probs(checked_engine(any_model), PROMPTS), expected, atol=1e-4, rtol=0)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(prompt_lists)
def test_a_prompt_is_not_affected_by_the_rest_of_its_batch(engine, prompts):
    alone = torch.cat([log_probs(engine, [prompt]) for prompt in prompts])
    torch.testing.assert_close(log_probs(engine, prompts), alone, atol=1e-4, rtol=0)


@torch.no_grad()
def test_any_positions_can_be_scored(any_model):
    scored = [[1, 4], [2], [0, 1], [3], [2, 3, 6]]
    packed = batch.pack(PROMPTS, CPU, scored=scored)
    logits = [any_model(torch.tensor([prompt]))[0, own] for prompt, own in zip(PROMPTS, scored, strict=True)]
    expected = torch.cat(logits).log_softmax(-1)
    torch.testing.assert_close(checked_engine(any_model).predict(packed), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["a0.h1", "a2.h3", "m2", "a1.h0+a1.h2+m1+a2.h1"])
@torch.no_grad()
def test_an_ablation_at_several_scored_positions_is_that_of_plain_hooks(model, engine, name):
    target = parse_target(name)
    packed = batch.pack(PROMPTS, CPU, scored=[[1, 4], [2], [0, 1], [3], [2, 3, 6]])
    ours = clean_run(engine, packed)
    theirs = clean_run(PlainEngine.for_targets(model, [target]), packed)
    value = torch.ones_like(ours.value(target))
    torch.testing.assert_close(ours.ablated(target, value), theirs.ablated(target, value), atol=1e-4, rtol=0)
    assert not torch.allclose(ours.ablated(target, value), ours.log_probs(), atol=1e-2)


def test_a_common_prefix_is_computed_once():
    assert len(batch.pack(PROMPTS, CPU).tokens) == len(
        {p[:end] for p in PROMPTS for end in range(1, len(p) + 1)}
    )


def test_batches_hold_every_prompt_once_within_their_limits():
    prompts = [(0, *[index] * (1 + index % 40)) for index in range(500)]
    batches = list(batch.batch_indices(prompts))
    assert sorted(index for chosen in batches for index in chosen) == list(range(500))
    assert all(len(chosen) * max(len(prompts[i]) for i in chosen) <= batch.MAX_TOKENS for chosen in batches)


def test_a_components_own_value_changes_nothing_and_another_does(engine):
    run = CleanRun(engine, batch.pack(PROMPTS, CPU))
    for component in reversed(all_components(engine.n_layers, engine.architecture.n_heads)):
        torch.testing.assert_close(run.ablated(component, run.value(component)), run.log_probs())
        assert not torch.allclose(run.ablated(component, -run.value(component)), run.log_probs(), atol=1e-3)


@pytest.mark.parametrize("onednn", {False, torch.backends.cpu.get_cpu_capability().startswith("AVX")})
@pytest.mark.parametrize("idle", [0, 11, 16])
def test_a_product_is_exact_and_its_gradient_close(monkeypatch, onednn, idle):
    monkeypatch.setattr(layers, "_uses_onednn", lambda device: onednn)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, back = (torch.randn(s, generator=generator) for s in [(16, 20), (20, 9), (9,), (16, 9)])
    back[torch.randperm(16, generator=generator)[:idle]] = 0
    product = layers.Affine(weight, bias)
    y = product(x.requires_grad_())
    torch.testing.assert_close(y, x @ weight + bias)
    torch.testing.assert_close(product.weight, weight)
    torch.testing.assert_close(torch.autograd.grad(y, x, back)[0], back @ weight.T, atol=0.05, rtol=0.01)


def test_gelu_and_its_slope_match_pytorchs():
    x = torch.linspace(-12, 12, 201, requires_grad=True)
    ours, theirs = ACTIVATIONS["gelu_new"](x), functional.gelu(x, approximate="tanh")
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)))
