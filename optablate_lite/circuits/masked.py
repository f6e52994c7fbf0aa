"""A run in which each prompt keeps its own share α of each edge, and the backward pass through it.

A destination reads Σ α·value + (1 − α)·replacement. That is the background's residual stream plus
Σ α·deviation, where a source's *deviation* is its value minus its replacement. Deviations are kept in one
buffer and the destinations' gradients in another, so memory grows with nodes, not edges.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.losses import LogProbs
from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.graph import Circuit, Graph, Scores, Stage
from optablate_lite.circuits.kernels import NormedProduct, Streams, mix
from optablate_lite.circuits.replacements import Background
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.forward import Engine
from optablate_lite.tasks.task import Prompt

Mask = Float[Tensor, "prompt destination source"]
_CHUNK = 8  # stages whose edge gradients are one product; more would waste work on edges that cannot exist


class Network:
    """An engine with its graph, and with attention's weights head by head. It multiplies in `dtype`."""

    def __init__(self, engine: Engine, dtype: torch.dtype = torch.float32) -> None:
        self.engine, self.dtype = engine.rounded(dtype), dtype
        self.graph = Graph(engine.n_layers, engine.n_heads, engine.parallel, engine.device)

    @cached_property
    def heads(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each layer, the weight and the bias of each of its heads' destinations, and each head's W_O."""
        found, d_head = [], self.engine.d_head
        for block in self.engine.weights.blocks:
            weight = torch.cat([block.query.weight, block.key_value.weight], dim=1).unflatten(1, (-1, d_head))
            bias = torch.cat([block.query.bias, block.key_value.bias]).view(-1, 1, d_head)
            weight = weight.transpose(0, 1).contiguous()
            found.append((weight.to(self.dtype), bias, block.head_out.to(self.dtype)))
        return found


@dataclass
class _Step:
    """A stage's live nodes, their places in the buffer and in the compact mask, and what they computed."""

    stage: Stage
    nodes: Int[Tensor, " node"]  # counted within the stage
    reads: int
    writes: slice
    ports: slice
    inputs: Streams | None = None
    outputs: Tensor | None = None


class MaskedRun:
    """One batch under one replacement. Only nodes with an edge in `edges` are computed."""

    def __init__(
        self, network: Network, prompts: Sequence[Prompt], replacement: Replacement, edges: Circuit
    ) -> None:
        self.network, self.engine, graph = network, network.engine, network.graph
        tokens = [prompt.tokens for prompt in prompts]
        donors = [] if isinstance(replacement, Tensor) else [replacement(prompt) for prompt in prompts]
        # No mask matters at BOS, nor while a prompt opens as its donor does. Those rows are shared.
        fixed = (
            [_opening(*pair) for pair in zip(tokens, donors, strict=True)] if donors else [1] * len(tokens)
        )
        keys = [(-1,) * n + (i,) * (len(tokens[i]) - n) for i, n in enumerate(fixed)]
        self.batch = batch = pack(tokens, self.engine.device, keys)
        self._spans = [slice(row[n], row[-1] + 1) for row, n in zip(batch.grid.tolist(), fixed, strict=True)]
        self._owners = torch.full_like(batch.tokens, len(prompts))
        for prompt, rows in enumerate(self._spans):
            self._owners[rows] = prompt
        self._own = (self._owners < len(prompts)).nonzero()[:, 0]
        if isinstance(replacement, Tensor):
            self._background = Background.of_constants(self.engine, replacement, batch)
        else:
            self._background = Background.of_donors(self.engine, donors, batch)

        live = torch.cat([edges.any(0), edges.new_ones(1)])
        live[0] = True
        self._sources, self._destinations = live[:-1].nonzero()[:, 0], live[graph.owners].nonzero()[:, 0]
        self._steps = list(_plan(graph, live))
        # The buffer opens with what the current stage would read if all its edges were ablated.
        shape = 1 + len(self._sources), len(batch.tokens), self.engine.d_model
        self._buffer = torch.empty(shape, dtype=network.dtype, device=self.engine.device)
        self.deviations = self._buffer[1:]
        self.deviations[0] = self.engine.embed(batch) - self._background.embedding[self._background.rows]

    def forward(self, mask: Mask, first: Stage | None = None) -> LogProbs:
        """Given `first`, earlier stages stay as the last call left them. Needs grad mode for `backward`."""
        mask = mask.index_select(1, self._destinations).index_select(2, self._sources)
        self._mask = functional.pad(mask.to(self.network.dtype), (0, 0, 0, 0, 0, 1))  # for the shared rows
        for step in self._steps:
            if first is not None and step.stage.nodes.start < first.nodes.start:
                continue
            self._buffer[0] = self._base(step.stage)
            shares = functional.pad(self._mask[:, step.ports, : step.reads], (1, 0), value=1)
            inputs = mix(shares, self._owners, self._buffer)
            outputs = self._compute(step, inputs.requires_grad_(torch.is_grad_enabled()))
            if torch.is_grad_enabled():
                step.inputs, step.outputs = inputs, outputs
            if step.stage.kind != "logits":
                self.deviations[step.writes] = outputs.detach()
        return outputs

    def backward(self, losses: Float[Tensor, " prompt"]) -> None:
        """Find the gradient at every live destination, from which the other gradients follow."""
        self._at_inputs = self._buffer.new_empty(len(self._destinations), *self._buffer.shape[1:])
        for step in reversed(self._steps):
            assert step.inputs is not None
            assert step.outputs is not None
            if step.stage.kind == "logits":
                (gradient,) = torch.autograd.grad(losses.sum(), step.inputs)
            else:
                later = slice(step.ports.stop, None)
                at_outputs = mix(self._mask[:, later, step.writes].mT, self._owners, self._at_inputs[later])
                (gradient,) = torch.autograd.grad(step.outputs, step.inputs, at_outputs)
            self._at_inputs[step.ports], step.inputs, step.outputs = gradient, None, None

    def edge_gradients(self, deviations: Streams | None = None) -> Scores:
        """After `backward`: ∂loss/∂α for each prompt and each edge between live nodes.

        That is the gradient at the edge's destination times its source's deviation: this run's, or the one
        given. Attribution patching gives the unablated run's.
        """
        deviations = self.deviations if deviations is None else deviations
        found, possible = torch.zeros_like(self._mask[:-1]), self.network.graph.possible
        for steps in (self._steps[i : i + _CHUNK] for i in range(0, len(self._steps), _CHUNK)):
            ports, reads = slice(steps[0].ports.start, steps[-1].ports.stop), steps[-1].reads
            for prompt, rows in enumerate(self._spans):
                own, read = self._at_inputs[ports, rows], deviations[:reads, rows]
                found[prompt, ports, :reads] = own.flatten(1) @ read.flatten(1).T
        scores = torch.zeros(len(found), *possible.shape, device=found.device)
        scores[:, self._destinations[:, None], self._sources] = found.float()
        return scores.mul_(possible)

    def constant_gradients(self, ablated: Circuit) -> Float[Tensor, "prompt unknown"]:
        """After `backward`: each prompt's gradient for shared constants, through the `ablated` edges."""
        through = (ablated & self.network.graph.possible).index_select(1, self._destinations)
        written = (
            through.float().mT @ torch.stack([self._at_inputs[:, r].sum(1) for r in self._spans]).float()
        )
        parts = [written[:, 0]]
        for stage in self.network.graph.stages[:-1]:
            part = written[:, stage.nodes]
            if stage.kind == "heads":
                head_out = self.engine.weights.blocks[stage.layer].head_out
                part = torch.einsum("phd,hzd->phz", part, head_out)
            parts.append(part.flatten(1))
        return torch.cat(parts, dim=1)

    def _base(self, stage: Stage) -> Float[Tensor, "row d_model"]:
        background, after_heads = self._background, stage.kind == "mlp" and not self.engine.parallel
        stream = background.blocks[stage.layer].mid if after_heads else background.entering(stage.layer)
        return stream.to(self.network.dtype).index_select(0, background.rows)

    def _compute(self, step: _Step, inputs: Streams) -> Tensor:
        """The deviations of the step's nodes, or the log-probabilities."""
        engine, batch, layer, dtype = self.engine, self.batch, step.stage.layer, self.network.dtype
        if step.stage.kind == "logits":
            return engine.log_probs(inputs[0].index_select(0, batch.last).float())
        replaced, rows = self._background.blocks[layer], self._background.rows
        if step.stage.kind == "mlp":
            needed = batch.last if layer == engine.n_layers - 1 else self._own
            value = engine.mlp(layer, inputs[0].index_select(0, needed).float())
            deviation = (value - replaced.mlp[rows[needed]]).to(dtype)
            return torch.zeros_like(inputs).index_copy_(1, needed, deviation[None])
        ports = torch.cat([step.nodes + kind * engine.n_heads for kind in range(3)])
        weight, bias, head_out = self.network.heads[layer]
        weight, bias = weight.index_select(0, ports), bias.index_select(0, ports)
        q, k, v = (NormedProduct.apply(inputs, weight, engine.eps) + bias).transpose(0, 1).chunk(3, dim=1)
        q, k = (engine.rotate(x, batch.positions) for x in (q, k))
        deviation = batch.attend(layer, q, k, v, last_only=False) - replaced.z[rows[:, None], step.nodes]
        return deviation.transpose(0, 1).to(dtype) @ head_out.index_select(0, step.nodes)


def _opening(prompt: Tokens, donor: Tokens) -> int:
    """How many tokens they share at the start, the last aside."""
    return next((i for i, token in enumerate(prompt[:-1]) if token != donor[i]), len(prompt) - 1)


def _plan(graph: Graph, live: Bool[Tensor, " node"]) -> Iterator[_Step]:
    nodes, ports = ([0, *itertools.accumulate(flags.tolist())] for flags in (live, live[graph.owners]))
    for stage in graph.stages:
        writes = slice(nodes[stage.nodes.start], nodes[stage.nodes.stop])
        if writes.stop > writes.start:
            own = slice(ports[stage.destinations.start], ports[stage.destinations.stop])
            yield _Step(stage, live[stage.nodes].nonzero()[:, 0], nodes[stage.reads], writes, own)
