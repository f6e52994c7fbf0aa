"""The lenses, and the samples and the fit that train them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from optablate_lite import minimal
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses import samples
from optablate_lite.lenses.budgets import BUDGETS
from optablate_lite.lenses.fit import LensFitter
from optablate_lite.lenses.lens import Reader, translator
from optablate_lite.lenses.samples import LastTokens, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint

WHOLE = 10**6  # a shortlist of every token


def kl_of(last, weights, lens, layer):
    return last.kl(translator(last.engine, weights, Reader(lens, layer)), layer)


def test_with_each_windows_own_attention_outputs_a_lens_is_the_model(any_model, windows):
    last = LastTokens(checked_engine(any_model), windows[:30])
    for layer in range(3):
        assert kl_of(last, {"resample": last.attention}, "resample", layer).max() < 1e-6
        assert kl_of(last, {"mean": last.attention.mean(1)}, "mean", layer).min() > 1e-4


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_each_lens_has_the_kl_that_plain_hooks_give(load, architecture, windows):
    model = load(architecture)
    generator = torch.Generator().manual_seed(0)
    shapes = {"tuned/1": (33, 32), "oca/1": (2, 32), "mean": (3, 32), "resample": (3, 10, 32)}
    weights = {key: 0.2 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    plain = {
        "logit": partial(minimal.logit_lens, model),
        "tuned": partial(minimal.tuned_lens, model, weights["tuned/1"]),
        "mean": partial(minimal.attention_lens, model, weights["mean"][1:]),
        "resample": partial(minimal.attention_lens, model, weights["resample"][1:]),
        "oca": partial(minimal.attention_lens, model, weights["oca/1"]),
    }
    last = LastTokens(checked_engine(model), windows[:10])
    for name, lens in plain.items():
        expected = minimal.lens_gaps(model, torch.tensor(windows[:10]), 1, lens)
        assert kl_of(last, weights, name, 1).tolist() == pytest.approx(expected.tolist(), rel=1e-3), name


def test_the_training_loss_differs_from_kl_by_a_constant(engine, windows):
    batch = TrainingSamples(engine, windows[:4], [0, 1], 24, 96, WHOLE)[0]
    model = engine.log_probs(batch.stream(3))
    kl = [minimal.kl_divergence(model, engine.log_probs(batch.stream(layer))).mean() for layer in (0, 1)]
    losses = [batch.loss(engine, batch.stream(layer)) for layer in (0, 1)]
    assert float(losses[0] - losses[1]) == pytest.approx(float(kl[0] - kl[1]), rel=0.02)


def test_on_a_shortlist_the_loss_is_still_least_at_the_model(engine, windows):
    batch = TrainingSamples(engine, windows[:4], [0], 24, 96, shortlist=20)[0]

    def slope_at(layer):
        stream = batch.stream(layer).requires_grad_()
        return torch.autograd.grad(batch.loss(engine, stream), stream)[0].norm()

    assert len(batch.shortlist.tokens) == 20
    assert slope_at(3) < 0.05 * slope_at(0)


def test_samples_are_every_position_but_the_first_whether_or_not_they_are_kept(engine, windows, monkeypatch):
    def streams():
        batches = TrainingSamples(engine, windows[:5], [0], 24, 40, WHOLE)
        return torch.cat([batches[index].stream(0) for index in range(len(batches))])

    in_memory = streams()
    embeddings = engine.weights.embed[torch.tensor(windows[:5])[:, 1:]] + engine.weights.pos_embed[1:25]
    assert sorted(in_memory.tolist()) == sorted(embeddings.flatten(0, 1).bfloat16().tolist())
    for limit in ("MEMORY_BYTES", "DISK_BYTES"):
        monkeypatch.setattr(samples, limit, 0)
        assert torch.equal(streams(), in_memory)


def test_oca_recovers_from_a_poor_start(engine, windows):
    budget = replace(BUDGETS["quick"].with_steps(200), batch_size=240)
    fitter = LensFitter(engine, windows[:60], windows[-60:], [1], budget, seed=0)
    validation = LastTokens(engine, windows[-60:])
    means = validation.attention.mean(1)
    first, *_, last = fitter.oca(1, torch.zeros_like(means), means[:0], Checkpoint()).curve
    at_means = kl_of(validation, {"mean": means}, "mean", 1).mean()
    # These means are of the very windows and position that are scored, so training need not reach them.
    assert at_means < first.loss / 2
    assert last.loss - at_means < 0.1 * (first.loss - at_means)
