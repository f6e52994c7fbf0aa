import itertools
from dataclasses import replace

import pytest
import torch

import optablate_lite as oa
from optablate_lite.ablation.methods import counterfactual
from optablate_lite.circuits.acdc import acdc
from optablate_lite.circuits.constants import ConstantFit, ConstantSteps, fit_constants, with_shift
from optablate_lite.circuits.eap import eap, keep_top
from optablate_lite.circuits.eap_ig import eap_ig
from optablate_lite.circuits.gates import GateSchedule, search_gates
from optablate_lite.circuits.hcgs import HardConcreteGates
from optablate_lite.circuits.problem import Evaluator, Problem
from optablate_lite.circuits.replacements import source_statistics
from optablate_lite.circuits.stages import Network
from optablate_lite.circuits.ugs import UniformGates
from optablate_lite.engine.affine import Affine
from optablate_lite.engine.models import checked_engine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.runs.budgets import CIRCUITS
from optablate_lite.tasks.task import Prompt

PLANTED = {"input->a0.h1<v>", "a0.h1->m1", "m1->logits"}
NO_SPREAD = torch.zeros(1)


def problem_of(engine, prompts, replacement=counterfactual):
    evaluator = Evaluator(Network(engine))
    return Problem(evaluator, evaluator, replacement, prompts, len(prompts), prompts[:30], seed=0)


def draw(count):
    tokens = torch.randint(1, 200, (count, 2, 2), generator=torch.Generator().manual_seed(0)).tolist()
    return [Prompt("", (0, *own, 7), (0, *twin, 7)) for own, twin in tokens]


@pytest.fixture(scope="module")
def planted(model):
    """Tokens fill dimensions 0 to 7. Head 0.1 averages them into 8 to 15, which MLP 1 maps to 16 to 23, and
    only those are unembedded. Every other weight is faint, and dimensions 24 to 31 steady the norm.
    """
    engine, generator = checked_engine(model), torch.Generator().manual_seed(0)

    def matrix(like, rows=None, columns=None, scale=1.0):
        values = 0.004 * torch.randn(like.shape, generator=generator)
        if rows is not None:
            values[rows, columns] = scale * torch.randn(values[rows, columns].shape, generator=generator)
        return values

    def affine(old, *planted):
        return Affine(matrix(old.weight, *planted), torch.zeros_like(old.bias))

    tokens, moved, answer, head = slice(0, 8), slice(8, 16), slice(16, 24), slice(8, 16)
    blocks = []
    for layer, old in enumerate(engine.weights.blocks):
        out = affine(old.attn_out, *((head, moved) if layer == 0 else ()))
        blocks.append(
            replace(
                old,
                query=affine(old.query),
                key_value=affine(old.key_value, *((tokens, slice(40, 48)) if layer == 0 else ())),
                attn_out=out,
                head_out=out.weight.unflatten(0, (4, 8)),
                mlp_in=affine(old.mlp_in, *((moved, slice(None)) if layer == 1 else ())),
                mlp_out=affine(old.mlp_out, *((slice(None), answer) if layer == 1 else ())),
            )
        )
    steady = torch.zeros_like(engine.weights.pos_embed)
    steady[:, 24:] = torch.tensor([10.0, -10.0] * 4)
    engine.weights = replace(
        engine.weights,
        embed=matrix(engine.weights.embed, slice(None), tokens),
        pos_embed=steady,
        blocks=tuple(blocks),
        unembed=affine(engine.weights.unembed, answer, slice(None)),
        rms=True,
    )
    return problem_of(engine, draw(300))


@pytest.fixture(scope="module")
def one_layer(model):
    """A graph of 8 edges: the first layer of the tiny model, read as one wide head."""
    engine = checked_engine(model)
    block = engine.weights.blocks[0]
    engine.weights = replace(
        engine.weights, blocks=(replace(block, head_out=block.head_out.flatten(0, 1)[None]),)
    )
    engine.n_layers, engine.n_heads, engine.d_head = 1, 1, engine.d_model
    return problem_of(engine, draw(30))


def every_circuit(problem, prompts):
    """Each of the 256 circuits' edges, and its gap."""
    edges = torch.tensor(list(itertools.product([0.0, 1.0], repeat=8)))
    masks = problem.graph.matrix(edges).repeat_interleave(len(prompts), dim=0)
    return edges, problem.exact.gradients(prompts * 256, masks, counterfactual).gaps.view(256, -1).mean(1)


