"""Causal faithfulness: does a lens respond to a change in the last token's stream as the model does?

The stream h that enters a layer is changed in five ways, where v is a direction and μ is the mean stream:

    perturb_random, perturb_basis   h + scale · v
    project_random, project_basis   h − v̂v̂ᵀ(h − μ)
    resample_basis                  h takes another window's coordinates along the leading basis directions

Random directions have the stream's covariance. Basis directions are those to which the lens is sensitive.
A change moves a prediction from p to p′, by the *shift* KL(p ‖ p′). Two metrics compare lens and model:

    magnitude_correlation   the correlation, over directions, of the logs of their mean shifts
    direction_similarity    the mean cosine between their changes log p′ − log p, where tokens are weighted
                            by the model's p and a change's weighted mean is taken away
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.data.task import stable_hash
from optablate_lite.engine.batch import Stream, Tokens, pack
from optablate_lite.engine.kv_cache import KVCache, Prefixes, Suffixes
from optablate_lite.engine.transformer import Engine
from optablate_lite.lenses.budgets import LensBudget
from optablate_lite.lenses.lens import LensWeights, Reader, Translator, translator
from optablate_lite.lenses.regression import Regression, regress
from optablate_lite.lenses.samples import SampleBatch, TrainingSamples
from optablate_lite.runs.folder import Arrays
from optablate_lite.stats import Floats

METRICS = ("magnitude_correlation", "direction_similarity")
SHIFT = 0.2  # nats by which perturbations move the model, on average
_SCALING_ROUNDS = 5
_SCALING_DIRECTIONS = 8  # about so many are tried, to find a perturbation's scale
_RESAMPLED_DIRECTIONS = 100  # or half of all that there are
_REGRESSION_SAMPLES = 8  # for each coordinate of the stream
_ROWS_PER_RUN = 256  # so that their logits stay small
_BOOTSTRAP_DRAWS = 500

Directions = Float[Tensor, "direction d_model"]
AlteredStreams = Float[Tensor, "window direction d_model"]  # each window's h, after each change
VocabVectors = Float[Tensor, "window direction vocab"]
# The model's shift, the lens's shift, and the cosine between their changes.
Responses = Float[Tensor, "3 window direction"]


class Intervened:
    """Some windows, whose last token can be run again from a changed `stream` at `layer`."""

    def __init__(self, engine: Engine, windows: Sequence[Tokens], layer: int) -> None:
        batch = pack(windows, engine.device)
        cache: KVCache = []
        entering = engine.run(batch, engine.embed(batch), stop=layer, cache=cache)
        engine.run(batch, entering, start=layer, cache=cache)
        self.engine = engine
        self.layer = layer
        self.stream = entering[batch.last]
        self._earlier_tokens = Prefixes.of(cache, batch, batch.real.sum(1) - 1)

    def model(self, stream: Stream) -> Stream:
        """Translate as the model itself does. `stream` has the same number of rows for each window."""
        windows = len(self.stream)
        lengths = self._earlier_tokens.lengths.new_ones(windows, len(stream) // windows)
        return self.engine.run(Suffixes(self._earlier_tokens, lengths), stream, start=self.layer)

    def responses(self, lenses: Sequence[Translator], altered: AlteredStreams) -> list[Responses]:
        """Compare each lens's responses to the altered streams with the model's."""
        unaltered = self.stream[:, None]
        model_before = self._log_probs(self.model, unaltered)
        lenses_before = [self._log_probs(lens, unaltered) for lens in lenses]
        p = model_before.exp()
        root_p = p.sqrt()

        def respond(translate: Translator, before: Tensor, part: AlteredStreams) -> tuple[Tensor, Tensor]:
            """Return the shifts, and the weighted changes as unit vectors. These are large, so in place."""
            after = self._log_probs(translate, part)
            shift = kl_divergence(before, after)
            change = after.sub_(before)
            change.sub_(change @ p.mT).mul_(root_p)
            return shift, change.div_(change.norm(dim=-1, keepdim=True).clamp(min=1e-20))

        parts_by_lens: list[list[Responses]] = [[] for _ in lenses]
        for part in _few_directions_at_a_time(altered):
            model_shift, model_change = respond(self.model, model_before, part)
            for lens, before, parts in zip(lenses, lenses_before, parts_by_lens, strict=True):
                lens_shift, lens_change = respond(lens, before, part)
                cosine = lens_change.mul_(model_change).sum(-1)
                parts.append(torch.stack([model_shift, lens_shift, cosine]))
        responses = [torch.cat(parts, dim=-1) for parts in parts_by_lens]
        if not all(each.isfinite().all() for each in responses):
            raise ValueError(
                f"An intervention at layer {self.layer} gives NaN or infinite log-probabilities."
            )
        return responses

    def scale(self, directions: Directions) -> float:
        """Find the factor by which these directions shift the model by about `SHIFT` on average.

        One factor serves them all, so that some still matter more than others.
        """
        unaltered = self.stream[:, None]
        before = self._log_probs(self.model, unaltered)
        scale = 1.0
        for _ in range(_SCALING_ROUNDS):
            parts = _few_directions_at_a_time(unaltered + scale * directions)
            shifts = [kl_divergence(before, self._log_probs(self.model, part)) for part in parts]
            mean_shift = max(float(torch.cat(shifts, dim=1).mean()), 1e-9)
            correction = min(30.0, (SHIFT / mean_shift) ** 0.5)  # KL grows with about the scale's square
            scale *= correction
            if 0.8 < correction < 1.25:
                break
        return scale

    def _log_probs(self, translate: Translator, altered: AlteredStreams) -> VocabVectors:
        return self.engine.log_probs(translate(altered.flatten(0, 1))).unflatten(0, altered.shape[:2])


def _few_directions_at_a_time(altered: AlteredStreams) -> Sequence[AlteredStreams]:
    return altered.split(max(1, _ROWS_PER_RUN // len(altered)), dim=1)


def sensitive_basis(regression: Regression) -> Directions:
    """Order directions by how far they move the regression's output. Each is one standard deviation long.

    With the covariance LLᵀ, they are Lv for the right singular vectors v of slopeᵀL.
    """
    root = torch.linalg.cholesky(regression.covariance).float()
    return torch.linalg.svd(regression.slope.T @ root).Vh @ root.T


def random_interventions(
    windows: Intervened, regression: Regression, count: int, generator: torch.Generator
) -> Iterator[tuple[str, AlteredStreams]]:
    """Yield the two interventions along `count` random directions with the stream's covariance, by name."""
    root = torch.linalg.cholesky(regression.covariance).float()
    d_model = len(root)
    directions = torch.randn(count, d_model, generator=generator).to(root.device) @ root.T / d_model**0.5
    yield "perturb_random", _perturbed(windows, directions)
    yield "project_random", _projected(windows, directions, regression.mean)


