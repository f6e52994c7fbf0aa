"""A lens job as stages of units: means, each layer's fits, scores, then interventions."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch

from optablate_lite.api.job import Job
from optablate_lite.api.lens_report import curves_table, faithfulness_table, kl_table
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine, require_usable
from optablate_lite.engine.weights import Model
from optablate_lite.lenses.faithfulness import Intervened, basis_changes, random_changes
from optablate_lite.lenses.fit import Fitter
from optablate_lite.lenses.lens import LEARNED, Weights, translator
from optablate_lite.lenses.moments import Regression
from optablate_lite.lenses.samples import LastTokens, Samples, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.runs.budgets import LENS_PLATEAUS, LensBudget
from optablate_lite.runs.files import Results
from optablate_lite.runs.runner import Runner
from optablate_lite.runs.timetable import Work
from optablate_lite.runs.units import Tensors
from optablate_lite.tasks.task import Encoder, stable_hash
from optablate_lite.tasks.text import WINDOW, describe_text, encode_documents, in_turn, split_documents

_CHUNK = 128  # windows in a unit of scoring
_DONORS = 16  # that are saved for the resample lens; in scoring, each window has its own
_MOMENT_SAMPLES = 8  # for each coordinate of the stream
_CHECKED = 256  # documents, on whose first windows the engine may be checked


class LensJob(Job[Engine]):
    inputs = "--text FILE"

    def __init__(self, model: Model, texts: Sequence[str], budget: LensBudget, seed: int) -> None:
        require_usable(model)
        self.budget, self.documents = budget, encode_documents(Encoder(model), texts)
        windows = [document[0] for document in self.documents[:_CHECKED]]
        super().__init__("lens", model, checked_engine(model, windows), budget, seed, windows)
        self.settings["data"] = describe_text(self.documents)

    def plan(self, steps: Sequence[str], layers: Mapping[str, Sequence[int]], given: Weights) -> None:
        """Say which of fit, score and faithfulness to do, at each lens's layers, and from what weights."""
        self.steps, self.layers, self.given, budget = steps, layers, given, self.budget
        if list(steps) == ["score"]:
            scored = in_turn(self.documents, self.seed, budget.asked.test_prompts)
            self.windows = dict.fromkeys(["train", "test"], scored)
        else:
            limits = {
                "train": budget.train_windows,
                "validation": budget.validation_windows,
                "test": budget.test_windows,
            }
            splits = split_documents(self.documents)
            self.windows = {name: in_turn(splits[name], self.seed, limit) for name, limit in limits.items()}
        if (count := len(self.windows["test"].tokens)) < (least := 3 if "faithfulness" in steps else 2):
            raise ValueError(
                f"The text gives {count} test window(s) of {WINDOW} tokens, and {least} are needed."
            )
        self.settings["samples"] = {name: len(windows.tokens) for name, windows in self.windows.items()}
        self.settings["options"] = {"steps": steps, "layers": layers, "given": fingerprint(given)}

    def forecast(self) -> dict[str, Work]:
        budget, model, test = self.budget, self.operations, self.windows["test"].tokens
        clean_run, train = model.forward(WINDOW + 1), len(self.windows["train"].tokens)

        def reading(lens: str, layer: int) -> float:
            """The operations by which a lens carries one stream to the last layer."""
            if lens in ("logit", "tuned"):
                return 4 * model.d_model**2
            return model.block * (model.n_layers - layer) * 2 / 3  # the MLPs alone

        plan, streamed = {}, 0.0
        if {"mean", "resample", "oca"} & set(self.layers) and "mean" not in self.given:
            plan["means"] = Work(1, min(train, budget.mean_windows) * clean_run)
        for lens in [lens for lens in ("oca", "tuned") if lens in self.layers and "fit" in self.steps]:
            fit, layers = budget.fits[lens], self.layers[lens]
            samples = fit.schedule.likely_steps(3 * LENS_PLATEAUS[lens].steps) * budget.batch
            shortlist = 2 * model.d_model * min(budget.shortlist, self.engine.d_vocab)
            steps = sum(2 * samples * (reading(lens, layer) + shortlist) for layer in layers)
            new_windows = max(0, min(train, samples / budget.positions) - streamed)
            streamed += new_windows
            streams = new_windows * (clean_run + budget.positions * model.unembed)
            plan[lens] = Work(len(layers), steps + streams, flexible=True)
        cells = [(lens, layer) for lens, layers in self.layers.items() for layer in layers]
        if "score" in self.steps:
            each = clean_run + sum(reading(*cell) + model.unembed for cell in cells)
            plan["score"] = Work(len(_chunks(test)), len(test) * each)
        if "faithfulness" in self.steps:
            changes = 4 * budget.directions * min(len(test), budget.intervened_windows)
            learned = [(lens, layer) for lens, layer in cells if lens in LEARNED]
            each = sum(reading(*cell) + model.forward(1, model.n_layers - cell[1]) for cell in learned)
            plan["intervene"] = Work(len({layer for _, layer in learned}), 2 * changes * each)
        return plan

    def work(self, runner: Runner) -> Results:
        results, weights = Results({}, {}), dict(self.given)
        converged = {}
        if {"mean", "resample", "oca"} & set(self.layers) and "mean" not in weights:
            weights |= runner.stage("means", {"attention": self._means})["attention"]
        if "fit" in self.steps:
            fits = self.fit(runner, weights)
            weights |= {key: fit["weights"] for key, fit in fits.items()}
            saved = {key: x.half() for key, x in weights.items()}
            converged = {
                key: LENS_PLATEAUS[key.partition("/")[0]].reached(fit["curve"].tolist())
                for key, fit in fits.items()
            }
            results.tables["curves"] = curves_table(fits)
            results.arrays["lenses"] = {key: x.contiguous().cpu().numpy() for key, x in saved.items()}
            weights = {key: x.float() for key, x in saved.items()}  # what is scored is what is saved
        cells = [(lens, layer) for lens, layers in self.layers.items() for layer in layers]
        if "score" in self.steps:
            test = self.windows["test"]
            units = {
                str(i): partial(self._score, weights, cells, x) for i, x in enumerate(_chunks(test.tokens))
            }
            kl = (
                torch.cat([found["kl"] for found in runner.stage("score", units).values()], dim=1)
                .cpu()
                .numpy()
            )
            results.tables["kl"] = kl_table(cells, kl, test.documents, converged)
            results.arrays["losses"] = {
                f"{lens}/{layer}": x for (lens, layer), x in zip(cells, kl, strict=True)
            }
        if "faithfulness" in self.steps:
            layers = sorted({layer for lens, layer in cells if lens in LEARNED})
            units = {str(layer): partial(self._intervene, weights, layer) for layer in layers}
            responses = {
                key: x.cpu().numpy()
                for found in runner.stage("intervene", units).values()
                for key, x in sorted(found.items())
            }
            results.tables["faithfulness"] = faithfulness_table(responses, self.seed)
            results.arrays["responses"] = {
                key: x.mean(2 if "resample" in key else 1) for key, x in responses.items()
            }
        return results

    def fit(self, runner: Runner, weights: Weights) -> dict[str, Tensors]:
        """OCA goes from the last layer to the first, each starting from the one before."""
        budgets, fits = self.budget.fits, dict[str, Tensors]()

        def tuned(layer: int, state: Checkpoint) -> Tensors:
            return self._fitter.tuned(layer, budgets["tuned"], state)

        def oca(layer: int, state: Checkpoint) -> Tensors:
            later = next(reversed(fits.values()))["weights"] if fits else weights["mean"][:0]
            return self._fitter.oca(layer, weights["mean"], later, budgets["oca"], state)

        for layer in sorted(self.layers.get("oca", []), reverse=True):
            fits[f"oca/{layer}"] = runner.stage("oca", {str(layer): partial(oca, layer)})[str(layer)]
        found = runner.stage("tuned", {str(i): partial(tuned, i) for i in self.layers.get("tuned", [])})
        vars(self).pop("_fitter", None)  # and with it, gigabytes of training streams
        return fits | {f"tuned/{layer}": fit for layer, fit in found.items()}

    def _samples(self, engine: Engine) -> TrainingSamples:
        layers, budget = sorted({i for lens in LEARNED for i in self.layers.get(lens, [])}), self.budget
        windows = self.windows["train"].tokens
        return TrainingSamples(engine, windows, layers, budget.positions, budget.batch, budget.shortlist)

    @cached_property
    def _fitter(self) -> Fitter:
        validation = LastTokens(self.engine, self.windows["validation"].tokens)
        return Fitter(self._samples(self.engine.rough), validation, self.seed)

    @cached_property
    def _for_moments(self) -> list[Samples]:
        """Run in fp32, since they set the directions of interventions."""
        return list(self._samples(self.engine).first(_MOMENT_SAMPLES * self.engine.d_model))

    def _means(self, _: Checkpoint) -> Tensors:
        windows = self.windows["train"].tokens[: self.budget.mean_windows]
        outputs = torch.cat(
            [LastTokens(self.engine.rough, part).attention for part in _chunks(windows)], dim=1
        )
        donors = {"resample": outputs[:, :_DONORS]} if "resample" in self.layers else {}
        return {"mean": outputs.mean(1)} | donors

    def _score(
        self, weights: Weights, cells: Sequence[tuple[str, int]], windows: Sequence[Tokens], _: Checkpoint
    ) -> Tensors:
        last = LastTokens(self.engine, windows)
        weights = {**weights, "resample": last.attention.roll(1, 1)}
        return {
            "kl": torch.stack([last.kl(translator(self.engine, weights, *cell), cell[1]) for cell in cells])
        }

    def _intervene(self, weights: Weights, layer: int, _: Checkpoint) -> Tensors:
        """The learned lenses share the model's responses to random directions."""
        engine, budget, names = (
            self.engine,
            self.budget,
            [x for x in LEARNED if layer in self.layers.get(x, [])],
        )
        lenses = {name: translator(engine, weights, name, layer) for name in names}
        streams = [x.streams[layer].float() for x in self._for_moments]
        fits = {name: Regression.of((x, lens(x)) for x in streams) for name, lens in lenses.items()}
        windows = Intervened(engine, self.windows["test"].tokens[: budget.intervened_windows], layer)
        generator = torch.Generator().manual_seed(stable_hash(self.seed, "directions", layer))
        groups = [(names, random_changes(windows, fits[names[0]], budget.directions, generator))]
        groups += [([name], basis_changes(windows, fit, budget.directions)) for name, fit in fits.items()]
        return {
            f"{name}/{layer}/{kind}": found.clone()
            for group, changes in groups
            for kind, changed in changes
            for name, found in zip(group, windows.responses([lenses[x] for x in group], changed), strict=True)
        }


def fingerprint(weights: Weights) -> str | None:
    """Tells one fit from another."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(key.encode() + weights[key].half().cpu().numpy().tobytes())
    return digest.hexdigest()[:16] if weights else None


def _chunks(windows: Sequence[Tokens]) -> list[Sequence[Tokens]]:
    """Nearly equal, so that none is left with one window and no donor."""
    count = -(-len(windows) // _CHUNK)
    return [windows[len(windows) * i // count : len(windows) * (i + 1) // count] for i in range(count)]
