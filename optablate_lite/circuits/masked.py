"""A run in which each prompt keeps its own share α of each edge, and the backward pass through it.

A destination reads Σ α · value + (1 − α) · replacement, over its sources. Call value − replacement a source's
*deviation*, and the run in which every edge is ablated the *background*. Then

    a destination's input = the background's residual stream + Σ α · deviation,
    a deviation's gradient = Σ α · (the gradient at the edge's destination),
    ∂loss/∂α = (the gradient at the edge's destination) · (the deviation of its source).

So nothing is stored for an edge. `DenseRun` takes each of these lines as one matrix product, and is the one
to read first. A GPU runs it without ever waiting for the host. On a CPU, `sparse.SparseRun` gives the same
numbers sooner, by leaving out what a mask makes needless.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.graph import Circuit, Scores, Sublayer
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.replacements import Background, Carried
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Stream, pack
from optablate_lite.engine.resources import Cache
from optablate_lite.engine.transformer import LogProbs

Mask = Float[Tensor, "prompt destination source"]  # each edge's α
ByNode = Float[Tensor, "prompt node pos d_model"]


class WeightedDeviations(NamedTuple):
    """Sums over the tokens after BOS. A token's weight is the length of the gradient at its deviation."""

    sums: Float[Tensor, "source d_model"]  # Σ weight · deviation
    weights: Float[Tensor, " source"]  # Σ weight


class MaskedRun(ABC):
    """One batch under one replacement. A network's runs may share buffers, so starting one ends the last."""

    network: Network
    deviations: Tensor  # of the latest `forward`

    def forward(self, mask: Mask) -> LogProbs:
        """Predict each prompt's next token. `backward` may follow if this was called in grad mode."""
        self._final = self.final_stream(mask).requires_grad_(torch.is_grad_enabled())
        return self.network.engine.log_probs(self._final)

    def backward(self, losses: Float[Tensor, " prompt"]) -> None:
        """Find the gradient at every destination, from which the other gradients follow."""
        self._back_from(torch.autograd.grad(losses.sum(), self._final)[0])

    def constant_gradients(self, ablated: Circuit) -> Float[Tensor, "prompt unknown"]:
        """After `backward`, compute each prompt's gradient for constants that all positions share.

        What a source's constant writes has the sum of the gradients at the ends of its `ablated` edges.
        """
        graph = self.network.graph
        at_sources = self._sum_gradients(ablated & graph.possible)
        gradients = [at_sources[:, 0]]
        for sublayer in graph.sublayers[:-1]:
            gradient = at_sources[:, sublayer.nodes]
            if sublayer.kind == "heads":  # a head's constant is its z, before W_O
                head_out = self.network.engine.blocks[sublayer.layer].head_out
                gradient = torch.einsum("phd,hzd->phz", gradient, head_out)
            gradients.append(gradient.flatten(1))
        return torch.cat(gradients, dim=1)

    @abstractmethod
    def final_stream(self, mask: Mask) -> Stream:
        """Compute what `logits` reads at each prompt's last token."""

    @abstractmethod
    def edge_gradients(self, wanted: Circuit, deviations: Tensor | None = None) -> Scores:
        """After `backward`, compute ∂loss/∂α for the edges that each prompt has `wanted`, and 0 for the rest.

        Attribution patching gives the unablated run's `deviations`, to be used in place of this run's.
        """

    @abstractmethod
    def weighted_deviations(self) -> WeightedDeviations:
        """After `backward`, add up each source's deviations where the loss depends on them."""

    @abstractmethod
    def _back_from(self, final_gradient: Stream) -> None:
        """Carry the gradient from `logits` to every other destination."""

    @abstractmethod
    def _sum_gradients(self, edges: Circuit) -> Float[Tensor, "prompt source d_model"]:
        """For each source, add up the gradients at the ends of these edges, at every position but BOS."""


