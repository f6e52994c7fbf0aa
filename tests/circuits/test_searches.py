import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from optablate_lite.ablation.methods import counterfactual
from optablate_lite.circuits import walk
from optablate_lite.circuits.acdc import acdc
from optablate_lite.circuits.budgets import BUDGETS, ConstantFit, ConstantSteps, GateSchedule
from optablate_lite.circuits.constants import RestartOnDivergence, fit_constants, with_shift
from optablate_lite.circuits.eap import eap, eap_ig, keep_top
from optablate_lite.circuits.gates import (
    ExpectedSize,
    GateState,
    find_price,
    gate_step,
    planned_size,
    softened,
)
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.problem import Evaluator, Problem
from optablate_lite.circuits.replacements import source_statistics, sublayer_widths
from optablate_lite.circuits.scouting import scouted_changes
from optablate_lite.circuits.search import Curve, SearchInputs
from optablate_lite.circuits.ugs import HardConcreteGates, UniformGates
from optablate_lite.circuits.walk import GateSearch
from optablate_lite.data.task import Prompt
from optablate_lite.engine.layers import Affine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Plateau, Schedule
from optablate_lite.optimize.optimizers import Adam, EmpiricalFisher
from optablate_lite.optimize.whitening import WhitenedFisher

PLANTED = {"input->a0.h1<v>", "a0.h1->m1", "m1->logits"}
NO_SPREAD = torch.zeros(1)


def problem_of(engine, prompts, replacement=counterfactual):
    evaluator = Evaluator(Network(engine))
    return Problem(evaluator, evaluator, replacement, prompts, len(prompts), prompts[:30], seed=0)


def inputs_of(problem, size, attributions=None, acdc_prompts=10):
    budget = replace(BUDGETS["quick"], acdc_prompts=acdc_prompts)
    return SearchInputs(problem, Curve("any", "cf", (size,), 0), budget, NO_SPREAD, attributions)


def with_blocks(engine, blocks, architecture, **weights):
    blocks = tuple(replace(block, architecture=architecture) for block in blocks)
    return replace(
        engine, architecture=architecture, weights=replace(engine.weights, blocks=blocks, **weights)
    )


def statistics(problem):
    return source_statistics(problem.exact.network.engine, [prompt.tokens for prompt in problem.train])


