"""A weighted sample of the vocabulary, which stands in for all of it during a fit or a search.

Unembedding is most of a step's work, yet one batch gives nearly all its probability to a few thousand tokens.
Two predictions are both normalised over the shortlist, so their KL is still least where they agree.
"""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.engine.attention import soft_capped
from optablate_lite.engine.batch import Stream


@dataclass(frozen=True)
class Shortlist:
    """Some tokens of the vocabulary, each weighted by the number of tokens that it stands for."""

    vectors: Float[Tensor, "vocab d_model"]  # the whole unembedding, which all shortlists share
    bias: Float[Tensor, " vocab"]  # and its bias
    tokens: Int[Tensor, " kept"]
    offsets: Float[Tensor, " kept"]  # a token's bias, plus the log of the number that it stands for
    cap: float | None  # the model's soft cap on its logits

    @classmethod
    def draw(
        cls,
        vectors: Tensor,
        bias: Tensor,
        logits: Tensor,
        size: int,
        generator: torch.Generator,
        cap: float | None = None,
    ) -> Self:
        """Draw `size` tokens for predictions with these `logits`, by priority sampling.

        Likely tokens are always in, and weighted sums are unbiased (Duffield et al. 2007).
        """
        if size >= len(bias):
            return cls(vectors, bias, torch.arange(len(bias), device=bias.device), bias, cap)
        importance = logits.softmax(-1).square_().sum(0).sqrt_().clamp(min=1e-20)
        draws = 1 - torch.rand(len(bias), generator=generator).to(bias.device)
        priorities, tokens = (importance / draws).topk(size + 1)
        tokens = tokens[:-1].sort().values
        stands_for = (priorities[-1] / importance[tokens]).clamp(min=1)
        return cls(vectors, bias, tokens, bias[tokens] + stands_for.log(), cap)

    def logits(self, normed: Stream) -> Float[Tensor, "row kept"]:
        """The weighted logits of the kept tokens, from the normalised last stream."""
        kept = self.vectors.index_select(0, self.tokens)
        products = (normed.to(kept.dtype) @ kept.T).float()
        if self.cap is None:
            return products + self.offsets
        # A token's bias goes under the cap, and its weight does not.
        bias = self.bias[self.tokens]
        return soft_capped(products + bias, self.cap) + (self.offsets - bias)
