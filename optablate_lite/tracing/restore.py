"""A run with a corrupted subject, in which a window of attention or MLP outputs takes its clean values.

What is measured is the probability *lost*: max(0, p_clean − p), where p is that of the fact's answer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from optablate_lite.data.facts import Fact
from optablate_lite.engine.batch import Stream, batch_indices, pack, private_keys
from optablate_lite.engine.kv_cache import Prefixes, Suffixes
from optablate_lite.engine.transformer import RECORDED_TOKENS, Block, Engine

SITES = ("attn", "mlp")
POSITIONS = ("last", "last_subject", "all_subject")
_MAX_ENDINGS = 512  # in one run, so that their logits stay small

Embeddings = Float[Tensor, "fact pos d_model"]  # of the tokens, before positions are added
LostByWindow = Float[Tensor, "fact window"]


@dataclass(frozen=True)
class Window:
    """The outputs that are restored: those of these sites, at one of the POSITIONS, in these layers."""

    sites: tuple[str, ...]
    position: str
    layers: range

    @classmethod
    def around(cls, site: str, position: str, size: int, layer: int, n_layers: int) -> Self:
        """The window of `size` layers that is centred on `layer`, and cut off at the model's ends."""
        reach = size // 2
        return cls((site,), position, range(max(0, layer - reach), min(n_layers, layer + reach + 1)))

    def sites_in(self, layer: int) -> tuple[str, ...]:
        """The sites that it restores in this layer."""
        return self.sites if layer in self.layers else ()


NOTHING = Window((), "last", range(0))


def batches_of_facts(facts: Sequence[Fact]) -> list[list[Fact]]:
    """Split facts into batches that are small enough to record, with each template's facts together."""
    batches = batch_indices([fact.template for fact in facts], RECORDED_TOKENS)
    return [[facts[index] for index in chosen] for chosen in batches]


class CleanFacts:
    """A batch of facts, with all that a corrupted run needs of their clean run.

    Args:
        dtype: In which outputs are kept. That loses nothing if the engine multiplies in it too.

    Attributes:
        p_clean: `[fact]`, the probability of each answer.
        before_subject: The keys and values of the tokens before the subject, which no corruption changes.
        starts: For each of the POSITIONS, `[fact]`: the first token at which outputs are restored.
        at: For each of the POSITIONS, `[fact, pos]`: True at every token at which they are.
    """

    @torch.no_grad()
    def __init__(self, engine: Engine, facts: Sequence[Fact], dtype: torch.dtype = torch.float32) -> None:
        device = engine.device
        batch = pack([fact.tokens for fact in facts], device)
        recording = engine.recording(batch)
        self.facts = facts
        self.tokens = batch.tokens[batch.grid]
        self.lengths = batch.real.sum(1)
        self.answers = torch.tensor([fact.answer for fact in facts], device=device)
        log_probs = engine.log_probs(recording.streams[-1][batch.scored])
        self.p_clean = log_probs.gather(1, self.answers[:, None])[:, 0].exp()

        subject_start = torch.tensor([fact.subject.start for fact in facts], device=device)
        subject_stop = torch.tensor([fact.subject.stop for fact in facts], device=device)
        self.before_subject = Prefixes.of(recording.cache, batch, subject_start)
        self.starts = {
            "last": self.lengths - 1,
            "last_subject": subject_stop - 1,
            "all_subject": subject_start,
        }
        stops = {"last": self.lengths, "last_subject": subject_stop, "all_subject": subject_stop}
        along = torch.arange(self.tokens.shape[1], device=device)
        self.at = {
            position: (self.starts[position][:, None] <= along) & (along < stops[position][:, None])
            for position in POSITIONS
        }

        # Outputs are kept only at the tokens where some window may restore them.
        restorable = self.at["last"] | self.at["all_subject"]
        kept, places = batch.grid[restorable].unique(return_inverse=True)
        self._place_in_outputs = torch.zeros_like(batch.grid).index_put((restorable,), places)
        self._outputs = {
            "attn": [recording.attention(layer)[kept].to(dtype) for layer in range(engine.n_layers)],
            "mlp": [activations.mlp[kept].to(dtype) for activations in recording.blocks],
        }
        held = [*self._outputs.values(), *self.before_subject.cache]
        self.nbytes = sum(tensor.nbytes for tensors in held for tensor in tensors)

    def output(self, site: str, layer: int, rows: Suffixes) -> Stream:
        """A site's clean output at each row. It is valid only at the subject and the last token."""
        return self._outputs[site][layer][self._place_in_outputs[rows.prefix_of, rows.positions]].float()

    def rows_after(self, prefixes: Prefixes, alike: Int[Tensor, " token"] | None = None) -> Suffixes:
        """Return a row for each token that follows a fact's prefix. `alike` is as for `Suffixes`."""
        return Suffixes(prefixes, (self.lengths - prefixes.lengths)[:, None], alike)

    def rows_by_template(self, position: str) -> Suffixes:
        """Return the rows from the subject on, for a run in which one vector stands for every subject token.

        The facts of one template are then alike, and share rows, until something is restored at `position`.
        """
        templates = [fact.template for fact in self.facts]
        batch = pack(templates, self.lengths.device, private_keys(templates, self.starts[position].tolist()))
        from_subject = batch.real & (batch.positions[batch.grid] >= self.before_subject.lengths[:, None])
        return self.rows_after(self.before_subject, alike=batch.grid[from_subject])

    def last_rows(self, copies: int) -> Suffixes:
        """Return rows for so many copies of each fact's last token. They have no cache, so cannot attend."""
        before_last = replace(self.before_subject, cache=[], lengths=self.lengths - 1)
        return Suffixes(before_last, self.lengths.new_ones(len(self.facts), copies))


