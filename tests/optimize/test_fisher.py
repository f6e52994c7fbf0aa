import pytest
import torch

from optablate_lite.optimize.fisher import KeptSamples, SampleSums, expand_samples, expand_sums, probe
from optablate_lite.optimize.optimizers import NaturalGradient

CPU = torch.device("cpu")


def expansion_of(g, y, rows=None):
    samples = SampleSums.empty(g.shape[1], CPU) if rows is None else KeptSamples.empty(g.shape[1], rows, CPU)
    for seen in range(0, len(g), 7):
        samples.add(g[seen : seen + 7], y[seen : seen + 7])
    return expand_sums([samples]) if rows is None else expand_samples([samples])


def first_step(optimizer, gradient):
    point = torch.zeros_like(gradient)
    return optimizer.update(gradient[None], optimizer.init(point), point)[0]


def test_a_probes_covariance_at_the_logits_is_the_fisher_matrix():
    logits = torch.tensor([1.0, 0.0, -1.0, 2.0]).repeat(100_000, 1).requires_grad_()
    log_probs = logits.log_softmax(-1)
    (g,) = torch.autograd.grad(log_probs, logits, probe(log_probs, torch.Generator().manual_seed(0)))
    p = log_probs[0].detach().exp()
    torch.testing.assert_close(g.T @ g / len(g), p.diag() - p.outer(p), atol=0.003, rtol=0)


@pytest.mark.parametrize(("samples", "rows"), [(40, None), (40, 40), (5, None), (5, 5)])
def test_the_shift_is_ridge_regression_from_sums_or_from_rows(samples, rows):
    generator = torch.Generator().manual_seed(0)
    g = torch.randn(samples, 9, generator=generator).bfloat16().float()
    y = torch.randn(samples, generator=generator)
    penalty = 0.3 * g.square().sum(1).mean() * torch.eye(9)
    expected = torch.linalg.solve(g.T @ g + penalty, g.T @ y)
    expansion = expansion_of(g, y, rows)
    torch.testing.assert_close(expansion.best_shift(samples), expected, atol=1e-4, rtol=1e-3)
    assert expansion.gap == pytest.approx(float(y.square().mean()) / 2)


def test_the_shift_is_the_mean_weighted_by_sensitivity():
    g, values = torch.tensor([[3.0], [1.0]]), torch.tensor([1.0, -1.0])
    assert float(expansion_of(g, g[:, 0] * values).best_shift(10**9)) == pytest.approx((9 - 1) / (9 + 1))


def test_a_component_with_no_effect_stays_where_it_is():
    expansion = expansion_of(torch.zeros(8, 3), torch.zeros(8))
    assert (
        expansion.best_shift(8).tolist()
        == first_step(NaturalGradient(expansion), torch.zeros(3)).tolist()
        == [0, 0, 0]
    )


def test_a_natural_step_points_at_a_quadratics_minimum_whatever_the_scale_of_the_loss():
    g = torch.tensor([[5.0, 1.0], [0.0, 0.5]])
    rule, error = NaturalGradient(expansion_of(g, torch.ones(2)), damping=1e-5), torch.tensor([1.0, -2.0])
    gradient = g.T @ g @ error
    step = first_step(rule, gradient)
    torch.testing.assert_close(step / step.norm(), error / error.norm(), atol=0.01, rtol=0)
    torch.testing.assert_close(first_step(rule, 1024 * gradient), step)
