"""The two operations on every destination's residual stream, written to touch each stream only once."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

Streams = Float[Tensor, "node row d_model"]


def mix(weights: Float[Tensor, "prompt sum node"], owners: Int[Tensor, " row"], streams: Streams) -> Streams:
    """Weighted sums of the first `streams`, each row with the weights of the prompt that owns it.

    The time goes by the number of weights that are not 0, and in a circuit nearly all are.
    """
    weights, (_, rows, width) = weights.transpose(0, 1), streams.shape
    used = weights != 0
    counts = used.sum(-1)
    firsts = counts.flatten().cumsum(0).view_as(counts) - counts  # of each list of nonzero weights
    counts, firsts = counts[:, owners].flatten(), firsts[:, owners].flatten()
    offsets, bags = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    picks = torch.arange(len(bags), device=bags.device) + (firsts - offsets)[bags]
    cells = used.nonzero()[:, 2][picks] * rows + bags % rows
    sums = functional.embedding_bag(
        cells, streams.view(-1, width), offsets, mode="sum", per_sample_weights=weights[used][picks]
    )
    return sums.view(-1, rows, width)


class NormedProduct(torch.autograd.Function):
    """RMS norm, then each node's own matrix. On a centred stream, that is layer norm.

    The norm scales the narrow product, so the wide normalised stream is never formed.
    """

    @staticmethod
    def forward(ctx: Any, x: Streams, weight: Float[Tensor, "node d_model d_head"], eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).float() ** 2 / x.shape[-1] + eps).rsqrt()
        product = (x @ weight) * scale
        ctx.save_for_backward(x, weight, scale, product)
        return product

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale, product = ctx.saved_tensors
        along = (gradients[0] * product).sum(-1, keepdim=True) * scale**2 / x.shape[-1]
        through = (gradients[0] * scale).to(x.dtype) @ weight.mT
        return through.addcmul_(x, along.to(x.dtype), value=-1), None, None