def run_restored(
    engine: Engine,
    clean: CleanFacts,
    rows: Suffixes,
    stream: Stream,
    windows: Sequence[Window],
    start: int = 0,
) -> LostByWindow:
    """Return the probability lost under each window, from the corrupted `stream` that enters layer `start`.

    The windows must all have the same position. They begin in one *branch*, which is one copy of the `rows`,
    and share a branch for as long as they have restored the same outputs.
    """
    (position,) = {window.position for window in windows}
    branch_of = [0] * len(windows)
    for block in engine.blocks[start:]:
        n_branches = 1 + max(branch_of)
        is_last_block = block is engine.blocks[-1]
        attention = block.attention_output(block.heads(stream, rows, only_scored=is_last_block))
        if is_last_block:
            stream = stream[rows.scored]
            rows = clean.last_rows(n_branches)

        branches, branch_of = _next_branches(branch_of, windows, block.layer)
        originals = None
        if len(branches) > n_branches:
            rows, originals = rows.copied([branch.parent for branch in branches])
            stream = stream[originals]
            attention = attention[originals]
        restorer = _Restorer(clean, position, block, rows, branches, originals)
        _, _, stream = block.join(stream, restorer.attention(attention), mlp=restorer.mlp)

    p = engine.log_probs(stream).gather(1, clean.answers[rows.prefix_of, None]).exp()
    if not p.isfinite().all():
        raise ValueError("The answer's probability is NaN once the subject is corrupted.")
    p_by_window = p.view(len(clean.facts), -1)[:, branch_of]
    return (clean.p_clean[:, None] - p_by_window).clamp(min=0)


class _Branch(NamedTuple):
    """In one layer, the branch of the layer before that it continues, and the sites that it restores."""

    parent: int
    sites: tuple[str, ...]


def _next_branches(
    branch_of: Sequence[int], windows: Sequence[Window], layer: int
) -> tuple[list[_Branch], list[int]]:
    """Return this layer's branches and each window's index among them, from its index in the layer before."""
    needed = [
        _Branch(parent, window.sites_in(layer)) for parent, window in zip(branch_of, windows, strict=True)
    ]
    branches = list(dict.fromkeys(needed))
    return branches, [branches.index(branch) for branch in needed]


