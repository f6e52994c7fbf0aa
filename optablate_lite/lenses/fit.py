"""The fit of the two learned lenses: a warm start, then damped natural-gradient steps with momentum.

What is fitted is θ, where the weights are start + left · θ · rightᵀ. The Fisher matrix of θ is nearly
diagonal (see `curvature.py`), so a natural-gradient step needs only a gain for each of its entries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Stream, Tokens
from optablate_lite.engine.transformer import Engine
from optablate_lite.lenses.budgets import LensBudget
from optablate_lite.lenses.curvature import Coordinates, affine_coordinates, damped_gains, vector_coordinates
from optablate_lite.lenses.lens import Reader, translator, with_affine_map, without_attention
from optablate_lite.lenses.regression import regress
from optablate_lite.lenses.samples import LastTokens, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import probe
from optablate_lite.optimize.loop import Check, descend
from optablate_lite.optimize.optimizers import Gradients, Momentum, Point
from optablate_lite.stats import clearly_lower

_RATE = 0.2  # the share of the way to the optimum that a step covers in the stiffest directions
_MOMENTUM = 0.7

AttentionVectors = Float[Tensor, "layer d_model"]  # a constant for each layer's attention output
# A translator that also depends on a tensor to differentiate by: `translate(tensor, stream)`.
AdjustableTranslator = Callable[[Tensor, Stream], Stream]


@dataclass(frozen=True)
class LensFit:
    """The weights that were best on the validation windows, and every check from the start on."""

    weights: Tensor
    curve: list[Check]


@dataclass(frozen=True)
class WarmStart:
    """Where a fit's steps begin. A checkpoint keeps it, since eigenvectors differ between machines."""

    weights: Tensor
    loss: float  # on the validation windows
    coordinates: Coordinates

    def moved_by(self, theta: Point) -> Tensor:
        """Return the weights at θ."""
        return self.weights + self.coordinates.change(theta)


