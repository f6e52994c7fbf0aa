"""The search for one component's best constant: the mean, the fast start, then gradient steps."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from optablate_lite.ablation.constants import Constant, at_positions, sum_by_slot
from optablate_lite.ablation.losses import Loss
from optablate_lite.ablation.scoring import PromptBatch, Scorer
from optablate_lite.engine.cache import Cache
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.targets import Target, members
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import Expansion
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.plateau import Plateau
from optablate_lite.optimize.steps import Natural, Recent, Rule, Vector, adam
from optablate_lite.stats import clearly_lower
from optablate_lite.tasks.task import Prompt, stable_hash

CANDIDATES = ("mean", "fast_start", "gradient_steps")
BATCH_SIZES = {"fast": 15, "adam": 3}
# Clean runs of training batches, which every component shares. The rest are computed again.
CACHE_BYTES = 1_000_000_000
_RECENT_NUMBERS = 50_000_000  # in the gradients that precondition a stepwise search
_STEPWISE_RATE = 0.4  # chosen on IOI's validation prompts

Fit = dict[str, Tensor]


class TrainingBatches:
    """The same batches in the same order for every component, so that each clean run is computed once."""

    def __init__(
        self,
        engine: AnyEngine,
        prompts: Sequence[Prompt],
        size: int,
        first: int,
        seed: int,
        apart: bool = False,
    ) -> None:
        self.engine, self.prompts, self.size = engine, prompts, min(size, len(prompts))
        self._first, self._seed, self._apart = first, seed, apart
        self._kept: Cache[list[PromptBatch]] = Cache(engine.memory_scale * CACHE_BYTES)

    def __call__(self, step: int) -> list[PromptBatch]:
        """The step's prompts, in several parts if they are too long to back-propagate through at once."""
        prompts = [self.prompts[index] for index in self._indices(step)]
        batches = self.engine.batches([prompt.tokens for prompt in prompts])
        parts = [[prompts[index] for index in sorted(chosen)] for chosen in batches]
        return self._kept.get(step, lambda: [PromptBatch(self.engine, x, apart=self._apart) for x in parts])

    def distinct(self, first: int, steps: int) -> int:
        """How many different prompts there are in the `first` ones and the batches of so many steps."""
        return len(set(range(first)).union(*map(self._indices, range(1, steps + 1))))

    def _indices(self, step: int) -> Sequence[int]:
        end = self._first + step * self.size
        if self.size == BATCH_SIZES["fast"] and end <= len(self.prompts):
            return range(end - self.size, end)  # fresh prompts; on IOI, one of each template
        return random.Random(stable_hash(self._seed, "batch", step)).sample(
            range(len(self.prompts)), self.size
        )


