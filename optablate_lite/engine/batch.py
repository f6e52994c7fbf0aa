"""Prompts of mixed length, packed so that nothing is computed twice and padding is never computed."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from optablate_lite.engine.attention import AttentionRule

Tokens = tuple[int, ...]
Stream = Float[Tensor, "row d_model"]  # the residual stream, or something that is added to it
HeadVectors = Float[Tensor, "row head d_head"]  # queries, keys, values or outputs z

# Enough rows for matrix products to run at full speed, and few enough that logits stay small.
MAX_TOKENS = 1536
MAX_PROMPTS = 128


class TokenRows(Protocol):
    """What a block needs to know of the tokens that it runs on. Each token is one *row* of an activation."""

    @property
    def positions(self) -> Int[Tensor, " row"]:
        """Each row's position in its prompt, where BOS is 0."""

    @property
    def scored(self) -> Int[Tensor, " scored"]:
        """The rows whose predictions are wanted."""

    def attend(
        self,
        layer: int,
        rule: AttentionRule,
        q: HeadVectors,
        k: HeadVectors,
        v: HeadVectors,
        only_scored: bool,
    ) -> Tensor:
        """Compute causal attention's z. With `only_scored`, `q` and the result have just the scored rows."""


@dataclass(frozen=True)
class Batch:
    """Some prompts, with one row for each distinct prefix.

    A causal model's activations at a token depend only on the prefix that ends there, so prompts that
    open alike share rows. Activations are `[row, width]`, and only attention looks at the padded grid.
    """

    tokens: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    grid: Int[Tensor, "prompt pos"]  # the row at each position; past its end, a prompt repeats its last
    real: Bool[Tensor, "prompt pos"]  # False on that padding
    first_places: Int[Tensor, " row"]  # where in the flattened grid each row first appears
    scored_positions: Int[Tensor, "prompt most_scored"]  # padded with -1
    spans: Mapping[str, Bool[Tensor, " row"]]  # the rows of each named part of the prompts

    @property
    def last(self) -> Int[Tensor, " prompt"]:
        """The row of each prompt's last token."""
        return self.grid[:, -1]

    @cached_property
    def scored(self) -> Int[Tensor, " scored"]:
        """The rows whose predictions are wanted, prompt by prompt."""
        rows = self.grid.gather(1, self.scored_positions.clamp(min=0))
        return rows.flatten()[self._scored_places]

    @cached_property
    def _scored_places(self) -> Int[Tensor, " scored"]:
        """The places in the flattened `scored_positions` that are not padding."""
        return (self.scored_positions.flatten() >= 0).nonzero()[:, 0]

    def padded(self, rows: Tensor) -> Tensor:
        """Lay `[row, ...]` out as `[prompt, pos, ...]`."""
        return rows.index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape)

    def packed(self, padded: Tensor) -> Tensor:
        """Gather `[prompt, pos, ...]` into `[row, ...]`."""
        return padded.flatten(0, 1).index_select(0, self.first_places)

    def attend(
        self,
        layer: int,
        rule: AttentionRule,
        q: HeadVectors,
        k: HeadVectors,
        v: HeadVectors,
        only_scored: bool,
    ) -> Tensor:
        """Compute causal attention's z. With `only_scored`, `q` and the result have just the scored rows."""
        keys = self.padded(k).transpose(1, 2)
        values = self.padded(v).transpose(1, 2)
        if only_scored:
            return self._attend_from_scored(rule, q, keys, values)
        z = rule.causal(self.padded(q).transpose(1, 2), keys, values)
        return self.packed(z.transpose(1, 2))

    def _attend_from_scored(
        self, rule: AttentionRule, q: HeadVectors, keys: Tensor, values: Tensor
    ) -> HeadVectors:
        shape = self.scored_positions.shape
        queries = q.new_zeros(shape.numel(), *q.shape[1:]).index_copy(0, self._scored_places, q)
        queries = queries.unflatten(0, shape).transpose(1, 2)
        key_positions = torch.arange(self.grid.shape[1], device=q.device)
        visible = rule.sees(self.scored_positions.clamp(min=0)[:, None, :, None], key_positions)
        z = rule.masked(queries, keys, values, visible)
        return z.transpose(1, 2).flatten(0, 1).index_select(0, self._scored_places)


