"""One stage of a masked run: from its destinations' streams to its sources' deviations, and back."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from optablate_lite.circuits.cells import Cells, Layout
from optablate_lite.circuits.graph import Graph, Stage
from optablate_lite.circuits.kernels import Streams, by_node
from optablate_lite.circuits.replacements import Background
from optablate_lite.engine.forward import Engine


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
            bias = torch.cat([block.query.bias, block.key_value.bias]).view(-1, d_head)
            weight = weight.transpose(0, 1).contiguous()
            found.append((weight.to(self.dtype), bias, block.head_out.to(self.dtype)))
        return found


@dataclass
class Step:
    network: Network
    layout: Layout
    background: Background
    stage: Stage
    reads: Cells
    writes: Cells
    _kept: tuple[Tensor, ...] = ()

    def forward(self, inputs: Streams, deviations: Streams) -> None:
        """Fill in `deviations`. In grad mode, keep what `backward` needs."""
        raise NotImplementedError

    def backward(self, at_deviations: Streams, at_inputs: Streams) -> None:
        """Fill in the gradient `at_inputs`."""
        raise NotImplementedError


class Mlp(Step):
    def forward(self, inputs: Streams, deviations: Streams) -> None:
        layer, inputs = self.stage.layer, inputs.float().requires_grad_(torch.is_grad_enabled())
        value = self.network.engine.mlp(layer, inputs)
        replaced = self.background.blocks[layer].mlp.index_select(0, self.background.rows[self.writes.rows])
        torch.sub(value.detach(), replaced, out=deviations)
        self._kept = (value, inputs) if inputs.requires_grad else ()

    def backward(self, at_deviations: Streams, at_inputs: Streams) -> None:
        value, inputs = self._kept
        at_inputs.copy_(torch.autograd.grad(value, inputs, at_deviations.float())[0])


class Heads(Step):
    """The streams are centred, so layer norm is a scale. It is applied after the product, which is narrow."""

    def forward(self, inputs: Streams, deviations: Streams) -> None:
        layer, engine = self.stage.layer, self.network.engine
        weight, bias, head_out = self.network.heads[layer]
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).float()
        scale = (norms**2 / engine.d_model + engine.eps).rsqrt()
        products = (by_node(inputs, self.reads, weight) * scale).requires_grad_(torch.is_grad_enabled())
        z = self._attend(products + bias.index_select(0, self.reads.nodes))
        replaced = self.background.blocks[layer].z[self.background.rows[self.writes.rows], self.writes.nodes]
        by_node((z.detach() - replaced).to(inputs.dtype), self.writes, head_out, deviations)
        self._kept = (z, products, scale, inputs) if z.requires_grad else ()

    def backward(self, at_deviations: Streams, at_inputs: Streams) -> None:
        (z, products, scale, inputs), (weight, _, head_out) = self._kept, self.network.heads[self.stage.layer]
        at_z = by_node(at_deviations, self.writes, head_out.mT).float()
        (gradient,) = torch.autograd.grad(z, products, at_z)
        along = (gradient * products.detach()).sum(-1, keepdim=True) * scale**2 / inputs.shape[-1]
        by_node((gradient * scale).to(inputs.dtype), self.reads, weight.mT, at_inputs)
        at_inputs.addcmul_(inputs, along.to(inputs.dtype), value=-1)

    def _attend(self, projected: Streams) -> Streams:
        """z in each cell, from one attention pattern for each pair of a head and a prompt that needs it."""
        batch, engine = self.layout.batch, self.network.engine
        live = self.writes.numbers[:, batch.last] > 0
        heads, prompts = live.nonzero(as_tuple=True)
        # A query that is not needed has no cell, and borrows the first.
        numbers = self.reads.numbers.unflatten(0, (3, -1))[:, heads[:, None], batch.grid[prompts]]
        places = (numbers - self.reads.bounds[0]).clamp(min=0)
        q, k, v = projected.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
        positions = torch.arange(len(q), device=q.device)
        q, k = (engine.rotate(x, positions) for x in (q, k))
        q, k, v = (x.transpose(0, 1)[:, None] for x in (q, k, v))
        z = scaled_dot_product_attention(q, k, v, is_causal=True)
        pairs = (live.flatten().cumsum(0).view_as(live) - 1)[
            self.writes.nodes, self.layout.owners[self.writes.rows]
        ]
        return z.flatten(0, 2).index_select(0, pairs * len(positions) + batch.positions[self.writes.rows])
