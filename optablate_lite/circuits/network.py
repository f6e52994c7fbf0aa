"""One sublayer of a masked run: from what its destinations read to its nodes' deviations, and back.

In an ordinary run, all of a layer's heads read one stream. Here each head's q, k and v read a stream of their
own, and only some cells are computed. So attention is written again here, head by head.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.cells import ByNode, Cells, CellVectors, Layout
from optablate_lite.circuits.graph import Graph, Sublayer
from optablate_lite.circuits.replacements import Background
from optablate_lite.engine.transformer import Engine


class HeadWeights(NamedTuple):
    """One layer's attention, head by head."""

    qkv: Float[Tensor, "destination d_model d_head"]
    qkv_bias: Float[Tensor, "destination d_head"]
    out: Float[Tensor, "head d_head d_model"]


class Network:
    """An engine with its graph, and the memory that its masked runs share. It multiplies in `dtype`."""

    def __init__(self, engine: Engine, dtype: torch.dtype = torch.float32) -> None:
        architecture = engine.architecture
        self.engine = engine.in_precision(dtype)
        self.dtype = dtype
        self.graph = Graph(architecture.n_layers, architecture.n_heads, architecture.parallel, engine.device)
        self._scratch: dict[str, CellVectors] = {}

    def zeros(self, cells: int) -> CellVectors:
        """A new buffer, with a residual stream for each cell."""
        return torch.zeros(cells, self.engine.d_model, dtype=self.dtype, device=self.engine.device)

    def scratch(self, name: str, cells: int) -> CellVectors:
        """The buffer of this name, with zeros in cell 0. Fresh memory would take a seventh of a step."""
        if len(self._scratch.get(name, ())) < cells:
            self._scratch.pop(name, None)  # first, so that two are never in memory
            self._scratch[name] = self.zeros(cells + cells // 8)
        return self._scratch[name][:cells]

    def head_weights(self, layer: int) -> HeadWeights:
        """Split a layer's matrices by head."""
        block = self.engine.blocks[layer]
        d_head = self.engine.architecture.d_head
        qkv = torch.cat([block.query.weight, block.key_value.weight], dim=1).unflatten(1, (-1, d_head))
        qkv_bias = torch.cat([block.query.bias, block.key_value.bias]).view(-1, d_head)
        return HeadWeights(qkv.transpose(0, 1).to(self.dtype), qkv_bias, block.head_out.to(self.dtype))

    @cached_property
    def forward_maps(self) -> list[tuple[ByNode, Tensor, ByNode]]:
        """Each layer's `head_weights`, ready to multiply by."""
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(ByNode(weights.qkv), weights.qkv_bias, ByNode(weights.out)) for weights in layers]

    @cached_property
    def backward_maps(self) -> list[tuple[ByNode, ByNode]]:
        """The transposes of their matrices, which are made only if a gradient is wanted."""
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(ByNode(weights.qkv.mT), ByNode(weights.out.mT)) for weights in layers]


@dataclass
class SublayerPass:
    """One sublayer's part of a masked run. It `reads` its destinations' cells and `writes` its nodes'."""

    network: Network
    layout: Layout
    background: Background
    sublayer: Sublayer
    reads: Cells
    writes: Cells
    _saved: tuple[Tensor, ...] = ()  # by `forward` in grad mode, for `backward`

    def forward(self, inputs: CellVectors, deviations: CellVectors) -> None:
        """Fill `deviations` with what each node writes to the stream, minus what its replacement would."""
        raise NotImplementedError

    def backward(self, deviation_gradients: CellVectors, inputs: CellVectors) -> None:
        """Overwrite the `inputs` of the forward pass with their gradients."""
        raise NotImplementedError


