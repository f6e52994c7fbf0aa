"""A tracing job as stages of units: known facts, a first vector, each window's, and then the noise."""

import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from optablate_lite.api.job import Job
from optablate_lite.api.trace_report import Cell, report
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine, require_usable
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.loop import Schedule
from optablate_lite.optimize.plateau import Plateau
from optablate_lite.runs.budgets import VECTOR_PLATEAU, TracingBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.runs.units import Tensors
from optablate_lite.tasks.facts import TEST_SHARE, Fact, FactRow, completes, encode_facts, split_facts
from optablate_lite.tasks.task import MIN_PROMPTS, Encoder
from optablate_lite.tracing.gnt import trace_grid, with_noise
from optablate_lite.tracing.oat import BATCH, Trainer, lost_with, mean_subject, with_vector
from optablate_lite.tracing.restore import NOTHING, SITES, CleanFacts, Embeddings, Window, parts

METHODS = ("gnt", "oat")
Panel = tuple[str, str, int]  # a site, a position and a window's size
_CHUNK = 256  # facts that are tried at once
_FROM_THE_SUBJECT = 0.6  # for a forecast: the share of a fact's tokens that a corrupted run computes


class TraceJob(Job[Engine]):
    inputs = "--facts FILE"

    def __init__(
        self,
        model: Model,
        rows: Sequence[FactRow],
        panels: Sequence[Panel],
        methods: Sequence[str],
        budget: TracingBudget,
        seed: int,
    ) -> None:
        require_usable(model)
        self.facts = encode_facts(Encoder(model), rows, operator.index(seed))
        prompts = [fact.tokens for fact in self.facts]
        super().__init__("trace", model, checked_engine(model, prompts), budget, seed, prompts)
        self.budget, self.methods, layers = budget, methods, self.engine.n_layers
        self._require_known()
        self.cells = [Cell(*panel, layer) for panel in panels for layer in range(layers)]
        self.windows = {
            "nothing": NOTHING,
            # No later layer is left to carry the subject's last outputs to the last token.
            "inert": Window(SITES, "last_subject", range(layers - 1, layers)),
            "everything": Window(SITES, "last", range(layers)),
        } | {str(cell): Window.around(*cell, layers) for cell in self.cells}
        digest = hashlib.sha256(repr([(f.row, f.tokens, f.subject, f.answer) for f in self.facts]).encode())
        self.settings.update(
            data={
                "name": "facts",
                "source": "the user's facts",
                "sampling": "all",
                "sha256": digest.hexdigest(),
            },
            options={"panels": panels, "methods": methods},
            samples={"given": len(rows)},
        )

    def _require_known(self) -> None:
        known, size = list[Fact](), _CHUNK // 4
        for start in range(0, len(self.facts), size):
            chunk = self.facts[start : start + size]
            known += [fact for fact, right in zip(chunk, completes(self.engine, chunk), strict=True) if right]
            if (subjects := len({fact.name for fact in known})) >= MIN_PROMPTS:
                return
        raise ValueError(
            f"The model's likeliest next token starts the answer in {len(known)} of the {len(self.facts)} "
            f"facts, about {subjects} subject(s). It takes {MIN_PROMPTS} subjects to split them into "
            "training, validation and test. Give more facts, or end each prompt just before its answer."
        )

    def forecast(self) -> dict[str, Work]:
        """As if the model knew half of the facts."""
        budget, windows = self.budget, len(self.windows)
        known = min(len(self.facts) / 2, budget.facts)
        test = min(TEST_SHARE * known, budget.test_facts)
        validation = min(known / 8, budget.validation_facts)
        clean_run = self.operations.forward(self.mean_length)
        corrupted_run = self.operations.forward(_FROM_THE_SUBJECT * self.mean_length)
        grid = test * windows * corrupted_run / 3  # windows share all that comes before them

        def fit(schedule: Schedule, usual: int) -> float:
            steps = schedule.likely_steps(usual)
            return (2 * steps * BATCH + (1 + steps / schedule.check_every) * validation) * corrupted_run

        plan = {"known": Work(1, 2 * known * clean_run)}
        if "gnt" in self.methods:
            plan["noise"] = Work(budget.draws, budget.draws * grid)
        if "oat" in self.methods:
            plan["mean"] = Work(1, grid)
            plan["start"] = Work(2, fit(budget.start.schedule, 400), flexible=True)
            each = fit(budget.vectors.schedule, 60) + test * corrupted_run
            plan["vectors"] = Work(windows, windows * each, flexible=True)
        return plan

    def work(self, runner: Runner) -> Results:
        right = runner.stage("known", {"facts": self._known})["facts"]["right"].tolist()
        known, budget = [fact for fact, kept in zip(self.facts, right, strict=False) if kept], self.budget
        self.splits = split_facts(known, budget.validation_facts, budget.test_facts, self.seed)
        runner.counts = {"tried": len(right), "known": len(known)} | {
            k: len(v) for k, v in self.splits.items()
        }
        clean = runner.stage("clean", {"test": lambda _: {"p": self._on_test(lambda part: part.p)}})["test"]
        lost, fits, mean = {}, {}, mean_subject(self.engine, self.splits["train"])
        if "oat" in self.methods:
            fits = self._vectors(runner, mean)
            unit = partial(self._grid, lambda part: with_vector(self.engine, part, mean))
            lost["mean"] = runner.stage("mean", {"subject": unit})["subject"]["lost"]
            lost["oat"] = torch.stack([fits[name]["lost"] for name in self.windows], dim=1)
        if "gnt" in self.methods:
            draws = {str(draw): partial(self._noisy, draw) for draw in range(budget.draws)}
            lost["gnt"] = torch.stack(
                [found["lost"] for found in runner.stage("noise", draws).values()]
            ).mean(0)
        losses = {
            f"{method}/{name}": column.contiguous().cpu().numpy()
            for method, table in lost.items()
            for name, column in zip(self.windows, table.T, strict=True)
        }
        vectors = {"mean": mean} | {name: fit["vector"] for name, fit in fits.items()} if fits else {}
        curves = {name: fit["curve"].tolist() for name, fit in fits.items()}
        arrays = {"losses": losses, "vectors": {name: x.cpu().numpy() for name, x in vectors.items()}}
        converged = {}
        if fits:
            plateau = _on_scale(VECTOR_PLATEAU, fits["nothing"]["curve"][0, 1])
            converged = {name: plateau.reached(curves[name]) for name in self.windows}
        tables = report(self.cells, self.methods, self.splits, clean["p"].tolist(), losses, curves, converged)
        return Results(tables, arrays)

    def _known(self, state: Checkpoint) -> Tensors:
        """Whether the model completes each of the first facts, until it knows enough."""
        right = state.get("right", torch.zeros(0, dtype=torch.bool)).cpu()
        while (share := max(len(right) / len(self.facts), int(right.sum()) / self.budget.facts)) < 1:
            state.reached(share)
            more = completes(self.engine, self.facts[len(right) : len(right) + _CHUNK])
            state["right"] = right = torch.cat([right, torch.tensor(more)])
        return {"right": right[right.cumsum(0) - right.long() < self.budget.facts]}

    def _vectors(self, runner: Runner, mean: Tensor) -> dict[str, Tensors]:
        """Each window's vector is trained by just the rule that the one for restoring nothing is."""
        trainer, budget = Trainer(self.engine, self.splits["train"], self.splits["validation"]), self.budget
        windows = list(self.windows.values())

        def common(state: Checkpoint) -> Tensors:
            first = float(trainer.validation_losses(mean, [NOTHING]))
            fit = trainer.fit(mean, first, NOTHING, budget.start, state)
            return fit | {"losses": trainer.validation_losses(fit["vector"], windows)}

        def untrained(_: Checkpoint) -> Tensors:
            return {"vector": mean, "losses": trainer.validation_losses(mean, windows)}

        starts = runner.stage("start", {"vector": common, "mean": untrained})
        vectors = budget.vectors
        if plateau := vectors.schedule.plateau:
            with_nothing = min(start["losses"][0] for start in starts.values())
            vectors = replace(
                vectors, schedule=replace(vectors.schedule, plateau=_on_scale(plateau, with_nothing))
            )

        def unit(name: str, state: Checkpoint) -> Tensors:
            # On the same batches the inert window would score exactly 0, and so show nothing.
            window, skip = self.windows[name], budget.vectors.schedule.steps * (name == "inert")
            # The first vector can rely on the very outputs that a window replaces.
            index = list(self.windows).index(name)
            start = min(starts["vector"], starts["mean"], key=lambda start: float(start["losses"][index]))
            first = float(start["losses"][index])
            fit = trainer.fit(start["vector"], first, window, vectors, state, skip)
            return fit | {
                "lost": self._on_test(lambda part: lost_with(self.engine, part, fit["vector"], window))
            }

        return {"start": starts["vector"]} | runner.stage(
            "vectors", {name: partial(unit, name) for name in self.windows}
        )

    def _noisy(self, draw: int, state: Checkpoint) -> Tensors:
        spread = self.engine.weights.embed.std(0)
        return self._grid(lambda part: with_noise(self.engine, part, spread, self.seed, draw), state)

    def _grid(self, corrupt: Callable[[CleanFacts], Embeddings], state: Checkpoint) -> Tensors:
        def lost(part: CleanFacts) -> Tensor:
            if (key := str(index := self._test.index(part))) not in state:
                state[key] = trace_grid(self.engine, part, corrupt(part), list(self.windows.values()))
                state.reached((index + 1) / len(self._test))
            return state[key]

        return {"lost": self._on_test(lost)}

    @cached_property
    def _test(self) -> list[CleanFacts]:
        return [CleanFacts(self.engine, part) for part in parts(self.splits["test"])]

    def _on_test(self, measure: Callable[[CleanFacts], Tensor]) -> Tensor:
        """In the order in which the facts were given."""
        order = torch.tensor([fact.row for part in self._test for fact in part.facts]).argsort()
        return torch.cat([measure(part) for part in self._test])[order]


def _on_scale(plateau: Plateau, with_nothing: Tensor) -> Plateau:
    """An effect is a share of the loss with nothing restored, so a window's gains count as shares of that."""
    return replace(plateau, floor=max(plateau.floor, float(with_nothing)))
