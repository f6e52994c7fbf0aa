"""Training for both learned lenses: a warm start, then Adam in coordinates where the loss is nearly round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.lenses.lens import affine, without_attention
from optablate_lite.lenses.moments import Regression, Square, whitener
from optablate_lite.lenses.samples import LastTokens, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import probe
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.steps import adam

Fit = dict[str, Tensor]  # the best `weights` on validation windows, and the `curve` of steps, KL and seconds
Form = Callable[[Engine, Tensor, Stream], Stream]  # a lens as a function of its weights
Shape = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LensFit:
    schedule: Schedule
    rate: float  # about the share of the way to the optimum that a step covers
    start_samples: int  # for the regression
    curvature_samples: int


class Fitter:
    def __init__(self, samples: TrainingSamples, validation: LastTokens, seed: int) -> None:
        self.samples, self.validation, self.seed, self.engine = samples, validation, seed, samples.engine
        self.rough = self.engine.rounded(self.engine.search_dtype)

    def tuned(self, layer: int, fit: LensFit, state: Checkpoint) -> Fit:
        """Starts from a regression onto the last stream, whose length the final norm makes irrelevant."""
        engine, last = self.engine, self.engine.n_layers
        length = self.samples[0].streams[last].float().std()
        found = Regression.of(
            (each.streams[layer].float(), length * engine.norm(each.streams[last].float()))
            for each in self.samples.first(fit.start_samples)
        )
        eye = torch.eye(engine.d_model + 1, device=engine.device)
        regressed = torch.cat([found.slope - eye[:-1, :-1], found.intercept[None]])
        start, loss = self._best(affine, layer, [regressed, torch.zeros_like(regressed)])
        (right,) = self._whitener(layer, fit, 1, lambda nudge, x: affine(engine, start, x) + nudge[0])
        left = torch.block_diag(whitener(found.covariance), eye[:1, :1])
        left[-1, :-1] = -found.mean @ left[:-1, :-1]  # so that the slope's steps leave the mean's image alone
        shapes = (lambda g: left.T @ g @ right, lambda step: left @ step @ right)
        return self._descend(affine, layer, start, loss, shapes, fit, state)

    def oca(self, layer: int, means: Tensor, later: Tensor, fit: LensFit, state: Checkpoint) -> Fit:
        """Starts from the mean attention outputs, or from a `later` layer's vectors where it has them."""
        warm = torch.cat([means[layer : len(means) - len(later)], later])
        start, loss = self._best(without_attention, layer, [means[layer:], warm])
        right = self._whitener(
            layer, fit, len(start), lambda nudge, x: without_attention(self.rough, start[:, None] + nudge, x)
        )

        def shape(x: Tensor) -> Tensor:  # every layer's vector pushes much the same way, so they share a step
            return (x[:, None] @ right)[:, 0] / len(start) ** 0.25

        return self._descend(without_attention, layer, start, loss, (shape, shape), fit, state)

    def _best(self, lens: Form, layer: int, starts: Sequence[Tensor]) -> tuple[Tensor, float]:
        return min(((w, self._validate(lens, layer, w)) for w in starts), key=lambda pair: pair[1])

    def _validate(self, lens: Form, layer: int, weights: Tensor) -> float:
        return float(self.validation.kl(partial(lens, self.engine, weights), layer).mean())

    @torch.enable_grad()
    def _whitener(
        self, layer: int, fit: LensFit, places: int, final: Callable[[Tensor, Stream], Stream]
    ) -> Square:
        """Of the Fisher information at each of the places where `final` adds a nudge."""
        generator, gradients = torch.Generator().manual_seed(self.seed), list[Tensor]()
        for each in self.samples.first(fit.curvature_samples):
            nudge = each.targets.new_zeros(places, *each.targets.shape).requires_grad_()
            log_probs = self.rough.log_probs(final(nudge, each.streams[layer].float()))
            gradients += torch.autograd.grad(log_probs, nudge, probe(log_probs, generator))
        g = torch.cat(gradients, dim=1)
        return whitener(g.mT @ g / g.shape[1])

    def _descend(
        self,
        lens: Form,
        layer: int,
        start: Tensor,
        loss: float,
        shapes: tuple[Shape, Shape],
        fit: LensFit,
        state: Checkpoint,
    ) -> Fit:
        @torch.enable_grad()
        def gradient(weights: Tensor, step: int) -> Tensor:
            weights, each = weights.detach().requires_grad_(), self.samples[step - 1]
            final = lens(self.rough, weights, each.streams[layer].float())
            return torch.autograd.grad(each.loss(self.rough, final), weights)[0]

        # Adam divides by the gradient's noise, which in these coordinates is about this large.
        noise = (2 * loss / self.samples[0].targets.numel()) ** 0.5

        def rule(gradient: Tensor, step: int, memory: dict[str, Tensor]) -> Tensor:
            return shapes[1](adam(shapes[0](gradient), step, memory, fit.rate * noise))

        validate = partial(self._validate, lens, layer)
        best, curve = descend(start, loss, gradient, validate, rule, fit.schedule, state)
        return {"weights": best, "curve": torch.cat([curve.new_tensor([[0, loss, 0]]), curve])}
