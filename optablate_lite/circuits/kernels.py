"""The operations on every cell's residual stream, whose time goes by the number of edges that are kept."""

import itertools

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.circuits.cells import Cells
from optablate_lite.engine.affine import multiplier

Streams = Float[Tensor, "cell width"]


def mix(
    weights: Float[Tensor, "prompt sum node"],
    owners: Int[Tensor, " row"],
    sums: Cells,
    numbers: Int[Tensor, "node row"],
    streams: Streams,
) -> Streams:
    """For each cell of `sums`, the weighted sum of the `streams` in its row, by its owner's weights."""
    if weights.shape[1] > 1 and torch.equal(
        weights, weights[:, :1].expand_as(weights)
    ):  # as in a whole graph
        once = Cells.where((sums.numbers > 0).any(0, keepdim=True))
        return mix(weights[:, :1], owners, once, numbers, streams).index_select(
            0, once.numbers[0, sums.rows] - 1
        )
    used = weights != 0
    counts = used.sum(-1).flatten()
    lists = owners[sums.rows] * weights.shape[1] + sums.nodes  # each cell's list of nonzero weights
    firsts, counts = (counts.cumsum(0) - counts)[lists], counts[lists]
    offsets, bags = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    picks = torch.arange(len(bags), device=bags.device) + (firsts - offsets).index_select(0, bags)
    found = used.nonzero(as_tuple=True)
    places = found[2].index_select(0, picks) * numbers.shape[1] + sums.rows.index_select(0, bags)
    shares = weights[found].to(streams.dtype).index_select(0, picks)
    return functional.embedding_bag(
        numbers.take(places), streams, offsets, mode="sum", per_sample_weights=shares
    )


def dots(
    left: Streams, of_left: Int[Tensor, " pair"], right: Streams, of_right: Int[Tensor, " pair"]
) -> Tensor:
    """`left[of_left[i]] · right[of_right[i]]` for each `i`, without a copy of either."""
    kernel = torch.ops.aten._embedding_bag_per_sample_weights_backward
    products: Tensor = kernel(left, right, of_right, of_left[:1], of_left, 0)
    return products.float()


class ByNode:
    """Multiplies each cell's stream by its node's matrix."""

    def __init__(self, matrices: Float[Tensor, "node d_in d_out"]) -> None:
        self._maps, self._width = list(map(multiplier, matrices)), matrices.shape[-1]

    def __call__(
        self, streams: Streams, cells: Cells, out: Streams | None = None, keep: Tensor | None = None
    ) -> Streams:
        """Writes the products to `out`. With `keep`, a factor for each cell, that is `keep · out` + them."""
        out = streams.new_empty(len(streams), self._width, dtype=torch.float32) if out is None else out
        for times, (start, stop) in zip(self._maps, itertools.pairwise(cells.bounds), strict=True):
            if stop > start:
                own = slice(start - cells.bounds[0], stop - cells.bounds[0])
                product, into = times(streams[own]), out[own]
                if keep is None:
                    into.copy_(product)
                else:  # while the product is still in the cache
                    torch.addcmul(product, into, keep[own], out=into)
        return out
