"""How one layer turns queries, keys and values into z, once they are laid out by position."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

ByPosition = Float[Tensor, "prompt head pos d_head"]  # queries, keys, values or outputs z


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    """Compute cap · tanh(x / cap), with which Gemma 2 bounds its scores and logits. None is no cap."""
    return x if cap is None else cap * torch.tanh(x / cap)


@dataclass(frozen=True)
class AttentionRule:
    """Which keys a query sees, and how it scores them. The default is plain causal attention."""

    sliding_window: int | None = None  # how many tokens a query sees, its own included
    score_cap: float | None = None

    def sees(self, queries: Int[Tensor, "..."], keys: Int[Tensor, "..."]) -> Bool[Tensor, "..."]:
        """Whether queries at these positions see keys at those. The two are broadcast together."""
        if self.sliding_window is None:
            return keys <= queries
        return (keys <= queries) & (keys > queries - self.sliding_window)

    def causal(self, q: ByPosition, k: ByPosition, v: ByPosition) -> ByPosition:
        """Compute z for whole prompts, which have a query and a key at every position."""
        length = q.shape[-2]
        within_window = self.sliding_window is None or length <= self.sliding_window
        if within_window and self.score_cap is None:
            return scaled_dot_product_attention(q, k, v, is_causal=True)
        positions = torch.arange(length, device=q.device)
        return self.masked(q, k, v, self.sees(positions[:, None], positions))

    def masked(self, q: ByPosition, k: ByPosition, v: ByPosition, mask: Tensor) -> ByPosition:
        """Compute z under a `[..., query, key]` mask, which must allow for the window already.

        Where a query sees a key, the mask is True or 0. Elsewhere it is False or −∞.
        """
        if self.score_cap is None:
            return scaled_dot_product_attention(q, k, v, mask)
        scores = soft_capped(q @ k.mT / q.shape[-1] ** 0.5, self.score_cap)
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1) @ v
