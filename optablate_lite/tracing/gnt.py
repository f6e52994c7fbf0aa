"""Gaussian noise tracing (Meng et al. 2022), and any other corruption that is the same for every window."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import pack
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.recording import Recording
from optablate_lite.engine.suffixes import Past
from optablate_lite.tasks.facts import Fact
from optablate_lite.tasks.task import stable_hash
from optablate_lite.tracing.restore import CleanFacts, Embeddings, Window

NOISE = 3.0  # standard deviations of each coordinate of the token embeddings
_MAX_ENDINGS = 512  # in one run, so that their logits stay small


def noise(
    fact: Fact, spread: Float[Tensor, " d_model"], seed: int, draw: int
) -> Float[Tensor, "pos d_model"]:
    """For the subject's tokens. It does not depend on what else is in the batch."""
    generator = torch.Generator().manual_seed(stable_hash(seed, "noise", draw, fact.tokens))
    return NOISE * spread * torch.randn(len(fact.subject), len(spread), generator=generator).to(spread.device)


def with_noise(engine: Engine, clean: CleanFacts, spread: Tensor, seed: int, draw: int) -> Embeddings:
    embeddings = engine.weights.embed[clean.tokens]
    embeddings[clean.at["all_subject"]] += torch.cat([noise(f, spread, seed, draw) for f in clean.facts])
    return embeddings


@torch.no_grad()
def trace_grid(
    engine: Engine, clean: CleanFacts, corrupted: Embeddings, windows: Sequence[Window]
) -> Float[Tensor, "fact window"]:
    """The probability lost under each window.

    A window changes nothing below its first layer or before its first position. All that is run once.
    Windows that begin alike are kept together, so that they share a run until they differ.
    """
    keys = [
        [i if at >= f.subject.start else -1 for at in range(len(f.tokens))] for i, f in enumerate(clean.facts)
    ]
    batch = pack([fact.tokens for fact in clean.facts], engine.device, list(map(tuple, keys)))
    run = Recording(engine, batch, engine.place(corrupted.flatten(0, 1)[batch.cells], batch.positions))
    groups: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, window in sorted(enumerate(windows), key=lambda x: (x[1].sites, x[1].layers.stop)):
        groups[window.position][window.layers.start].append(index)
    lost, size = clean.p.new_empty(len(clean.facts), len(windows)), max(1, _MAX_ENDINGS // len(clean.facts))
    for position, by_layer in groups.items():
        rows = clean.suffixes(Past.of(run.memory, batch, clean.starts[position]))
        for first, indices in by_layer.items():
            stream = run.streams[first][batch.grid[rows.prefixes, rows.positions]]
            for chosen in (indices[i : i + size] for i in range(0, len(indices), size)):
                lost[:, chosen] = clean.lost(engine, first, stream, rows, [windows[i] for i in chosen])
    return lost
