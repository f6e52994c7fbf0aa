"""A run in which each prompt keeps its own share α of each edge, and the backward pass through it.

A destination reads Σ α · value + (1 − α) · replacement, over its sources. Call value − replacement a source's
*deviation*, and the run in which every edge is ablated the *background*. Then

    a destination's input = the background's residual stream + Σ α · deviation,
    ∂loss/∂α = (the gradient at the edge's destination) · (the deviation of its source).

So nothing is stored for an edge. One buffer holds a deviation for each source's cell, and another holds each
destination's input, which the backward pass overwrites with its gradient. The pieces fit like this:

    `Layout`        decides which cells (a node at a row) are needed, and numbers them;
    `Background`    supplies the replacements;
    `mix`           takes the sums over edges, forwards for inputs and backwards for gradients;
    `SublayerPass`  turns one sublayer's inputs into its deviations, and their gradients back.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.cells import Cells, CellVectors, Layout, mix
from optablate_lite.circuits.graph import Circuit, Scores, Sublayer
from optablate_lite.circuits.network import AttentionPass, MlpPass, Network, SublayerPass
from optablate_lite.circuits.replacements import Background
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Stream, Tokens
from optablate_lite.engine.resources import Cache
from optablate_lite.engine.torch_internals import paired_dots
from optablate_lite.engine.transformer import LogProbs

Mask = Float[Tensor, "prompt destination source"]  # each edge's α


class MaskedRun:
    """One batch under one replacement. A network's runs share its buffers, so starting one ends the last.

    Args:
        edges: Those that a mask may keep a share of: one circuit for all the prompts, or one for each.
        cache: Keeps the donors' runs.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        replacement: Replacement,
        edges: Circuit,
        cache: Cache[Background] | None = None,
    ) -> None:
        engine = network.engine
        tokens = [prompt.tokens for prompt in prompts]
        if isinstance(replacement, Tensor):
            layout = Layout(network.graph, tokens, [1] * len(tokens), edges)
            background = Background.of_constants(engine, replacement, layout.batch)
        else:
            donors = [replacement(prompt) for prompt in prompts]
            layout = Layout(network.graph, tokens, list(map(_common_opening, tokens, donors)), edges)
            run_donors = partial(Background.of_donors, engine, donors, layout.batch)
            background = run_donors() if cache is None else cache.get((*tokens, *donors), run_donors)
        self.network = network
        self._layout = layout
        self._background = background

        self._passes: list[SublayerPass] = []
        for sublayer in network.graph.sublayers[:-1]:
            writes = layout.sources[sublayer.nodes]
            if len(writes.rows):
                kind = AttentionPass if sublayer.kind == "heads" else MlpPass
                reads = layout.destinations[sublayer.destinations]
                self._passes.append(kind(network, layout, background, sublayer, reads, writes))

        # The terms of an input are the background's stream and the deviations. One buffer holds them all, so
        # that one `mix` adds them up. The stream lies at its end, and is copied in for each sublayer.
        n_deviations = layout.sources.span.stop
        n_terms = n_deviations + len(layout.owners)
        self._terms = self._buffer(n_terms)
        self.deviations = self._terms[:n_deviations]
        self._background_stream = self._terms[n_deviations:]
        stream_numbers = torch.arange(n_deviations, n_terms, device=engine.device)
        self._term_numbers = torch.cat([stream_numbers[None], layout.sources.numbers])

        input_cells = layout.sources[0:1]
        input_deviations = engine.embed(layout.batch) - background.embedding[background.rows]
        self.deviations[input_cells.span] = input_deviations[input_cells.rows]

    def forward(self, mask: Mask) -> LogProbs:
        """Predict each prompt's next token. `backward` may follow if this was called in grad mode."""
        for_backward = torch.is_grad_enabled()
        self._weights = _term_weights(mask)
        if for_backward:
            self._at_destinations = self.network.scratch("destinations", self._layout.destinations.span.stop)
        for each in self._passes:
            inputs = self._inputs(each.sublayer, each.reads, self._weights[:, each.sublayer.destinations])
            if for_backward:
                self._at_destinations[each.reads.span] = inputs
            each.forward(inputs, self.deviations[each.writes.span])
        self._final = self._final_stream(self._weights[:, -1:]).requires_grad_(for_backward)
        return self.network.engine.log_probs(self._final)

    def backward(self, losses: Float[Tensor, " prompt"]) -> None:
        """Find the gradient at every destination, from which the other gradients follow.

        A deviation's gradient is Σ α · gradient, over the later destinations.
        """
        gradients = self._at_destinations
        numbers = self._layout.destinations.numbers
        mask = self._weights[..., 1:]
        gradients[-len(losses) :] = torch.autograd.grad(losses.sum(), self._final)[0]
        for each in reversed(self._passes):
            later = slice(each.sublayer.destinations.stop, None)
            outgoing = mask[:, later, each.sublayer.nodes].mT
            deviation_gradients = mix(outgoing, self._layout.owners, each.writes, numbers[later], gradients)
            each.backward(deviation_gradients, gradients[each.reads.span])

    def edge_gradients(self, wanted: Circuit, deviations: CellVectors | None = None) -> Scores:
        """After `backward`, compute ∂loss/∂α for the edges that each prompt has `wanted`, and 0 for the rest.

        Attribution patching gives the unablated run's `deviations`, to be used in place of this run's.
        """
        if deviations is None:
            deviations = self.deviations
        layout = self._layout
        prompts, destinations, sources = wanted.nonzero(as_tuple=True)
        # These three are [edge, pos].
        destination_cells = layout.by_prompt(layout.destinations)[destinations, prompts]
        source_cells = layout.by_prompt(layout.sources)[sources, prompts]
        is_read = destination_cells > 0
        dots = paired_dots(
            self._at_destinations, destination_cells[is_read], deviations, source_cells[is_read]
        )
        over_positions = dots.new_zeros(is_read.shape).masked_scatter_(is_read, dots).sum(1)
        return over_positions.new_zeros(wanted.shape).masked_scatter_(wanted, over_positions)

    def constant_gradients(self, ablated: Circuit) -> Float[Tensor, "prompt unknown"]:
        """After `backward`, compute each prompt's gradient for constants that all positions share.

        What a source's constant writes has the sum of the gradients at the ends of its `ablated` edges.
        """
        graph = self.network.graph
        numbers = self._layout.by_prompt(self._layout.destinations)
        has_cells = numbers.flatten(1).any(1)
        sums = functional.embedding_bag(numbers[has_cells].flatten(0, 1), self._at_destinations, mode="sum")
        at_destinations = sums.unflatten(0, (-1, len(ablated))).transpose(0, 1).float()
        at_sources = (ablated & graph.possible)[:, has_cells].float().mT @ at_destinations

        gradients = [at_sources[:, 0]]
        for sublayer in graph.sublayers[:-1]:
            gradient = at_sources[:, sublayer.nodes]
            if sublayer.kind == "heads":  # a head's constant is its z, before W_O
                head_out = self.network.engine.blocks[sublayer.layer].head_out
                gradient = torch.einsum("phd,hzd->phz", gradient, head_out)
            gradients.append(gradient.flatten(1))
        return torch.cat(gradients, dim=1)

    def _buffer(self, cells: int) -> CellVectors:
        return self.network.scratch("deviations", cells)

    def _inputs(self, sublayer: Sublayer, cells: Cells, weights: Tensor) -> CellVectors:
        """What these cells of a sublayer's destinations read, given their part of the `_term_weights`."""
        background = self._background
        stream = background.read_by(sublayer, self.network.engine.architecture.parallel)
        torch.index_select(stream.to(self.network.dtype), 0, background.rows, out=self._background_stream)
        weights = weights[..., : 1 + sublayer.n_sources]
        return mix(weights, self._layout.owners, cells, self._term_numbers, self._terms)

    def _final_stream(self, weights: Tensor) -> Stream:
        logits = self.network.graph.sublayers[-1]
        return self._inputs(logits, self._layout.destinations[logits.destinations], weights).float()


