"""ACDC (Conmy et al. 2023): try the edges one by one from the last destination to the first, and drop each
whose removal raises the gap by less than a threshold.

A threshold does not fix a size. So while the circuit is too large we go over what is left of it again, with
a higher threshold and other prompts, and stop as soon as it is small enough.
"""

from collections.abc import Callable, Sequence

import torch

from optablate_lite.ablation.losses import kl_divergence, loss_gap
from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.graph import Circuit, Stage
from optablate_lite.circuits.problem import Problem
from optablate_lite.circuits.trials import Trials
from optablate_lite.engine.shortlist import Shortlist
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.tasks.task import Prompt

_FIRST = 0.25  # the first threshold, as a share of the empty circuit's gap ÷ the largest size
_GROWTH = 1.5
_MAX_TOKENS = 2048  # of the batch, whose run is kept whole
_SHORTLIST = 4096  # tokens of the vocabulary that a trial reads


@torch.no_grad()
def acdc(problem: Problem, sizes: Sequence[int], prompts: int, state: Checkpoint) -> Frontier:
    graph, frontier = problem.graph, Frontier(state)
    if not state:
        first = _FIRST * max(problem.validate(torch.zeros_like(graph.possible)), 1e-6) / max(sizes)
        state.update(circuit=graph.possible.clone(), rises=graph.possible.float(), first=torch.tensor(first))
        state.update(visits=torch.tensor(0), tried=torch.tensor(0))

    while waiting := [size for size in sizes if f"edges/{size}" not in state]:
        if state.out_of_time():
            _give_up(problem, frontier, waiting)
            break
        sweep, place = divmod(int(state["visits"]), len(graph.stages))
        batch = problem.batch(sweep, prompts)
        tokens = int(min(1, problem.exact.network.engine.memory_scale) * _MAX_TOKENS)
        batch = batch[: max(1, tokens // max(len(prompt.tokens) for prompt in batch))]
        threshold = float(state["first"]) * _GROWTH**sweep
        _visit(problem, batch, graph.stages[-1 - place], threshold, waiting, frontier)
        _offer(problem, frontier, waiting, threshold)
        state["visits"] = state["visits"] + 1
        state.reached(1 - int(state["circuit"].sum()) / graph.n_edges)
    return frontier


def _give_up(problem: Problem, frontier: Frontier, sizes: Sequence[int]) -> None:
    """Offer the edges that are left, by how much they mattered. Those not yet tried count as 1 nat."""
    state = frontier.tensors
    scores = state["rises"].where(state["circuit"], state["rises"].min() - 1)
    for size in sizes:
        circuit = problem.graph.top(scores, size)
        frontier.offer(size, circuit, scores, problem.validate(circuit), int(state["tried"]))
        frontier.conclude(size, converged=False)


def _visit(
    problem: Problem,
    prompts: Sequence[Prompt],
    stage: Stage,
    threshold: float,
    sizes: Sequence[int],
    frontier: Frontier,
) -> None:
    """Try each edge into the stage."""
    graph, state = problem.graph, frontier.tensors
    if not (circuit := state["circuit"])[stage.destinations].any():
        return
    gap = _gap_within(problem, prompts, circuit)
    now = gap(circuit)
    for row, source in circuit[stage.destinations].nonzero().flip(0).tolist():
        destination = stage.destinations.start + row
        if circuit.sum() <= min(sizes) or not circuit[destination, source]:
            continue
        trial = circuit.clone()
        trial[destination, source] = False
        state["rises"][destination, source] = rise = gap(trial := graph.prune(trial)) - now
        state["tried"] += len(prompts)
        if rise < threshold:
            state["circuit"] = circuit = trial
            now += rise
            _offer(problem, frontier, sizes, threshold)


def _gap_within(problem: Problem, prompts: Sequence[Prompt], circuit: Circuit) -> Callable[[Circuit], float]:
    """The mean gap of any part of `circuit`. In fp32, since rises are differences that bf16 would drown."""
    network, full = problem.exact.network, problem.exact.full(prompts)
    engine, run = network.engine, Trials(network, prompts, problem.replacement, circuit)
    unembed, likely = engine.weights.unembed, torch.cat([full, engine.log_probs(run.final(circuit))])
    shortlist = Shortlist.draw(unembed.weight.T, unembed.bias, likely, _SHORTLIST, problem.generator(0))
    full = (full[:, shortlist.tokens] + shortlist.offsets - unembed.bias[shortlist.tokens]).log_softmax(-1)

    def gap(edges: Circuit) -> float:
        ablated = shortlist.logits(engine.norm(run.final(edges))).log_softmax(-1)
        return float(loss_gap(kl_divergence, full, ablated, prompts).mean())

    return gap


def _offer(problem: Problem, frontier: Frontier, sizes: Sequence[int], price: float) -> None:
    state, circuit = frontier.tensors, frontier.tensors["circuit"]
    for size in sizes:
        if circuit.sum() <= size and f"edges/{size}" not in state:
            gap = problem.validate(circuit)
            frontier.offer(size, circuit, state["rises"], gap, int(state["tried"]), price)
