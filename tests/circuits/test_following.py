"""A search's constants, which follow their sources, and its biases."""

import pytest
import torch

from optablate_lite.circuits.constants import with_shift
from optablate_lite.circuits.following import biased, step_towards_sources, within_reach
from optablate_lite.circuits.masked import DenseRun
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.problem import Evaluator
from optablate_lite.circuits.replacements import Background, source_statistics, source_widths
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import pack
from optablate_lite.engine.models import checked_engine

PROMPTS = [Prompt("", (0, 5, 6, 7, 8, 9)), Prompt("", (0, 5, 6)), Prompt("", (0, 15, 16, 17, 18))]


@pytest.fixture(scope="module", params=["gpt2", "gpt_neox", "llama"])
def evaluator(load, request):
    return Evaluator(Network(checked_engine(load(request.param))))


@pytest.fixture(scope="module")
def means(evaluator):
    return source_statistics(evaluator.network.engine, [prompt.tokens for prompt in PROMPTS])


def random_like(spread, seed):
    return spread * torch.randn(len(spread), generator=torch.Generator().manual_seed(seed))


def random_mask(graph):
    noise = torch.rand(len(PROMPTS), graph.n_edges, generator=torch.Generator().manual_seed(0))
    return graph.matrix((3 * noise - 1.8).clamp(0, 1))


def test_without_biases_the_constants_are_as_any_others(evaluator, means):
    shift = random_like(means.spread, 0)
    mask = random_mask(evaluator.network.graph)
    ours = evaluator.gradients(PROMPTS, mask, biased(means.start, shift, torch.zeros_like(shift)))
    plain = evaluator.gradients(PROMPTS, mask, with_shift(means.start, shift))
    torch.testing.assert_close(ours.gaps, plain.gaps)


def test_a_kept_edge_carries_its_bias_as_an_ablated_one_does(evaluator, means):
    engine = evaluator.network.engine
    graph = evaluator.network.graph
    no_shift = torch.zeros_like(means.spread)
    biases = random_like(means.spread, 0)

    nothing = graph.parse([])
    ablated = evaluator.predict(PROMPTS, nothing, biased(means.start, no_shift, biases))
    torch.testing.assert_close(ablated, evaluator.predict(PROMPTS, nothing, with_shift(means.start, biases)))

    biases[: -engine.d_model] = 0  # all but the last MLP's
    biases[-engine.d_model :] -= biases[-engine.d_model :].mean()
    batch = pack([prompt.tokens for prompt in PROMPTS], engine.device)
    expected = engine.log_probs(engine.run(batch, engine.embed(batch)) + biases[-engine.d_model :])
    kept = evaluator.predict(PROMPTS, graph.possible, biased(means.start, no_shift, biases))
    torch.testing.assert_close(kept, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(kept, evaluator.full(PROMPTS), atol=1e-2)


def test_the_gradient_of_the_biases_is_the_slope_of_the_gap(evaluator, means):
    mask = random_mask(evaluator.network.graph)
    no_shift = torch.zeros_like(means.spread)

    def measured(biases):
        return evaluator.gradients(PROMPTS, mask, biased(means.start, no_shift, biases), constants=True)

    gradient = measured(no_shift).constants.sum(0)
    direction = 0.01 * means.spread * gradient.sign()
    change = (measured(direction).gaps - measured(-direction).gaps).sum() / 2
    assert float(change) == pytest.approx(float(gradient @ direction), rel=0.05)


def test_the_dense_run_of_a_gpu_weighs_deviations_as_the_sparse_run_does(evaluator, means):
    mask = random_mask(evaluator.network.graph)
    carried = biased(means.start, random_like(means.spread, 0), random_like(means.spread, 1))
    (sparse,) = evaluator.gradients(PROMPTS, mask, carried).deviations

    dense = DenseRun(evaluator.network, PROMPTS, carried)
    dense.backward(evaluator.measure(PROMPTS, dense.forward(mask)))
    for ours, theirs in zip(sparse, dense.weighted_deviations(), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_constants_reach_their_sources_values_at_the_token_that_matters(evaluator, means):
    """The last layer's heads matter only at the last token. One of them has no edge, and does not matter."""
    network = evaluator.network
    graph = network.graph
    prompt = PROMPTS[0]
    unused_head = graph.sublayers[-3].nodes.start
    used_head = unused_head + 1
    circuit = graph.possible.clone()
    circuit[:, unused_head] = False

    shift = torch.zeros_like(means.spread)
    for _ in range(120):
        carried = biased(means.start, shift, torch.zeros_like(shift))
        measured = evaluator.gradients([prompt], circuit[None].float(), carried)
        shift = shift + step_towards_sources(network, measured.deviations)

    widths = source_widths(network.engine)
    values = Background.of_donors(network.engine, [prompt.tokens]).values()[-1]
    first_misses = (values - means.start[1]).split(widths)
    misses = (values - means.start[1] - shift).split(widths)
    assert misses[used_head].norm() < 0.01 * first_misses[used_head].norm()
    assert not shift.split(widths)[unused_head].any()


def test_only_a_sublayer_that_has_moved_too_far_is_scaled_back():
    spread = torch.tensor([1.0, 10.0, 10.0, 0.0])
    biases = torch.tensor([-4.0, 30.0, 0.0, 0.0])
    torch.testing.assert_close(within_reach(biases, spread, [1, 2, 1]), torch.tensor([-2.5, 30.0, 0.0, 0.0]))
