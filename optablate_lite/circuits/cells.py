"""What a masked run has to compute. A *cell* is one node, or one destination, at one row of the batch.

A prompt needs a node only if its own edges lead from there to the logits, and at earlier positions only if
they lead through some head's keys or values. In a sparse circuit, that leaves few cells.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.engine.batch import Batch, Tokens, pack

_LAST, _EVERY = 1, 2  # the positions at which something is needed; 0 is none


@dataclass(frozen=True)
class Cells:
    """The cells of some nodes, node by node. They are numbered from 1, and a buffer keeps zeros at 0."""

    numbers: Int[Tensor, "node row"]  # 0 where there is no cell
    nodes: Int[Tensor, " cell"]
    rows: Int[Tensor, " cell"]
    bounds: list[int]  # each node's first number, and the end

    @classmethod
    def where(cls, needed: Bool[Tensor, "node row"]) -> Self:
        numbers = needed.flatten().cumsum(0).view_as(needed) * needed
        nodes, rows = needed.nonzero().T.contiguous()
        return cls(numbers, nodes, rows, [*itertools.accumulate(needed.sum(1).tolist(), initial=1)])

    def __getitem__(self, nodes: slice) -> Self:
        """Of these nodes alone, which are then counted from 0. The cells keep their numbers."""
        bounds = self.bounds[nodes.start : nodes.stop + 1]
        own = slice(bounds[0] - self.bounds[0], bounds[-1] - self.bounds[0])
        return type(self)(self.numbers[nodes], self.nodes[own] - nodes.start, self.rows[own], bounds)

    def among(self, nodes: Bool[Tensor, " node"]) -> Self:
        """The cells of the chosen nodes, numbered afresh."""
        return self.where((self.numbers > 0) & nodes[:, None])

    @property
    def span(self) -> slice:
        return slice(self.bounds[0], self.bounds[-1])


class Layout:
    """A batch's rows, and the cells that each prompt's `edges` call for.

    No mask matters in the first `fixed` positions of a prompt, so prompts may share those rows.
    """

    def __init__(self, graph: Graph, prompts: Sequence[Tokens], fixed: Sequence[int], edges: Circuit) -> None:
        device, count = edges.device, len(prompts)
        keys = [(-1,) * n + (i,) * (len(prompts[i]) - n) for i, n in enumerate(fixed)]
        self.batch: Batch = pack(prompts, device, keys)
        grid, rows = self.batch.grid, len(self.batch.tokens)
        positions = torch.arange(grid.shape[1], device=device)
        self._own = self.batch.real & (positions >= torch.tensor(fixed, device=device)[:, None])
        self.owners = torch.full((rows,), count, device=device)  # each row's prompt, if it has only one
        self.owners[grid[self._own]] = self._own.nonzero()[:, 0]
        level = torch.full_like(self.owners, _EVERY).index_fill_(0, self.batch.last, _LAST)

        def needed(reach: Tensor) -> Bool[Tensor, "node row"]:
            return functional.pad(reach.expand(count, -1).T, (0, 1))[:, self.owners] >= level

        sources, destinations, attended = _reach(graph, edges.view(-1, *graph.possible.shape))
        contains = torch.zeros(count, rows, device=device).scatter_(1, grid, 1)
        attended = attended.expand(count, -1).T.float() @ contains > 0
        self.sources = Cells.where(needed(sources))
        self.destinations = Cells.where(needed(destinations) | attended)

    def by_prompt(self, cells: Cells) -> Int[Tensor, "node prompt pos"]:
        """The numbers of the cells in each prompt's own rows, and 0 elsewhere."""
        return cells.numbers[:, self.batch.grid] * self._own


def _reach(graph: Graph, edges: Circuit) -> tuple[Tensor, Tensor, Tensor]:
    """Where each prompt needs each source and each destination, and which keys and values it attends to."""
    nodes = torch.zeros(len(edges), len(graph.sources) + 1, dtype=torch.uint8, device=edges.device)
    destinations = nodes.new_zeros(edges.shape[:2])
    attended = torch.zeros_like(destinations, dtype=torch.bool)
    nodes[:, -1] = _LAST
    for stage in reversed(graph.stages):
        own = nodes[:, stage.nodes]
        if stage.kind == "heads":
            live = (own > 0).repeat(1, 2)
            attended[:, stage.destinations.start + graph.n_heads : stage.destinations.stop] = live
            own = torch.cat([own, live.byte() * _EVERY], dim=1)
        destinations[:, stage.destinations] = own
        read = (edges[:, stage.destinations, : stage.reads] * own[..., None]).amax(1)
        nodes[:, : stage.reads].clamp_(min=read)
    return nodes[:, :-1], destinations, attended
