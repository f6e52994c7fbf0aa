import torch

from optablate_lite.optimize.shortlist import Shortlist


def test_likely_tokens_are_always_in_and_any_sum_over_the_vocabulary_is_unbiased():
    generator = torch.Generator().manual_seed(0)
    vectors, bias = torch.randn(300, 4, generator=generator), torch.randn(300, generator=generator)
    model, lens = 0.4 * torch.randn(2, 5, 4, generator=generator)
    bias[7] = 6
    drawn = [Shortlist.draw(vectors, bias, model @ vectors.T + bias, 30, generator) for _ in range(2000)]
    assert all(7 in each.tokens and len(each.tokens.unique()) == 30 for each in drawn)
    sums = torch.stack([each.logits(lens).exp().sum(1) for each in drawn])
    assert torch.allclose(sums.mean(0), (lens @ vectors.T + bias).exp().sum(1), rtol=0.02)
