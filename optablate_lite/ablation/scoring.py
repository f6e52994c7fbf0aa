"""The loss gaps of any replacement on a fixed set of prompts, and the table that reports them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from optablate_lite.ablation.losses import Gaps, Loss, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Donor, Replacement, at_positions
from optablate_lite.ablation.metrics import Answering, Metric, OwnMetric
from optablate_lite.ablation.positions import LAST_TOKEN, Positions
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import private_keys
from optablate_lite.engine.plain import AnyEngine, clean_run
from optablate_lite.engine.resources import Cache, Operations
from optablate_lite.engine.targets import Target, Value, first_layer
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.folder import Arrays, Contents
from optablate_lite.runs.runner import Runner, Work
from optablate_lite.stats import standard_error

# Clean activations kept between calls, for each set of prompts and donor. The rest are computed again.
CACHE_BYTES = 600_000_000


@dataclass(frozen=True)
class Scores:
    """Each prompt's loss gap under one ablation, and its metrics by their place in the job's list."""

    gaps: Gaps
    metrics: list[Tensor]


class PromptBatch:
    """One batch with its clean run and, if there is a donor, the donors' run on matching rows.

    Prompts that are kept `apart` share no row, so that each can have a gradient of its own.
    """

    def __init__(
        self,
        engine: AnyEngine,
        prompts: Sequence[Prompt],
        positions: Positions = LAST_TOKEN,
        donor: Donor | None = None,
        apart: bool = False,
    ) -> None:
        self.prompts = prompts
        self.positions = positions
        own = [positions.tokens(prompt) for prompt in prompts]
        if donor is None:
            self.clean = clean_run(
                engine, positions.pack(prompts, engine.device, private_keys(own) if apart else None)
            )
            self.donors = None
        else:
            # Two prompts share a row only if their donors do too, so that both runs have the same rows.
            given = [donor(prompt) for prompt in prompts]
            keys = list(map(positions.tokens, prompts, given))
            self.clean = clean_run(engine, positions.pack(prompts, engine.device, keys))
            self.donors = clean_run(engine, positions.pack(prompts, engine.device, keys=own, donors=given))

    @cached_property
    def full(self) -> LogProbs:
        """The unablated model's predictions."""
        return self.clean.log_probs()

    @property
    def nbytes(self) -> int:
        runs = 1 if self.donors is None else 2
        return runs * self.clean.nbytes + 4 * len(self.clean.batch.scored) * self.clean.engine.d_vocab

    def value(self, target: Target, replacement: Replacement) -> Value:
        """What the replacement puts at each row."""
        if isinstance(replacement, Tensor):
            return at_positions(replacement, self.clean.batch.positions)
        assert self.donors is not None
        return self.donors.value(target)

    def gaps(self, target: Target, value: Value, loss: Loss) -> Gaps:
        """Each prompt's loss gap, with `value` in place of the target's own."""
        return self.gaps_of(self.clean.ablated(target, value), loss)

    def gaps_of(self, ablated: LogProbs, loss: Loss) -> Gaps:
        """Each prompt's mean loss gap over the positions that its loss is scored at."""
        if len(ablated) == len(self.prompts):  # one position each
            return loss_gap(loss, self.full, ablated, self.prompts)
        counts = [len(self.positions.in_loss(prompt)) for prompt in self.prompts]
        rows = [
            first + offset
            for first, count in zip(self._firsts, counts, strict=True)
            for offset in range(count)
        ]
        kept = slice(None) if len(rows) == len(ablated) else rows
        owners = [prompt for prompt, count in zip(self.prompts, counts, strict=True) for _ in range(count)]
        gaps = loss_gap(loss, self.full[kept], ablated[kept], owners)
        return torch.stack([own.mean() for own in gaps.split(counts)])

    def answering(self, log_probs: LogProbs) -> Answering:
        """These predictions, as metrics take them."""
        offsets = [self.positions.scored(prompt).index(len(prompt.tokens) - 1) for prompt in self.prompts]
        last = torch.tensor(self._firsts) + torch.tensor(offsets)
        return Answering(self.prompts, self.full, log_probs, last.to(log_probs.device))

    @cached_property
    def _firsts(self) -> list[int]:
        """The index of each prompt's first scored row."""
        counts = [len(self.positions.scored(prompt)) for prompt in self.prompts]
        return list(itertools.accumulate(counts[:-1], initial=0))


