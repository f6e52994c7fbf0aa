"""Random circuits, which show what a size and an ablation give without any search."""

from collections.abc import Sequence

import torch

from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.problem import Problem


def random_circuits(problem: Problem, sizes: Sequence[int]) -> Frontier:
    """Edges are drawn uniformly for as long as those on a path from `input` to `logits` are few enough."""
    graph, frontier = problem.graph, Frontier({})
    for size in sizes:
        draws = torch.rand(graph.n_edges, generator=problem.generator(-size))
        circuit = graph.top(scores := graph.matrix(draws.to(graph.possible.device)), size)
        frontier.offer(size, circuit, scores, problem.validate(circuit), prompts=0)
    return frontier