class Watched(Checkpoint):
    """Keeps a copy of the states after every step."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def reached(self, share):
        wanted = ("learned/gates/logits", "learned/trained", "learned/followed", "progress/point")
        self.steps.append({name: tensor.clone() for name, tensor in self.tensors().items() if name in wanted})


def draw(count):
    tokens = torch.randint(1, 200, (count, 2, 2), generator=torch.Generator().manual_seed(0)).tolist()
    return [Prompt("", (0, *own, 7), (0, *other, 7)) for own, other in tokens]


@pytest.fixture(scope="module")
def planted(engine):
    """Tokens fill dimensions 0 to 7. Head 0.1 averages them into 8 to 15, which MLP 1 maps to 16 to 23, and
    only those are unembedded. Every other weight is faint, and dimensions 24 to 31 steady the norm.
    """
    generator = torch.Generator().manual_seed(0)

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
    engine = with_blocks(
        engine,
        blocks,
        replace(engine.architecture, rms_norm=True),
        embed=matrix(engine.weights.embed, slice(None), tokens),
        pos_embed=steady,
        unembed=affine(engine.weights.unembed, answer, slice(None)),
    )
    return problem_of(engine, draw(300))


@pytest.fixture(scope="module")
def one_layer(engine):
    """A graph of 8 edges: the first layer of the tiny model, read as one wide head."""
    block = replace(engine.blocks[0], head_out=engine.blocks[0].head_out.flatten(0, 1)[None])
    architecture = replace(engine.architecture, n_layers=1, n_heads=1, d_head=engine.d_model)
    return problem_of(with_blocks(engine, [block], architecture), draw(30))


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
    graph = planted.graph
    if search == "acdc":
        found = acdc(inputs_of(planted, 3), Checkpoint())
    elif search.startswith("eap"):
        attributions = {"eap": eap, "eap_ig": eap_ig}[search](planted, 45, Checkpoint())
        found = keep_top(inputs_of(planted, 3, attributions), Checkpoint())
    else:  # with no attributions to start from
        schedule = GateSchedule(60, 60, halving_steps=5, start_logit=0.0, rates=((1, 0.4),))
        if search == "the authors' ugs":
            authors = BUDGETS["paper"].gates["mean"]
            schedule = replace(authors, steps=70, check_every=70, masks=3, rates=schedule.rates)
        gates = HardConcreteGates() if search == "hcgs" else UniformGates(schedule.window)
        found = GateSearch(
            planted, gates, graph.possible.float(), NO_SPREAD, [3], schedule, Checkpoint()
        ).run()
    assert set(graph.names(found.circuit(3, graph))) == PLANTED
    assert planted.validate(graph.parse(PLANTED)) < 0.02 * planted.validate(graph.parse([]))


@pytest.mark.parametrize("gates", [UniformGates(2.0), HardConcreteGates()], ids=["ugs", "hcgs"])
def test_the_default_schedule_finds_a_planted_circuit_from_a_random_start(planted, gates):
    graph = planted.graph
    ranking = graph.matrix(torch.rand(graph.n_edges, generator=torch.Generator().manual_seed(0)))
    schedule = BUDGETS["auto"].gates["cf"]
    found = GateSearch(planted, gates, ranking, NO_SPREAD, [3], schedule, Checkpoint()).run()
    assert set(graph.names(found.circuit(3, graph))) == PLANTED


@pytest.mark.parametrize("budget", ["auto", "quick"])
def test_zero_and_optimal_ablation_keep_the_lower_rate(budget):
    rates = {ablation: schedule.rate_at(0.0) for ablation, schedule in BUDGETS[budget].gates.items()}
    assert rates == {"zero": 0.25, "optimal": 0.25, "mean": 1.0, "resample": 1.0, "cf": 1.0}


def test_acdc_drops_what_a_plain_loop_of_whole_runs_drops(engine, task):
    problem = problem_of(engine, task.train[:20])
    graph = problem.graph
    size = graph.n_edges - 100
    frontier = acdc(inputs_of(problem, size, acdc_prompts=2), Checkpoint())
    threshold = 0.1 * problem.validate(graph.parse([])) / size
    assert frontier.curve[0].price == pytest.approx(threshold)  # so the first sweep was enough

    def gap(edges):
        return problem.exact.gaps(problem.batch(0, 2), edges, counterfactual).mean()

    circuit = graph.possible
    for destination, source in graph.possible.nonzero().flip(0):
        if circuit.sum() > size and circuit[destination, source]:
            trial = graph.prune(circuit.index_put((destination, source), torch.tensor(False)))
            if gap(trial) - gap(circuit) < threshold:
                circuit = trial
    assert torch.equal(frontier.circuit(size, graph), circuit)


def test_the_inputs_integrated_gradients_add_up_to_the_whole_gap(one_layer):
    prompt = one_layer.train[0]
    problem = replace(one_layer, train=[prompt] * 150, n_train=150, validation=[prompt])
    worth = eap_ig(problem, 150, Checkpoint()).mean
    assert worth[:, 0].sum() == pytest.approx(problem.validate(problem.graph.parse([])), rel=0.03)


def test_an_edges_logit_rises_only_if_it_is_worth_more_than_the_price():
    """The gap's gradient is −worth · θ(1 − θ), and Adam's first step is its rate, against the sign."""
    worth = torch.tensor([0.3, 0.11, 0.09, -0.2])
    state = GateState.at(torch.tensor([0.0, -2.0, 3.0, -7.9]))
    slope = state.logits.sigmoid() * (1 - state.logits.sigmoid())
    after = gate_step(state, Adam(0.25, epsilon=1e-15), -worth * slope, slope, price=0.1)
    assert after.logits.tolist() == pytest.approx([0.25, -1.75, 2.75, -8.15], abs=1e-4)
    assert after.recent_price == pytest.approx(0.1)


def test_softening_keeps_the_order_and_the_signs_and_makes_the_border_unsure():
    sure = torch.tensor([-9.0, 6.5, -6.0, 6.0, -6.5, 9.0])
    soft = softened(sure, pull=1.0, slope=4.0)
    assert soft.tolist() == pytest.approx((4 * (3.5 / torch.tensor([6, 2, 4, 3, 5, 1])).log()).tolist())
    assert softened(sure, pull=0.0, slope=4.0).tolist() == [-7, 6.5, -6, 6, -6.5, 7]


def test_the_expected_size_counts_an_edge_by_the_chance_of_its_whole_path(one_layer):
    """In a chain, all three edges count or none does. The fourth edge leads nowhere."""
    graph = one_layer.graph
    chances = {"input->a0.h0<v>": 0.5, "a0.h0->m0": 0.8, "m0->logits": 0.25}
    matrix = sum(chance * graph.parse([edge]) for edge, chance in chances.items())
    assert graph.expected_size(matrix) == pytest.approx(3 * 0.5 * 0.8 * 0.25)
    for edges in itertools.product([False, True], repeat=8):
        circuit = graph.matrix(torch.tensor(edges))
        assert graph.expected_size(circuit.float()) == pytest.approx(
            int(graph.prune(circuit).sum()), abs=0.01
        )


def test_the_fisher_information_is_the_curvature_of_the_gap_at_the_full_model(one_layer):
    prompt = one_layer.train[0]
    graph = one_layer.graph
    whole = graph.possible.float().expand(2000, -1, -1)
    generator = torch.Generator().manual_seed(0)
    fisher = graph.values(one_layer.exact.fisher([prompt] * 2000, whole, counterfactual, generator))
    nudged = graph.matrix(1 - 0.05 * torch.eye(8))
    slopes = graph.values(one_layer.exact.gradients([prompt] * 8, nudged, counterfactual, nudged > 0).edges)
    assert fisher.tolist() == pytest.approx((slopes.diagonal() / -0.05).tolist(), rel=0.2, abs=1e-6)
    assert fisher.max() > 1e-3


def test_scouting_is_exact_for_a_parabola_wherever_its_slope_is_taken():
    """With gap = 3 (α − 0.8)², keeping the edge changes the gap by 0.12 − 1.92."""
    alpha = torch.tensor([[0.0, 1.0, 0.0], [0.0, 1.0, 0.3]])
    changes = scouted_changes(6 * (alpha - 0.8), alpha, curvatures=torch.full((3,), 6.0))
    assert changes.tolist() == pytest.approx([-1.8] * 3)


def test_scouting_brings_back_an_edge_whose_gate_is_never_tried(planted):
    """The start has the planted path but for its last edge, and keeps m1 in use through the next MLP."""
    graph = planted.graph
    missing = graph.parse(["m1->logits"])
    start = graph.parse(["input->a0.h1<v>", "a0.h1->m1", "m1->m2", "m2->logits"]).float() - missing.float()

    def final_logit(scouts):
        schedule = GateSchedule(
            40, 40, start_edges_per_source=None, prompts=2, scouts=scouts, rates=((1, 0.6),)
        )
        search = GateSearch(planted, UniformGates(), start, NO_SPREAD, [5], schedule, Checkpoint())
        search.run()
        return float(graph.matrix(search.learned.gates.logits)[missing])

    assert final_logit(scouts=False) < -5 < 0 < final_logit(scouts=True)


def test_the_price_that_is_found_solves_for_the_planned_size():
    """Each of 100 edges is kept with probability 1 / (1 + λ / 0.003), so 25 are kept at λ = 0.009."""
    price = find_price(lambda price: 100 / (1 + price / 0.003), planned=25)
    assert price == pytest.approx(0.009, rel=0.01)


def test_the_planned_size_falls_by_a_steady_ratio_unless_adam_could_not_follow():
    expected = ExpectedSize.of_all_edges(torch.zeros(200))  # 100, which a rate of 1 could change by 50
    assert planned_size(expected, size=81, horizon=2, rate=1.0) == pytest.approx(90)
    assert planned_size(expected, size=121, horizon=2, rate=1.0) == pytest.approx(110)
    assert planned_size(expected, size=1, horizon=2, rate=1.0) == pytest.approx(100 - 0.4 * 50)


def test_the_price_steers_the_expected_size_to_each_one_asked_for(engine, task):
    """The sizes are so close that the limit on the pace never holds the search back."""
    problem = problem_of(engine, task.train[:60])
    ranking = eap_ig(problem, 15, Checkpoint()).mean_absolute
    schedule = GateSchedule(60, 30, halving_steps=60, start_edges_per_source=1, prompts=5)
    watched = Watched()
    found = GateSearch(problem, UniformGates(2), ranking, NO_SPREAD, [50, 60], schedule, watched).run()
    # It starts at 120 edges, so the first size takes one halving, and the second log2(60 / 50) = 0.26 of one.
    steps = [(candidate.max_edges, candidate.prompts // 5) for candidate in found.curve]
    assert steps == [(60, 90), (60, 120), (50, 166), (50, 196)]
    logits = [watched.steps[step]["learned/gates/logits"] for step in (119, 195)]
    sizes = [ExpectedSize.after_pruning(each, problem.graph).value for each in logits]
    assert sizes == pytest.approx([60, 50], rel=0.03)
    assert all(0.9 * size <= found.circuit(size, problem.graph).sum() <= size for size in (50, 60))


def test_the_size_keeps_to_its_course_though_every_step_misses_to_one_side(engine, task, monkeypatch):
    """The last 20 steps only trade edges. Half way to those, the size is the geometric mean of its ends."""
    monkeypatch.setattr(walk, "softened", lambda logits, pull, slope: softened(logits + 0.015, pull, slope))
    problem = problem_of(engine, task.train[:60])
    ranking = eap_ig(problem, 15, Checkpoint()).mean_absolute
    schedule = GateSchedule(40, 20, halving_steps=100, start_edges_per_source=1, prompts=2)
    watched = Watched()
    search = GateSearch(problem, UniformGates(2), ranking, NO_SPREAD, [60], schedule, watched)
    start = ExpectedSize.after_pruning(search.learned.gates.logits, problem.graph).value
    search.run()
    half_way = watched.steps[(len(watched.steps) - 20) // 2]["learned/gates/logits"]
    size = ExpectedSize.after_pruning(half_way, problem.graph).value
    assert size == pytest.approx((start * 60) ** 0.5, rel=0.1)


def test_a_size_is_held_until_it_converges_but_not_for_ever(one_layer):
    def checked_steps(plateau):
        schedule = GateSchedule(2, 2, prompts=1, plateau=plateau)
        ranking = one_layer.graph.possible.float()
        found = GateSearch(one_layer, UniformGates(), ranking, NO_SPREAD, [3], schedule, Checkpoint()).run()
        return [candidate.prompts for candidate in found.curve], found.converged[3]

    assert checked_steps(None) == ([2], False)
    assert checked_steps(Plateau(steps=4, gain=1.1)) == ([2, 4, 6], True)
    assert checked_steps(Plateau(steps=4, gain=0.0)) == (list(range(2, 34, 2)), False)


def test_a_search_with_no_time_takes_one_step_for_each_size(one_layer):
    schedule = GateSchedule(100, 25, prompts=1)
    ranking = one_layer.graph.possible.float()
    no_time = Checkpoint(seconds=0)
    found = GateSearch(one_layer, UniformGates(), ranking, NO_SPREAD, [3, 5], schedule, no_time).run()
    assert [candidate[:2] for candidate in found.curve] == [(5, 1), (3, 2)]
    assert found.converged == {5: False, 3: False}


def test_a_search_that_is_short_of_time_still_shrinks_to_its_size(engine, task, monkeypatch):
    """Each step takes a second here, so there is time for 80 of the 5,000 and more that are planned."""
    watched = Watched()
    watched.deadline = 80
    monkeypatch.setattr(walk, "time", SimpleNamespace(monotonic=lambda: float(len(watched.steps))))
    problem = problem_of(engine, task.train[:60])
    ranking = eap_ig(problem, 15, Checkpoint()).mean_absolute
    schedule = GateSchedule(5000, 1000, halving_steps=1000, start_edges_per_source=1, prompts=2)
    search = GateSearch(problem, UniformGates(2), ranking, NO_SPREAD, [60], schedule, watched)
    assert search.run().converged == {60: False}
    assert len(watched.steps) == 81
    size = ExpectedSize.after_pruning(search.learned.gates.logits, problem.graph).value
    assert size == pytest.approx(60, rel=0.1)


def test_only_the_constants_learn_while_they_warm_up(planted):
    means = statistics(planted)
    problem = replace(planted, replacement=means.start)
    schedule = GateSchedule(4, 4, constants=ConstantSteps("fast", 0.3), warmup_steps=3)
    ranking = problem.graph.possible.float()
    watched = Watched()
    GateSearch(problem, UniformGates(2), ranking, means.spread, [100], schedule, watched).run()

    def moved(name):
        return [not torch.equal(one[name], other[name]) for one, other in itertools.pairwise(watched.steps)]

    assert moved("learned/gates/logits") == [False, False, True]
    assert moved("learned/trained") == moved("learned/followed") == [True, True, True]


@pytest.mark.parametrize("steps", [ConstantSteps("fast", 0.25), ConstantSteps("adam", 0.01)])
def test_constants_recover_from_a_bad_start(planted, steps):
    """The planted circuit is the whole model, so the right constants leave almost no gap."""
    circuit = planted.graph.parse(PLANTED)
    start = statistics(planted).start
    error = 0.1 * torch.randn(start.shape[1], generator=torch.Generator().manual_seed(0))
    problem = replace(planted, replacement=with_shift(start, 3 * error))
    fit = ConstantFit(steps, Schedule(60, 30), fading=steps.optimizer == "fast")
    fitted = fit_constants(problem, circuit, torch.ones_like(error), fit, Checkpoint())
    prompts, gaps = zip(*fitted.curve, strict=True)
    assert prompts == (0, 450, 900)
    assert problem.validate(circuit, with_shift(problem.replacement, fitted.shift)) == min(gaps)
    assert min(gaps) < 0.1 * gaps[0]


def test_a_search_with_biases_finds_the_planted_circuit(planted):
    means = statistics(planted)
    problem = replace(planted, replacement=means.start)
    steps = ConstantSteps("fast", 0.17)
    schedule = GateSchedule(60, 60, halving_steps=5, start_logit=0.0, rates=((1, 0.4),), constants=steps)
    ranking = problem.graph.possible.float()
    found = GateSearch(problem, UniformGates(2), ranking, means.spread, [3], schedule, Checkpoint()).run()
    assert set(problem.graph.names(found.circuit(3, problem.graph))) == PLANTED


def test_the_papers_search_trains_the_constants_themselves(planted):
    means = statistics(planted)
    problem = replace(planted, replacement=means.start)
    schedule = replace(BUDGETS["paper"].gates["optimal"], steps=1, masks=2)
    ranking = problem.graph.possible.float()
    search = GateSearch(problem, UniformGates(), ranking, means.spread, [100], schedule, Checkpoint())
    found = search.run()

    constants = with_shift(means.start, search.learned.trained)
    (candidate,) = found.candidates(100)
    assert candidate.validation == pytest.approx(
        problem.validate(found.circuit(100, problem.graph), constants)
    )
    assert search.learned.trained.any()
    assert not search.learned.followed.any()


def test_biases_neither_swell_nor_start_again_in_a_search(planted):
    """One edge cannot do the task, so the biases take long steps, as they do over a long search."""
    means = statistics(planted)
    problem = replace(planted, replacement=means.start)
    schedule = GateSchedule(100, 50, start_edges_per_source=None, constants=ConstantSteps("fast", 1.0))
    ranking = problem.graph.parse(["input->logits"]).float()
    watched = Watched()
    GateSearch(problem, UniformGates(2), ranking, means.spread, [1], schedule, watched).run()

    widths = sublayer_widths(problem.exact.network.engine)
    shifts = torch.stack([step["learned/trained"] / means.spread for step in watched.steps])
    moved = torch.stack([own.square().mean(1).sqrt() for own in shifts.split(widths, dim=1)], dim=1)
    assert float(moved.max()) == pytest.approx(2.5)
    assert moved.amax(1).min() > 0


def test_a_restart_takes_the_shift_to_zero_and_leaves_a_fifth_of_each_later_step():
    fisher = WhitenedFisher(EmpiricalFisher(torch.ones(4), rate=0.3, kept=12))
    restarting = RestartOnDivergence(fisher, rate_share=0.5)
    usual = torch.full((4,), 9.9)
    swollen = torch.full((4,), 10.1)
    plain_state = fisher.init(usual)
    state = restarting.init(usual)
    gradients = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(0))
    for gradient, point, share in zip(gradients, [usual, swollen, usual], [0.5, None, 0.1], strict=True):
        plain_step, plain_state = fisher.update(gradient, plain_state, point)
        step, state = restarting.update(gradient, state, point)
        torch.testing.assert_close(step, point if share is None else share * plain_step)


def test_constants_start_again_more_slowly_when_they_swell(planted):
    """Without the planted path most of the gap stays, and steps sized by the gap are far too long."""
    means = statistics(planted)
    problem = replace(planted, replacement=means.start)
    fit = ConstantFit(ConstantSteps("fast", 1.0), Schedule(100, 100), fading=True)
    watched = Watched()
    fitted = fit_constants(problem, planted.graph.parse(["input->logits"]), means.spread, fit, watched)
    sizes = [float(step["progress/point"].norm() / means.spread.norm()) for step in watched.steps]
    assert 0 in sizes
    assert sizes[-1] < 10 < max(sizes)
    assert fitted.curve[-1].gap < fitted.curve[0].gap