def pack(
    prompts: Sequence[Tokens],
    device: torch.device,
    keys: Sequence[Sequence[Hashable]] | None = None,
    scored: Sequence[Sequence[int]] | None = None,
    spans: Mapping[str, Sequence[Collection[int]]] | None = None,
) -> Batch:
    """Pack prompts into rows.

    Args:
        keys: A label for each token, which is nothing to do with attention's keys. Prompts then share a row
            only while their labels agree as well.
        scored: Each prompt's positions whose predictions are wanted. By default, its last.
        spans: By name, some positions of each prompt. A row is shared only by prompts that agree on these.
    """
    spans = spans or {}
    keys = keys or prompts
    if spans:
        keys = [
            [(key, *(position in span[index] for span in spans.values())) for position, key in enumerate(own)]
            for index, own in enumerate(keys)
        ]
    width = max(map(len, prompts))
    row_of: dict[tuple[int, int, Hashable], int] = {}  # by the previous row, the token and the key
    rows: list[tuple[int, int, int]] = []  # the token, the position and the first place of each
    grid = []
    for index, (prompt, key) in enumerate(zip(prompts, keys, strict=True)):
        row = -1
        path = []
        for position, token in enumerate(prompt):
            row = row_of.setdefault((row, token, key[position]), len(row_of))
            if row == len(rows):
                rows.append((token, position, index * width + position))
            path.append(row)
        grid.append(path + [row] * (width - len(path)))

    if scored is None:
        scored = [[len(prompt) - 1] for prompt in prompts]
    most_scored = max(map(len, scored))
    scored_positions = [[*own, *[-1] * (most_scored - len(own))] for own in scored]
    tokens, positions, first_places = torch.tensor(rows, device=device).T.contiguous()
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    in_spans = {
        name: torch.tensor([position in span[place // width] for _, position, place in rows], device=device)
        for name, span in spans.items()
    }
    return Batch(
        tokens=tokens,
        positions=positions,
        grid=torch.tensor(grid, device=device),
        real=torch.arange(width, device=device) < lengths[:, None],
        first_places=first_places,
        scored_positions=torch.tensor(scored_positions, device=device),
        spans=in_spans,
    )


def private_keys(prompts: Sequence[Tokens], shared: Sequence[int] | None = None) -> list[Tokens]:
    """Keys for `pack` that give each prompt rows of its own, after its first `shared` tokens or none."""
    starts = [0] * len(prompts) if shared is None else shared
    return [(-1,) * start + (index,) * (len(prompts[index]) - start) for index, start in enumerate(starts)]


def batch_indices(prompts: Sequence[Tokens], max_tokens: int = MAX_TOKENS) -> Iterator[list[int]]:
    """Split prompts into batches of bounded size, with prompts that open alike together."""
    max_prompts = MAX_PROMPTS * max(1, max_tokens // MAX_TOKENS)
    chosen: list[int] = []
    width = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        length = len(prompts[index])
        too_many_tokens = max(width, length) * (len(chosen) + 1) > max_tokens
        if chosen and (too_many_tokens or len(chosen) == max_prompts):
            yield chosen
            chosen = []
            width = 0
        chosen.append(index)
        width = max(width, length)
    if chosen:
        yield chosen


def equal_length_indices(prompts: Sequence[Tokens], max_tokens: int = MAX_TOKENS) -> Iterator[list[int]]:
    """Split prompts into batches that need no padding."""
    for length in sorted(set(map(len, prompts))):
        indices = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
        for chosen in batch_indices([prompts[index] for index in indices], max_tokens):
            yield [indices[place] for place in chosen]


def spread_by_length(prompts: Sequence[Tokens], count: int) -> list[Tokens]:
    """Choose at most `count` distinct prompts, at even steps from the shortest to the longest."""
    ordered = sorted(set(prompts), key=lambda prompt: (len(prompt), prompt))
    if len(ordered) <= count:
        return ordered
    return [ordered[round(step * (len(ordered) - 1) / (count - 1))] for step in range(count)]