class MlpPass(SublayerPass):
    """An MLP, which autograd differentiates."""

    def forward(self, inputs: CellVectors, deviations: CellVectors) -> None:
        layer = self.sublayer.layer
        inputs = inputs.float().requires_grad_(torch.is_grad_enabled())
        outputs = self.network.engine.blocks[layer].mlp(inputs)
        background_rows = self.background.rows[self.writes.rows]
        replacements = self.background.blocks[layer].mlp.index_select(0, background_rows)
        torch.sub(outputs.detach(), replacements, out=deviations)
        self._saved = (outputs, inputs) if inputs.requires_grad else ()

    def backward(self, deviation_gradients: CellVectors, inputs: CellVectors) -> None:
        outputs, saved_inputs = self._saved
        inputs.copy_(torch.autograd.grad(outputs, saved_inputs, deviation_gradients.float())[0])


class AttentionPass(SublayerPass):
    """A layer's heads. Autograd differentiates attention itself, and the wide products are done by hand.

    The streams are centred, so the norm only scales x by s = (‖x‖²/d_model + ε)^−½. That is applied after the
    product, which is narrower:

        p = s · xW, and if p has the gradient g, then x has s · gWᵀ − x · s² (g · p) / d_model.
    """

    def forward(self, inputs: CellVectors, deviations: CellVectors) -> None:
        layer = self.sublayer.layer
        architecture = self.network.engine.architecture
        to_qkv, qkv_bias, to_stream = self.network.forward_maps[layer]
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).float()
        scale = (norms**2 / architecture.d_model + architecture.eps).rsqrt()
        products = to_qkv(inputs, self.reads).mul_(scale).requires_grad_(torch.is_grad_enabled())
        z = self._attend(products + qkv_bias.index_select(0, self.reads.nodes))

        background_rows = self.background.rows[self.writes.rows]
        replacements = self.background.blocks[layer].z[background_rows, self.writes.nodes]
        to_stream((z.detach() - replacements).to(inputs.dtype), self.writes, out=deviations)
        self._saved = (z, products, scale) if z.requires_grad else ()

    def backward(self, deviation_gradients: CellVectors, inputs: CellVectors) -> None:
        z, products, scale = self._saved
        from_qkv, from_stream = self.network.backward_maps[self.sublayer.layer]
        (gradient,) = torch.autograd.grad(z, products, from_stream(deviation_gradients, self.writes))
        along_input = (gradient * products.detach()).sum(-1, keepdim=True) * scale**2 / inputs.shape[-1]
        scaled = gradient.mul_(scale).to(inputs.dtype)
        from_qkv(scaled, self.reads, out=inputs, keep=-along_input.to(inputs.dtype))

    def _attend(self, qkv: CellVectors) -> CellVectors:
        """Compute z in each cell, with one pattern for each *pair* of a head and a prompt that uses it."""
        batch = self.layout.batch
        block = self.network.engine.blocks[self.sublayer.layer]
        is_pair = self.writes.numbers[:, batch.last] > 0
        heads, prompts = is_pair.nonzero(as_tuple=True)

        # Lay q, k and v out as [pos, pair, d_head]. A query that has no cell borrows the first cell's.
        numbers = self.reads.numbers.unflatten(0, (3, -1))[:, heads[:, None], batch.grid[prompts]]
        places = (numbers - self.reads.bounds[0]).clamp(min=0)
        q, k, v = qkv.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
        positions = torch.arange(len(q), device=q.device)
        q = block.finished_queries(q, positions)
        k = block.finished_keys(k, positions)
        q, k, v = (x.transpose(0, 1)[:, None] for x in (q, k, v))
        z = block.architecture.attention_rule(block.layer).causal(q, k, v)

        pair_indices = is_pair.flatten().cumsum(0).view_as(is_pair) - 1
        pair_of_cell = pair_indices[self.writes.nodes, self.layout.owners[self.writes.rows]]
        position_of_cell = batch.positions[self.writes.rows]
        return z.flatten(0, 2).index_select(0, pair_of_cell * len(positions) + position_of_cell)