class DenseRun(MaskedRun):
    """Computes every node at every position, so that no shape depends on the mask.

    Args:
        cache: Keeps the donors' runs.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Prompt],
        replacement: Carried,
        cache: Cache[Background] | None = None,
    ) -> None:
        engine = network.engine
        batch = pack([prompt.tokens for prompt in prompts], engine.device)
        self.network = network
        self._background = Background.of(engine, prompts, replacement, cache)
        self._rows = self._background.grid
        self._last = (torch.arange(len(prompts), device=engine.device), batch.positions[batch.last])
        self._input_deviation = batch.padded(engine.embed(batch)) - self._background.embedding[self._rows]

    def final_stream(self, mask: Mask) -> Stream:
        graph = self.network.graph
        n_prompts, *width = self._input_deviation.shape
        self._mask = mask
        self._saved: list[tuple[Sublayer, ByNode, ByNode]] = []
        self.deviations = mask.new_zeros(n_prompts, len(graph.sources), *width)
        self.deviations[:, 0, 1:] = self._input_deviation[:, 1:]  # BOS is never ablated
        for sublayer in graph.sublayers[:-1]:
            inputs = self._inputs(sublayer).requires_grad_(torch.is_grad_enabled())
            compute = self._heads if sublayer.kind == "heads" else self._mlp
            deviations = compute(sublayer.layer, inputs)[:, :, 1:]
            self.deviations[:, sublayer.nodes, 1:] = deviations.detach()
            if inputs.requires_grad:
                self._saved.append((sublayer, inputs, deviations))
        return self._inputs(graph.sublayers[-1])[:, 0][self._last]

    def edge_gradients(self, wanted: Circuit, deviations: Tensor | None = None) -> Scores:
        deviations = self.deviations if deviations is None else deviations
        return (self._gradients.flatten(2) @ deviations.flatten(2).mT) * wanted

    def weighted_deviations(self) -> WeightedDeviations:
        few_at_a_time = self._mask.mT.split(self.network.graph.n_heads, dim=1)  # of the sources, for memory
        lengths = [_mix(alphas, self._gradients).norm(dim=-1) for alphas in few_at_a_time]
        weights = torch.cat(lengths, dim=1)[:, :, 1:]
        sums = (weights[:, :, None] @ self.deviations[:, :, 1:]).sum((0, 2))
        return WeightedDeviations(sums, weights.sum((0, 2)))

    def _back_from(self, final_gradient: Stream) -> None:
        n_prompts, *width = self._input_deviation.shape
        gradients = final_gradient.new_zeros(n_prompts, len(self.network.graph.destinations), *width)
        gradients[:, -1][self._last] = final_gradient
        while self._saved:
            sublayer, inputs, deviations = self._saved.pop()
            later = slice(sublayer.destinations.stop, None)
            outgoing = _mix(self._mask[:, later, sublayer.nodes].mT, gradients[:, later])
            (incoming,) = torch.autograd.grad(deviations, inputs, outgoing[:, :, 1:])
            gradients[:, sublayer.destinations] = incoming
        self._gradients = gradients

    def _sum_gradients(self, edges: Circuit) -> Float[Tensor, "prompt source d_model"]:
        return edges.float().mT @ self._gradients[:, :, 1:].sum(2)

    def _inputs(self, sublayer: Sublayer) -> ByNode:
        stream = self._background.read_by(sublayer, self.network.engine.architecture.parallel)
        sources = slice(sublayer.n_sources)
        incoming = _mix(self._mask[:, sublayer.destinations, sources], self.deviations[:, sources])
        return stream[self._rows][:, None] + incoming

    def _heads(self, layer: int, inputs: ByNode) -> ByNode:
        """The heads' deviations. Each head's q, k and v read a stream of their own."""
        block = self.network.engine.blocks[layer]
        weights = self.network.head_weights(layer)
        normed = block.architecture.norm(inputs)
        qkv = torch.einsum("pdtm,dmz->ptdz", normed, weights.qkv.float()) + weights.qkv_bias
        n_prompts, length = self._rows.shape
        q, k, v = qkv.flatten(0, 1).chunk(3, dim=1)
        positions = torch.arange(length, device=q.device).repeat(n_prompts)
        q = block.finished_queries(q, positions)
        k = block.finished_keys(k, positions)
        q, k, v = (x.unflatten(0, (n_prompts, length)).transpose(1, 2) for x in (q, k, v))
        z = block.architecture.attention_rule(layer).causal(q, k, v)
        replacements = self._background.blocks[layer].z[self._rows].transpose(1, 2)
        return torch.einsum("phtz,hzm->phtm", z - replacements, block.head_out)

    def _mlp(self, layer: int, inputs: ByNode) -> ByNode:
        outputs = self.network.engine.blocks[layer].mlp(inputs.flatten(0, 2)).view_as(inputs)
        return outputs - self._background.blocks[layer].mlp[self._rows][:, None]


def _mix(weights: Float[Tensor, "prompt node term"], terms: ByNode) -> ByNode:
    """For each node, compute Σ weight · term."""
    return (weights @ terms.flatten(2)).unflatten(2, terms.shape[2:])
