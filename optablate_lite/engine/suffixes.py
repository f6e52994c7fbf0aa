"""Many endings of the same prefixes, run against keys and values that were computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.engine.batch import Batch, Heads

Memory = list[tuple[Heads, Heads]]  # each layer's keys, already rotated, and values
_FEW = 400  # keys
_PIECE = 192  # rows


def _masked(q: Heads, k: Heads, v: Heads, mask: Float[Tensor, "row key"]) -> Heads:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)


@dataclass(frozen=True)
class Past:
    """What later tokens can see of some prefixes."""

    memory: Sequence[tuple[Heads, Heads]]
    grid: Int[Tensor, "prefix pos"]
    lengths: Int[Tensor, " prefix"]

    @classmethod
    def of(cls, memory: Memory, batch: Batch, lengths: Int[Tensor, " prompt"]) -> Self:
        """The first `lengths` tokens of each prompt, from a run of `batch`."""
        positions = torch.arange(int(lengths.max()), device=lengths.device).minimum(lengths[:, None] - 1)
        rows, grid = batch.grid.gather(1, positions).unique(return_inverse=True)
        return cls([(keys[rows], values[rows]) for keys, values in memory], grid, lengths)


class Suffixes:
    """One row for each token of each ending. The engine takes it in place of a `Batch`.

    Tokens that have the same number in `alike` are known to come out the same, and so share a row.
    """

    def __init__(
        self, past: Past, lengths: Int[Tensor, "prefix ending"], alike: Int[Tensor, " token"] | None = None
    ) -> None:
        self.past = past
        self._real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[..., None]
        self._grid = (self._real.flatten().cumsum(0) - 1).view_as(self._real)
        self._cells = self._real.flatten().nonzero()[:, 0]  # where in the flattened grid each row first is
        if alike is not None:
            kinds, rows = alike.unique(return_inverse=True)
            self._grid = rows[self._grid]
            self._cells = kinds.scatter_reduce(0, rows, self._cells, "amin", include_self=False)
        self.prefixes, self.endings, steps = torch.unravel_index(self._cells, self._real.shape)  # of each row
        self.positions = past.lengths[self.prefixes] + steps
        self.last = self._grid[..., -1].flatten()

    def copied(self, endings: Sequence[int]) -> tuple["Suffixes", Int[Tensor, " row"]]:
        """With these `endings` of each prefix, which may repeat, and the row that each new one copies."""
        real = self._real[:, list(endings)]
        return Suffixes(self.past, real.sum(-1)), self._grid[:, list(endings)][real]

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, last_only: bool) -> Heads:
        """A mask costs less than laying rows out in a grid, if they are few or all follow one prefix."""
        old_k, old_v = self.past.memory[layer]
        few = len(k) + len(old_k) <= _FEW
        if not few and len(self.past.grid) > 1:
            return self._attend_in_grid(layer, q, k, v, last_only)
        k, v = torch.cat([old_k, k]), torch.cat([old_v, v])
        if few or last_only:
            return _masked(q, k, v, self._mask[self.last] if last_only else self._mask)
        pieces = zip(q.split(_PIECE), self._pieces, strict=True)
        return torch.cat([_masked(x, k.index_select(0, i), v.index_select(0, i), m) for x, (i, m) in pieces])

    @cached_property
    def _pieces(self) -> list[tuple[Int[Tensor, " seen"], Float[Tensor, "row seen"]]]:
        """For so many rows at a time, the keys that any of them sees, and their mask over those."""
        masks = self._mask.split(_PIECE)
        return [(seen := (mask == 0).any(0).nonzero()[:, 0], mask[:, seen]) for mask in masks]

    @cached_property
    def _mask(self) -> Float[Tensor, "row key"]:
        """0 where a row sees a key, among the past's and then the rows' own."""
        old, grid = len(self.past.memory[0][0]), self._grid[self.prefixes, self.endings]
        steps = torch.arange(max(grid.shape[1], self.past.grid.shape[1]), device=grid.device)
        lengths = self.past.lengths[self.prefixes, None]
        earlier = self.past.grid[self.prefixes].gather(1, steps.minimum(lengths - 1))
        own = grid.gather(1, steps.minimum(self.positions[:, None] - lengths))
        hidden = torch.full((len(grid), old + len(grid)), -torch.inf, device=grid.device)
        return hidden.scatter_(1, torch.cat([earlier, old + own], 1), 0)

    def _attend_in_grid(self, layer: int, q: Heads, k: Heads, v: Heads, last_only: bool) -> Heads:
        def padded(rows: Heads, grid: Tensor) -> Tensor:  # [prefix, head, ..., d_head]
            return rows.index_select(0, grid.flatten()).unflatten(0, grid.shape).movedim(-2, 1)

        prefixes, endings, width = self._grid.shape
        q = q.unflatten(0, (prefixes, endings, 1)).movedim(-2, 1) if last_only else padded(q, self._grid)
        q = q / q.shape[-1] ** 0.5
        old_k, old_v = (padded(rows, self.past.grid) for rows in self.past.memory[layer])
        known = torch.arange(old_k.shape[2], device=q.device) < self.past.lengths[:, None]
        seen = self._real[:, None, :, None] if last_only else known.new_ones(width, width).tril()
        earlier = (q.flatten(2, 3) @ old_k.mT).masked_fill(~known[:, None, None], -torch.inf)
        own = (q @ padded(k, self._grid).mT).masked_fill(~seen, -torch.inf)
        pattern = torch.cat([earlier.unflatten(2, (endings, -1)), own], dim=-1).softmax(-1)
        z = (pattern[..., :-width].flatten(2, 3) @ old_v).unflatten(2, (endings, -1))
        z = (z + pattern[..., -width:] @ padded(v, self._grid)).movedim(1, -2).flatten(0, 2)
        return z if last_only else z.index_select(0, self._cells)
