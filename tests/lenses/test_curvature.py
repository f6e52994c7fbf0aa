import pytest
import torch

from optablate_lite.lenses.curvature import affine_coordinates, damped_gains, vector_coordinates
from optablate_lite.lenses.regression import regress


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_diagonal_with_that_curvature(coordinates, gradients):
    """Compute θ's whole Fisher matrix, from each sample's gradient for the weights."""
    for_theta = (coordinates.left.T @ gradients @ coordinates.right).flatten(1)
    fisher = for_theta.T @ for_theta / len(for_theta)
    scale = coordinates.curvature.flatten().rsqrt()
    assert torch.allclose(scale[:, None] * fisher * scale, torch.eye(len(scale)), atol=0.03)


def test_an_affine_maps_fisher_matrix_is_diagonal_where_inputs_and_gradients_are_independent():
    inputs = 3 + normal(50_000, 3) @ normal(3, 3)
    at_outputs = normal(50_000, 3, seed=1) @ normal(3, 3, seed=2)
    coordinates = affine_coordinates(regress([(inputs, inputs)]), inputs, at_outputs)
    with_one = torch.cat([inputs, torch.ones(len(inputs), 1)], dim=1)
    assert_diagonal_with_that_curvature(coordinates, with_one[:, :, None] * at_outputs[:, None])


def test_the_vectors_fisher_matrix_is_diagonal_where_layers_and_coordinates_mix_apart():
    gradients = torch.einsum("ab,bsd->asd", normal(2, 2), normal(2, 50_000, 3) @ normal(3, 3))
    assert_diagonal_with_that_curvature(vector_coordinates(gradients), gradients.transpose(0, 1))


def test_a_step_solves_for_as_many_unknowns_as_asked_and_never_overshoots():
    curvature = torch.logspace(-4, 2, 500)
    shares = damped_gains(curvature, 0.2, 10) * curvature
    assert shares.sum() == pytest.approx(10, rel=0.01)
    assert 0.1 < shares.max() < 0.2
    assert (damped_gains(curvature, 0.2, 10_000) * curvature).max() <= 0.2
