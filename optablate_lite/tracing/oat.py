"""Optimal ablation tracing: the one vector that loses the least probability replaces every subject token.

A *window* is a set of outputs that are restored. Each has a vector of its own, which minimises
E max(0, p_clean − p) with that window restored.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.data.facts import Fact
from optablate_lite.engine.resources import Cache
from optablate_lite.engine.transformer import Engine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Descent, Schedule, descend
from optablate_lite.optimize.optimizers import Adam, EmpiricalFisher, Gradients, Optimizer
from optablate_lite.tracing.restore import (
    CleanFacts,
    Embeddings,
    Window,
    batches_of_facts,
    run_restored,
    trace_grid,
)

BATCH_SIZE = 20  # facts
# Clean runs of training batches, which every vector shares. The rest are computed again.
CACHE_BYTES = 1_500_000_000
_RECENT_FACTS = 700  # whose gradients `EmpiricalFisher` keeps

Vector = Float[Tensor, " d_model"]  # it stands in for a token's embedding


@dataclass(frozen=True)
class VectorFit:
    """How a vector is fitted.

    Args:
        optimizer: "fast", whose step changes a typical fact's loss by about `rate`; "adam"; or "scaled_adam",
            whose `rate` is a share of the embeddings' standard deviation.
    """

    schedule: Schedule
    rate: float
    optimizer: str = "fast"

    def make_optimizer(self, embeddings: Float[Tensor, "vocab d_model"]) -> Optimizer[Any]:
        """Return the optimiser, for a model with these token embeddings."""
        if self.optimizer == "fast":
            return EmpiricalFisher(torch.ones_like(embeddings[0]), self.rate, _RECENT_FACTS)
        if self.optimizer == "scaled_adam":
            return Adam(self.rate * float(embeddings.std()))
        return Adam(self.rate)


def mean_subject(engine: Engine, facts: Iterable[Fact]) -> Vector:
    """Return the mean embedding of all the subjects' tokens."""
    tokens = [fact.tokens[position] for fact in facts for position in fact.subject]
    return engine.weights.embed[tokens].mean(0)


def with_vector(engine: Engine, clean: CleanFacts, vector: Vector) -> Embeddings:
    """Return the facts' token embeddings, with `vector` in place of each subject token's."""
    return torch.where(clean.at["all_subject"][..., None], vector, engine.weights.embed[clean.tokens])


def lost_with(engine: Engine, clean: CleanFacts, vector: Vector, window: Window) -> Float[Tensor, " fact"]:
    """Return the probability that each fact loses, with `vector` as its subject and `window` restored."""
    rows = clean.rows_by_template(window.position)
    embeddings = with_vector(engine, clean, vector)[rows.prefix_of, rows.positions]
    stream = engine.add_positions(embeddings, rows.positions)
    return run_restored(engine, clean, rows, stream, [window])[:, 0]


@torch.enable_grad()
def fact_gradients(
    engine: Engine, clean: CleanFacts, vector: Vector, window: Window
) -> Float[Tensor, "fact d_model"]:
    """Return each fact's gradient of `lost_with`, by giving each fact its own copy of the vector.

    Where facts share a row, the gradient there goes to the first of them. That leaves the sum as it is.
    """
    copies = vector.detach().repeat(len(clean.facts), 1).requires_grad_()
    lost = lost_with(engine, clean, copies[:, None], window)
    return torch.autograd.grad(lost.sum(), copies)[0]


class VectorFitter:
    """Fits vectors on the `train` facts, and chooses among them on the `validation` facts.

    Every vector meets the same batches in the same order, so that each clean run is computed once. These
    losses only steer and choose, so they are computed in low precision.
    """

    def __init__(self, engine: Engine, train: Sequence[Fact], validation: Sequence[Fact]) -> None:
        self._engine = engine
        self._train = train
        self._validation = validation
        self._cache: Cache[list[CleanFacts]] = Cache(engine.memory_scale * CACHE_BYTES)

    def validation_losses(self, vector: Vector, windows: Sequence[Window]) -> Float[Tensor, " window"]:
        """Return one vector's mean loss under each window, at a fraction of the cost of one after another."""
        engine = self._engine.low_precision
        lost = [
            trace_grid(engine, clean, with_vector(engine, clean, vector), windows)
            for clean in self._clean_validation
        ]
        return torch.cat(lost).mean(0)

    def fit(
        self,
        start: Vector,
        start_loss: float,
        window: Window,
        how: VectorFit,
        checkpoint: Checkpoint,
        first_batch: int = 0,
    ) -> Descent:
        """Fit the vector for `window`, from a `start` whose validation loss there is `start_loss`."""
        engine = self._engine.low_precision

        def gradients(vector: Vector, step: int) -> Gradients:
            parts = self._training_batch(first_batch + step - 1)
            return torch.cat([fact_gradients(engine, clean, vector, window) for clean in parts])

        def validate(vector: Vector) -> float:
            lost = [lost_with(engine, clean, vector, window) for clean in self._clean_validation]
            return float(torch.cat(lost).mean())

        optimizer = how.make_optimizer(self._engine.weights.embed)
        return descend(start, start_loss, gradients, validate, optimizer, how.schedule, checkpoint)

    def _training_batch(self, number: int) -> list[CleanFacts]:
        """Return a batch, in several parts if it is too long for one. Batches repeat when the facts run out.

        `EmpiricalFisher` needs them all of one size, so the last is filled up with the first facts.
        """
        n_facts = len(self._train)
        size = min(BATCH_SIZE, n_facts)
        first = number % math.ceil(n_facts / size) * size
        facts = [self._train[index % n_facts] for index in range(first, first + size)]
        return self._cache.get(first, lambda: self._clean_runs(facts))

    @cached_property
    def _clean_validation(self) -> list[CleanFacts]:
        return self._clean_runs(self._validation)

    def _clean_runs(self, facts: Sequence[Fact]) -> list[CleanFacts]:
        engine = self._engine
        return [
            CleanFacts(engine.low_precision, part, engine.search_dtype) for part in batches_of_facts(facts)
        ]
