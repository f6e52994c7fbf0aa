"""Many endings of the same prefixes, run against keys and values that were computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from optablate_lite.engine.attention import AttentionRule, soft_capped
from optablate_lite.engine.batch import Batch, HeadVectors

KVCache = list[tuple[HeadVectors, HeadVectors]]  # each layer's keys, already rotated, and its values

_FEW_KEYS = 400  # up to so many, one masked attention over all rows is fastest
_PIECE_ROWS = 192

_Mask = Float[Tensor, "row key"]  # 0 where a row sees a key, and −∞ elsewhere
_Piece = tuple[Int[Tensor, " key"], _Mask]


@dataclass(frozen=True)
class Prefixes:
    """What later tokens can see of some prefixes."""

    cache: KVCache
    grid: Int[Tensor, "prefix pos"]  # the cache's row at each position
    lengths: Int[Tensor, " prefix"]

    @classmethod
    def of(cls, cache: KVCache, batch: Batch, lengths: Int[Tensor, " prompt"]) -> Self:
        """Keep the first `lengths` tokens of each prompt, from the `cache` of a run of `batch`."""
        positions = torch.arange(int(lengths.max()), device=lengths.device).minimum(lengths[:, None] - 1)
        rows, grid = batch.grid.gather(1, positions).unique(return_inverse=True)
        return cls([(keys[rows], values[rows]) for keys, values in cache], grid, lengths)


class Suffixes:
    """Some endings of each prefix, with one row for each token. The engine takes it in place of a `Batch`.

    Args:
        lengths: The number of tokens in each ending.
        alike: A number for each token. Those with the same are known to come out the same, and share a row.
    """

    def __init__(
        self,
        prefixes: Prefixes,
        lengths: Int[Tensor, "prefix ending"],
        alike: Int[Tensor, " token"] | None = None,
    ) -> None:
        self.prefixes = prefixes
        # These two are laid out as [prefix, ending, step], and are to a `Batch`'s `real` and `grid`.
        self._real = torch.arange(int(lengths.max()), device=lengths.device) < lengths[..., None]
        self._grid = (self._real.flatten().cumsum(0) - 1).view_as(self._real)
        self._first_places = self._real.flatten().nonzero()[:, 0]
        if alike is not None:
            kinds, rows = alike.unique(return_inverse=True)
            self._grid = rows[self._grid]
            self._first_places = kinds.scatter_reduce(0, rows, self._first_places, "amin", include_self=False)
        # Each row's prefix, its ending of that prefix, and its place in that ending.
        self.prefix_of, self.ending_of, steps = torch.unravel_index(self._first_places, self._real.shape)
        self.positions = prefixes.lengths[self.prefix_of] + steps
        self.scored = self._grid[..., -1].flatten()  # the last token of each ending
        # Each of these is made once, for all the layers that have one rule.
        self._masks_by_rule: dict[AttentionRule, _Mask] = {}
        self._pieces_by_rule: dict[AttentionRule, list[_Piece]] = {}

    def copied(self, endings: Sequence[int]) -> tuple["Suffixes", Int[Tensor, " row"]]:
        """Return these `endings` of each prefix, which may repeat, and the row that each new row copies."""
        real = self._real[:, list(endings)]
        return Suffixes(self.prefixes, real.sum(-1)), self._grid[:, list(endings)][real]

    def attend(
        self,
        layer: int,
        rule: AttentionRule,
        q: HeadVectors,
        k: HeadVectors,
        v: HeadVectors,
        only_scored: bool,
    ) -> Tensor:
        """Compute z, where each row sees its prefix and the earlier rows of its own ending.

        A mask costs less than laying rows out in a grid, if they are few or all follow one prefix.
        """
        cached_k, cached_v = self.prefixes.cache[layer]
        few = len(k) + len(cached_k) <= _FEW_KEYS
        if not few and len(self.prefixes.grid) > 1:
            return self._attend_in_grid(layer, rule, q, k, v, only_scored)
        k = torch.cat([cached_k, k])
        v = torch.cat([cached_v, v])
        if only_scored:
            return _masked_attention(rule, q, k, v, self._mask(rule)[self.scored])
        if few:
            return _masked_attention(rule, q, k, v, self._mask(rule))
        pieces = [
            _masked_attention(rule, queries, k.index_select(0, seen), v.index_select(0, seen), mask)
            for queries, (seen, mask) in zip(q.split(_PIECE_ROWS), self._pieces(rule), strict=True)
        ]
        return torch.cat(pieces)

    def _pieces(self, rule: AttentionRule) -> list[_Piece]:
        """For some rows at a time, the keys that any of them sees, and their mask over those keys."""
        if rule in self._pieces_by_rule:
            return self._pieces_by_rule[rule]
        pieces = []
        for mask in self._mask(rule).split(_PIECE_ROWS):
            seen = (mask == 0).any(0).nonzero()[:, 0]
            pieces.append((seen, mask[:, seen]))
        self._pieces_by_rule[rule] = pieces
        return pieces

    def _mask(self, rule: AttentionRule) -> _Mask:
        """The mask over all the keys. The cached ones come first, and then the rows' own."""
        if rule in self._masks_by_rule:
            return self._masks_by_rule[rule]
        cached = len(self.prefixes.cache[0][0])
        own_grid = self._grid[self.prefix_of, self.ending_of]
        steps = torch.arange(max(own_grid.shape[1], self.prefixes.grid.shape[1]), device=own_grid.device)
        lengths = self.prefixes.lengths[self.prefix_of, None]
        prefix_steps = steps.minimum(lengths - 1)
        ending_steps = steps.minimum(self.positions[:, None] - lengths)
        in_prefix = self.prefixes.grid[self.prefix_of].gather(1, prefix_steps)
        in_ending = own_grid.gather(1, ending_steps)
        seen = rule.sees(self.positions[:, None], torch.cat([prefix_steps, lengths + ending_steps], 1))
        mask = torch.full((len(own_grid), cached + len(own_grid)), -torch.inf, device=own_grid.device)
        mask.scatter_(1, torch.cat([in_prefix, cached + in_ending], 1), torch.where(seen, 0.0, -torch.inf))
        self._masks_by_rule[rule] = mask
        return mask

    def _attend_in_grid(
        self,
        layer: int,
        rule: AttentionRule,
        q: HeadVectors,
        k: HeadVectors,
        v: HeadVectors,
        only_scored: bool,
    ) -> HeadVectors:
        """Attention by hand, on `[prefix, head, ending, step, d_head]`, so that no prefix is copied."""
        n_prefixes, n_endings, width = self._grid.shape
        if only_scored:
            q = q.unflatten(0, (n_prefixes, n_endings, 1)).movedim(-2, 1)
            sees_own = self._real[:, None, :, None]
        else:
            q = _in_grid(q, self._grid)
            sees_own = self._real.new_ones(width, width).tril()
        q = q / q.shape[-1] ** 0.5
        cached_k, cached_v = (_in_grid(rows, self.prefixes.grid) for rows in self.prefixes.cache[layer])
        sees_prefix = torch.arange(cached_k.shape[2], device=q.device) < self.prefixes.lengths[:, None]

        on_prefix = soft_capped(q.flatten(2, 3) @ cached_k.mT, rule.score_cap)
        on_prefix = on_prefix.masked_fill(~sees_prefix[:, None, None], -torch.inf)
        on_ending = soft_capped(q @ _in_grid(k, self._grid).mT, rule.score_cap)
        on_ending = on_ending.masked_fill(~sees_own, -torch.inf)
        scores = torch.cat([on_prefix.unflatten(2, (n_endings, -1)), on_ending], dim=-1)
        if rule.sliding_window is not None:
            scores = scores.masked_fill(~self._seen_in_grid(rule, only_scored), -torch.inf)
        pattern = scores.softmax(-1)
        del scores  # which are as large as the pattern

        from_prefix = (pattern[..., :-width].flatten(2, 3) @ cached_v).unflatten(2, (n_endings, -1))
        from_ending = pattern[..., -width:] @ _in_grid(v, self._grid)
        z = (from_prefix + from_ending).movedim(1, -2).flatten(0, 2)
        return z if only_scored else z.index_select(0, self._first_places)

    def _seen_in_grid(
        self, rule: AttentionRule, only_scored: bool
    ) -> Bool[Tensor, "prefix 1 ending step key"]:
        """What the rule lets each query of `_attend_in_grid` see, by their positions alone."""
        lengths = self.prefixes.lengths[:, None]
        in_prefix = torch.arange(self.prefixes.grid.shape[1], device=lengths.device).expand(len(lengths), -1)
        in_ending = lengths + torch.arange(self._grid.shape[2], device=lengths.device)
        keys = torch.cat([in_prefix, in_ending], dim=1)
        queries = self.positions[self._grid[..., -1:]] if only_scored else in_ending[:, None]
        return rule.sees(queries[:, None, :, :, None], keys[:, None, None, None])


def _masked_attention(
    rule: AttentionRule, q: HeadVectors, k: HeadVectors, v: HeadVectors, mask: Tensor
) -> HeadVectors:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return rule.masked(q, k, v, mask)[0].transpose(0, 1)


def _in_grid(rows: HeadVectors, grid: Tensor) -> Float[Tensor, "prefix head ... d_head"]:
    return rows.index_select(0, grid.flatten()).unflatten(0, grid.shape).movedim(-2, 1)