class Scorer:
    """Scores replacements on `prompts`. It is fastest when targets come in the model's order."""

    def __init__(
        self,
        engine: AnyEngine,
        prompts: Sequence[Prompt],
        loss: Loss = kl_divergence,
        positions: Positions = LAST_TOKEN,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        self.engine = engine
        self.prompts = prompts
        self.loss = loss
        self.positions = positions
        self.metrics = metrics or {}
        self._indices = list(positions.batches(engine, prompts))
        self._caches: dict[Donor | None, Cache[PromptBatch]] = {}

    def gaps(self, target: Target, replacement: Replacement) -> Gaps:
        """Each prompt's loss gap, with the target replaced."""
        return self.scores(target, replacement).gaps

    def scores(self, target: Target, replacement: Replacement) -> Scores:
        """Each prompt's loss gap and metrics, with the target replaced."""
        donor = None if isinstance(replacement, Tensor) else replacement
        return self._scores(
            lambda batch: batch.clean.ablated(target, batch.value(target, replacement)), donor
        )

    def unablated(self) -> Scores:
        """The full model's metrics."""
        return self._scores(lambda batch: batch.full, None)

    @torch.no_grad()
    def _scores(self, predict: Callable[[PromptBatch], LogProbs], donor: Donor | None) -> Scores:
        gaps, *metrics = torch.empty(1 + len(self.metrics), len(self.prompts), device=self.engine.device)
        for chosen, batch in self._batches(donor):
            log_probs = predict(batch)
            gaps[chosen] = batch.gaps_of(log_probs, self.loss).float()
            for values, metric in zip(metrics, self.metrics.values(), strict=True):
                values[chosen] = metric(batch.answering(log_probs))
        return Scores(gaps, metrics)

    def _batches(self, donor: Donor | None) -> Iterator[tuple[list[int], PromptBatch]]:
        cache = self._caches.setdefault(donor, Cache(self.engine.memory_scale * CACHE_BYTES))
        for number, chosen in enumerate(self._indices):
            prompts = [self.prompts[index] for index in chosen]
            yield chosen, cache.get(number, partial(PromptBatch, self.engine, prompts, self.positions, donor))


def answer_scorer(
    engine: AnyEngine,
    prompts: Sequence[Prompt],
    loss: Loss,
    positions: Positions,
    metrics: Mapping[str, Metric],
) -> Scorer:
    """A scorer for test prompts, which predicts whole answers if a metric needs them. It may refuse."""
    with_answers = replace(positions, with_answers=bool({"accuracy", "answer_log_prob"} & set(metrics)))
    for prompt in prompts:
        with_answers.require(prompt)
    scorer = Scorer(engine, prompts, loss, with_answers, metrics)
    if any(isinstance(metric, OwnMetric) for metric in metrics.values()):
        Scorer(engine, prompts[:2], loss, with_answers, metrics).unablated()  # so that a bad one fails early
    return scorer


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


def score(
    runner: Runner,
    scorer: Scorer,
    replacements: Mapping[Ablation, Replacement],
    notes: Mapping[str, FitNote] | None = None,
) -> Contents:
    """Run the stage that scores each ablation, and return its tables, its constants and each prompt's gap."""

    def unit(ablation: Ablation, checkpoint: Checkpoint) -> Scores:
        return scorer.scores(ablation.target, replacements[ablation])

    by_layer = sorted(replacements, key=lambda ablation: first_layer(ablation.target))
    found = runner.stage("score", Scores, {ablation: partial(unit, ablation) for ablation in by_layer})
    scores = {ablation: found[ablation] for ablation in replacements}
    losses = {ablation.key: each.gaps.cpu().numpy() for ablation, each in scores.items()}
    constants = {
        ablation.key: replacement.contiguous().cpu().numpy()
        for ablation, replacement in replacements.items()
        if isinstance(replacement, Tensor)
    }
    tables = {"gaps": gaps_table(losses, notes or {})}
    if scorer.metrics:
        unablated = runner.single("score", "none", Scores, lambda checkpoint: scorer.unablated())
        tables["metrics"] = _metrics_table(list(scorer.metrics), unablated, scores)
    return Contents(tables, {"constants": constants, "losses": losses})


def _metrics_table(names: list[str], unablated: Scores, scores: Mapping[Ablation, Scores]) -> pd.DataFrame:
    """Make a row for each target, method and metric. Each target has the full model as the method `none`."""
    by_target: dict[Target, dict[str, Scores]] = {}
    for (target, method), own in scores.items():
        by_target.setdefault(target, {"none": unablated})[method] = own
    rows = []
    for target, by_method in by_target.items():
        for method, own in by_method.items():
            # A unit that an earlier release finished has no metrics.
            for name, values in zip(names, own.metrics, strict=False):
                each = values.cpu().numpy()
                rows.append(
                    (str(target), method, name, each.mean(dtype=float), standard_error(each), len(each))
                )
    return pd.DataFrame(rows, columns=["component", "method", "metric", "value", "stderr", "n"])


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
    return sum(operations.forward(layers=engine.n_layers - 1 - first_layer(target)) for target in targets)


def scoring_work(
    engine: AnyEngine, operations: Operations, targets: Sequence[Target], methods: int, prompts: int
) -> Work:
    """The forecast for `score`."""
    each_prompt = methods * ablated_operations(engine, operations, targets) + 2 * operations.forward()
    return Work(methods * len(targets), prompts * each_prompt)
