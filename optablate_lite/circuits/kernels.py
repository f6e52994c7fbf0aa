"""The operations on every cell's residual stream, whose time goes by the number of edges that are kept."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.circuits.cells import Cells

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


def by_node(
    streams: Streams, cells: Cells, matrices: Float[Tensor, "node d_in d_out"], out: Streams | None = None
) -> Streams:
    """Each cell's stream times its node's matrix."""
    out = streams.new_empty(len(streams), matrices.shape[-1]) if out is None else out
    counts = cells.counts
    for node, (own, into) in enumerate(zip(streams.split(counts), out.split(counts), strict=True)):
        if counts[node]:
            torch.mm(own, matrices[node], out=into)
    return out
