"""Optimal ablation tracing: each token of the subject becomes the vector that loses least probability."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.cache import Cache
from optablate_lite.engine.forward import Engine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.steps import Vector, adam
from optablate_lite.tasks.facts import Fact
from optablate_lite.tracing.restore import CleanFacts, Embeddings, Window, parts

CACHE_BYTES = 1_500_000_000  # of clean runs of training facts; the rest are computed again
_BATCH = 20


@dataclass(frozen=True)
class VectorFit:
    schedule: Schedule
    rate: float  # Adam's
    relative: bool = True  # the rate is a share of the embeddings' standard deviation


def mean_subject(engine: Engine, facts: Iterable[Fact]) -> Vector:
    return engine.weights.embed[[fact.tokens[at] for fact in facts for at in fact.subject]].mean(0)


def with_vector(engine: Engine, clean: CleanFacts, vector: Vector) -> Embeddings:
    return torch.where(clean.at["all_subject"][..., None], vector, engine.weights.embed[clean.tokens])


def lost_with(engine: Engine, clean: CleanFacts, vector: Vector, window: Window) -> Float[Tensor, " fact"]:
    rows = clean.without_subjects(window.position)
    stream = engine.place(with_vector(engine, clean, vector)[rows.prefixes, rows.positions], rows.positions)
    return clean.lost(engine, 0, stream, rows, [window])[:, 0]


class Trainer:
    """Every vector meets the same batches in the same order, so that each clean run is computed once."""

    def __init__(self, engine: Engine, train: Sequence[Fact], validation: Sequence[Fact]) -> None:
        self.engine, self._train, self._validation_facts = engine, train, validation
        self._kept: Cache[list[CleanFacts]] = Cache(CACHE_BYTES)

    @cached_property
    def _rough(self) -> Engine:
        return self.engine.rounded(self.engine.search_dtype)

    @cached_property
    def _validation(self) -> list[CleanFacts]:
        return [CleanFacts(self.engine, part) for part in parts(self._validation_facts)]

    def fit(
        self, start: Vector, window: Window, fit: VectorFit, state: Checkpoint, skip: int = 0
    ) -> dict[str, Tensor]:
        """The `vector` that is best on validation facts, and the `curve` of each check's step and loss.

        The first `skip` batches are passed over.
        """

        def gradient(vector: Vector, step: int) -> Vector:
            vector, batch = vector.detach().requires_grad_(), self._batch(skip + step - 1)
            with torch.enable_grad():
                losses = (lost_with(self._rough, part, vector, window).sum() for part in batch)
                total = torch.stack([torch.autograd.grad(loss, vector)[0] for loss in losses]).sum(0)
            return total / sum(len(part.facts) for part in batch)

        def validate(vector: Vector) -> float:
            lost = [lost_with(self.engine, part, vector, window) for part in self._validation]
            return float(torch.cat(lost).mean())

        rate, first = (
            fit.rate * (float(self.engine.weights.embed.std()) if fit.relative else 1),
            validate(start),
        )
        best, curve = descend(start, first, gradient, validate, partial(adam, rate=rate), fit.schedule, state)
        return {"vector": best, "curve": torch.cat([curve.new_tensor([[0, first]]), curve[:, :2]])}

    def _batch(self, step: int) -> list[CleanFacts]:
        count = max(1, len(self._train) // _BATCH)
        facts = self._train[step % count :: count]
        return self._kept.get(step % count, lambda: [CleanFacts(self._rough, part) for part in parts(facts)])