class IncrementalRun(MaskedRun):
    """One batch under a series of circuits that differ by few edges, as ACDC tries them.

    It keeps what each destination read, so that a circuit costs only the nodes that it changes.
    """

    def __init__(
        self, network: Network, prompts: Sequence[Prompt], replacement: Replacement, edges: Circuit
    ) -> None:
        super().__init__(network, prompts, replacement, edges)
        self._n_prompts = len(prompts)
        self._kept_inputs = network.zeros(self._layout.destinations.span.stop)
        self._summed = torch.zeros_like(edges)  # the edges that each kept input is a sum over
        self._stale = edges.new_ones(len(edges))  # for each destination, whether one of those has changed

    @torch.no_grad()
    def final_stream(self, circuit: Circuit) -> Stream:
        """Compute the last residual stream under any part of the run's edges."""
        is_read = circuit.any(0)
        for each in self._passes:
            own = each.sublayer.destinations
            outdated = self._stale[own] | (self._summed[own] != circuit[own]).any(1)
            nodes = is_read[each.sublayer.nodes]
            nodes = nodes & outdated.view(-1, len(nodes)).any(0)
            if nodes.any():
                self._update(each, nodes, circuit)
        return self._final_stream(_term_weights(circuit[-1:].float().expand(self._n_prompts, -1, -1)))

    def _buffer(self, cells: int) -> CellVectors:
        """Memory of its own, since other runs come between its circuits."""
        return self.network.zeros(cells)

    def _update(self, whole: SublayerPass, nodes: Bool[Tensor, " node"], circuit: Circuit) -> None:
        """Compute these nodes of one sublayer again, and mark whatever has read them as stale."""
        sublayer = whole.sublayer
        summed = self._summed[sublayer.destinations]
        stale = self._stale[sublayer.destinations]
        wanted = circuit[sublayer.destinations]
        destinations = nodes.repeat(len(wanted) // len(nodes))
        reads = whole.reads.among(destinations)
        writes = whole.writes.among(nodes)
        if len(writes.rows):
            # A stale input is summed afresh. Any other only gains or loses the edges that differ.
            change = wanted.float() - (summed & ~stale[:, None]).float()
            weights = _term_weights(change.expand(self._n_prompts, -1, -1), background=stale)
            cells = whole.reads.numbers[reads.nodes, reads.rows]
            inputs = self._kept_inputs[cells].masked_fill_(stale[reads.nodes, None], 0)
            inputs.add_(self._inputs(sublayer, reads, weights))
            self._kept_inputs[cells] = inputs

            deviations = inputs.new_empty(len(writes.rows), inputs.shape[1])
            replace(whole, reads=reads, writes=writes).forward(inputs, deviations)
            self.deviations[whole.writes.numbers[writes.nodes, writes.rows]] = deviations
        summed[destinations] = wanted[destinations]
        stale[destinations] = False
        self._stale |= (self._summed[:, sublayer.nodes] & nodes).any(1)


def _term_weights(mask: Mask, background: Tensor | float = 1.0) -> Float[Tensor, "owner destination term"]:
    """Give the mask a first source, the background, and a last prompt with no edges, for the shared rows."""
    weights = functional.pad(mask, (1, 0, 0, 0, 0, 1))
    weights[..., 0] = background
    return weights


def _common_opening(prompt: Tokens, donor: Tokens) -> int:
    """How many tokens the two share at the start, not counting the last."""
    last = len(prompt) - 1
    return next((position for position in range(last) if prompt[position] != donor[position]), last)
