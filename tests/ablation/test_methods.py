"""Each method against its definition in plain TransformerLens, and the scoring of them all."""

import pytest
import torch

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.ablation import scoring
from optablate_lite.ablation.job import METHODS
from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.ablation.methods import RandomDonor, counterfactual
from optablate_lite.data.task import Prompt
from optablate_lite.engine import batch
from optablate_lite.engine.targets import Component

UNFITTED = ["zero", "mean", "resample", "cf_mean", "cf"]


@pytest.mark.parametrize("constants", ["per_position", "shared"])
@pytest.mark.parametrize("component", ["a1.h2", "m0"])
@torch.no_grad()
def test_the_unfitted_methods_follow_their_definitions(model, task, small_budget, component, constants):
    def value(tokens):
        return minimal.values(model, torch.tensor([tokens]))[component]

    def mean_of(prompts):
        batches = [torch.tensor([tokens]) for tokens in prompts]
        return minimal.mean_values(model, batches, 2 if constants == "shared" else None)[component]

    train = task.train[:30]
    mean = mean_of([prompt.tokens for prompt in train])
    cf_mean = mean_of([prompt.counterfactual for prompt in train])
    donor = RandomDonor([prompt.tokens for prompt in train], 0)
    result = oa.ablate(model, task, [component], UNFITTED, constants=constants, budget=small_budget)
    for index, prompt in enumerate(task.test[:3]):
        replacements = [0 * mean, mean, value(donor(prompt)), cf_mean, value(prompt.counterfactual)]
        for method, replacement in zip(UNFITTED, replacements, strict=True):
            hooks = minimal.ablation_hooks(component, replacement)
            expected = minimal.gaps(model, torch.tensor([prompt.tokens]), hooks).item()
            assert result.losses(component, method)[index] == pytest.approx(expected, rel=0.005)


def median(materials, target):
    """A new method, as its own file would hold it: one vector, the median over all tokens after BOS."""
    values = list(materials.values(target))
    after_bos = torch.cat([own[1:] for own in values])
    return torch.stack([values[0][0], after_bos.median(0).values])


@torch.no_grad()
def test_a_new_method_is_one_function_and_one_line(model, task, small_budget, monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, "median", median)
    oa.ablate(model, task, "m1", "mean,median", budget=small_budget, out=tmp_path)

    values = [minimal.values(model, torch.tensor([prompt.tokens]))["m1"][0, 1:] for prompt in task.train[:30]]
    by_hand = minimal.ablation_hooks("m1", torch.cat(values).median(0, keepdim=True).values)
    tokens = torch.tensor([task.test[0].tokens])
    expected = pytest.approx(minimal.gaps(model, tokens, by_hand).item(), rel=0.005)
    result = oa.load_run(tmp_path)
    assert result.losses("m1", "median")[0] == expected
    assert minimal.gaps(model, tokens, result.hooks("m1", "median")).item() == expected
    assert "median" in (tmp_path / "report.html").read_text()
    assert "median" not in set(oa.ablate(model, task, "m1", budget=small_budget).table.method)


def test_a_donor_is_another_prompt_padded_on_the_left_or_cut():
    short, long = (0, 1, 2), (0, 3, 4, 5, 6)
    for seed in range(5):
        donor = RandomDonor([short, long], seed)
        assert donor(Prompt("", long)) == (0, 0, 0, 1, 2)
        assert donor(Prompt("", short)) == (0, 3, 4)


def test_batch_size_order_and_caching_change_no_gap(engine, task, monkeypatch):
    prompts, component = task.test[:12], Component(0, 1)
    expected = scoring.Scorer(engine, prompts).gaps(component, counterfactual)
    monkeypatch.setattr(batch, "MAX_PROMPTS", 5)
    monkeypatch.setattr(scoring, "CACHE_BYTES", 0)
    found = scoring.Scorer(engine, prompts[::-1]).gaps(component, counterfactual)
    assert expected.min() > 1e-4
    torch.testing.assert_close(found.flip(0), expected, atol=0, rtol=1e-3)


@pytest.mark.parametrize("size", [1.0, 3e-3])
def test_kl_is_accurate_even_when_tiny(size):
    full, change = torch.randn(2, 4, 50_000, generator=torch.Generator().manual_seed(0))
    logits = 3 * full, 3 * full + size * change
    p, q = (each.double().log_softmax(-1) for each in logits)
    found = kl_divergence(*(each.log_softmax(-1) for each in logits))
    torch.testing.assert_close(found.double(), (p.exp() * (p - q)).sum(-1), atol=0, rtol=0.02)
