"""ACDC (Conmy et al. 2023): try the edges one by one, and drop each that the circuit can do without.

A *sweep* goes from the last destination to the first, and drops an edge if that raises the gap by less than a
threshold. A threshold does not fix a size. So while the circuit is too large we sweep what is left of it
again, with a higher threshold and other prompts, and stop as soon as it is small enough.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import kl_divergence, loss_gap
from optablate_lite.circuits.budgets import CircuitBudget
from optablate_lite.circuits.graph import Circuit, Graph, Scores, Sublayer
from optablate_lite.circuits.masked import DenseRun, MaskedRun
from optablate_lite.circuits.problem import Problem
from optablate_lite.circuits.search import Curve, Frontier, Search, SearchInputs
from optablate_lite.circuits.sparse import IncrementalRun
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Stream
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.shortlist import Shortlist

# As a share of the empty circuit's mean |gap| ÷ the largest size. On IOI, a whole sweep at a share of about
# 0.2 leaves that size. The first must leave more, or it stops before it has tried the first layers' edges.
_FIRST_THRESHOLD = 0.1
_THRESHOLD_GROWTH = 1.5  # from one sweep to the next
_MAX_TOKENS = 2048  # of a sweep's batch, whose run is kept whole
_SHORTLIST_SIZE = 4096  # tokens of the vocabulary that a trial reads


@dataclass
class AcdcState:
    """How far the sweeps have come."""

    circuit: Circuit
    rises: Scores  # of the gap, when each edge was last tried; 1 for one that has not been
    first_threshold: Float[Tensor, ""]
    frontier: Frontier
    visits: int = 0  # to sublayers, in all the sweeps together
    prompts: int = 0  # that the trials have run

    def waiting(self, sizes: Sequence[int]) -> list[int]:
        """The sizes that have no circuit yet."""
        return [size for size in sizes if size not in self.frontier.edges]


@torch.no_grad()
def acdc(inputs: SearchInputs, checkpoint: Checkpoint) -> Frontier:
    """Visit one sublayer after another, until the circuit has shrunk through every size."""
    problem = inputs.problem
    graph = problem.graph
    sizes = inputs.curve.sizes
    state = checkpoint.restore("acdc", AcdcState) or _whole_graph(problem, max(sizes))
    while state.waiting(sizes):
        if checkpoint.out_of_time():
            _offer_unfinished(problem, state, sizes)
            break
        sweep, visited = divmod(state.visits, len(graph.sublayers))
        prompts = _sweep_prompts(problem, sweep, inputs.budget.acdc_prompts)
        threshold = float(state.first_threshold) * _THRESHOLD_GROWTH**sweep
        _visit(problem, state, state.waiting(sizes), graph.sublayers[-1 - visited], prompts, threshold)
        _offer_if_small_enough(problem, state, sizes, threshold)
        state.visits += 1
        checkpoint.keep(acdc=state)
        checkpoint.reached(1 - int(state.circuit.sum()) / graph.n_edges)
    return state.frontier


def _masked_prompts(curve: Curve, budget: CircuitBudget, graph: Graph) -> float:
    """Most edges are dropped untried, and a trial runs only a few nodes again."""
    return graph.n_edges * budget.acdc_prompts / 10


ACDC = Search(acdc, _masked_prompts)


def _whole_graph(problem: Problem, largest_size: int) -> AcdcState:
    """The state before the first sweep."""
    every_edge = problem.graph.possible
    empty_gaps = problem.exact.gaps(problem.validation, torch.zeros_like(every_edge), problem.replacement)
    # Under a loss other than KL, a gap may be negative. A threshold of 0 would never grow.
    typical_gap = float(empty_gaps.abs().mean()) or 1e-6
    threshold = _FIRST_THRESHOLD * typical_gap / largest_size
    return AcdcState(every_edge.clone(), every_edge.float(), torch.tensor(threshold), Frontier())


def _sweep_prompts(problem: Problem, sweep: int, count: int) -> list[Prompt]:
    """So many prompts for one sweep, or fewer if they are long."""
    prompts = problem.batch(sweep, count)
    max_tokens = int(min(1, problem.exact.network.engine.memory_scale) * _MAX_TOKENS)
    longest = max(len(prompt.tokens) for prompt in prompts)
    return prompts[: max(1, max_tokens // longest)]


def _visit(
    problem: Problem,
    state: AcdcState,
    sizes: Sequence[int],
    sublayer: Sublayer,
    prompts: Sequence[Prompt],
    threshold: float,
) -> None:
    """Try each edge into the sublayer, from the last to the first."""
    edges = state.circuit[sublayer.destinations].nonzero().flip(0).tolist()
    if not edges:
        return
    gap_of = gap_within(problem, prompts, state.circuit)
    gap = gap_of(state.circuit)
    for place, source in edges:
        edge = (sublayer.destinations.start + place, source)
        if state.circuit.sum() <= min(sizes):
            break
        if not state.circuit[edge]:  # dropping an earlier edge left it dangling
            continue
        trial = state.circuit.clone()
        trial[edge] = False
        trial = problem.graph.prune(trial)
        rise = gap_of(trial) - gap
        state.rises[edge] = rise
        state.prompts += len(prompts)
        if rise < threshold:
            state.circuit = trial
            gap += rise
            _offer_if_small_enough(problem, state, sizes, threshold)


def gap_within(problem: Problem, prompts: Sequence[Prompt], circuit: Circuit) -> Callable[[Circuit], float]:
    """Return a function that gives the mean gap of any part of `circuit`.

    It works in fp32, since rises are small differences that bf16 would drown. KL is estimated over a
    shortlist of tokens. Any other loss may read any token, so it gets them all.
    """
    engine = problem.exact.network.engine
    unembed = engine.weights.unembed
    full = problem.exact.full(prompts)
    final_stream = _final_streams(problem, prompts, circuit)
    loss = problem.exact.loss
    if loss is not kl_divergence:
        return lambda edges: float(
            loss_gap(loss, full, engine.log_probs(final_stream(edges)), prompts).mean()
        )

    predictions = torch.cat([full, engine.log_probs(final_stream(circuit))])
    generator = problem.generator(0)
    cap = engine.architecture.logit_cap
    shortlist = Shortlist.draw(unembed.weight.T, unembed.bias, predictions, _SHORTLIST_SIZE, generator, cap)
    full = (full[:, shortlist.tokens] + shortlist.offsets - unembed.bias[shortlist.tokens]).log_softmax(-1)

    def gap(edges: Circuit) -> float:
        ablated = shortlist.logits(engine.architecture.norm(final_stream(edges))).log_softmax(-1)
        return float(loss_gap(kl_divergence, full, ablated, prompts).mean())

    return gap


def _final_streams(
    problem: Problem, prompts: Sequence[Prompt], circuit: Circuit
) -> Callable[[Circuit], Stream]:
    """Return a function that gives the last residual stream under any part of `circuit`."""
    network = problem.exact.network
    run: MaskedRun
    if circuit.is_cpu:
        run = IncrementalRun(network, prompts, problem.replacement, circuit)
    else:
        run = DenseRun(network, prompts, problem.replacement)
    return lambda edges: run.final_stream(edges.float().expand(len(prompts), -1, -1))


def _offer_if_small_enough(
    problem: Problem, state: AcdcState, sizes: Sequence[int], threshold: float
) -> None:
    for size in state.waiting(sizes):
        if state.circuit.sum() <= size:
            gap = problem.validate(state.circuit)
            state.frontier.offer(size, state.circuit, state.rises, gap, state.prompts, threshold)


def _offer_unfinished(problem: Problem, state: AcdcState, sizes: Sequence[int]) -> None:
    """When time has run out, offer those of the remaining edges whose rises were the largest."""
    scores = state.rises.where(state.circuit, state.rises.min() - 1)
    for size in state.waiting(sizes):
        circuit = problem.graph.top(scores, size)
        state.frontier.offer(size, circuit, scores, problem.validate(circuit), state.prompts)
        state.frontier.converged[size] = False