def basis_interventions(
    windows: Intervened, regression: Regression, count: int
) -> Iterator[tuple[str, AlteredStreams]]:
    """Yield the three interventions along a lens's basis, by name. `regression` is of that lens's output."""
    basis = sensitive_basis(regression)
    d_model = len(basis)
    # The directions are spread evenly over the basis, but for its last, which a centred stream lacks.
    directions = basis[torch.linspace(0, d_model - 2, min(count, d_model - 1)).round().long()]
    yield "perturb_basis", _perturbed(windows, directions)
    yield "project_basis", _projected(windows, directions, regression.mean)
    yield "resample_basis", _resampled(windows, basis[: min(_RESAMPLED_DIRECTIONS, d_model // 2)], count)


def _perturbed(windows: Intervened, directions: Directions) -> AlteredStreams:
    scale = windows.scale(directions[:: max(1, len(directions) // _SCALING_DIRECTIONS)])
    return windows.stream[:, None] + scale * directions


def _projected(windows: Intervened, directions: Directions, mean: Tensor) -> AlteredStreams:
    unit_vectors = functional.normalize(directions, dim=1)
    coordinates = (windows.stream - mean) @ unit_vectors.T
    return windows.stream[:, None] - coordinates[..., None] * unit_vectors


def _resampled(
    windows: Intervened, directions: Directions, count: int
) -> Float[Tensor, "window donor d_model"]:
    """Within the span of all the directions, give each window the stream of `count` others in turn."""
    span = torch.linalg.qr(directions.T).Q
    offsets = range(1, len(windows.stream))[:count]
    donors = torch.stack([windows.stream.roll(offset, 0) for offset in offsets], dim=1)
    own = windows.stream[:, None]
    return own + (donors - own) @ span @ span.T


@dataclass(frozen=True)
class Intervener:
    """Makes the five interventions at a layer, on the test `windows`.

    The `samples` set the directions, so they should be computed in fp32.
    """

    engine: Engine
    weights: LensWeights
    samples: TrainingSamples
    windows: Sequence[Tokens]
    budget: LensBudget
    seed: int

    def responses(self, names: Sequence[str], layer: int) -> dict[str, dict[str, Responses]]:
        """Return the responses of the named lenses, by lens and then by intervention."""
        lenses = {name: translator(self.engine, self.weights, Reader(name, layer)) for name in names}
        streams = [batch.stream(layer) for batch in self._batches]
        regressions = {name: regress((h, lens(h)) for h in streams) for name, lens in lenses.items()}
        windows = Intervened(self.engine, self.windows[: self.budget.intervened_windows], layer)
        count = self.budget.directions
        found: dict[str, dict[str, Responses]] = {name: {} for name in names}

        # Random directions depend on the stream alone, so the lenses share the model's responses to them.
        generator = torch.Generator().manual_seed(stable_hash(self.seed, "directions", layer))
        for intervention, altered in random_interventions(windows, regressions[names[0]], count, generator):
            for name, responses in zip(names, windows.responses(list(lenses.values()), altered), strict=True):
                found[name][intervention] = responses
        for name, lens in lenses.items():
            for intervention, altered in basis_interventions(windows, regressions[name], count):
                (found[name][intervention],) = windows.responses([lens], altered)
        return found

    @cached_property
    def _batches(self) -> list[SampleBatch]:
        return list(self.samples.first(_REGRESSION_SAMPLES * self.engine.d_model))


def faithfulness_metrics(responses: Floats) -> tuple[float, float]:
    """Compute the two `METRICS` from responses `[3, window, direction]`."""
    mean_shifts = responses[:2].mean(1).clip(min=1e-12)
    with np.errstate(divide="ignore", invalid="ignore"):  # shifts that never vary have no correlation
        return np.corrcoef(np.log(mean_shifts))[0, 1], responses[2].mean()


def faithfulness_table(responses: Mapping[tuple[Reader, str], Floats], seed: int) -> pd.DataFrame:
    """Tabulate the metrics of each reader and intervention, with 95% intervals."""
    rows = []
    for (reader, intervention), found in responses.items():
        found = _by_compared(intervention, found).astype(float)
        low, high = _bootstrap_interval(found, seed)
        for estimate in zip(METRICS, faithfulness_metrics(found), low, high, strict=True):
            rows.append((*reader, intervention, *estimate))
    return pd.DataFrame(rows, columns=["lens", "layer", "intervention", "metric", "value", "low", "high"])


def mean_responses(responses: Mapping[tuple[Reader, str], Floats]) -> Arrays:
    """Return what a run saves: the mean responses to each direction or, under resampling, of each window."""
    return {
        f"{reader.key}/{intervention}": _by_compared(intervention, found).mean(1)
        for (reader, intervention), found in responses.items()
    }


def _by_compared(intervention: str, responses: Floats) -> Floats:
    """Put last the axis along which shifts are compared: directions or, under resampling, windows."""
    return responses.swapaxes(1, 2) if intervention == "resample_basis" else responses


def _bootstrap_interval(responses: Floats, seed: int) -> Floats:
    """Find both ends of each metric's 95% interval, by redrawing the windows and the directions."""
    generator = np.random.default_rng(seed)
    _, n_windows, n_directions = responses.shape
    draws = []
    for _ in range(_BOOTSTRAP_DRAWS):
        windows = generator.integers(n_windows, size=(n_windows, 1))
        directions = generator.integers(n_directions, size=n_directions)
        draws.append(faithfulness_metrics(responses[:, windows, directions]))
    return np.nanpercentile(draws, [2.5, 97.5], axis=0)