@dataclass(frozen=True)
class LensFitter:
    """Fits lenses at any of some `layers`. Steps are taken in low precision, and checks in fp32.

    The streams are computed when a fit first needs them, and shared by every fit. They can come to gigabytes,
    which are freed with the fitter.
    """

    engine: Engine
    train_windows: Sequence[Tokens]
    validation_windows: Sequence[Tokens]
    layers: Sequence[int]
    budget: LensBudget
    seed: int

    def tuned(self, layer: int, checkpoint: Checkpoint) -> LensFit:
        """Fit the tuned lens, from a regression onto the last stream or, if it is better, the logit lens."""
        reader = Reader("tuned", layer)
        start = checkpoint.restore("start", WarmStart) or self._tuned_start(reader)
        left = start.coordinates.left
        right = start.coordinates.right

        def translate(theta: Point, stream: Stream) -> Stream:
            # It costs less to take the stream through the three factors than to form the weights.
            return with_affine_map(start.weights, stream) + (stream @ left[:-1] + left[-1]) @ theta @ right.T

        return self._descend(reader, start, translate, checkpoint)

    def oca(
        self, layer: int, means: AttentionVectors, later: AttentionVectors, checkpoint: Checkpoint
    ) -> LensFit:
        """Fit the OCA lens. The means are kept unless the fit is clearly better on the validation windows.

        Args:
            means: The mean attention output of every layer.
            later: The OCA lens of a later layer, whose vectors may be a better start. It may be empty.
        """
        reader = Reader("oca", layer)
        own_means = means[layer:]
        start = checkpoint.restore("start", WarmStart) or self._oca_start(reader, own_means, later)

        def translate(theta: Point, stream: Stream) -> Stream:
            return without_attention(self.engine.low_precision, start.moved_by(theta), stream)

        fit = self._descend(reader, start, translate, checkpoint)
        if clearly_lower(self._kl(reader, fit.weights).cpu(), self._kl(reader, own_means).cpu()):
            return fit
        return replace(fit, weights=own_means.clone())

    def _tuned_start(self, reader: Reader) -> WarmStart:
        engine = self.engine
        last = engine.n_layers
        # The final norm makes the last stream's length irrelevant, so every sample is given the same.
        deviation = self._samples[0].stream(last).std()
        regression = regress(
            (batch.stream(reader.layer), deviation * engine.architecture.norm(batch.stream(last)))
            for batch in self._samples.first(self.budget.fits["tuned"].start_samples)
        )
        identity = torch.eye(engine.d_model, device=engine.device)
        regressed = torch.cat([regression.slope - identity, regression.intercept[None]])
        weights, loss = self._best_of(reader, [regressed, torch.zeros_like(regressed)])

        def nudged(nudges: Tensor, stream: Stream) -> Stream:
            return with_affine_map(weights, stream) + nudges[0]

        streams, gradients = self._probe_gradients(reader, nudged, places=1)
        return WarmStart(weights, loss, affine_coordinates(regression, streams, gradients[0]))

    def _oca_start(self, reader: Reader, own_means: AttentionVectors, later: AttentionVectors) -> WarmStart:
        with_later = torch.cat([own_means[: len(own_means) - len(later)], later])
        weights, loss = self._best_of(reader, [own_means, with_later])

        def nudged(nudges: Tensor, stream: Stream) -> Stream:
            return without_attention(self.engine.low_precision, weights[:, None] + nudges, stream)

        _, gradients = self._probe_gradients(reader, nudged, places=len(weights))
        return WarmStart(weights, loss, vector_coordinates(gradients))

    def _best_of(self, reader: Reader, candidates: Sequence[Tensor]) -> tuple[Tensor, float]:
        """Return the weights with the lowest validation loss, and that loss."""
        losses = [float(self._kl(reader, weights).mean()) for weights in candidates]
        return candidates[losses.index(min(losses))], min(losses)

    @torch.enable_grad()
    def _probe_gradients(
        self, reader: Reader, nudged: AdjustableTranslator, places: int
    ) -> tuple[Stream, Float[Tensor, "place sample d_model"]]:
        """Return some samples' streams, and their probe gradients at each place where `nudged` adds a nudge.

        Every sample has a nudge of its own, of zeros, so one backward pass gives each its own gradient.
        """
        generator = torch.Generator().manual_seed(self.seed)
        streams = []
        gradients = []
        for batch in self._samples.first(self.budget.fits[reader.lens].curvature_samples):
            stream = batch.stream(reader.layer)
            nudges = stream.new_zeros(places, *stream.shape).requires_grad_()
            normed = self.engine.architecture.norm(nudged(nudges, stream))
            log_probs = batch.shortlist.logits(normed).log_softmax(-1)
            (gradient,) = torch.autograd.grad(log_probs, nudges, probe(log_probs, generator))
            streams.append(stream)
            gradients.append(gradient)
        return torch.cat(streams), torch.cat(gradients, dim=1)

    def _descend(
        self, reader: Reader, start: WarmStart, translate: AdjustableTranslator, checkpoint: Checkpoint
    ) -> LensFit:
        """Take steps from θ = 0, where `translate(θ, stream)` is the lens."""

        @torch.enable_grad()
        def gradients(theta: Point, step: int) -> Gradients:
            batch = self._samples[step - 1]
            theta = theta.detach().requires_grad_()
            loss = batch.loss(self.engine, translate(theta, batch.stream(reader.layer)))
            return torch.autograd.grad(loss, theta)[0][None]

        def validate(theta: Point) -> float:
            return float(self._kl(reader, start.moved_by(theta)).mean())

        budget = self.budget.fits[reader.lens]
        unknowns = budget.unknowns_per_sample * len(self._samples[0])
        optimizer = Momentum(damped_gains(start.coordinates.curvature, _RATE, unknowns), _MOMENTUM)
        origin = torch.zeros_like(optimizer.gains)
        checkpoint.keep(start=start)
        descent = descend(origin, start.loss, gradients, validate, optimizer, budget.schedule, checkpoint)
        return LensFit(start.moved_by(descent.best), descent.checks)

    def _kl(self, reader: Reader, weights: Tensor) -> Float[Tensor, " window"]:
        """Compute KL(model ‖ lens) on each validation window."""
        return self._validation.kl(translator(self.engine, {reader.key: weights}, reader), reader.layer)

    @cached_property
    def _validation(self) -> LastTokens:
        return LastTokens(self.engine, self.validation_windows)

    @cached_property
    def _samples(self) -> TrainingSamples:
        budget = self.budget
        return TrainingSamples(
            self.engine.low_precision,
            self.train_windows,
            self.layers,
            budget.positions,
            budget.batch_size,
            budget.shortlist,
        )
