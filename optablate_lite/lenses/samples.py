"""Residual streams to fit and score lenses on, each computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryFile

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.engine.recording import MAX_TOKENS, Recording
from optablate_lite.engine.shortlist import Shortlist
from optablate_lite.lenses.lens import Translator

# Training samples are kept in memory, then in temporary files, and past both limits computed again.
CACHE_BYTES, DISK_BYTES = 4_000_000_000, 9_000_000_000
_SHARD = 128  # windows whose positions are shuffled together


def _recorded(
    engine: Engine, windows: Sequence[Tokens], positions: int
) -> Iterator[tuple[Recording, Tensor]]:
    """Runs, and their rows at the last so many positions."""
    size = max(1, int(engine.memory_scale * MAX_TOKENS) // len(windows[0]))
    for start in range(0, len(windows), size):
        batch = pack(windows[start : start + size], engine.device)
        yield Recording(engine, batch), batch.grid[:, -positions:].flatten()


class LastTokens:
    """Each layer's stream and attention output, `[layer, window, d_model]`, at the windows' last position."""

    def __init__(self, engine: Engine, windows: Sequence[Tokens]) -> None:
        found = [
            torch.stack([x[rows] for x in (*run.streams, *run.outputs["attn"])])
            for run, rows in _recorded(engine, windows, 1)
        ]
        self.engine = engine
        self.streams, self.attention = torch.cat(found, dim=1).split(engine.n_layers + 1)
        self._full = [engine.log_probs(part) for part in self.streams[-1].split(_SHARD)]

    def kl(self, translate: Translator, layer: int) -> Float[Tensor, " window"]:
        """KL(model ‖ lens)."""
        finals = translate(self.streams[layer]).split(_SHARD)
        kl = torch.cat(list(map(kl_divergence, self._full, map(self.engine.log_probs, finals))))
        if not kl.isfinite().all():
            raise ValueError(f"A lens's KL divergence is NaN or infinite at layer {layer}.")
        return kl


@dataclass(frozen=True)
class Samples:
    streams: dict[int, Stream]  # by layer, and the last; in bf16
    shortlist: Shortlist
    targets: Stream  # the mean of its unembedding vectors under the model's prediction

    def loss(self, engine: Engine, final: Stream) -> Tensor:
        """The mean KL up to a constant, with no second pass over the vocabulary for the model's side."""
        normed = engine.norm(final)
        return (self.shortlist.logits(normed).logsumexp(-1) - (normed * self.targets).sum(-1)).mean()

    @property
    def nbytes(self) -> int:
        held = (self.targets, self.shortlist.tokens, self.shortlist.offsets, *self.streams.values())
        return sum(x.nbytes for x in held)


def _on_disk(batches: Sequence[Samples]) -> list[Samples]:
    """With their streams mapped from a file that has no name, and so goes when they do."""
    streams = [stream for batch in batches for stream in batch.streams.values()]
    bits = torch.cat(streams).view(torch.int16).numpy()
    with TemporaryFile() as file:
        file.write(bits.data)
        file.flush()
        mapped = torch.from_numpy(np.memmap(file, bits.dtype, "c", shape=bits.shape)).view(torch.bfloat16)
    parts = iter(mapped.split(list(map(len, streams))))
    return [replace(batch, streams={layer: next(parts) for layer in batch.streams}) for batch in batches]


class TrainingSamples:
    """The last `positions` of each window, in batches that are the same for every lens and layer.

    A batch has about `size` samples, and a shortlist of so many `tokens`.
    """

    def __init__(
        self,
        engine: Engine,
        windows: Sequence[Tokens],
        layers: Sequence[int],
        positions: int,
        size: int,
        tokens: int,
    ) -> None:
        self.engine, self._windows, self._positions, self._tokens = engine, windows, positions, tokens
        self._layers, self._shards = [*layers, engine.n_layers], max(1, len(windows) // _SHARD)
        self._parts = max(1, len(windows) // self._shards * positions // size)
        self._kept: dict[int, list[Samples]] = {}
        self._latest: dict[int, list[Samples]] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return self._shards * self._parts

    def __getitem__(self, step: int) -> Samples:
        shard, part = divmod(step % len(self), self._parts)
        if shard not in self._kept and shard not in self._latest:
            found = self._shard(shard)
            self._bytes += sum(each.nbytes for each in found)
            in_memory = self.engine.memory_scale * CACHE_BYTES
            if self._bytes <= in_memory:
                self._kept[shard] = found
            elif self._bytes <= in_memory + DISK_BYTES and self.engine.device.type == "cpu":
                self._kept[shard] = _on_disk(found)
            else:
                self._latest = {shard: found}
        return (self._kept.get(shard) or self._latest[shard])[part]

    def first(self, count: int) -> Iterator[Samples]:
        """Enough batches for so many samples, or all of them."""
        return (self[step] for step in range(min(len(self), -(-count // len(self[0].targets)))))

    @cached_property
    def _vectors(self) -> Tensor:
        return self.engine.weights.unembed.weight.T.contiguous().to(self.engine.search_dtype)

    def _shard(self, shard: int) -> list[Samples]:
        start, stop = (len(self._windows) * i // self._shards for i in (shard, shard + 1))
        runs = _recorded(self.engine, self._windows[start:stop], self._positions)
        streams = torch.cat(
            [torch.stack([run.streams[i][rows] for i in self._layers]) for run, rows in runs], 1
        )
        generator, unembed, found = torch.Generator().manual_seed(shard), self.engine.weights.unembed, []
        for rows in torch.randperm(streams.shape[1], generator=generator).tensor_split(self._parts):
            normed = self.engine.norm(streams[-1, rows])
            shortlist = Shortlist.draw(self._vectors, unembed.bias, unembed(normed), self._tokens, generator)
            with torch.enable_grad():
                total = shortlist.logits(normed.requires_grad_()).logsumexp(-1).sum()
            kept = dict(zip(self._layers, streams[:, rows].bfloat16(), strict=True))
            found.append(Samples(kept, shortlist, torch.autograd.grad(total, normed)[0]))
        return found
