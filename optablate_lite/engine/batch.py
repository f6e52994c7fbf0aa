"""Prompts of mixed length, packed so that nothing is computed twice and padding is never computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Tokens = tuple[int, ...]
Heads = Float[Tensor, "row head d_head"]

# Enough rows for matrix products to run at full speed, and few enough that logits stay small.
MAX_TOKENS = 1536
MAX_PROMPTS = 128


@dataclass(frozen=True)
class Batch:
    """One *row* for each distinct prefix of some prompts.

    A causal model's activations at a token depend only on the prefix that ends there, so prompts that
    open alike share rows. Activations are `[row, width]`; only attention looks at the padded grid.
    """

    tokens: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    cells: Int[Tensor, " row"]  # where in the flattened grid each row first appears
    grid: Int[Tensor, "prompt pos"]  # the row at each position; past its end, a prompt repeats its last
    real: Bool[Tensor, "prompt pos"]  # False on that padding

    @property
    def last(self) -> Int[Tensor, " prompt"]:
        return self.grid[:, -1]

    def padded(self, rows: Tensor) -> Tensor:
        """`[row, ...]` as `[prompt, pos, ...]`."""
        return rows.index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, last_only: bool) -> Heads:
        k, v = (self.padded(x).transpose(1, 2) for x in (k, v))
        if last_only:
            return scaled_dot_product_attention(q[:, :, None], k, v, self.real[:, None, None])[:, :, 0]
        z = scaled_dot_product_attention(self.padded(q).transpose(1, 2), k, v, is_causal=True)
        return z.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)


def pack(prompts: Sequence[Tokens], device: torch.device, keys: Sequence[Tokens] | None = None) -> Batch:
    """Pack prompts into rows. With `keys`, prompts share a row only while their keys agree as well."""
    width = max(map(len, prompts))
    seen: dict[tuple[int, int, int], int] = {}
    rows: list[tuple[int, int, int]] = []
    grid = []
    for index, (prompt, key) in enumerate(zip(prompts, keys or prompts, strict=True)):
        row, path = -1, []
        for position, token in enumerate(prompt):
            row = seen.setdefault((row, token, key[position]), len(seen))
            if row == len(rows):
                rows.append((token, position, index * width + position))
            path.append(row)
        grid.append(path + [row] * (width - len(path)))
    tokens, positions, cells = torch.tensor(rows, device=device).T.contiguous()
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    real = torch.arange(width, device=device) < lengths[:, None]
    return Batch(tokens, positions, cells, torch.tensor(grid, device=device), real)


def batch_indices(prompts: Sequence[Tokens], max_tokens: int = MAX_TOKENS) -> Iterator[list[int]]:
    """Split prompts into batches of bounded size, with prompts that open alike together."""
    max_prompts = MAX_PROMPTS * max(1, max_tokens // MAX_TOKENS)
    chosen: list[int] = []
    width = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        length = len(prompts[index])
        if len(chosen) == max_prompts or (chosen and max(width, length) * (len(chosen) + 1) > max_tokens):
            yield chosen
            chosen, width = [], 0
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
    """At most `count` distinct prompts, at even steps from the shortest to the longest."""
    ordered = sorted(set(prompts), key=lambda prompt: (len(prompt), prompt))
    if len(ordered) <= count:
        return ordered
    return [ordered[round(step * (len(ordered) - 1) / (count - 1))] for step in range(count)]
