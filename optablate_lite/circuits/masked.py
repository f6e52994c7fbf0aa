"""A run in which each prompt keeps its own share α of each edge, and the backward pass through it.

A destination reads Σ α·value + (1 − α)·replacement. That is the background's residual stream plus
Σ α·deviation, where a source's *deviation* is its value minus its replacement. Deviations are kept in one
buffer and the destinations' gradients in another, so memory grows with nodes, not edges.
"""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.losses import LogProbs
from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.cells import Cells, Layout
from optablate_lite.circuits.graph import Circuit, Scores, Stage
from optablate_lite.circuits.kernels import Streams, dots, mix
from optablate_lite.circuits.replacements import Background
from optablate_lite.circuits.stages import Heads, Mlp, Network
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.cache import Cache
from optablate_lite.engine.forward import Final
from optablate_lite.tasks.task import Prompt

Mask = Float[Tensor, "prompt destination source"]


class MaskedRun:
    """One batch under one replacement. Masks must be 0 outside `edges`: one set, or one for each prompt.

    A network's runs share its scratch memory, so starting one ends the last.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        replacement: Replacement,
        edges: Circuit,
        cache: Cache[Background] | None = None,
    ) -> None:
        self.network, engine, graph = network, network.engine, network.graph
        tokens = [prompt.tokens for prompt in prompts]
        if isinstance(replacement, Tensor):
            self._layout = layout = Layout(graph, tokens, [1] * len(tokens), edges)
            self._background = background = Background.of_constants(engine, replacement, layout.batch)
        else:
            donors = [replacement(prompt) for prompt in prompts]
            self._layout = layout = Layout(graph, tokens, list(map(_opening, tokens, donors)), edges)
            run = partial(Background.of_donors, engine, donors, layout.batch)
            self._background = background = cache.get((*tokens, *donors), run) if cache else run()
        sources, destinations = layout.sources, layout.destinations
        self._steps = [
            (Heads if stage.kind == "heads" else Mlp)(
                network, layout, background, stage, destinations[stage.destinations], writes
            )
            for stage in graph.stages[:-1]
            if len((writes := sources[stage.nodes]).rows)
        ]
        # After the deviations comes what the current stage would read if all its edges were ablated.
        end, rows = sources.span.stop, len(layout.owners)
        self._buffer = self._allot(end + rows)
        self._numbers = torch.cat(
            [torch.arange(end, end + rows, device=engine.device)[None], sources.numbers]
        )
        self.deviations, self._base = self._buffer[:end], self._buffer[end:]
        embedded, first = engine.embed(layout.batch) - background.embedding[background.rows], sources[0:1]
        self.deviations[first.span] = embedded[first.rows]

    def forward(self, mask: Mask) -> LogProbs:
        """Needs grad mode for `backward`."""
        self._mask = self._padded(mask)
        if torch.is_grad_enabled():  # it holds each input until `backward` puts the gradient there
            self._at_inputs = self.network.scratch("inputs", self._layout.destinations.span.stop)
        for step in self._steps:
            inputs = self._read(step.stage, step.reads, self._mask[:, step.stage.destinations])
            if torch.is_grad_enabled():
                self._at_inputs[step.reads.span] = inputs
            step.forward(inputs, self.deviations[step.writes.span])
        self._final = self._read_final(self._mask[:, -1:]).requires_grad_(torch.is_grad_enabled())
        return self.network.engine.log_probs(self._final)

    def backward(self, losses: Float[Tensor, " prompt"]) -> None:
        """Find the gradient at every destination, from which the other gradients follow."""
        cells = self._layout.destinations
        self._at_inputs[-len(losses) :] = torch.autograd.grad(losses.sum(), self._final)[0]
        for step in reversed(self._steps):
            later = slice(step.stage.destinations.stop, None)
            shares = self._mask[..., 1:][:, later, step.stage.nodes].mT
            at_outputs = mix(shares, self._layout.owners, step.writes, cells.numbers[later], self._at_inputs)
            step.backward(at_outputs, self._at_inputs[step.reads.span])

    def edge_gradients(self, wanted: Circuit, deviations: Streams | None = None) -> Scores:
        """After `backward`: ∂loss/∂α for the edges that each prompt has `wanted`, and 0 for the rest.

        That is the gradient at the edge's destination times its source's deviation: this run's, or the one
        given. Attribution patching gives the unablated run's.
        """
        layout, (prompts, destinations, sources) = self._layout, wanted.nonzero(as_tuple=True)
        reading = layout.by_prompt(layout.destinations)[destinations, prompts]
        written, used = layout.by_prompt(layout.sources)[sources, prompts], reading > 0
        deviations = self.deviations if deviations is None else deviations
        products = dots(self._at_inputs, reading[used], deviations, written[used])
        sums = products.new_zeros(used.shape).masked_scatter_(used, products).sum(1)
        return sums.new_zeros(wanted.shape).masked_scatter_(wanted, sums)

    def constant_gradients(self, ablated: Circuit) -> Float[Tensor, "prompt unknown"]:
        """After `backward`: each prompt's gradient for shared constants, through the `ablated` edges."""
        graph, numbers = self.network.graph, self._layout.by_prompt(self._layout.destinations)
        live = numbers.flatten(1).any(1)
        sums = functional.embedding_bag(numbers[live].flatten(0, 1), self._at_inputs, mode="sum")
        through = (ablated & graph.possible)[:, live].float().mT
        written = through @ sums.unflatten(0, (-1, len(ablated))).transpose(0, 1).float()
        parts = [written[:, 0]]
        for stage in graph.stages[:-1]:
            part = written[:, stage.nodes]
            if stage.kind == "heads":
                head_out = self.network.engine.weights.blocks[stage.layer].head_out
                part = torch.einsum("phd,hzd->phz", part, head_out)
            parts.append(part.flatten(1))
        return torch.cat(parts, dim=1)

    def _allot(self, cells: int) -> Streams:
        return self.network.scratch("deviations", cells)

    @staticmethod
    def _padded(mask: Mask, background: Tensor | float = 1.0) -> Mask:
        """The background becomes a first source. A last prompt, with no edges, owns the shared rows."""
        mask = functional.pad(mask, (1, 0, 0, 0, 0, 1))
        mask[..., 0] = background
        return mask

    def _read_final(self, shares: Mask) -> Final:
        last = self.network.graph.stages[-1]
        return self._read(last, self._layout.destinations[last.destinations], shares).float()

    def _read(self, stage: Stage, cells: Cells, shares: Mask) -> Streams:
        """What the stage's destinations read, given their own part of a padded mask."""
        background, after_heads = self._background, stage.kind == "mlp" and not self.network.engine.parallel
        stream = background.blocks[stage.layer].mid if after_heads else background.entering(stage.layer)
        torch.index_select(stream.to(self.network.dtype), 0, background.rows, out=self._base)
        return mix(shares[..., : 1 + stage.reads], self._layout.owners, cells, self._numbers, self._buffer)


def _opening(prompt: Tokens, donor: Tokens) -> int:
    """How many tokens they share at the start, the last aside."""
    return next((i for i, token in enumerate(prompt[:-1]) if token != donor[i]), len(prompt) - 1)