@dataclass(frozen=True)
class Search:
    """Fits constants on `batches`, and chooses among them on `validation`.

    A fit holds the `constant`, the `winner` as an index of CANDIDATES, how many `prompts` trained it (0 for
    the mean), the validation gaps of the `starts`, and the `curve` of the steps. The mean stays the winner
    unless the best candidate is clearly better.
    """

    batches: TrainingBatches
    validation: Scorer
    schedule: Schedule
    min_gap: float = 0.0

    def fast(self, component: Target, mean: Constant, expansion: Expansion, state: Checkpoint) -> Fit:
        prompts = min(expansion.samples, len(self.batches.prompts))
        start = expansion.shift(prompts)
        # Where the gap is small the expansion is accurate, so steps have little to correct.
        search = self if expansion.gap >= self.min_gap else replace(self, schedule=Schedule(0, 1))
        return search._run(
            component, mean, [torch.zeros_like(start), start], prompts, Natural(expansion), state
        )

    def adam(self, target: Target, mean: Constant, state: Checkpoint) -> Fit:
        """The paper's optimiser, which starts at the mean."""
        return self._run(target, mean, [torch.zeros_like(mean[1:]).flatten()], 0, adam, state)

    def stepwise(self, target: Target, mean: Constant, state: Checkpoint) -> Fit:
        """From the mean, where there is no expansion: for a set, or through plain hooks.

        The batches must keep their prompts apart.
        """
        clean = self.batches(1)[0].clean
        values = (clean.value(member)[clean.batch.positions > 0] for member in members(target))
        spread = torch.cat([x.var(0, correction=0).mean().sqrt().expand(x.shape[1]) for x in values])
        scale = spread.repeat(len(mean) - 1)
        rule = Recent(
            scale, _STEPWISE_RATE, min(Recent.kept, max(self.batches.size, _RECENT_NUMBERS // len(scale)))
        )
        return self._run(target, mean, [torch.zeros_like(scale)], 0, rule, state)

    def _run(
        self,
        component: Target,
        mean: Constant,
        starts: list[Vector],
        used: int,
        rule: Rule,
        state: Checkpoint,
    ) -> Fit:
        if not self.validation.prompts or ("point" not in state and state.out_of_time()):
            empty, none = torch.zeros(0, 3, dtype=torch.float64), torch.tensor(0)
            return {
                "constant": mean,
                "winner": none,
                "prompts": none + 0,
                "starts": empty[:, 0],
                "curve": empty,
            }

        checked: list[tuple[Vector, Tensor]] = []

        def gaps(shift: Vector) -> Tensor:
            """On each validation prompt. The winner's are asked for twice, so all are kept."""
            for known, found in checked:
                if torch.equal(known, shift):
                    return found
            checked.append((shift.clone(), self.validation.gaps(component, _shifted(mean, shift)).cpu()))
            return checked[-1][1]

        def validate(shift: Vector) -> float:
            return float(gaps(shift).mean())

        losses = [validate(start) for start in starts]
        winner = losses.index(min(losses))
        gradient = partial(
            self._gradients if isinstance(rule, Recent) else self._gradient,
            component,
            mean,
            self.validation.loss,
        )
        best, curve = descend(starts[winner], losses[winner], gradient, validate, rule, self.schedule, state)
        if (curve[:, 1] < losses[winner]).any():
            winner = CANDIDATES.index("gradient_steps")
            used = self.batches.distinct(used, steps=int(curve[curve[:, 1].argmin(), 0]))
        if not clearly_lower(gaps(best), gaps(starts[0])):
            winner, best = CANDIDATES.index("mean"), starts[0]
        return {
            "constant": _shifted(mean, best),
            "winner": torch.tensor(winner),
            "prompts": torch.tensor(used if winner else 0),
            "starts": curve.new_tensor(losses),
            "curve": curve,
        }

    def _gradient(self, component: Target, mean: Constant, loss: Loss, shift: Vector, step: int) -> Vector:
        shift, gradient = shift.detach().requires_grad_(), torch.zeros_like(shift)
        for part in self.batches(step):
            with torch.enable_grad():
                share = part.gaps(component, _shifted(mean, shift), loss).sum() / self.batches.size
                gradient += torch.autograd.grad(share, shift)[0]
        return _finite(gradient, component)

    def _gradients(self, target: Target, mean: Constant, loss: Loss, shift: Vector, step: int) -> Tensor:
        """One for each prompt, in units of the batch's typical gap."""
        found = []
        for part in self.batches(step):
            value = at_positions(_shifted(mean, shift), part.clean.batch.positions).requires_grad_()
            with torch.enable_grad():
                gaps = part.gaps_with(target, value, loss)
                (gradient,) = torch.autograd.grad(gaps.sum(), value)
            found.append(
                (gaps.detach(), sum_by_slot(gradient, part.clean.batch, len(mean))[:, 1:].flatten(1))
            )
        gaps, gradients = map(torch.cat, zip(*found, strict=True))
        return _finite(gradients, target) / gaps.abs().mean().clamp(min=1e-6)


def has_converged(fit: Fit, plateau: Plateau) -> bool:
    """Whether its validation gap had stopped falling when the steps ended."""
    starts = fit["starts"].tolist()
    return bool(starts) and plateau.reached([[0, min(starts)], *fit["curve"].tolist()])


def _finite(gradient: Tensor, target: Target) -> Tensor:
    if not gradient.isfinite().all():
        raise ValueError(f"The gradient of the loss is NaN or infinite when {target} is ablated.")
    return gradient


def _shifted(mean: Constant, shift: Vector) -> Constant:
    return torch.cat([mean[:1], mean[1:] + shift.view_as(mean[1:])])
