"""One stage of a masked run: from its destinations' streams to its sources' deviations, and back."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from optablate_lite.circuits.cells import Cells, Layout
from optablate_lite.circuits.graph import Graph, Stage
from optablate_lite.circuits.kernels import ByNode, Streams
from optablate_lite.circuits.replacements import Background
from optablate_lite.engine.forward import Engine


class Network:
    """An engine with its graph, and with attention's weights head by head. It multiplies in `dtype`."""

    def __init__(self, engine: Engine, dtype: torch.dtype = torch.float32) -> None:
        self.engine, self.dtype = engine.rounded(dtype), dtype
        self.graph = Graph(engine.n_layers, engine.n_heads, engine.parallel, engine.device)
        self._scratch: dict[str, Streams] = {}

    def scratch(self, name: str, cells: int) -> Streams:
        """The same memory as last time, with zeros in cell 0. Fresh pages would take a seventh of a step."""
        if len(self._scratch.get(name, ())) < cells:
            self._scratch.pop(name, None)  # first, so that two are never in memory
            self._scratch[name] = self.zeros(cells + cells // 8)
        return self._scratch[name][:cells]

    def zeros(self, cells: int) -> Streams:
        return torch.zeros(cells, self.engine.d_model, dtype=self.dtype, device=self.engine.device)

    def head_weights(self, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weight and the bias of each of its heads' destinations, and each head's W_O."""
        block, d_head = self.engine.weights.blocks[layer], self.engine.d_head
        weight = torch.cat([block.query.weight, block.key_value.weight], dim=1).unflatten(1, (-1, d_head))
        bias = torch.cat([block.query.bias, block.key_value.bias]).view(-1, d_head)
        return weight.transpose(0, 1).to(self.dtype), bias, block.head_out.to(self.dtype)

    @cached_property
    def forwards(self) -> list[tuple[ByNode, Tensor, ByNode]]:
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(ByNode(weight), bias, ByNode(head_out)) for weight, bias, head_out in layers]

    @cached_property
    def backwards(self) -> list[tuple[ByNode, ByNode]]:
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(ByNode(weight.mT), ByNode(head_out.mT)) for weight, _, head_out in layers]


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
        """`at_inputs` holds the inputs. Put the gradient in their place."""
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
        project, bias, write = self.network.forwards[layer]
        norms = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).float()
        scale = (norms**2 / engine.d_model + engine.eps).rsqrt()
        products = project(inputs, self.reads).mul_(scale).requires_grad_(torch.is_grad_enabled())
        z = self._attend(products + bias.index_select(0, self.reads.nodes))
        replaced = self.background.blocks[layer].z[self.background.rows[self.writes.rows], self.writes.nodes]
        write((z.detach() - replaced).to(inputs.dtype), self.writes, deviations)
        self._kept = (z, products, scale) if z.requires_grad else ()

    def backward(self, at_deviations: Streams, at_inputs: Streams) -> None:
        (z, products, scale), (project, write) = self._kept, self.network.backwards[self.stage.layer]
        (gradient,) = torch.autograd.grad(z, products, write(at_deviations, self.writes))
        along = (gradient * products.detach()).sum(-1, keepdim=True) * scale**2 / at_inputs.shape[-1]
        project(gradient.mul_(scale).to(at_inputs.dtype), self.reads, at_inputs, -along.to(at_inputs.dtype))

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
