"""A run with a corrupted subject, in which a window of attention or MLP outputs takes its clean values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import batch_indices, pack
from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.engine.recording import MAX_TOKENS, Recording
from optablate_lite.engine.suffixes import Past, Suffixes
from optablate_lite.tasks.facts import Fact

SITES = ("attn", "mlp")
POSITIONS = ("last", "last_subject", "all_subject")

Embeddings = Float[Tensor, "fact pos d_model"]  # of the tokens, without their positions


@dataclass(frozen=True)
class Window:
    """The outputs that are restored."""

    sites: tuple[str, ...]
    position: str
    layers: range

    @classmethod
    def around(cls, site: str, position: str, size: int, layer: int, n_layers: int) -> "Window":
        return cls((site,), position, range(max(0, layer - size // 2), min(n_layers, layer + size // 2 + 1)))


NOTHING = Window((), "last", range(0))


class CleanFacts:
    """What a corrupted run needs of the clean one: the subject's prefix, and what may be restored."""

    @torch.no_grad()
    def __init__(self, engine: Engine, facts: Sequence[Fact]) -> None:
        self.facts, batch = facts, pack([fact.tokens for fact in facts], engine.device)
        self.tokens, run = batch.tokens[batch.grid], Recording(engine, batch)
        columns = [(f.subject.start, f.subject.stop, len(f.tokens), f.answer) for f in facts]
        first, stop, self.lengths, self._answers = torch.tensor(columns, device=engine.device).T
        self.p = engine.log_probs(run.streams[-1][batch.last]).gather(1, self._answers[:, None])[:, 0].exp()
        self.prefix = Past.of(run.memory, batch, first)

        self.starts = {"last": self.lengths - 1, "last_subject": stop - 1, "all_subject": first}
        stops = {"last": self.lengths, "last_subject": stop, "all_subject": stop}
        along = torch.arange(self.tokens.shape[1], device=engine.device)
        self.at = {p: (self.starts[p][:, None] <= along) & (along < stops[p][:, None]) for p in POSITIONS}
        kept, self._index = self.at["last"] | self.at["all_subject"], torch.zeros_like(batch.grid)
        rows, self._index[kept] = batch.grid[kept].unique(return_inverse=True)
        self._outputs = {site: [x[rows] for x in outputs] for site, outputs in run.outputs.items()}
        held = [self._outputs["attn"], self._outputs["mlp"], *self.prefix.memory]
        self.nbytes = sum(x.nbytes for group in held for x in group)

    def suffixes(self, past: Past, copies: int) -> Suffixes:
        return Suffixes(past, (self.lengths - past.lengths)[:, None].expand(-1, copies))

    def without_subjects(self, position: str) -> Suffixes:
        """From the subject on, with one vector for all. Until `position`, one template's facts look alike."""
        keys = [
            (-1,) * start + (index,) * (len(fact.tokens) - start)
            for index, (fact, start) in enumerate(
                zip(self.facts, self.starts[position].tolist(), strict=True)
            )
        ]
        batch = pack([fact.template for fact in self.facts], self.lengths.device, keys)
        later = batch.real & (batch.positions[batch.grid] >= self.prefix.lengths[:, None])
        return Suffixes(self.prefix, (self.lengths - self.prefix.lengths)[:, None], batch.grid[later])

    def lost(
        self, engine: Engine, first: int, stream: Stream, rows: Suffixes, windows: Sequence[Window]
    ) -> Float[Tensor, "fact window"]:
        """max(0, p_clean − p), running on from layer `first` with a copy of each fact for each window."""
        index = self._index[rows.prefixes, rows.positions]
        places = torch.stack([self.at[w.position] for w in windows])[
            rows.endings, rows.prefixes, rows.positions
        ]

        def restore(site: str, layer: int, output: Stream, kept: Tensor | slice) -> Stream:
            if not any(active := [site in w.sites and layer in w.layers for w in windows]):
                return output
            chosen = (places & places.new_tensor(active)[rows.endings])[kept, None]
            return torch.where(chosen, self._outputs[site][layer][index[kept]], output)

        for layer in range(first, engine.n_layers):
            last_only = layer == engine.n_layers - 1
            z, kept = engine.heads(layer, stream, rows, last_only), rows.last if last_only else slice(None)
            mid = stream[kept] + restore(
                "attn", layer, engine.weights.blocks[layer].attn_out(z.flatten(1)), kept
            )
            stream = mid + restore(
                "mlp", layer, engine.mlp(layer, stream[kept] if engine.parallel else mid), kept
            )
        answers = self._answers.repeat_interleave(len(windows))[:, None]
        p = engine.log_probs(stream).gather(1, answers).exp().view(-1, len(windows))
        if not p.isfinite().all():
            raise ValueError("The answer's probability is NaN once the subject is corrupted.")
        return (self.p[:, None] - p).clamp(min=0)


def parts(facts: Sequence[Fact]) -> list[list[Fact]]:
    """Batches of bounded size, with each template's facts together."""
    return [[facts[i] for i in chosen] for chosen in batch_indices([f.template for f in facts], MAX_TOKENS)]
