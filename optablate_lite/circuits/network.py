"""An engine as its masked runs need it: with its graph, its attention split by head, and reusable memory."""

from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.circuits.cells import CellVectors, NodeMatrices
from optablate_lite.circuits.graph import Graph
from optablate_lite.engine.layers import ACTIVATIONS
from optablate_lite.engine.transformer import Engine

# Of a head's strongest direction. Inverting fainter ones would magnify bf16's rounding too much.
_FAINTEST = 0.01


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
    def forward_maps(self) -> list[tuple[NodeMatrices, Tensor, NodeMatrices]]:
        """Each layer's `head_weights`, ready for a sparse run to multiply by."""
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(NodeMatrices(each.qkv), each.qkv_bias, NodeMatrices(each.out)) for each in layers]

    @cached_property
    def backward_maps(self) -> list[tuple[NodeMatrices, NodeMatrices]]:
        """The transposes of their matrices, which are made only if a gradient is wanted."""
        layers = map(self.head_weights, range(self.engine.n_layers))
        return [(NodeMatrices(each.qkv.mT), NodeMatrices(each.out.mT)) for each in layers]

    def as_constants(self, written: Float[Tensor, "source d_model"]) -> Float[Tensor, " unknown"]:
        """The constants with which the sources would write these vectors. A head's is its z, before W_O."""
        constants = [written[0]]
        for sublayer in self.graph.sublayers[:-1]:
            own = written[sublayer.nodes]
            if sublayer.kind == "heads":
                own = torch.einsum("hm,hmz->hz", own, self._inverse_head_outs[sublayer.layer])
            constants.append(own.flatten())
        return torch.cat(constants)

    @cached_property
    def _inverse_head_outs(self) -> list[Float[Tensor, "head d_model d_head"]]:
        return [torch.linalg.pinv(block.head_out.float(), rtol=_FAINTEST) for block in self.engine.blocks]

    @cached_property
    def activation_table(self) -> Int[Tensor, " bits"]:
        """For each of the 65,536 numbers that bf16 has, the MLPs' activation and its slope, as two bf16."""
        every_number = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16).float().requires_grad_()
        with torch.enable_grad():
            values = ACTIVATIONS[self.engine.architecture.activation](every_number)
            (slopes,) = torch.autograd.grad(values.sum(), every_number)
        return torch.stack([values.detach(), slopes], dim=1).bfloat16().view(torch.int32)[:, 0]
