"""What an ablated edge carries in place of its source's value: a constant, or the value on another prompt.

Constants are one `[slot, unknown]` tensor, with the slots of `ablation.constants`. A row holds the input's
value, and then for each layer its heads' z and its MLP's output: the sources, in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.ablation.constants import count_slots, sum_by_slot
from optablate_lite.engine.batch import Batch, Tokens, pack
from optablate_lite.engine.components import all_components
from optablate_lite.engine.forward import BlockState, Engine, Stream
from optablate_lite.engine.weights import centred

Constants = Float[Tensor, "slot unknown"]
_LATE = 9  # the authors start their constants at the mean over this position and later ones


def widths(engine: Engine) -> list[int]:
    """How many of a row's numbers belong to each source."""
    return [engine.d_model, *map(engine.width, all_components(engine.n_layers, engine.n_heads))]


@dataclass(frozen=True)
class Background:
    """The run in which every edge is ablated. A batch's row `r` takes its replacements from row `rows[r]`."""

    embedding: Stream
    blocks: list[BlockState]
    rows: Int[Tensor, " row"]

    @classmethod
    def of_donors(cls, engine: Engine, donors: Sequence[Tokens], batch: Batch) -> Self:
        own = pack(donors, engine.device)
        stream = embedding = engine.embed(own)
        blocks = []
        for layer in range(engine.n_layers):
            blocks.append(engine.block(layer, stream, own))
            stream = blocks[-1].post
        return cls(embedding, blocks, own.grid.flatten()[batch.cells])

    @classmethod
    def of_constants(cls, engine: Engine, constants: Constants, batch: Batch) -> Self:
        embedding, *values = constants.split(_blocks(engine), dim=1)
        embedding, *mlps = (centred(x, engine.weights.rms) for x in (embedding, *values[1::2]))
        stream, blocks = embedding, []
        for weights, z, mlp in zip(engine.weights.blocks, values[::2], mlps, strict=True):
            mid = stream + weights.attn_out(z)
            blocks.append(BlockState(z.unflatten(1, (engine.n_heads, -1)), mid, mlp, stream := mid + mlp))
        return cls(embedding, blocks, batch.positions.clamp(max=len(constants) - 1))

    @property
    def nbytes(self) -> int:
        return self.embedding.nbytes + sum(x.nbytes for block in self.blocks for x in vars(block).values())

    def entering(self, layer: int) -> Stream:
        return self.blocks[layer - 1].post if layer else self.embedding

    def values(self) -> Float[Tensor, "row unknown"]:
        parts = [part for block in self.blocks for part in (block.z.flatten(1), block.mlp)]
        return torch.cat([self.embedding, *parts], dim=1)[self.rows]


def source_statistics(engine: Engine, prompts: Sequence[Tokens]) -> dict[str, Tensor]:
    """Every source's `mean` per position, and what a fit of shared constants needs.

    That is its `start`, the mean at late positions, and the `spread` of the values that each unknown is
    among: a layer's z, an MLP's output or the input.
    """
    slots, size = count_slots("per_position", prompts), 1 + sum(widths(engine))
    sums = torch.zeros(2, slots, size, dtype=torch.float64, device=engine.device)
    for chosen in engine.batches(prompts):
        batch = pack(tokens := [prompts[index] for index in chosen], engine.device)
        values = Background.of_donors(engine, tokens, batch).values()
        values = torch.cat([torch.ones_like(values[:, :1]), values], dim=1)  # the first column counts
        sums += torch.stack([sum_by_slot(power, batch, slots).sum(0) for power in (values, values**2)])

    def mean(total: Tensor) -> Tensor:
        return (total[..., 1:] / total[..., :1]).float()

    first, second = mean(sums[:, 1:].sum(1))
    variances = (second - first**2).clamp(min=0).split(_blocks(engine))
    return {
        "mean": mean(sums[0]),
        "start": mean(torch.stack([sums[0, 0], sums[0, min(_LATE, slots - 1) :].sum(0)])),
        "spread": torch.cat([block.mean().sqrt().expand_as(block) for block in variances]),
    }


def _blocks(engine: Engine) -> list[int]:
    return [engine.d_model, *[engine.n_heads * engine.d_head, engine.d_model] * engine.n_layers]