@pytest.mark.parametrize("window", [1.0, 2.0])
@pytest.mark.parametrize("logit", [-3.0, 0.3, 1.5])
def test_ugs_draws_as_stated_and_its_gradient_is_unbiased(window, logit):
    """For the first of three edges that interact, with a grid in place of random noise."""

    def loss(a, b, c):
        return (3 * a * b).sin() + (c - a) ** 4 + (2 * a).exp()

    logits = torch.tensor([logit, 0.5, -0.5])
    noise = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in (5000, 7, 7)))
    alpha, factor = (each.T for each in UniformGates(window).sample(logits, noise))
    theta = float(logits[0].sigmoid())
    width = window * theta * (1 - theta)
    assert (alpha[0] == 1).float().mean() == pytest.approx(theta - width / 2, abs=1e-3)
    assert (factor[0] > 0).float().mean() == pytest.approx(width, abs=1e-3)

    slope = torch.func.grad(lambda a: loss(a, *alpha[1:]).sum())(alpha[0])
    worth = float((loss(torch.tensor(1), *alpha[1:]) - loss(torch.tensor(0), *alpha[1:])).mean())
    assert (slope * factor[0]).mean() == pytest.approx(worth * theta * (1 - theta), rel=0.01)


def test_on_a_transformer_too_uniform_gradients_average_to_an_edges_worth(one_layer):
    prompt, grid = one_layer.train[0], (torch.arange(32) + 0.5) / 32
    edges, gaps = every_circuit(one_layer, [prompt])
    for edge in range(8):
        alpha = torch.ones(32, 8).index_copy(1, torch.tensor([edge]), grid[:, None])
        mask = one_layer.graph.matrix(alpha)
        found = one_layer.exact.gradients([prompt] * 32, mask, counterfactual, mask > 0)
        without = gaps[(edges.sum(1) == 7) & (edges[:, edge] == 0)]
        slope = found.edges.mean(0)[one_layer.graph.possible][edge]
        assert slope == pytest.approx(float(gaps[-1] - without), rel=0.02, abs=1e-6)
    assert gaps[0] > 1e-3


def test_hard_concrete_gates_give_their_own_slope_and_cost():
    logits, noise = torch.tensor([-2.0, 0.5]), (torch.arange(2000)[:, None] + 0.5) / 2000
    gates = HardConcreteGates()
    alpha, factor = gates.sample(logits, noise)
    slope = (gates.sample(logits + 0.01, noise)[0] - gates.sample(logits - 0.01, noise)[0]).mean(0) / 0.02
    torch.testing.assert_close(factor.mean(0), slope, rtol=0.01, atol=0)
    torch.testing.assert_close((alpha > 0).float().mean(0), gates.cost(logits), atol=0.001, rtol=0)


@pytest.mark.parametrize("search", ["ugs", "hcgs", "the authors' ugs", "eap", "eap_ig", "acdc"])
def test_each_search_finds_a_planted_circuit(planted, search):
    graph, state = planted.graph, Checkpoint()
    if search == "acdc":
        found = acdc(planted, [3], 10, state)
    elif search.startswith("eap"):
        found = keep_top(planted, {"eap": eap, "eap_ig": eap_ig}[search](planted, 45, state), [3], 45)
    else:  # with no attributions to start from
        schedule = GateSchedule(60, 60, start=(0, 0), rates=((1, 0.4),))
        if search == "the authors' ugs":
            authors = CIRCUITS["paper"].gates["mean"]
            schedule = replace(authors, steps=70, check_every=70, masks=3, rates=schedule.rates)
        gates = HardConcreteGates() if search == "hcgs" else UniformGates(schedule.window)
        found = search_gates(planted, gates, graph.possible.float(), NO_SPREAD, [3], schedule, state)
    assert set(graph.names(found.circuit(3, graph))) == PLANTED
    assert planted.validate(graph.parse(PLANTED)) < 0.02 * planted.validate(graph.parse([]))


def test_acdc_drops_what_a_plain_loop_of_whole_runs_drops(model, engine):
    problem, state = problem_of(engine, oa.ioi(model).train[:20]), Checkpoint()
    graph, prompts = problem.graph, problem.batch(0, 2)
    found = acdc(problem, [graph.n_edges - 100], 2, state).circuit(graph.n_edges - 100, graph)
    assert state["visits"] <= len(graph.stages)

    def gap(edges):
        return problem.exact.gaps(prompts, edges, counterfactual).mean()

    circuit, now = graph.possible, gap(graph.possible)
    for destination, source in graph.possible.nonzero().flip(0):
        if circuit.sum() > graph.n_edges - 100 and circuit[destination, source]:
            trial = graph.prune(circuit.index_put((destination, source), torch.tensor(False)))
            if (tried := gap(trial)) - now < state["first"]:
                circuit, now = trial, tried
    assert torch.equal(found, circuit)


