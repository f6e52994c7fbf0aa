"""Each method against its definition, written here again in plain TransformerLens."""

import numpy as np
import pytest
import torch

import optablate_lite as oa
from optablate_lite.ablation import scoring
from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.ablation.methods import RandomDonor, counterfactual
from optablate_lite.engine import batch
from optablate_lite.engine.components import Component
from optablate_lite.tasks.task import Prompt

OLDER = ["zero", "mean", "resample", "cf_mean", "cf"]
SITES = {"a1.h2": ("blocks.1.attn.hook_z", np.s_[0, :, 2]), "m0": ("blocks.0.hook_mlp_out", np.s_[0])}


@pytest.mark.parametrize("constants", ["per_position", "shared"])
@pytest.mark.parametrize("component", SITES)
@torch.no_grad()
def test_the_older_methods_follow_their_definitions(
    model, task, small_budget, hooked_gaps, component, constants
):
    site, own = SITES[component]
    train = task.train[:30]
    pooled_from = min(len(prompt.tokens) for prompt in train) - 1 if constants == "per_position" else 1

    def value(tokens):
        return model.run_with_cache(torch.tensor([tokens]), names_filter=site)[1][site][own]

    def means(prompts):
        values = [value(tokens) for tokens in prompts]
        early = [torch.stack([each[position] for each in values]).mean(0) for position in range(pooled_from)]
        return torch.stack(early + [torch.cat([each[pooled_from:] for each in values]).mean(0)] * 30)

    mean, cf_mean = means([p.tokens for p in train]), means([p.counterfactual for p in train])
    donor = RandomDonor([prompt.tokens for prompt in train], 0)
    result = oa.ablate(model, task, [component], OLDER, constants=constants, budget=small_budget)
    for index, prompt in enumerate(task.test[:3]):
        replacements = [0 * mean, mean, value(donor(prompt)), cf_mean, value(prompt.counterfactual)]
        for method, replacement in zip(OLDER, replacements, strict=True):

            def hook(activation, hook, replacement=replacement):
                activation[own][1:] = replacement[1 : activation.shape[1]]

            (expected,) = hooked_gaps(model, [prompt], [(site, hook)])
            assert result.losses(component, method)[index] == pytest.approx(expected, rel=0.005)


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
