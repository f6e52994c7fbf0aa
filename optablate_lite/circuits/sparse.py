"""The masked run for a CPU. It computes only the cells that a mask calls for, and visits only kept edges.

The equations are those of `masked.py`. One buffer holds a deviation for each source's cell, and another holds
each destination's input, which the backward pass overwrites with its gradient. The pieces fit like this:

    `cells.Layout`  decides which cells (a node at a row) are needed, and numbers them;
    `kernels`       has the loops along edges;
    `passes`        turns one sublayer's inputs into its deviations, and their gradients back.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits import kernels
from optablate_lite.circuits.cells import Cells, CellVectors, Layout
from optablate_lite.circuits.graph import Circuit, Scores, Sublayer
from optablate_lite.circuits.masked import Mask, MaskedRun, WeightedDeviations
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.passes import SublayerPass, pass_for
from optablate_lite.circuits.replacements import Background, Biased, Carried
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Stream, Tokens
from optablate_lite.engine.resources import Cache

_ROWS_AT_ONCE = 32  # of one prompt, whose cells are copied to find the edges' gradients
_ROUND_NODES = 16


class SparseRun(MaskedRun):
    """Computes only what can reach the logits. An edge has a gradient only where both its ends are computed.

    Args:
        edges: Those that a mask may keep a share of: one circuit for all the prompts, or one for each.
        cache: Keeps the donors' runs.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        replacement: Carried,
        edges: Circuit,
        cache: Cache[Background] | None = None,
    ) -> None:
        engine = network.engine
        tokens = [prompt.tokens for prompt in prompts]
        if isinstance(replacement, Tensor | Biased):
            shared = [1] * len(prompts)
        else:
            shared = [_common_opening(prompt.tokens, replacement(prompt)) for prompt in prompts]
        layout = Layout(network.graph, tokens, shared, edges)
        background = Background.of(engine, prompts, replacement, cache)
        self.network = network
        self._layout = layout
        self._background = background
        self._background_rows = layout.batch.packed(background.grid)

        self._passes: list[SublayerPass] = []
        for sublayer in network.graph.sublayers[:-1]:
            writes = layout.sources[sublayer.nodes]
            if len(writes.rows):
                kind = pass_for(sublayer, network)
                reads = layout.destinations[sublayer.destinations]
                self._passes.append(kind(network, layout, sublayer, reads, writes))

        self.deviations = self._buffer("deviations", layout.sources.span.stop)
        input_cells = layout.sources[0:1]
        input_deviations = engine.embed(layout.batch) - background.embedding[self._background_rows]
        self.deviations[input_cells.span] = input_deviations[input_cells.rows].to(network.dtype)

    def final_stream(self, mask: Mask) -> Stream:
        self._mask = mask.contiguous()
        for each in self._passes:
            self._compute(each, self.deviations[each.writes.span])
        return self._read_by_logits()

    def edge_gradients(self, wanted: Circuit, deviations: Tensor | None = None) -> Scores:
        deviations = self.deviations if deviations is None else deviations
        layout = self._layout
        dots = torch.zeros(wanted.shape)
        for prompt in range(len(wanted)):
            for rows in (layout.owners == prompt).nonzero()[:, 0].split(_ROWS_AT_ONCE):
                destinations, gradients = self._gathered(self._at_destinations, layout.destinations, rows)
                sources, own_deviations = self._gathered(deviations, layout.sources, rows)
                products = (gradients @ own_deviations.T)[: len(destinations), : len(sources)]
                dots[prompt, destinations[:, None], sources] += products
        return dots * wanted

    def weighted_deviations(self) -> WeightedDeviations:
        cells = self._layout.sources
        weights = self._deviation_gradients(cells, first_source=0).float().norm(dim=1)
        weighted = weights[:, None] * self.deviations[cells.span]
        n_sources = len(cells.numbers)
        return WeightedDeviations(
            sums=torch.zeros(n_sources, weighted.shape[1]).index_add_(0, cells.nodes, weighted),
            weights=torch.zeros(n_sources).index_add_(0, cells.nodes, weights),
        )

    def _gathered(self, buffer: CellVectors, cells: Cells, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes that have cells at these rows, and each one's vectors laid end to end.

        Zeros make the number of nodes round, since oneDNN takes long to compile a kernel for each shape.
        """
        numbers = cells.numbers[:, rows]
        nodes = numbers.any(1).nonzero()[:, 0]
        padded = functional.pad(numbers[nodes], (0, 0, 0, -len(nodes) % _ROUND_NODES))
        return nodes, functional.embedding(padded, buffer).flatten(1)

    def _back_from(self, final_gradient: Stream) -> None:
        gradients = self._at_destinations
        gradients[-len(final_gradient) :] = final_gradient
        for each in reversed(self._passes):
            outgoing = self._deviation_gradients(each.writes, each.sublayer.nodes.start)
            each.backward(outgoing, gradients[each.reads.span])

    def _deviation_gradients(self, cells: Cells, first_source: int) -> CellVectors:
        """The gradients at these cells of some sources, once every later destination has its own."""
        layout = self._layout
        cells = cells.from_one()
        outgoing = self.network.scratch("deviation gradients", cells.span.stop)
        numbers = (layout.destinations.numbers, cells.numbers)
        kernels.sum_gradients(
            self._mask, first_source, layout.owners, *numbers, self._at_destinations, outgoing
        )
        return outgoing[cells.span]

    def _sum_gradients(self, edges: Circuit) -> Float[Tensor, "prompt source d_model"]:
        numbers = self._layout.destinations.numbers
        has_cells = numbers.any(1)
        sums = torch.zeros(len(edges), int(has_cells.sum()), self.network.engine.d_model)
        kernels.sum_over_rows(self._layout.owners, numbers[has_cells], self._at_destinations, sums)
        return edges[:, has_cells].float().mT @ sums

    def _buffer(self, name: str, cells: int) -> CellVectors:
        return self.network.scratch(name, cells)

    def _compute(self, each: SublayerPass, deviations: CellVectors) -> None:
        """Sum a sublayer's inputs, and fill in its nodes' `deviations`."""
        inputs, mean_squares = self._inputs(each.sublayer, each.reads)
        replacements = self._background.blocks[each.sublayer.layer]
        rows = self._background_rows[each.writes.rows]
        if each.sublayer.kind == "heads":
            each.forward(inputs, mean_squares, replacements.z[rows, each.writes.nodes], deviations)
        else:
            each.forward(inputs, mean_squares, replacements.mlp.index_select(0, rows), deviations)

    def _inputs(self, sublayer: Sublayer, cells: Cells) -> tuple[CellVectors, Float[Tensor, " cell"]]:
        """What these cells of a sublayer's destinations read, and the mean square of each vector."""
        if torch.is_grad_enabled():
            buffer = self._at_destinations
        else:  # no backward pass will follow, so each sublayer may overwrite the last one's
            cells = cells.from_one()
            buffer = self.network.scratch("destinations", cells.span.stop)
        mean_squares = torch.empty(len(buffer))
        kernels.sum_deviations(
            self._mask,
            sublayer.destinations.start,
            self._layout.owners,
            cells.numbers,
            self._layout.sources.numbers,
            self._background.read_by(sublayer, self.network.engine.architecture.parallel).contiguous(),
            self._background_rows,
            self.deviations,
            buffer,
            mean_squares,
        )
        return buffer[cells.span], mean_squares[cells.span]

    def _read_by_logits(self) -> Stream:
        logits = self.network.graph.sublayers[-1]
        inputs, _ = self._inputs(logits, self._layout.destinations[logits.destinations])
        return inputs.to(torch.float32, copy=True)

    @property
    def _at_destinations(self) -> CellVectors:
        return self.network.scratch("destinations", self._layout.destinations.span.stop)


class IncrementalRun(SparseRun):
    """One batch under a series of masks that differ by few edges, as ACDC tries them.

    It keeps every deviation, so that a mask costs only the nodes that it changes. All the prompts must have
    the same mask, and there is no backward pass.
    """

    def __init__(
        self, network: Network, prompts: Sequence[Prompt], replacement: Replacement, edges: Circuit
    ) -> None:
        super().__init__(network, prompts, replacement, edges)
        self._summed = torch.zeros_like(edges)  # what each destination read when it was last computed
        self._stale = edges.new_ones(len(edges))  # for each destination, whether one of those has changed

    @torch.no_grad()
    def final_stream(self, mask: Mask) -> Stream:
        self._mask = mask.contiguous()
        circuit = mask[0] > 0
        is_read = circuit.any(0)
        for whole in self._passes:
            own = whole.sublayer.destinations
            outdated = self._stale[own] | (self._summed[own] != circuit[own]).any(1)
            nodes = is_read[whole.sublayer.nodes]
            nodes = nodes & outdated.view(-1, len(nodes)).any(0)
            if nodes.any():
                self._update(whole, nodes, circuit)
        return self._read_by_logits()

    def _buffer(self, name: str, cells: int) -> CellVectors:
        """Memory of its own, since other runs come between its masks."""
        return self.network.zeros(cells)

    def _update(self, whole: SublayerPass, nodes: Tensor, circuit: Circuit) -> None:
        """Compute these nodes of one sublayer again, and mark whatever has read them as stale."""
        sublayer = whole.sublayer
        own = sublayer.destinations
        destinations = nodes.repeat((own.stop - own.start) // len(nodes))
        part = replace(whole, reads=whole.reads.among(destinations), writes=whole.writes.among(nodes))
        if len(part.writes.rows):
            deviations = self.network.scratch("updates", len(part.writes.rows))
            self._compute(part, deviations)
            self.deviations[whole.writes.numbers[part.writes.nodes, part.writes.rows]] = deviations
        self._summed[own][destinations] = circuit[own][destinations]
        self._stale[own][destinations] = False
        self._stale |= (self._summed[:, sublayer.nodes] & nodes).any(1)


def _common_opening(prompt: Tokens, donor: Tokens) -> int:
    """How many tokens the two share at the start, not counting the last."""
    last = len(prompt) - 1
    return next((position for position in range(last) if prompt[position] != donor[position]), last)
