"""The fit of one target's best constant: from the mean, by way of the fast start, then gradient steps.

What is fitted is a *shift* from the mean, as one flat vector over every slot but that of BOS.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from optablate_lite.ablation.losses import Gaps
from optablate_lite.ablation.methods import Constant, sum_by_slot, tied
from optablate_lite.ablation.positions import LAST_TOKEN, Positions
from optablate_lite.ablation.scoring import PromptBatch, Scorer
from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.engine.plain import AnyEngine
from optablate_lite.engine.resources import Cache
from optablate_lite.engine.targets import Target, members
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import Expansion
from optablate_lite.optimize.loop import Check, Plateau, Schedule, descend
from optablate_lite.optimize.optimizers import (
    Adam,
    EmpiricalFisher,
    Gradients,
    NaturalGradient,
    Optimizer,
    Point,
)
from optablate_lite.stats import clearly_lower

CANDIDATES = ("mean", "fast_start", "gradient_steps")
BATCH_SIZES = {"fast": 15, "adam": 3}  # by optimiser
# Clean runs of training batches, which every target shares. The rest are computed again.
CACHE_BYTES = 1_000_000_000
_RECENT_NUMBERS = 50_000_000  # in all the gradients that `EmpiricalFisher` keeps
_STEPWISE_RATE = 0.4  # chosen on IOI's validation prompts


@dataclass(frozen=True)
class Fit:
    """The constant that was best on the validation prompts, and how it was found."""

    constant: Constant
    winner: int  # its index in CANDIDATES
    prompts: int  # how many different ones trained it, or 0 if it is the mean
    starts: list[float]  # the validation gaps of the mean, and of the fast start if there was one
    curve: list[Check]  # of the gradient steps

    def has_converged(self, plateau: Plateau) -> bool:
        """Whether its validation gap had stopped falling when the steps ended."""
        return bool(self.starts) and plateau.reached([Check(0, min(self.starts)), *self.curve])


@dataclass(frozen=True)
class TrainingBatches:
    """The same batches in the same order for every target, so that each clean run is computed once."""

    engine: AnyEngine
    prompts: Sequence[Prompt]
    full_size: int
    first: int  # batches begin after so many prompts, which the fast start has seen
    seed: int
    positions: Positions = LAST_TOKEN
    apart: bool = False  # whether each prompt needs a gradient of its own
    cache_bytes: int = CACHE_BYTES

    @property
    def size(self) -> int:
        """The number of prompts in a batch."""
        return min(self.full_size, len(self.prompts))

    @cached_property
    def _cache(self) -> Cache[list[PromptBatch]]:
        return Cache(self.engine.memory_scale * self.cache_bytes)

    def __call__(self, step: int) -> list[PromptBatch]:
        """The step's prompts, in several parts if they are too long to back-propagate through at once."""
        return self._cache.get(step, partial(self._parts, step))

    def distinct(self, first: int, steps: int) -> int:
        """How many different prompts there are in the `first` ones and the batches of so many steps."""
        return len(set(range(first)).union(*map(self._indices, range(1, steps + 1))))

    def _parts(self, step: int) -> list[PromptBatch]:
        prompts = [self.prompts[index] for index in self._indices(step)]
        return [
            PromptBatch(
                self.engine, [prompts[index] for index in sorted(chosen)], self.positions, apart=self.apart
            )
            for chosen in self.positions.batches(self.engine, prompts)
        ]

    def _indices(self, step: int) -> Sequence[int]:
        end = self.first + step * self.size
        if self.size == BATCH_SIZES["fast"] and end <= len(self.prompts):
            return range(end - self.size, end)  # fresh prompts; on IOI, one of each template
        generator = random.Random(stable_hash(self.seed, "batch", step))
        return generator.sample(range(len(self.prompts)), self.size)


