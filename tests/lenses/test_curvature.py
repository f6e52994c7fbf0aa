import pytest
import torch

from optablate_lite.lenses.curvature import gains, of_affine, of_vectors
from optablate_lite.lenses.moments import Regression


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def in_coordinates(found, gradients):
    """The Fisher matrix of θ, from each sample's gradient of the weights."""
    rows = (found["left"].T @ gradients @ found["right"]).flatten(1)
    return rows.T @ rows / len(rows)


def test_where_inputs_and_probes_are_independent_the_coordinates_make_the_fisher_matrix_diagonal():
    x, probes = 3 + normal(50_000, 3) @ normal(3, 3), normal(50_000, 3, seed=1) @ normal(3, 3, seed=2)
    layers = torch.einsum("ab,bsd->asd", normal(2, 2), normal(2, 50_000, 3) @ normal(3, 3))
    with_one = torch.cat([x, torch.ones(len(x), 1)], dim=1)
    for found, gradients in [
        (of_affine(Regression.of([(x, x)]), x, probes), with_one[:, :, None] * probes[:, None]),
        (of_vectors(layers), layers.transpose(0, 1)),
    ]:
        scale = found["curvature"].flatten().rsqrt()
        whitened = scale[:, None] * in_coordinates(found, gradients) * scale
        assert torch.allclose(whitened, torch.eye(len(scale)), atol=0.03)


def test_a_step_solves_for_as_many_unknowns_as_asked_and_never_overshoots():
    curvature = torch.logspace(-4, 2, 500)
    shares = gains(curvature, 0.2, 10) * curvature
    assert shares.sum() == pytest.approx(10, rel=0.01)
    assert 0.1 < shares.max() < 0.2
    assert (gains(curvature, 0.2, 10_000) * curvature).max() <= 0.2
