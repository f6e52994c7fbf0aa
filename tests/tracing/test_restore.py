import itertools

import pytest
import torch

from optablate_lite import minimal
from optablate_lite.data.encoder import Encoder
from optablate_lite.data.facts import encode_facts, read_facts
from optablate_lite.engine.models import checked_engine
from optablate_lite.engine.transformer import Block
from optablate_lite.tracing.gnt import noise, with_noise
from optablate_lite.tracing.oat import fact_gradients, lost_with, with_vector
from optablate_lite.tracing.restore import NOTHING, POSITIONS, SITES, CleanFacts, Window, trace_grid

WINDOWS = [Window.around(*key, 3) for key in itertools.product(SITES, POSITIONS, (1, 3), range(3))]


def encoded(model, facts):
    return encode_facts(Encoder(model), read_facts(facts), 0)


@torch.no_grad()
def lost_under_hooks(model, fact, corrupt, window):
    (site,) = window.sites
    tokens = torch.tensor([fact.tokens])
    return minimal.lost_probability(
        model, tokens, fact.subject, corrupt, site, window.position, window.layers
    )


def test_a_window_is_centred_and_cut_off_at_the_ends():
    layers = [Window.around("mlp", "last", 5, layer, 12).layers for layer in (0, 6, 10)]
    assert layers == [range(3), range(4, 9), range(8, 12)]


def test_noise_and_a_vector_lose_what_they_do_under_hooks(any_model, facts_of):
    engine = checked_engine(any_model)
    facts = encoded(any_model, facts_of(any_model))[:4]
    clean = CleanFacts(engine, facts)
    spread = engine.weights.embed.std(0)
    vector = engine.weights.embed[5]
    noisy = trace_grid(engine, clean, with_noise(engine, clean, spread, 0, 0), WINDOWS)
    assert len(noisy.round(decimals=4).unique()) > 15
    for column, window in enumerate(WINDOWS):
        index = column % len(facts)
        corruptions = [noise(facts[index], spread, 0, 0).add, vector.expand_as]
        expected = [float(lost_under_hooks(any_model, facts[index], each, window)) for each in corruptions]
        found = [noisy[index, column], lost_with(engine, clean, vector, window)[index]]
        assert found == pytest.approx(expected, rel=0.005, abs=1e-5)


def test_a_windows_result_does_not_depend_on_those_that_it_shares_a_run_with(model, engine, facts_of):
    clean = CleanFacts(engine, encoded(model, facts_of(model))[-30:])
    vector = engine.weights.embed[5]
    windows = [*WINDOWS, NOTHING, Window(SITES, "last", range(3)), Window(SITES, "all_subject", range(2))]
    alone = torch.stack([lost_with(engine, clean, vector, window) for window in windows], dim=1)
    together = trace_grid(engine, clean, with_vector(engine, clean, vector), windows)
    assert torch.allclose(together, alone, atol=1e-6)


def test_windows_share_rows_until_they_differ_and_no_restored_mlp_is_computed(model, engine, monkeypatch):
    (fact,) = encoded(model, [("Then, Tom gave a", "Tom", "to")])
    clean = CleanFacts(engine, [fact])
    corrupted = with_vector(engine, clean, engine.weights.embed[5])
    computed = []

    def counted(block, stream, neurons=Block.neurons):
        computed.append(len(stream))
        return neurons(block, stream)

    monkeypatch.setattr(Block, "neurons", counted)
    trace_grid(engine, clean, corrupted, [Window(("mlp",), "all_subject", range(stop)) for stop in (1, 2)])
    from_subject = len(fact.tokens) - fact.subject.start
    after_subject = len(fact.tokens) - fact.subject.stop
    # After the corrupted run: both restore layer 0, they part after layer 1's MLP, and layer 2 is the last.
    assert computed[engine.n_layers :] == [after_subject, from_subject, 2]


def test_outputs_kept_in_the_precision_of_their_products_lose_nothing(model, engine, facts_of):
    rounded = engine.in_precision(engine.search_dtype)
    facts = encoded(model, facts_of(model))[-30:]

    def lost(dtype):
        clean = CleanFacts(rounded, facts, dtype)
        return trace_grid(rounded, clean, with_noise(rounded, clean, torch.ones(1), 0, 0), WINDOWS)

    in_fp32 = lost(torch.float32)
    assert in_fp32.any()
    assert torch.allclose(lost(engine.search_dtype), in_fp32, atol=1e-5)


def test_a_facts_result_does_not_depend_on_its_batch(model, engine, facts_of):
    spread = engine.weights.embed.std(0)

    def lost(facts):
        clean = CleanFacts(engine, facts)
        return trace_grid(engine, clean, with_noise(engine, clean, spread, 0, 1), WINDOWS)

    facts = encoded(model, facts_of(model))[-30:]
    assert torch.allclose(lost(facts)[[7, 29]], lost([facts[7], facts[29]]), atol=1e-6)


def test_noise_is_three_times_each_coordinates_spread_and_new_in_each_draw(model, facts_of):
    fact = encoded(model, facts_of(model))[0]
    draws = torch.cat([noise(fact, torch.tensor([0.1, 2.0]), 0, draw) for draw in range(1000)])
    assert draws.std(0).tolist() == pytest.approx([0.3, 6.0], rel=0.1)


def test_the_subjects_own_embedding_loses_nothing(model, engine, facts_of):
    fact = next(fact for fact in encoded(model, facts_of(model)) if len(fact.subject) == 1)
    clean = CleanFacts(engine, [fact])
    own = engine.weights.embed[fact.tokens[fact.subject.start]]
    assert lost_with(engine, clean, own, NOTHING) < 1e-6
    assert lost_with(engine, clean, -own, NOTHING) > 1e-3


@pytest.mark.parametrize("position", POSITIONS)
def test_facts_that_share_rows_keep_their_own_losses_and_gradients(
    model, engine, facts_of, position, either_attention
):
    window = Window(SITES, position, range(1))

    def run(facts):
        clean = CleanFacts(engine, facts)
        vector = engine.weights.embed[5].clone().requires_grad_()
        lost = lost_with(engine, clean, vector, window)
        (gradient,) = torch.autograd.grad(lost.sum(), vector)
        assert torch.allclose(fact_gradients(engine, clean, vector, window).sum(0), gradient, atol=1e-5)
        return lost.detach(), gradient, len(clean.rows_by_template(position).positions)

    facts = encoded(model, facts_of(model))[:16]
    lost, gradient, n_rows = run(facts)
    own_lost, own_gradients, own_rows = zip(*(run([fact]) for fact in facts), strict=True)
    assert torch.allclose(lost, torch.cat(own_lost), atol=1e-6)
    assert (gradient - sum(own_gradients)).norm() < 0.02 * gradient.norm()  # gradients may be in bf16
    assert (n_rows < sum(own_rows)) == (position != "all_subject")