@dataclass(frozen=True)
class ConstantFitter:
    """Fits constants on `batches`, and chooses among them on `validation`.

    The mean stays the winner unless the best candidate is clearly better.
    """

    batches: TrainingBatches
    validation: Scorer
    schedule: Schedule

    def from_fast_start(
        self, target: Target, mean: Constant, expansion: Expansion, checkpoint: Checkpoint
    ) -> Fit:
        """Take natural-gradient steps from the better of the mean and the expansion's minimum."""
        seen = min(expansion.samples, len(self.batches.prompts))
        starts = [_no_shift(mean), expansion.best_shift(seen)]
        gradients = partial(self._batch_gradient, target, mean)
        return self._fit(target, mean, starts, gradients, NaturalGradient(expansion), checkpoint, seen)

    def with_adam(self, target: Target, mean: Constant, checkpoint: Checkpoint) -> Fit:
        """Take the paper's steps: Adam's, from the mean."""
        gradients = partial(self._batch_gradient, target, mean)
        return self._fit(target, mean, [_no_shift(mean)], gradients, Adam(), checkpoint)

    def stepwise(self, target: Target, mean: Constant, checkpoint: Checkpoint) -> Fit:
        """Take natural-gradient steps from the mean where there is no expansion: for a set, or plain hooks.

        The batches must keep their prompts apart.
        """
        runs = [part.clean for part in self.batches(1)]
        spreads = []
        for member in members(target):
            values = torch.cat([run.value(member)[member.ablated_rows(run.batch)] for run in runs])
            spreads.append(values.var(0, correction=0).mean().sqrt().expand(values.shape[1]))
        scale = torch.cat(spreads).repeat(len(mean) - 1)
        kept = min(EmpiricalFisher.kept, max(self.batches.size, _RECENT_NUMBERS // len(scale)))
        gradients = partial(self._prompt_gradients, target, mean)
        optimizer = EmpiricalFisher(scale, _STEPWISE_RATE, kept)
        return self._fit(target, mean, [_no_shift(mean)], gradients, optimizer, checkpoint)

    def _fit(
        self,
        target: Target,
        mean: Constant,
        starts: list[Point],
        gradients: Callable[[Point, int], Gradients],
        optimizer: Optimizer[Any],
        checkpoint: Checkpoint,
        seen: int = 0,
    ) -> Fit:
        """Descend from the best of the `starts`. The first is the mean, and the fast start saw `seen`."""
        if not self.validation.prompts or (checkpoint.out_of_time() and not checkpoint.resumes):
            return Fit(mean, CANDIDATES.index("mean"), prompts=0, starts=[], curve=[])

        checked: list[tuple[Point, Gaps]] = []

        def validation_gaps(shift: Point) -> Gaps:
            # The winner's gaps are asked for twice, so all are kept.
            for known, gaps in checked:
                if torch.equal(known, shift):
                    return gaps
            gaps = self.validation.gaps(target, _shifted(mean, shift)).cpu()
            checked.append((shift.clone(), gaps))
            return gaps

        def validate(shift: Point) -> float:
            return float(validation_gaps(shift).mean())

        losses = [validate(start) for start in starts]
        winner = losses.index(min(losses))
        descent = descend(
            starts[winner], losses[winner], gradients, validate, optimizer, self.schedule, checkpoint
        )
        curve = descent.checks[1:]
        if not clearly_lower(validation_gaps(descent.best), validation_gaps(starts[0])):
            return Fit(_shifted(mean, starts[0]), CANDIDATES.index("mean"), 0, losses, curve)
        best_step = min(descent.checks, key=lambda check: check.loss).step
        if best_step > 0:
            winner = CANDIDATES.index("gradient_steps")
        prompts = self.batches.distinct(seen, best_step)
        return Fit(_shifted(mean, descent.best), winner, prompts, losses, curve)

    @torch.enable_grad()
    def _batch_gradient(self, target: Target, mean: Constant, shift: Point, step: int) -> Gradients:
        """One gradient, of the mean gap over the step's batch."""
        gradient = torch.zeros_like(shift)
        shift = shift.detach().requires_grad_()
        for part in self.batches(step):
            gaps = part.gaps(target, part.value(target, _shifted(mean, shift)), self.validation.loss)
            gradient += torch.autograd.grad(gaps.sum() / self.batches.size, shift)[0]
        by_slot = tied(self.batches.engine, target, gradient.view_as(mean[1:])[None])
        return _finite(by_slot.flatten(1), target)

    @torch.enable_grad()
    def _prompt_gradients(self, target: Target, mean: Constant, shift: Point, step: int) -> Gradients:
        """A gradient for each prompt of the step's batch, in units of the batch's typical gap."""
        all_gaps = []
        gradients = []
        for part in self.batches(step):
            value = part.value(target, _shifted(mean, shift)).requires_grad_()
            gaps = part.gaps(target, value, self.validation.loss)
            (at_rows,) = torch.autograd.grad(gaps.sum(), value)
            all_gaps.append(gaps.detach())
            by_slot = sum_by_slot(at_rows, part.clean.batch, len(mean))[:, 1:]
            gradients.append(tied(self.batches.engine, target, by_slot).flatten(1))
        typical_gap = torch.cat(all_gaps).abs().mean().clamp(min=1e-6)
        return _finite(torch.cat(gradients), target) / typical_gap


def _finite(gradient: Tensor, target: Target) -> Tensor:
    if not gradient.isfinite().all():
        raise ValueError(f"The gradient of the loss is NaN or infinite when {target} is ablated.")
    return gradient


def _no_shift(mean: Constant) -> Point:
    return torch.zeros_like(mean[1:]).flatten()


def _shifted(mean: Constant, shift: Point) -> Constant:
    return torch.cat([mean[:1], mean[1:] + shift.view_as(mean[1:])])
