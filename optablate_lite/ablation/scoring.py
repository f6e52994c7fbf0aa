"""The loss gaps of any replacement on a fixed set of prompts, and the table that reports them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from optablate_lite.ablation.losses import Gaps, Loss, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Donor, Replacement, at_positions
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import pack, private_keys
from optablate_lite.engine.plain import AnyEngine, clean_run
from optablate_lite.engine.resources import Cache, Operations
from optablate_lite.engine.targets import Target, Value, components
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.folder import Arrays
from optablate_lite.runs.runner import Runner, Work
from optablate_lite.stats import standard_error

# Clean activations kept between calls, for each set of prompts and donor. The rest are computed again.
CACHE_BYTES = 600_000_000


class PromptBatch:
    """One batch with its clean run and, if there is a donor, the donors' run on matching rows.

    Prompts that are kept `apart` share no row, so that each can have a gradient of its own.
    """

    def __init__(
        self, engine: AnyEngine, prompts: Sequence[Prompt], donor: Donor | None = None, apart: bool = False
    ) -> None:
        self.prompts = prompts
        own = [prompt.tokens for prompt in prompts]
        if donor is None:
            self.clean = clean_run(engine, pack(own, engine.device, private_keys(own) if apart else None))
            self.donors = None
        else:
            # Two prompts share a row only if their donors do too, so that both runs have the same rows.
            given = [donor(prompt) for prompt in prompts]
            self.clean = clean_run(engine, pack(own, engine.device, keys=given))
            self.donors = clean_run(engine, pack(given, engine.device, keys=own))

    @cached_property
    def full(self) -> LogProbs:
        """The unablated model's predictions."""
        return self.clean.log_probs()

    @property
    def nbytes(self) -> int:
        runs = 1 if self.donors is None else 2
        return runs * self.clean.nbytes + 4 * len(self.prompts) * self.clean.engine.d_vocab

    def value(self, target: Target, replacement: Replacement) -> Value:
        """What the replacement puts at each row."""
        if isinstance(replacement, Tensor):
            return at_positions(replacement, self.clean.batch.positions)
        assert self.donors is not None
        return self.donors.value(target)

    def gaps(self, target: Target, value: Value, loss: Loss) -> Gaps:
        """Each prompt's loss gap, with `value` in place of the target's own."""
        ablated = self.clean.ablated(target, value)
        return loss_gap(loss, self.full, ablated, self.prompts)


class Scorer:
    """Scores replacements on `prompts`. It is fastest when targets come in the model's order."""

    def __init__(self, engine: AnyEngine, prompts: Sequence[Prompt], loss: Loss = kl_divergence) -> None:
        self.engine = engine
        self.prompts = prompts
        self.loss = loss
        self._indices = list(engine.batches([prompt.tokens for prompt in prompts]))
        self._caches: dict[Donor | None, Cache[PromptBatch]] = {}

    @torch.no_grad()
    def gaps(self, target: Target, replacement: Replacement) -> Gaps:
        """Each prompt's loss gap, with the target replaced."""
        donor = None if isinstance(replacement, Tensor) else replacement
        gaps = torch.empty(len(self.prompts), device=self.engine.device)
        for chosen, batch in self._batches(donor):
            gaps[chosen] = batch.gaps(target, batch.value(target, replacement), self.loss).float()
        return gaps

    def _batches(self, donor: Donor | None) -> Iterator[tuple[list[int], PromptBatch]]:
        cache = self._caches.setdefault(donor, Cache(self.engine.memory_scale * CACHE_BYTES))
        for number, chosen in enumerate(self._indices):
            prompts = [self.prompts[index] for index in chosen]
            yield chosen, cache.get(number, partial(PromptBatch, self.engine, prompts, donor))


class Ablation(NamedTuple):
    """One target under one method, which is one row of `gaps.csv`."""

    target: Target
    method: str

    def __str__(self) -> str:
        return f"{self.target}.{self.method}"

    @property
    def key(self) -> str:
        """Its name in a run's arrays."""
        return f"{self.target}/{self.method}"


class FitNote(NamedTuple):
    """The columns of `gaps.csv` that only a fitted constant has."""

    train_prompts: int | None = None
    winner: str | None = None
    converged: bool | None = None


def score(runner: Runner, scorer: Scorer, replacements: Mapping[Ablation, Replacement]) -> Arrays:
    """Run the stage that gives each test prompt's gap under each ablation."""

    def unit(ablation: Ablation, checkpoint: Checkpoint) -> Gaps:
        return scorer.gaps(ablation.target, replacements[ablation])

    found = runner.stage("score", Tensor, {ablation: partial(unit, ablation) for ablation in replacements})
    return {ablation.key: gaps.cpu().numpy() for ablation, gaps in found.items()}


def gaps_table(losses: Arrays, notes: Mapping[str, FitNote]) -> pd.DataFrame:
    """Make a row for each of `losses`. Those that have `notes` say what came of their fit."""
    rows = []
    for key, gaps in losses.items():
        estimate = (gaps.mean(dtype=float), standard_error(gaps), len(gaps))
        rows.append((*key.split("/"), *estimate, *notes.get(key, FitNote())))
    columns = ["component", "method", "gap", "stderr", "n", *FitNote._fields]
    return pd.DataFrame(rows, columns=columns).astype({"train_prompts": "Int64", "converged": "boolean"})


def ablated_operations(engine: AnyEngine, operations: Operations, targets: Sequence[Target]) -> float:
    """The operations for one prompt with each target ablated in turn. The engine starts at its layer."""
    if not isinstance(engine, Engine):
        return 2 * len(targets) * operations.forward()
    firsts = [min(part.layer for part in components(target)) for target in targets]
    return sum(operations.forward(layers=engine.n_layers - 1 - first) for first in firsts)


def scoring_work(
    engine: AnyEngine, operations: Operations, targets: Sequence[Target], methods: int, prompts: int
) -> Work:
    """The forecast for `score`."""
    each_prompt = methods * ablated_operations(engine, operations, targets) + 2 * operations.forward()
    return Work(methods * len(targets), prompts * each_prompt)
