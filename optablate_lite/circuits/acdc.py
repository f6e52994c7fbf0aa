"""ACDC (Conmy et al. 2023): try the edges one by one from the last destination to the first, and drop each
whose removal raises the gap by less than a threshold.

A threshold does not fix a size. So while the circuit is too large we go over what is left of it again, with
a higher threshold and other prompts, and stop as soon as it is small enough.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from optablate_lite.ablation.losses import kl_divergence, loss_gap
from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.graph import Circuit, Stage
from optablate_lite.circuits.masked import MaskedRun
from optablate_lite.circuits.problem import Problem
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.tasks.task import Prompt

_FIRST = 0.25  # the first threshold, as a share of the empty circuit's gap ÷ the largest size
_GROWTH = 1.5
_MAX_TOKENS = 4096  # of the batch, whose run is kept whole


@torch.no_grad()
def acdc(problem: Problem, sizes: Sequence[int], prompts: int, state: Checkpoint) -> Frontier:
    graph, frontier = problem.graph, Frontier(state)
    order = [
        (stage, destination)
        for stage in reversed(graph.stages)
        for destination in reversed(range(stage.destinations.start, stage.destinations.stop))
    ]
    if not state:
        first = _FIRST * max(problem.validate(torch.zeros_like(graph.possible)), 1e-6) / max(sizes)
        state.update(circuit=graph.possible.clone(), rises=graph.possible.float(), first=torch.tensor(first))
        state.update(visits=torch.tensor(0), tried=torch.tensor(0))

    while waiting := [size for size in sizes if f"edges/{size}" not in state]:
        sweep, place = divmod(int(state["visits"]), len(order))
        (stage, destination), threshold = order[place], float(state["first"]) * _GROWTH**sweep
        circuit = state["circuit"]
        if sources := circuit[destination].nonzero()[:, 0].flip(0).tolist():
            batch = problem.batch(sweep, prompts)
            batch = batch[: max(1, _MAX_TOKENS // max(len(prompt.tokens) for prompt in batch))]
            gap = _gap_from(problem, batch, circuit, stage)
            now = gap(circuit)
        for source in sources:
            if circuit.sum() <= min(waiting) or not circuit[destination, source]:
                continue
            trial = circuit.clone()
            trial[destination, source] = False
            state["rises"][destination, source] = rise = gap(trial := graph.prune(trial)) - now
            state["tried"] += len(batch)
            if rise < threshold:
                circuit, now = trial, now + rise
                _offer(problem, frontier, waiting, circuit, threshold)
        _offer(problem, frontier, waiting, circuit, threshold)
        state.update(circuit=circuit, visits=state["visits"] + 1)
        state.reached(1 - int(circuit.sum()) / graph.n_edges)
    return frontier


def _offer(
    problem: Problem, frontier: Frontier, sizes: Sequence[int], circuit: Circuit, price: float
) -> None:
    state = frontier.tensors
    for size in sizes:
        if circuit.sum() <= size and f"edges/{size}" not in state:
            frontier.offer(
                size, circuit, state["rises"], problem.validate(circuit), int(state["tried"]), price
            )


def _gap_from(
    problem: Problem, prompts: Sequence[Prompt], circuit: Circuit, stage: Stage
) -> Callable[[Circuit], float]:
    """The mean gap of any part of `circuit` that lacks only edges into `stage`, and what dangles then."""

    def mask(edges: Circuit) -> Tensor:
        return edges.float().expand(len(prompts), -1, -1)

    # In fp32, since the rises are differences that bf16 would drown.
    run = MaskedRun(problem.exact.network, prompts, problem.replacement, circuit)
    full = problem.exact.full(prompts)
    run.forward(mask(circuit))
    return lambda edges: float(loss_gap(kl_divergence, full, run.forward(mask(edges), stage), prompts).mean())
