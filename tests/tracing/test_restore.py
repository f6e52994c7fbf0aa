import itertools

import pytest
import torch

from optablate_lite.engine.models import checked_engine
from optablate_lite.tasks.facts import encode_facts
from optablate_lite.tasks.task import Encoder
from optablate_lite.tracing.gnt import noise, trace_grid, with_noise
from optablate_lite.tracing.oat import fact_gradients, lost_with, with_vector
from optablate_lite.tracing.restore import NOTHING, POSITIONS, SITES, CleanFacts, Window

WINDOWS = [Window.around(*cell, 3) for cell in itertools.product(SITES, POSITIONS, (1, 3), range(3))]


def encoded(model, rows):
    return encode_facts(Encoder(model), [("", *row) for row in rows], 0)


def test_a_window_is_centred_and_cut_off_at_the_ends():
    layers = [Window.around("mlp", "last", 5, layer, 12).layers for layer in (0, 6, 10)]
    assert layers == [range(3), range(4, 9), range(8, 12)]


def test_noise_and_a_vector_lose_what_they_do_under_hooks(any_model, facts_of, hooked_loss):
    engine, facts = checked_engine(any_model), encoded(any_model, facts_of(any_model))[:4]
    clean, spread, vector = CleanFacts(engine, facts), engine.weights.embed.std(0), engine.weights.embed[5]
    noisy = trace_grid(engine, clean, with_noise(engine, clean, spread, 0, 0), WINDOWS)
    assert len(noisy.round(decimals=4).unique()) > 15
    for index, (window, (row, fact)) in enumerate(zip(WINDOWS, itertools.cycle(enumerate(facts)))):
        where, added = (*window.sites, window.position, window.layers), noise(fact, spread, 0, 0)
        expected = [
            hooked_loss(any_model, fact, corrupt, *where) for corrupt in (added.add, vector.expand_as)
        ]
        found = [noisy[row, index], lost_with(engine, clean, vector, window)[row]]
        assert found == pytest.approx(expected, rel=0.005, abs=1e-5)


def test_a_windows_result_does_not_depend_on_those_that_it_shares_a_run_with(model, engine, facts_of):
    clean, vector = CleanFacts(engine, encoded(model, facts_of(model))[-30:]), engine.weights.embed[5]
    windows = [*WINDOWS, NOTHING, Window(SITES, "last", range(3)), Window(SITES, "all_subject", range(2))]
    alone = torch.stack([lost_with(engine, clean, vector, window) for window in windows], dim=1)
    assert torch.allclose(
        trace_grid(engine, clean, with_vector(engine, clean, vector), windows), alone, atol=1e-6
    )


def test_outputs_kept_in_the_precision_of_their_products_lose_nothing(model, engine, facts_of):
    rough, facts = engine.rounded(engine.search_dtype), encoded(model, facts_of(model))[-30:]
    whole, lean = (CleanFacts(rough, facts, dtype) for dtype in (torch.float32, engine.search_dtype))
    lost = [trace_grid(rough, c, with_noise(rough, c, torch.ones(1), 0, 0), WINDOWS) for c in (whole, lean)]
    assert lost[0].any()
    assert torch.allclose(*lost, atol=1e-5)


def test_a_facts_result_does_not_depend_on_its_batch(model, engine, facts_of):
    def lost(facts):
        clean = CleanFacts(engine, facts)
        return trace_grid(
            engine, clean, with_noise(engine, clean, engine.weights.embed.std(0), 0, 1), WINDOWS
        )

    facts = encoded(model, facts_of(model))[-30:]
    assert torch.allclose(lost(facts)[[7, 29]], lost([facts[7], facts[29]]), atol=1e-6)


def test_noise_is_three_times_each_coordinates_spread_and_new_in_each_draw(model, facts_of):
    fact, spread = encoded(model, facts_of(model))[0], torch.tensor([0.1, 2.0])
    draws = torch.cat([noise(fact, spread, 0, draw) for draw in range(1000)])
    assert draws.std(0).tolist() == pytest.approx([0.3, 6.0], rel=0.1)


def test_the_subjects_own_embedding_loses_nothing(model, engine, facts_of):
    fact = next(fact for fact in encoded(model, facts_of(model)) if len(fact.subject) == 1)
    clean, table = CleanFacts(engine, [fact]), engine.weights.embed
    assert lost_with(engine, clean, table[fact.tokens[fact.subject.start]], NOTHING) < 1e-6
    assert lost_with(engine, clean, -table[fact.tokens[fact.subject.start]], NOTHING) > 1e-3


@pytest.mark.parametrize("position", POSITIONS)
def test_facts_that_share_rows_keep_their_own_losses_and_gradients(
    model, engine, facts_of, position, either_attention
):
    def run(facts):
        vector, window = engine.weights.embed[5].clone().requires_grad_(), Window(SITES, position, range(1))
        lost = lost_with(engine, clean := CleanFacts(engine, facts), vector, window)
        rows = len(clean.without_subjects(position).positions)
        (gradient,) = torch.autograd.grad(lost.sum(), vector)
        assert torch.allclose(fact_gradients(engine, clean, vector, window).sum(0), gradient, atol=1e-5)
        return lost.detach(), gradient, rows

    facts = encoded(model, facts_of(model))[:16]
    (lost, gradient, rows), alone = run(facts), list(zip(*(run([fact]) for fact in facts), strict=True))
    assert torch.allclose(lost, torch.cat(alone[0]), atol=1e-6)
    assert (gradient - sum(alone[1])).norm() < 0.02 * gradient.norm()  # gradients may be in bf16
    assert (rows < sum(alone[2])) == (position != "all_subject")
