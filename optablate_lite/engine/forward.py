"""The forward pass, a block at a time, on packed rows."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.engine.activations import ACTIVATIONS
from optablate_lite.engine.affine import search_dtype
from optablate_lite.engine.batch import MAX_TOKENS, Batch, Heads, Tokens, batch_indices
from optablate_lite.engine.components import Component
from optablate_lite.engine.suffixes import Memory, Suffixes
from optablate_lite.engine.targets import Target, components
from optablate_lite.engine.weights import Model, context, read_weights

Stream = Float[Tensor, "row d_model"]
Rows = Batch | Suffixes
Final = Float[Tensor, "prompt d_model"]  # the last residual stream, at each prompt's last token


@dataclass(frozen=True)
class BlockState:
    """What one block computed."""

    z: Heads
    mid: Stream  # after attention
    mlp: Stream  # the MLP's output
    post: Stream  # after the block

    def value(self, component: Component) -> Float[Tensor, "row width"]:
        return self.mlp if component.head is None else self.z[:, component.head]


class Engine:
    """A GPT-2, GPT-NeoX or Llama-style transformer in fp32, with no hooks and no weight gradients."""

    def __init__(self, model: Model) -> None:
        cfg = model.cfg
        self.weights = read_weights(model)
        self.device = self.weights.embed.device
        self.name: str = cfg.model_name
        self.n_layers: int = cfg.n_layers
        self.context = context(model)
        self.n_heads: int = cfg.n_heads
        self.d_head: int = cfg.d_head
        self.d_model: int = cfg.d_model
        self.d_vocab: int = len(self.weights.unembed.bias)
        self.eps: float = cfg.eps
        self.parallel: bool = cfg.parallel_attn_mlp
        self.memory_scale = 1.0  # of the usual size of batches and caches
        self._bears_bf16 = True
        self._activation = ACTIVATIONS[cfg.act_fn]
        # The model's own rotary frequencies, which may be scaled, or cover only a share of each head.
        buffers = model.original_model.named_buffers()
        self._frequencies = next(
            (x.float().clone() for name, x in buffers if name.endswith(".inv_freq")), None
        )

    def width(self, target: Target) -> int:
        return sum(self.d_model if part.head is None else self.d_head for part in components(target))

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def checksum(self) -> list[float]:
        return self.weights.checksum()

    def batches(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        """The indices of the prompts, in batches of a size that suits the device."""
        return batch_indices(prompts, int(self.memory_scale * MAX_TOKENS))

    def embed(self, batch: Batch) -> Stream:
        return self.place(self.weights.embed[batch.tokens], batch.positions)

    def place(self, embeddings: Stream, positions: Tensor) -> Stream:
        """The first residual stream, from token embeddings."""
        table = self.weights.pos_embed
        return embeddings if table is None else embeddings + table[positions]

    def block(
        self, layer: int, stream: Stream, batch: Rows, last_only: bool = False, memory: Memory | None = None
    ) -> BlockState:
        """Run one block; with `last_only`, the result has one row a prompt, for its last token."""
        z = self.heads(layer, stream, batch, last_only, memory)
        if last_only:
            stream = stream[batch.last]
        mid = self.weights.blocks[layer].attn_out(z.flatten(1)).add_(stream)
        mlp = self.mlp(layer, stream if self.parallel else mid)
        return BlockState(z, mid, mlp, mid + mlp)

    def mlp(self, layer: int, stream: Stream) -> Stream:
        block, x = self.weights.blocks[layer], self.norm(stream)
        if block.mlp_gate is None:
            return block.mlp_out(self._activation(block.mlp_in(x)))
        return block.mlp_out(self._activation(block.mlp_gate(x)) * block.mlp_in(x))

    def run_from(self, layer: int, stream: Stream, batch: Rows) -> Final:
        """Run blocks `layer` to the last on the stream that enters `layer`."""
        if layer == self.n_layers:
            return stream[batch.last]
        for later in range(layer, self.n_layers):
            stream = self.block(later, stream, batch, last_only=later == self.n_layers - 1).post
        return stream

    def run_replaced(
        self, component: Component, value: Float[Tensor, "row width"], clean: BlockState, batch: Batch
    ) -> Final:
        """The rest of the run, had `component` taken `value` at every position but the first."""
        layer, head = component.layer, component.head
        last_block = layer == self.n_layers - 1
        rows = batch.last if last_block else slice(None)
        change = ((value - clean.value(component)) * (batch.positions > 0)[:, None])[rows]
        if head is not None:
            change = change @ self.weights.blocks[layer].head_out[head]
        if head is None or self.parallel:
            stream = clean.post[rows] + change
        else:
            stream = clean.mid[rows] + change
            stream = stream + self.mlp(layer, stream)
        return stream if last_block else self.run_from(layer + 1, stream, batch)

    def run_together(
        self, values: Mapping[Component, Tensor], first: int, stream: Stream, batch: Batch
    ) -> Final:
        """From the `stream` that enters layer `first`, with `values` at every position but the first."""
        later, end = (batch.positions > 0)[:, None], 1 + max(component.layer for component in values)
        for layer in range(first, end):
            z = self.heads(layer, stream, batch)
            given = [values.get(Component(layer, head), own) for head, own in enumerate(z.unbind(1))]
            mid = stream + self.weights.blocks[layer].attn_out(
                torch.where(later, torch.cat(given, 1), z.flatten(1))
            )
            mlp = self.mlp(layer, stream if self.parallel else mid)
            stream = mid + torch.where(later, values.get(Component(layer), mlp), mlp)
        return self.run_from(end, stream, batch)

    def log_probs(self, final: Final) -> Float[Tensor, "prompt vocab"]:
        return self.weights.unembed(self.norm(final)).log_softmax(-1)

    def norm(self, stream: Stream) -> Stream:
        norm = functional.rms_norm if self.weights.rms else functional.layer_norm
        return norm(stream, (self.d_model,), eps=self.eps)

    def heads(
        self, layer: int, stream: Stream, rows: Rows, last_only: bool = False, memory: Memory | None = None
    ) -> Heads:
        """Every head's z. The layer's keys and values are added to `memory`."""
        block, x, heads = self.weights.blocks[layer], self.norm(stream), (-1, self.d_head)
        q = block.query(x[rows.last] if last_only else x).unflatten(1, heads)
        k, v = block.key_value(x).unflatten(1, heads).chunk(2, dim=1)
        q = self.rotate(q, rows.positions[rows.last] if last_only else rows.positions)
        k = self.rotate(k, rows.positions)
        if memory is not None:
            memory.append((k, v))
        return rows.attend(layer, q, k, v, last_only)

    @property
    def search_dtype(self) -> torch.dtype:
        return search_dtype(self.device) if self._bears_bf16 else torch.float32

    def forgo_bf16(self) -> None:
        """From now on, searches and gradients are in fp32 too."""
        self._bears_bf16, self.weights = False, self.weights.rounded(torch.float32)

    def rounded(self, dtype: torch.dtype) -> "Engine":
        """The same engine, with its products taken in `dtype`."""
        engine = copy.copy(self)
        if dtype != torch.float32:
            engine.weights = self.weights.rounded(dtype)
        return engine

    @cached_property
    def rough(self) -> "Engine":
        """The same engine in `search_dtype`, for numbers that only steer."""
        return self.rounded(self.search_dtype)

    def rotate(self, x: Heads, positions: Tensor) -> Heads:
        if self._frequencies is None:
            return x
        half = len(self._frequencies)
        angles = torch.outer(positions.float(), self._frequencies)[:, None]
        cos, sin = angles.cos(), angles.sin()
        a, b, rest = x.split([half, half, self.d_head - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)
