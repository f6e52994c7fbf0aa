"""The transformer itself: one `Block`, and one `Engine.run` through the blocks.

Everything that runs the model goes through these two, apart from a circuit's masked run and plain hooks.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.engine.attention import AttentionRule, soft_capped
from optablate_lite.engine.batch import (
    MAX_TOKENS,
    Batch,
    HeadVectors,
    Stream,
    TokenRows,
    Tokens,
    batch_indices,
)
from optablate_lite.engine.kv_cache import KVCache
from optablate_lite.engine.layers import ACTIVATIONS, Affine, ScaledNorm, search_dtype

LogProbs = Float[Tensor, "scored vocab"]
# The places in a block where a value can be read or replaced, in order: the stream that enters it, the heads'
# z, attention's output, the neurons after their activation, the MLP's output, and the stream that leaves.
# As in TransformerLens, a sublayer's output is what it adds to the stream, after any norm that follows it.
Site = Literal["pre", "z", "attn", "neurons", "mlp", "post"]

# Which of a batch's rows a value has: all of them or, in the last block, only those that are scored.
KeptRows = slice | Int[Tensor, " row"]
ALL_ROWS = slice(None)

# Like a TransformerLens hook: `edit(layer, site, value, kept)` returns the value that the run goes on with.
Edit = Callable[[int, Site, Tensor, KeptRows], Tensor]

RECORDED_TOKENS = 640  # the size of a batch whose every activation is kept


def no_edit(layer: int, site: Site, value: Tensor, kept: KeptRows) -> Tensor:
    """The edit that changes nothing."""
    return value


@dataclass(frozen=True)
class Architecture:
    """All that a block needs to know beyond its weights. The defaults are GPT-2's."""

    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    d_vocab: int
    context: int  # the longest prompt, in tokens
    eps: float
    activation: str = "gelu_new"
    rms_norm: bool = False  # as in Llama, in place of layer norm
    parallel: bool = False  # as in GPT-NeoX, the MLP reads the block's input and not what attention added
    norm_before: bool = True  # whether the sublayers normalise what they read, which OLMo 2's do not
    # These two have an entry for each layer, or none at all. Frequencies may cover only a part of each head.
    rotary_frequencies: tuple[Float[Tensor, " pair"], ...] = ()
    sliding_windows: tuple[int | None, ...] = ()
    query_scale: float = 1.0  # on top of the usual 1 / √d_head
    score_cap: float | None = None  # Gemma 2's soft cap on attention's scores
    logit_cap: float | None = None  # and its soft cap on the logits

    def norm(self, stream: Stream) -> Stream:
        """Normalise each row. The norm's scale and shift have been folded into the next matrix."""
        norm = functional.rms_norm if self.rms_norm else functional.layer_norm
        return norm(stream, (self.d_model,), eps=self.eps)

    def sublayer_input(self, stream: Stream) -> Stream:
        """What attention's or the MLP's first matrices multiply, given the stream that they read."""
        return self.norm(stream) if self.norm_before else stream

    def attention_rule(self, layer: int) -> AttentionRule:
        """Which keys the layer's queries see, and how they score them."""
        return AttentionRule(self.sliding_windows[layer] if self.sliding_windows else None, self.score_cap)

    def rotate(self, layer: int, x: HeadVectors, positions: Int[Tensor, " row"]) -> HeadVectors:
        """Give queries or keys their rotary position embedding, if the model has one."""
        if not self.rotary_frequencies:
            return x
        frequencies = self.rotary_frequencies[layer]
        half = len(frequencies)
        angles = torch.outer(positions.float(), frequencies)[:, None]
        cos = angles.cos()
        sin = angles.sin()
        a, b, unrotated = x.split([half, half, self.d_head - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1)


@dataclass(frozen=True)
class Activations:
    """What one block computed. The names and values are TransformerLens's in compatibility mode."""

    z: HeadVectors  # each head's output, before W_O
    mid: Stream  # the residual stream after attention
    mlp: Stream  # the MLP's output
    post: Stream  # the residual stream after the block


@dataclass(frozen=True)
class Block:
    """One layer: attention, an MLP, and the way in which they join the residual stream."""

    layer: int
    architecture: Architecture
    query: Affine
    key_value: Affine
    attn_out: Affine
    head_out: Float[Tensor, "head d_head d_model"]  # the matrix of `attn_out`, head by head
    mlp_in: Affine
    mlp_gate: Affine | None
    mlp_out: Affine
    value_bias: Float[Tensor, "head d_head"]  # the model's own `hook_z` minus our z
    # Qwen3 and Gemma 3 normalise each head's query and key, and OLMo 2 those of all the heads together.
    query_norm: ScaledNorm | None = None
    key_norm: ScaledNorm | None = None
    # Gemma 2, Gemma 3 and OLMo 2 normalise each sublayer's output before they add it to the stream.
    attn_out_norm: ScaledNorm | None = None
    mlp_out_norm: ScaledNorm | None = None

    def __call__(
        self,
        stream: Stream,
        rows: TokenRows,
        edit: Edit = no_edit,
        only_scored: bool = False,
        cache: KVCache | None = None,
    ) -> Activations:
        """Run the block. With `only_scored`, the result has just the scored rows."""
        kept = rows.scored if only_scored else ALL_ROWS

        def edited(site: Site, value: Tensor) -> Tensor:
            return edit(self.layer, site, value, kept)

        def edited_mlp(mlp_input: Stream) -> Stream:
            return edited("mlp", self.mlp_output(edited("neurons", self.neurons(mlp_input))))

        stream = edit(self.layer, "pre", stream, ALL_ROWS)
        z = edited("z", self.heads(stream, rows, only_scored, cache))
        attention = edited("attn", self.attention_output(z))
        mid, mlp, post = self.join(stream[kept], attention, edited_mlp)
        return Activations(z, mid, mlp, edited("post", post))

    def heads(
        self, stream: Stream, rows: TokenRows, only_scored: bool = False, cache: KVCache | None = None
    ) -> HeadVectors:
        """Compute every head's z. The layer's keys and values are appended to `cache`."""
        architecture = self.architecture
        kept = rows.scored if only_scored else ALL_ROWS
        by_head = (-1, architecture.d_head)
        normed = architecture.sublayer_input(stream)
        q = self.query(normed[kept]).unflatten(1, by_head)
        k, v = self.key_value(normed).unflatten(1, by_head).chunk(2, dim=1)
        q = self.finished_queries(q, rows.positions[kept])
        k = self.finished_keys(k, rows.positions)
        if cache is not None:
            cache.append((k, v))
        return rows.attend(self.layer, architecture.attention_rule(self.layer), q, k, v, only_scored)

    def finished_queries(self, q: HeadVectors, positions: Int[Tensor, " row"]) -> HeadVectors:
        """Normalise and rotate the queries, as far as this model does either."""
        return self.architecture.rotate(self.layer, _through(self.query_norm, q), positions)

    def finished_keys(self, k: HeadVectors, positions: Int[Tensor, " row"]) -> HeadVectors:
        """Normalise and rotate the keys, as far as this model does either."""
        return self.architecture.rotate(self.layer, _through(self.key_norm, k), positions)

    def attention_output(self, z: HeadVectors) -> Stream:
        """Compute what attention adds to the stream, from every head's z."""
        return _through(self.attn_out_norm, self.attn_out(z.flatten(1)))

    def mlp(self, stream: Stream) -> Stream:
        """Compute the MLP's output from the stream that it reads."""
        return self.mlp_output(self.neurons(stream))

    def mlp_output(self, neurons: Float[Tensor, "row d_mlp"]) -> Stream:
        """Compute what the MLP adds to the stream, from its neurons."""
        return _through(self.mlp_out_norm, self.mlp_out(neurons))

    def neurons(self, stream: Stream) -> Float[Tensor, "row d_mlp"]:
        """Compute the MLP's neurons, after their activation, from the stream that it reads."""
        activation = ACTIVATIONS[self.architecture.activation]
        normed = self.architecture.sublayer_input(stream)
        if self.mlp_gate is None:
            return activation(self.mlp_in(normed))
        return activation(self.mlp_gate(normed)) * self.mlp_in(normed)

    def join(
        self, stream: Stream, attention: Stream, mlp: Callable[[Stream], Stream] | None = None
    ) -> tuple[Stream, Stream, Stream]:
        """Add attention's output to the stream, and then that of the block's MLP or of the given `mlp`.

        Returns the stream after attention, the MLP's output, and the stream after the block.
        """
        mid = stream + attention
        mlp_output = (mlp or self.mlp)(stream if self.architecture.parallel else mid)
        return mid, mlp_output, mid + mlp_output

    def after_change(self, clean: Activations, site: Site, change: Stream, kept: KeptRows) -> Stream:
        """The block's output, had the sublayer that holds `site` written `change` more than in a clean run.

        This is a shortcut for an edit of one value, which computes again only what reads that value.
        """
        if site == "mlp" or self.architecture.parallel:
            return clean.post[kept] + change
        return self.join(clean.mid[kept], change)[-1]

    @property
    def has_shortcut(self) -> bool:
        """Whether `after_change` holds, which takes sublayers that write to the stream linearly."""
        return not self.normalises_outputs

    @property
    def normalises_outputs(self) -> bool:
        """Whether a norm follows a sublayer, so that its output is no sum over its heads or neurons."""
        return self.attn_out_norm is not None or self.mlp_out_norm is not None

    def affine_maps(self) -> dict[str, Affine]:
        """The block's affine maps, by name."""
        return {name: part for name, part in vars(self).items() if isinstance(part, Affine)}

    def norm_scales(self) -> list[Tensor]:
        """The scales of the block's norms that were not folded into a matrix."""
        return [part.scale for part in vars(self).values() if isinstance(part, ScaledNorm)]


def _through(norm: ScaledNorm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


@dataclass(frozen=True)
class Weights:
    """A whole model's weights, as `weights.read_weights` prepares them."""

    embed: Float[Tensor, "vocab d_model"]  # as at `hook_embed`, so with Gemma's scale
    pos_embed: Float[Tensor, "pos d_model"] | None
    blocks: tuple[Block, ...]
    unembed: Affine  # its logits have yet to pass `Architecture.logit_cap`

    def in_precision(self, dtype: torch.dtype) -> "Weights":
        """The same weights, with every product taken in `dtype`."""
        blocks = []
        for block in self.blocks:
            maps = {name: affine.in_precision(dtype) for name, affine in block.affine_maps().items()}
            blocks.append(replace(block, **maps))  # type: ignore[arg-type]
        return replace(self, blocks=tuple(blocks), unembed=self.unembed.in_precision(dtype))


@dataclass(frozen=True)
class Recording:
    """Every activation of one run, at every row."""

    streams: list[Stream]  # the one that enters each layer, and then the last
    blocks: list[Activations]
    cache: KVCache

    def attention(self, layer: int) -> Stream:
        """What the layer's attention added to the stream."""
        return self.blocks[layer].mid - self.streams[layer]


@dataclass(frozen=True, eq=False)
class Engine:
    """A transformer in fp32, with no hooks and no gradients for its weights.

    `models.checked_engine` makes one from a TransformerLens model.
    """

    name: str
    architecture: Architecture
    weights: Weights
    bears_bf16: bool = True  # whether its predictions survive products in bf16
    memory_scale: float = 1.0  # of the usual size of batches and caches

    def run(
        self,
        rows: TokenRows,
        stream: Stream,
        start: int = 0,
        stop: int | None = None,
        edit: Edit = no_edit,
        record: Callable[[Activations], None] | None = None,
        cache: KVCache | None = None,
    ) -> Stream:
        """Run the blocks, from the `stream` that enters layer `start`.

        Args:
            stop: Return every row of the stream that enters this layer. By default the run goes to the end,
                and returns the last stream at the scored rows alone.
            edit: Changes values on the way.
            record: Is called with each block's activations.
            cache: Receives each layer's keys and values.
        """
        to_the_end = stop is None
        if to_the_end and start == self.n_layers:
            return stream[rows.scored]
        for block in self.blocks[start:stop]:
            # Nothing attends to the last block's output, so it is needed only where it is scored.
            only_scored = to_the_end and block is self.blocks[-1]
            activations = block(stream, rows, edit, only_scored, cache)
            if record is not None:
                record(activations)
            stream = activations.post
        return stream

    def recording(self, batch: Batch, stream: Stream | None = None) -> Recording:
        """Run a batch, from its own embeddings or from the given first `stream`, and keep everything."""
        first = self.embed(batch) if stream is None else stream
        blocks: list[Activations] = []
        cache: KVCache = []
        self.run(batch, first, stop=self.n_layers, record=blocks.append, cache=cache)
        return Recording([first, *(block.post for block in blocks)], blocks, cache)

    def embed(self, batch: Batch) -> Stream:
        """The first residual stream of a batch."""
        return self.add_positions(self.weights.embed[batch.tokens], batch.positions)

    def add_positions(self, embeddings: Stream, positions: Int[Tensor, " row"]) -> Stream:
        """The first residual stream, from token embeddings."""
        table = self.weights.pos_embed
        return embeddings if table is None else embeddings + table[positions]

    def logits(self, final: Stream) -> Float[Tensor, "scored vocab"]:
        """The next token's logits, up to a constant for each row, from the last residual stream."""
        return soft_capped(self.weights.unembed(self.architecture.norm(final)), self.architecture.logit_cap)

    def log_probs(self, final: Stream) -> LogProbs:
        """The next token's log-probabilities, from the last residual stream."""
        return self.logits(final).log_softmax(-1)

    def predict(self, batch: Batch) -> LogProbs:
        """The unedited model's log-probabilities at the scored rows."""
        return self.log_probs(self.run(batch, self.embed(batch)))

    def batches(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        """The indices of the prompts, in batches of a size that suits the device."""
        return batch_indices(prompts, int(self.memory_scale * MAX_TOKENS))

    def in_precision(self, dtype: torch.dtype) -> "Engine":
        """The same engine, with its products taken in `dtype`."""
        return self if dtype == torch.float32 else replace(self, weights=self.weights.in_precision(dtype))

    @cached_property
    def low_precision(self) -> "Engine":
        """The same engine in `search_dtype`, for numbers that only steer a search."""
        return self.in_precision(self.search_dtype)

    @property
    def search_dtype(self) -> torch.dtype:
        return search_dtype(self.device) if self.bears_bf16 else torch.float32

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.weights.blocks

    @property
    def device(self) -> torch.device:
        return self.weights.embed.device

    @property
    def n_layers(self) -> int:
        return self.architecture.n_layers

    @property
    def d_model(self) -> int:
        return self.architecture.d_model

    @property
    def d_vocab(self) -> int:
        return self.architecture.d_vocab

    @property
    def context(self) -> int:
        return self.architecture.context