@dataclass(frozen=True)
class _Restorer:
    """Gives one block's two outputs their clean values, in the branches that restore them."""

    clean: CleanFacts
    position: str
    block: Block
    rows: Suffixes  # each fact has one ending for each of the branches
    branches: Sequence[_Branch]
    originals: Int[Tensor, " row"] | None  # the row that each is a copy of, if a branch split in this layer

    def attention(self, output: Stream) -> Stream:
        """Return attention's output, with clean values in the rows that are restored."""
        restored = self._restored_rows("attn")
        if restored is None:
            return output
        return torch.where(restored[:, None], self.clean.output("attn", self.block.layer, self.rows), output)

    def mlp(self, mlp_input: Stream) -> Stream:
        """Return the MLP's output, which is computed only in the rows that are not restored."""
        restored = self._restored_rows("mlp")
        if restored is None:
            return self.block.mlp(mlp_input)
        output = self.clean.output("mlp", self.block.layer, self.rows)
        if restored.all():
            return output
        return output.index_put((~restored,), self._mlp_at(~restored, mlp_input))

    def _mlp_at(self, wanted: Bool[Tensor, " row"], mlp_input: Stream) -> Stream:
        """Compute the MLP's output at the `wanted` rows, and only once for copies that are still the same."""
        inputs = mlp_input[wanted]
        if self.originals is None:
            return self.block.mlp(inputs)
        # Copies of a row differ only if attention has just been restored in one of them.
        has_clean_attention = self._restored_rows("attn")
        labels = self.originals if has_clean_attention is None else 2 * self.originals + has_clean_attention
        distinct, places = labels[wanted].unique(return_inverse=True)
        distinct_inputs = inputs.new_empty(len(distinct), inputs.shape[1]).index_put((places,), inputs)
        return self.block.mlp(distinct_inputs)[places]

    def _restored_rows(self, site: str) -> Bool[Tensor, " row"] | None:
        """Mark the rows in which the site is restored, or return None if no branch restores it."""
        restoring = [site in branch.sites for branch in self.branches]
        if not any(restoring):
            return None
        at_position = self.clean.at[self.position][self.rows.prefix_of, self.rows.positions]
        return at_position & at_position.new_tensor(restoring)[self.rows.ending_of]


@torch.no_grad()
def trace_grid(
    engine: Engine, clean: CleanFacts, corrupted: Embeddings, windows: Sequence[Window]
) -> LostByWindow:
    """Return the probability lost under each window, for a corruption that is the same for them all.

    A window changes nothing below its first layer or before its first token, so all of that is run once.
    """
    prompts = [fact.tokens for fact in clean.facts]
    batch = pack(prompts, engine.device, private_keys(prompts, [fact.subject.start for fact in clean.facts]))
    recording = engine.recording(batch, engine.add_positions(batch.packed(corrupted), batch.positions))
    streams = recording.streams
    cache = recording.cache
    del recording  # its other activations are half of its memory

    lost = clean.p_clean.new_empty(len(clean.facts), len(windows))
    windows_per_run = max(1, _MAX_ENDINGS // len(clean.facts))
    for position, by_first_layer in _grouped(windows).items():
        rows = clean.rows_after(Prefixes.of(cache, batch, clean.starts[position]))
        for first_layer, indices in by_first_layer.items():
            stream = streams[first_layer][batch.grid[rows.prefix_of, rows.positions]]
            for offset in range(0, len(indices), windows_per_run):
                chosen = indices[offset : offset + windows_per_run]
                together = [windows[index] for index in chosen]
                lost[:, chosen] = run_restored(engine, clean, rows, stream, together, first_layer)
    return lost


def _grouped(windows: Sequence[Window]) -> dict[str, dict[int, list[int]]]:
    """Group the windows' indices by position and first layer. Those that branch late are neighbours."""
    groups: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, window in sorted(enumerate(windows), key=lambda pair: (pair[1].sites, pair[1].layers.stop)):
        groups[window.position][window.layers.start].append(index)
    return groups
