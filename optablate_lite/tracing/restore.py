"""A run with a corrupted subject, in which a window of attention or MLP outputs takes its clean values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
    def __init__(self, engine: Engine, facts: Sequence[Fact], dtype: torch.dtype = torch.float32) -> None:
        """Outputs are kept in `dtype`, which loses nothing if the engine multiplies in it."""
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
        self._last_tokens = self.suffixes(replace(self.prefix, lengths=self.lengths - 1))  # never to attend
        kept, self._index = self.at["last"] | self.at["all_subject"], torch.zeros_like(batch.grid)
        rows, self._index[kept] = batch.grid[kept].unique(return_inverse=True)
        self._outputs = {site: [x[rows].to(dtype) for x in outputs] for site, outputs in run.outputs.items()}
        held = [self._outputs["attn"], self._outputs["mlp"], *self.prefix.memory]
        self.nbytes = sum(x.nbytes for group in held for x in group)

    def suffixes(self, past: Past) -> Suffixes:
        return Suffixes(past, (self.lengths - past.lengths)[:, None])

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
        """max(0, p_clean − p), running on from layer `first`. The `windows` are of one position."""
        run = _Branches(self, rows, windows)
        for layer in range(first, engine.n_layers):
            z = engine.heads(layer, stream, run.rows, last_only := layer == engine.n_layers - 1)
            if last_only:
                stream, run.rows = stream[run.rows.last], self._last_tokens.copied([0] * run.count)[0]
            stream, attn = run.restore(
                "attn", layer, stream, engine.weights.blocks[layer].attn_out(z.flatten(1))
            )
            mid = stream + attn
            mlp = run.unless_restored(
                "mlp", layer, partial(engine.mlp, layer), stream if engine.parallel else mid
            )
            mid, mlp = run.restore("mlp", layer, mid, mlp)
            stream = mid + mlp
        p = engine.log_probs(stream).gather(1, self._answers[run.rows.prefixes, None]).exp()
        if not p.isfinite().all():
            raise ValueError("The answer's probability is NaN once the subject is corrupted.")
        return (self.p[:, None] - p.view(len(self.p), -1)[:, run.endings]).clamp(min=0)

    def output(self, site: str, layer: int, rows: Suffixes) -> Stream:
        """Meaningless but at the subject and the last token."""
        return self._outputs[site][layer][self._index[rows.prefixes, rows.positions]].float()


class _Branches:
    """Windows share one ending of each fact for as long as they have restored the same outputs."""

    def __init__(self, clean: CleanFacts, rows: Suffixes, windows: Sequence[Window]) -> None:
        (position,) = {window.position for window in windows}
        self._clean, self._windows, self._at = clean, windows, clean.at[position]
        self.rows, self.endings = rows, [0] * len(windows)

    @property
    def count(self) -> int:
        return 1 + max(self.endings)

    def restore(self, site: str, layer: int, stream: Stream, output: Stream) -> tuple[Stream, Stream]:
        """Both in the rows of the endings that there are afterwards."""
        keys = list(zip(self.endings, self._restoring(site, layer), strict=True))
        kinds = list(dict.fromkeys(keys))
        parents, active = zip(*kinds, strict=True)
        if len(kinds) > self.count:
            self.rows, origin = self.rows.copied(parents)
            self.endings, stream, output = list(map(kinds.index, keys)), stream[origin], output[origin]
        if not any(active):
            return stream, output
        chosen = self._places() & self._at.new_tensor(active)[self.rows.endings]
        return stream, torch.where(chosen[:, None], self._clean.output(site, layer, self.rows), output)

    def unless_restored(self, site: str, layer: int, by_row: Callable[[Stream], Stream], x: Stream) -> Stream:
        """`by_row(x)`, but 0 in the rows that every window will overwrite."""
        if not all(self._restoring(site, layer)):
            return by_row(x)
        free, output = ~self._places(), torch.zeros_like(x)
        return output.index_put((free,), by_row(x[free])) if free.any() else output

    def _restoring(self, site: str, layer: int) -> list[bool]:
        return [site in window.sites and layer in window.layers for window in self._windows]

    def _places(self) -> Tensor:
        return self._at[self.rows.prefixes, self.rows.positions]


def parts(facts: Sequence[Fact]) -> list[list[Fact]]:
    """Batches of bounded size, with each template's facts together."""
    return [[facts[i] for i in chosen] for chosen in batch_indices([f.template for f in facts], MAX_TOKENS)]
