import numpy as np
import pytest
import torch

from optablate_lite import minimal
from optablate_lite.lenses.faithfulness import (
    SHIFT,
    Intervened,
    basis_interventions,
    faithfulness_metrics,
    random_interventions,
    sensitive_basis,
)
from optablate_lite.lenses.regression import regress
from optablate_lite.lenses.samples import TrainingSamples


@pytest.fixture(scope="module")
def regression(engine, windows):
    batches = TrainingSamples(engine, windows[:40], [1], 24, 240, 10**6).first(960)
    return regress((batch.stream(1), batch.stream(1)) for batch in batches)


@pytest.fixture(scope="module")
def run(engine, windows):
    return Intervened(engine, windows[:8], 1)


@pytest.fixture(scope="module")
def altered(run, regression):
    random = random_interventions(run, regression, 6, torch.Generator().manual_seed(0))
    return dict([*random, *basis_interventions(run, regression, 6)])


def test_a_regression_recovers_an_affine_map_and_its_basis_starts_at_the_strongest_direction():
    x = 5 + torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 4, 1])
    slope = torch.tensor([[2.0, 0, 0], [0, 0, 1], [0, 0.1, 0]])
    regression = regress((part, part @ slope + 7) for part in x.split(3000))
    assert torch.allclose(regression.slope, slope, atol=0.01)
    assert torch.allclose(regression.intercept, torch.tensor(7.0), atol=0.01)
    expected = torch.tensor([[0, 4.0, 0], [1, 0, 0], [0, 0, 1]])
    assert torch.allclose(sensitive_basis(regression).abs(), expected, atol=0.1)


def test_the_metrics_by_hand():
    # Over the two windows, the mean shifts are 2^(0, 1, 2) for the model and 2^(0, 2, 1) for the lens.
    model_shifts = [[0.5, 3, 4], [1.5, 1, 4]]
    lens_shifts = [[1, 7, 1], [1, 1, 3]]
    cosines = [[1, 1, 1], [0, -1, 0]]
    assert faithfulness_metrics(np.array([model_shifts, lens_shifts, cosines])) == pytest.approx(
        (1 / 2, 1 / 3)
    )


def test_the_model_as_its_own_lens_scores_one_and_the_logit_lens_less(run, altered):
    assert len(altered) == 5
    for streams in altered.values():
        itself, logit = run.responses([run.model, lambda stream: stream], streams)
        assert faithfulness_metrics(itself.numpy()) == pytest.approx((1, 1), abs=1e-4)
        assert faithfulness_metrics(logit.numpy())[1] < 0.99


def test_the_responses_are_what_hooks_give(run, altered, model, windows):
    new_stream = altered["perturb_basis"][:, 2]

    def alter(stream, hook):
        return torch.cat([stream[:, :-1], new_stream[:, None]], dim=1)

    tokens = torch.tensor(windows[:8])
    before = minimal.predict(model, tokens)
    after = minimal.predict(model, tokens, [("blocks.1.hook_resid_pre", alter)])
    lens_before = minimal.logit_lens(model, run.stream)
    lens_after = minimal.logit_lens(model, new_stream)
    cosines = []
    for p, ours, theirs in zip(before.exp(), after - before, lens_after - lens_before, strict=True):
        covariance = torch.stack([ours, theirs]).cov(aweights=p)
        cosines.append(covariance[0, 1] / covariance.diag().prod().sqrt())

    (responses,) = run.responses([lambda stream: stream], altered["perturb_basis"])
    assert torch.allclose(responses[0, :, 2].double(), minimal.kl_divergence(before, after), rtol=0.005)
    assert torch.allclose(
        responses[1, :, 2].double(), minimal.kl_divergence(lens_before, lens_after), rtol=0.005
    )
    assert torch.allclose(responses[2, :, 2], torch.stack(cosines), atol=0.001)
    assert responses[0].mean() == pytest.approx(SHIFT, rel=0.2)


def test_each_window_is_projected_on_its_own(run, regression, altered):
    removed = run.stream[:, None] - altered["project_random"]
    assert ((altered["project_random"] - regression.mean) * removed).sum(-1).abs().max() < 1e-3
    assert removed.norm(dim=-1).min() > 0
