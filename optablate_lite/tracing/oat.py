"""Optimal ablation tracing: each token of the subject becomes the vector that loses least probability."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.cache import Cache
from optablate_lite.engine.forward import Engine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.steps import Recent, Rule, Vector, adam
from optablate_lite.tasks.facts import Fact
from optablate_lite.tracing.gnt import trace_grid
from optablate_lite.tracing.restore import CleanFacts, Embeddings, Window, parts

CACHE_BYTES = 1_500_000_000  # of clean runs of training facts; the rest are computed again
BATCH = 20  # facts
_RECENT = 700  # facts, whose gradients give the fast steps their curvature


@dataclass(frozen=True)
class VectorFit:
    schedule: Schedule
    rate: float  # a fast step changes a typical fact's loss by about so much
    optimizer: str = "fast"  # or "adam", or "scaled_adam", whose rate is a share of the embeddings' spread

    def rule(self, embeddings: Float[Tensor, "vocab d_model"]) -> Rule:
        """It takes a gradient for each fact."""
        if self.optimizer == "fast":
            return Recent(torch.ones_like(embeddings[0]), self.rate, _RECENT)
        rate = self.rate * (float(embeddings.std()) if self.optimizer == "scaled_adam" else 1)
        return lambda gradients, step, memory: adam(gradients.mean(0), step, memory, rate)


def mean_subject(engine: Engine, facts: Iterable[Fact]) -> Vector:
    return engine.weights.embed[[fact.tokens[at] for fact in facts for at in fact.subject]].mean(0)


def with_vector(engine: Engine, clean: CleanFacts, vector: Vector) -> Embeddings:
    return torch.where(clean.at["all_subject"][..., None], vector, engine.weights.embed[clean.tokens])


def lost_with(engine: Engine, clean: CleanFacts, vector: Vector, window: Window) -> Float[Tensor, " fact"]:
    rows = clean.without_subjects(window.position)
    stream = engine.place(with_vector(engine, clean, vector)[rows.prefixes, rows.positions], rows.positions)
    return clean.lost(engine, 0, stream, rows, [window])[:, 0]


@torch.enable_grad()
def fact_gradients(
    engine: Engine, clean: CleanFacts, vector: Vector, window: Window
) -> Float[Tensor, "fact d_model"]:
    """Where facts share a token's row, its gradient goes to the first of them. The sum is the same."""
    copies = vector.detach().repeat(len(clean.facts), 1).requires_grad_()
    return torch.autograd.grad(lost_with(engine, clean, copies[:, None], window).sum(), copies)[0]


class Trainer:
    """Every vector meets the same batches in the same order, so that each clean run is computed once.

    Its losses only steer and choose, so they are in the engine's `search_dtype`.
    """

    def __init__(self, engine: Engine, train: Sequence[Fact], validation: Sequence[Fact]) -> None:
        self.engine, self._train, self._validation_facts = engine, train, validation
        self._kept: Cache[list[CleanFacts]] = Cache(engine.memory_scale * CACHE_BYTES)

    @cached_property
    def _validation(self) -> list[CleanFacts]:
        return self._clean(self._validation_facts)

    def _clean(self, facts: Sequence[Fact]) -> list[CleanFacts]:
        return [CleanFacts(self.engine.rough, part, self.engine.search_dtype) for part in parts(facts)]

    def validation_losses(self, vector: Vector, windows: Sequence[Window]) -> Float[Tensor, " window"]:
        """All at once, which costs a fraction of one window after another."""
        engine = self.engine.rough
        lost = [
            trace_grid(engine, part, with_vector(engine, part, vector), windows) for part in self._validation
        ]
        return torch.cat(lost).mean(0)

    def fit(
        self, start: Vector, first: float, window: Window, fit: VectorFit, state: Checkpoint, skip: int = 0
    ) -> dict[str, Tensor]:
        """The `vector` that is best on validation facts, and the `curve` of each check's step and loss.

        `first` is the validation loss of `start`. The first `skip` batches are passed over.
        """

        def gradients(vector: Vector, step: int) -> Float[Tensor, "fact d_model"]:
            batch = self._batch(skip + step - 1)
            return torch.cat([fact_gradients(self.engine.rough, part, vector, window) for part in batch])

        def validate(vector: Vector) -> float:
            lost = [lost_with(self.engine.rough, part, vector, window) for part in self._validation]
            return float(torch.cat(lost).mean())

        rule = fit.rule(self.engine.weights.embed)
        best, curve = descend(start, first, gradients, validate, rule, fit.schedule, state)
        return {"vector": best, "curve": torch.cat([curve.new_tensor([[0, first]]), curve[:, :2]])}

    def _batch(self, step: int) -> list[CleanFacts]:
        """All are of one size, as the fast steps need. So the last is filled up with the first facts."""
        total, size = len(self._train), min(BATCH, len(self._train))
        first = step % math.ceil(total / size) * size
        facts = [self._train[index % total] for index in range(first, first + size)]
        return self._kept.get(first, lambda: self._clean(facts))