def test_the_inputs_integrated_gradients_add_up_to_the_whole_gap(one_layer):
    problem = replace(one_layer, train=one_layer.train[:1], pool=1, validation=one_layer.train[:1])
    problem = replace(problem, train=problem.train * 150, pool=150)
    worth = eap_ig(problem, 150, Checkpoint())[0]
    assert worth[:, 0].sum() == pytest.approx(problem.validate(problem.graph.parse([])), rel=0.03)


def test_the_price_steers_the_expected_size_to_each_one_asked_for(model, engine):
    """The sizes are so close that the limit on the pace never holds the search back."""
    problem, state, sizes = problem_of(engine, oa.ioi(model).train[:60]), Checkpoint(), []
    state.reached = lambda share: sizes.append(float(state["logits"].sigmoid().sum()))
    ranking, schedule = eap_ig(problem, 15, Checkpoint())[1], GateSchedule(60, 60, prompts=5, first_times=2)
    found = search_gates(problem, UniformGates(2), ranking, NO_SPREAD, [50, 60], schedule, state)
    assert [sizes[119], sizes[179]] == pytest.approx([60, 50], rel=0.02)
    assert found.tensors["curve"][:, :2].tolist() == [[60, 120 * 5], [50, 180 * 5]]
    assert all(0.9 * size <= found.circuit(size, problem.graph).sum() <= size for size in (50, 60))


def test_only_the_constants_learn_while_they_warm_up(planted):
    means = source_statistics(planted.exact.network.engine, [prompt.tokens for prompt in planted.train])
    problem, state, seen = replace(planted, replacement=means["start"]), Checkpoint(), []
    state.reached = lambda share: seen.append((state["logits"].clone(), state["shift"].clone()))
    schedule = GateSchedule(4, 4, constants=ConstantSteps("fast", 0.3), warm_up=3)
    ranking = problem.graph.possible.float()
    search_gates(problem, UniformGates(2), ranking, means["spread"], [100], schedule, state)
    moved = [
        [not torch.equal(*pair) for pair in zip(*steps, strict=True)] for steps in itertools.pairwise(seen)
    ]
    assert moved == [[False, True], [False, True], [True, True]]


@pytest.mark.parametrize("steps", [ConstantSteps("fast", 0.1), ConstantSteps("adam", 0.01)])
def test_constants_recover_from_a_bad_start(planted, steps):
    """The planted circuit is the whole model, so the right constants leave almost no gap."""
    engine, circuit = planted.exact.network.engine, planted.graph.parse(PLANTED)
    means = source_statistics(engine, [prompt.tokens for prompt in planted.train])
    error = 0.1 * torch.randn(means["start"].shape[1], generator=torch.Generator().manual_seed(0))
    problem = replace(planted, replacement=with_shift(means["start"], 3 * error))
    fit = ConstantFit(steps, Schedule(60, 30), fading=steps.optimizer == "fast")
    shift, curve = fit_constants(problem, circuit, torch.ones_like(error), fit, Checkpoint())
    assert curve[:, 0].tolist() == [0, 450, 900]
    assert problem.validate(circuit, with_shift(problem.replacement, shift)) == curve[:, 1].min()
    assert curve[:, 1].min() < 0.1 * curve[0, 1]


def test_constants_start_again_more_slowly_when_they_swell(planted):
    """Without the planted path most of the gap stays, and steps sized by the gap are far too long."""
    means = source_statistics(planted.exact.network.engine, [prompt.tokens for prompt in planted.train])
    problem, state, sizes = replace(planted, replacement=means["start"]), Checkpoint(), []
    state.reached = lambda share: sizes.append(float(state["point"].norm() / means["spread"].norm()))
    fit = ConstantFit(ConstantSteps("fast", 1.0), Schedule(100, 100), fading=True)
    _, curve = fit_constants(problem, planted.graph.parse(["input->logits"]), means["spread"], fit, state)
    assert 0 in sizes
    assert sizes[-1] < 10 < max(sizes)
    assert curve[-1, 1] < curve[0, 1]
