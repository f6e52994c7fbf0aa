from dataclasses import replace

import pytest
import torch

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.api.lens_report import metrics
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses import samples
from optablate_lite.lenses.faithfulness import SHIFT, Intervened, basis, basis_changes, random_changes
from optablate_lite.lenses.fit import Fitter
from optablate_lite.lenses.lens import translator
from optablate_lite.lenses.moments import Regression
from optablate_lite.lenses.samples import LastTokens, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.runs.budgets import LENSES
from optablate_lite.tasks.text import encode_documents, in_turn

WHOLE = 10**6  # a shortlist of every token


@pytest.fixture(scope="module")
def windows(task, documents):
    return in_turn(encode_documents(task.encoder, documents), 0).tokens


@pytest.fixture(scope="module")
def changes(engine, windows):
    batches = TrainingSamples(engine, windows[:40], [1], 24, 240, WHOLE).first(960)
    streams = [each.streams[1].float() for each in batches]
    fit, run = Regression.of((x, x) for x in streams), Intervened(engine, windows[:8], 1)
    random = random_changes(run, fit, 6, torch.Generator().manual_seed(0))
    return run, fit, dict([*random, *basis_changes(run, fit, 6)])


def test_with_each_windows_own_attention_outputs_a_lens_is_the_model(any_model, windows):
    last = LastTokens(engine := checked_engine(any_model), windows[:30])
    for layer in range(3):
        assert (
            last.kl(translator(engine, {"resample": last.attention}, "resample", layer), layer).max() < 1e-6
        )
        assert (
            last.kl(translator(engine, {"mean": last.attention.mean(1)}, "mean", layer), layer).min() > 1e-4
        )


def test_the_training_loss_differs_from_kl_by_a_constant(engine, windows):
    batch = TrainingSamples(engine, windows[:4], [0, 1], 24, 96, WHOLE)[0]
    first, second, final = (stream.float() for stream in batch.streams.values())
    kl = [kl_divergence(engine.log_probs(final), engine.log_probs(x)).mean() for x in (first, second)]
    assert torch.isclose(batch.loss(engine, first) - batch.loss(engine, second), kl[0] - kl[1], rtol=0.02)


def test_on_a_shortlist_the_loss_is_still_least_at_the_model(engine, windows):
    batch = TrainingSamples(engine, windows[:4], [0], 24, 96, tokens=20)[0]
    first, final = (stream.float().requires_grad_() for stream in batch.streams.values())
    far, near = (torch.autograd.grad(batch.loss(engine, x), x)[0].norm() for x in (first, final))
    assert len(batch.shortlist.tokens) == 20
    assert near < 0.05 * far


def test_oca_recovers_from_a_poor_start(engine, windows):
    fitter = Fitter(
        TrainingSamples(engine, windows[:60], [1], 24, 240, WHOLE),
        last := LastTokens(engine, windows[-60:]),
        0,
    )
    means, fit = (
        last.attention.mean(1),
        replace(LENSES["quick"].fits["oca"], schedule=Schedule(200, 100, True)),
    )
    start, *_, end = fitter.oca(1, 0 * means, means[:0], fit, Checkpoint())["curve"][:, 1]
    mean = last.kl(translator(engine, {"mean": means}, "mean", 1), 1).mean()
    # These means are of the very windows and position that are scored, so training need not reach them.
    assert mean < start / 2
    assert end - mean < 0.1 * (start - mean)


def test_samples_are_every_position_but_the_first_whether_or_not_they_are_kept(engine, windows, monkeypatch):
    def streams():
        batches = TrainingSamples(engine, windows[:5], [0], 24, 40, WHOLE)
        return torch.cat([batches[step].streams[0] for step in range(len(batches))]).float()

    kept, tokens = streams(), torch.tensor(windows[:5])[:, 1:]
    expected = (
        (engine.weights.embed[tokens] + engine.weights.pos_embed[1:25]).flatten(0, 1).bfloat16().float()
    )
    assert sorted(kept.tolist()) == sorted(expected.tolist())
    for limit in ("CACHE_BYTES", "DISK_BYTES"):
        monkeypatch.setattr(samples, limit, 0)
        assert torch.equal(streams(), kept)


def test_a_regression_recovers_an_affine_map_and_its_basis_starts_at_the_strongest_direction():
    x = 5 + torch.randn(20_000, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 4, 1])
    slope = torch.tensor([[2.0, 0, 0], [0, 0, 1], [0, 0.1, 0]])
    fit = Regression.of((part, part @ slope + 7) for part in x.split(3000))
    assert torch.allclose(fit.slope, slope, atol=0.01)
    assert torch.allclose(fit.intercept, torch.tensor(7.0), atol=0.01)
    assert torch.allclose(basis(fit).abs(), torch.tensor([[0, 4.0, 0], [1, 0, 0], [0, 0, 1]]), atol=0.1)


def test_the_model_as_its_own_lens_scores_one_and_the_logit_lens_less(changes):
    run, _, changed = changes
    assert len(changed) == 5
    for each in changed.values():
        itself, logit = map(metrics, run.responses([run.model, lambda stream: stream], each).numpy())
        assert itself == pytest.approx((1, 1), abs=1e-4)
        assert logit[1] < 0.99


def test_the_models_response_is_what_a_hook_gives(changes, model, windows):
    run, _, changed = changes

    def change(stream, hook):
        return torch.cat([stream[:, :-1], changed["perturb_basis"][:, 2, None]], dim=1)

    tokens, hooks = torch.tensor(windows[:8]), [("blocks.1.hook_resid_pre", change)]
    before, after = (model.run_with_hooks(tokens, fwd_hooks=h)[:, -1].log_softmax(-1) for h in ([], hooks))
    shifts = run.responses([run.model], changed["perturb_basis"])[0, 0]
    assert torch.allclose(shifts[:, 2], kl_divergence(before, after), rtol=0.005)
    assert shifts.mean() == pytest.approx(SHIFT, rel=0.2)


def test_each_window_is_projected_on_its_own(changes):
    run, fit, changed = changes
    removed = run.stream[:, None] - changed["project_random"]
    assert ((changed["project_random"] - fit.mean) * removed).sum(-1).abs().max() < 1e-3
    assert removed.norm(dim=-1).min() > 0
