"""What the model and its lenses answer to queries that share a prefix, from one forward pass."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import MAX_TOKENS, Tokens, pack
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.suffixes import Memory, Past, Suffixes


def last_streams(
    engine: Engine, prefix: Tokens, queries: Sequence[Tokens]
) -> Float[Tensor, "layer+1 query d_model"]:
    """The stream that enters each layer, and the final one, at each query's last token."""
    batch, memory = pack([prefix], engine.device), Memory()
    stream = engine.embed(batch)
    for layer in range(engine.n_layers):
        stream = engine.block(layer, stream, batch, layer == engine.n_layers - 1, memory).post
    past, found = Past(memory, batch.grid, batch.real.sum(1)), []
    size = max(1, int(engine.memory_scale * 2 * MAX_TOKENS) // max(map(len, queries)))
    for part in (queries[start : start + size] for start in range(0, len(queries), size)):
        rows, tokens = _tree(past, part)
        stream, streams = engine.place(engine.weights.embed[tokens], rows.positions), []
        for layer in range(engine.n_layers):
            streams.append(stream[rows.last])
            stream = engine.block(layer, stream, rows, layer == engine.n_layers - 1).post
        found.append(torch.stack([*streams, stream]))
    return torch.cat(found, dim=1)


def _tree(past: Past, queries: Sequence[Tokens]) -> tuple[Suffixes, list[int]]:
    """The rows and their tokens. Queries that start alike, as a template makes them, share those rows."""
    nodes, alike = dict[tuple[int, int], int](), []
    for query in queries:
        node = -1
        for token in query:
            alike.append(node := nodes.setdefault((node, token), len(nodes)))
    tensor = past.lengths.new_tensor
    return Suffixes(past, tensor([list(map(len, queries))]), tensor(alike)), [token for _, token in nodes]


def among_labels(
    engine: Engine, finals: Float[Tensor, "*query d_model"], labels: list[int]
) -> Float[Tensor, "*query label"]:
    """Log-probabilities of the labels' first tokens, renormalised."""
    unembed = engine.weights.unembed
    found = (engine.norm(finals) @ unembed.weight[:, labels] + unembed.bias[labels]).log_softmax(-1)
    if not found.isfinite().all():
        raise ValueError("The labels' probabilities are NaN or infinite.")
    return found
