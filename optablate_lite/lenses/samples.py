"""The residual streams on which lenses are fitted and scored, each computed once.

A lens is scored at the last token of a window of text. It is trained on several positions of each window, and
each of those is one *sample*.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryFile

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.engine.batch import Stream, Tokens, pack
from optablate_lite.engine.transformer import RECORDED_TOKENS, Engine, Recording
from optablate_lite.lenses.lens import Translator
from optablate_lite.optimize.shortlist import Shortlist

# Training samples are kept in memory, then in temporary files, and past both limits are computed again.
MEMORY_BYTES = 4_000_000_000
DISK_BYTES = 9_000_000_000
_SHARD_WINDOWS = 128  # a *shard* is about so many windows, whose samples are shuffled together
_UNEMBEDDED_TOGETHER = 128  # windows, so that their logits stay small


def even_parts(windows: Sequence[Tokens], count: int) -> list[Sequence[Tokens]]:
    """Split the windows, in order, into so many parts of nearly one size."""
    bounds = [len(windows) * part // count for part in range(count + 1)]
    return [windows[start:stop] for start, stop in itertools.pairwise(bounds)]


def _recordings(
    engine: Engine, windows: Sequence[Tokens], positions: int
) -> Iterator[tuple[Recording, Int[Tensor, " row"]]]:
    """Run a few windows at a time. Yield each run, with the rows of its windows' last so many positions."""
    size = max(1, int(engine.memory_scale * RECORDED_TOKENS) // len(windows[0]))
    for start in range(0, len(windows), size):
        batch = pack(windows[start : start + size], engine.device)
        yield engine.recording(batch), batch.grid[:, -positions:].flatten()


class LastTokens:
    """What the model computes at the last token of some windows.

    Attributes:
        streams: `[layer + 1, window, d_model]`, the stream that enters each layer, and then the last.
        attention: `[layer, window, d_model]`, what each layer's attention adds.
    """

    def __init__(self, engine: Engine, windows: Sequence[Tokens]) -> None:
        streams = []
        attention = []
        for run, rows in _recordings(engine, windows, positions=1):
            streams.append(torch.stack([stream[rows] for stream in run.streams]))
            attention.append(torch.stack([run.attention(layer)[rows] for layer in range(engine.n_layers)]))
        self.engine = engine
        self.streams = torch.cat(streams, dim=1)
        self.attention = torch.cat(attention, dim=1)

    def kl(self, translate: Translator, layer: int) -> Float[Tensor, " window"]:
        """Compute KL(model ‖ lens), for a lens that reads the stream which enters `layer`."""
        finals = translate(self.streams[layer]).split(_UNEMBEDDED_TOGETHER)
        pairs = zip(self._model_log_probs, finals, strict=True)
        kl = torch.cat([kl_divergence(model, self.engine.log_probs(final)) for model, final in pairs])
        if not kl.isfinite().all():
            raise ValueError(f"A lens's KL divergence is NaN or infinite at layer {layer}.")
        return kl

    @cached_property
    def _model_log_probs(self) -> list[Float[Tensor, "window vocab"]]:
        return [self.engine.log_probs(final) for final in self.streams[-1].split(_UNEMBEDDED_TOGETHER)]


@dataclass(frozen=True)
class SampleBatch:
    """The samples of one training step."""

    streams: dict[int, Stream]  # in bf16, by the layer that each enters; the last is under `n_layers`
    shortlist: Shortlist
    # What the loss needs of the model's prediction p. That is Σ pᵢuᵢ, over the tokens' unembedding vectors u.
    # But where the logits are capped, it is the last stream after the norm, from which p is computed again.
    prediction: Stream

    def __len__(self) -> int:
        return len(self.prediction)

    def stream(self, layer: int) -> Stream:
        """Return the stream that enters a layer, in fp32."""
        return self.streams[layer].float()

    def loss(self, engine: Engine, final: Stream) -> Float[Tensor, ""]:
        """Compute the mean KL(model ‖ lens) over the shortlist, up to a constant.

        With x the lens's `final` stream after the norm, KL = logsumexp(logits(x)) − x · Σ pᵢuᵢ + constant.
        So the model's side needs no second pass over the vocabulary, unless a cap bends the logits.
        """
        normed = engine.architecture.norm(final)
        logits = self.shortlist.logits(normed)
        if self.shortlist.cap is not None:
            return functional.cross_entropy(logits, self.shortlist.logits(self.prediction).softmax(-1))
        return (logits.logsumexp(-1) - (normed * self.prediction).sum(-1)).mean()

    @property
    def nbytes(self) -> int:
        held = (self.prediction, self.shortlist.tokens, self.shortlist.offsets, *self.streams.values())
        return sum(tensor.nbytes for tensor in held)


class TrainingSamples:
    """The batches of training, which are the same for every lens and layer, and come round in a cycle.

    Args:
        layers: Those whose streams are kept, with the last stream.
        positions: The last so many of each window are samples.
        batch_size: About how many samples a batch has.
        shortlist: How many tokens a batch's shortlist has.
    """

    def __init__(
        self,
        engine: Engine,
        windows: Sequence[Tokens],
        layers: Sequence[int],
        positions: int,
        batch_size: int,
        shortlist: int,
    ) -> None:
        self.engine = engine
        self._layers = [*layers, engine.n_layers]
        self._positions = positions
        self._shortlist = shortlist
        self._shards = even_parts(windows, max(1, len(windows) // _SHARD_WINDOWS))
        self._batches_per_shard = max(1, len(windows) // len(self._shards) * positions // batch_size)
        self._kept: dict[int, list[SampleBatch]] = {}  # by shard
        self._latest: dict[int, list[SampleBatch]] = {}  # the latest shard for which there was no room
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._shards) * self._batches_per_shard

    def __getitem__(self, index: int) -> SampleBatch:
        shard, place = divmod(index % len(self), self._batches_per_shard)
        if shard not in self._kept and shard not in self._latest:
            self._store(shard, self._compute(shard))
        return (self._kept.get(shard) or self._latest[shard])[place]

    def first(self, samples: int) -> Iterator[SampleBatch]:
        """Yield enough batches for so many samples, or else all of them."""
        wanted = math.ceil(samples / len(self[0]))
        return (self[index] for index in range(min(len(self), wanted)))

    def _store(self, shard: int, batches: list[SampleBatch]) -> None:
        self._bytes += sum(batch.nbytes for batch in batches)
        in_memory = self.engine.memory_scale * MEMORY_BYTES
        if self._bytes <= in_memory:
            self._kept[shard] = batches
        elif self._bytes <= in_memory + DISK_BYTES and self.engine.device.type == "cpu":
            self._kept[shard] = _on_disk(batches)
        else:
            self._latest = {shard: batches}

    def _compute(self, shard: int) -> list[SampleBatch]:
        """Run the model on a shard's windows, and deal their samples into batches."""
        streams = self._streams(self._shards[shard])
        generator = torch.Generator().manual_seed(shard)
        shuffled = torch.randperm(streams.shape[1], generator=generator)
        dealt = shuffled.tensor_split(self._batches_per_shard)
        return [self._batch(streams[:, chosen], generator) for chosen in dealt]

    def _streams(self, windows: Sequence[Tokens]) -> Float[Tensor, "layer sample d_model"]:
        parts = []
        for run, rows in _recordings(self.engine, windows, self._positions):
            parts.append(torch.stack([run.streams[layer][rows] for layer in self._layers]))
        return torch.cat(parts, dim=1)

    def _batch(
        self, streams: Float[Tensor, "layer sample d_model"], generator: torch.Generator
    ) -> SampleBatch:
        engine = self.engine
        bias = engine.weights.unembed.bias
        cap = engine.architecture.logit_cap
        shortlist = Shortlist.draw(
            self._unembedding, bias, engine.logits(streams[-1]), self._shortlist, generator, cap
        )
        by_layer = dict(zip(self._layers, streams.bfloat16(), strict=True))
        normed = engine.architecture.norm(streams[-1])
        if cap is not None:
            return SampleBatch(by_layer, shortlist, normed)
        with torch.enable_grad():
            # The gradient of logsumexp(logits(x)) is Σ pᵢuᵢ.
            log_normalizers = shortlist.logits(normed.requires_grad_()).logsumexp(-1)
            (expected_vectors,) = torch.autograd.grad(log_normalizers.sum(), normed)
        return SampleBatch(by_layer, shortlist, expected_vectors)

    @cached_property
    def _unembedding(self) -> Float[Tensor, "vocab d_model"]:
        return self.engine.weights.unembed.weight.T.contiguous().to(self.engine.search_dtype)


def _on_disk(batches: Sequence[SampleBatch]) -> list[SampleBatch]:
    """Return the batches with their streams mapped from a file that has no name, and so goes when they do."""
    streams = [stream for batch in batches for stream in batch.streams.values()]
    bits = torch.cat(streams).view(torch.int16).numpy()  # NumPy has no bf16
    with TemporaryFile() as file:
        file.write(bits.data)
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, bits.dtype, "c", shape=bits.shape)).view(torch.bfloat16)
    parts = iter(mapped.split([len(stream) for stream in streams]))
    return [replace(batch, streams={layer: next(parts) for layer in batch.streams}) for batch in batches]
