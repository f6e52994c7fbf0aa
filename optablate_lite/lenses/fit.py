"""Training for both learned lenses: a warm start, then damped natural-gradient steps with momentum."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.lenses import curvature
from optablate_lite.lenses.lens import affine, without_attention
from optablate_lite.lenses.moments import Regression
from optablate_lite.lenses.samples import LastTokens, TrainingSamples
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import probe
from optablate_lite.optimize.loop import Schedule, descend
from optablate_lite.optimize.steps import running_mean
from optablate_lite.stats import clearly_lower

Fit = dict[str, Tensor]  # the best `weights` on validation windows, and the `curve` of steps, KL and seconds
Form = Callable[[Engine, Tensor, Stream], Stream]  # a lens as a function of its weights
Changed = Callable[[Tensor, Stream], Stream]  # a lens as a function of some change to its start

_RATE = 0.2  # the share of the way to the optimum that a step covers in the stiffest directions
_MOMENTUM = 0.7


@dataclass(frozen=True)
class LensFit:
    schedule: Schedule
    unknowns: float  # that a step solves for, for each sample in its batch
    start_samples: int  # for the regression
    curvature_samples: int


class Fitter:
    """Steps run on the engine of the `samples`, which may round, and checks on that of the `validation`.

    The start and the coordinates go in the checkpoint, since eigenvectors differ between machines.
    """

    def __init__(self, samples: TrainingSamples, validation: LastTokens, seed: int) -> None:
        self.samples, self.validation, self.seed, self.engine = samples, validation, seed, validation.engine

    def tuned(self, layer: int, fit: LensFit, state: Checkpoint) -> Fit:
        """Starts from a regression onto the last stream, whose length the final norm makes irrelevant."""
        engine, last = self.engine, self.engine.n_layers
        if not state:
            length = self.samples[0].streams[last].float().std()
            found = Regression.of(
                (each.streams[layer].float(), length * engine.norm(each.streams[last].float()))
                for each in self.samples.first(fit.start_samples)
            )
            eye = torch.eye(engine.d_model, device=engine.device)
            regressed = torch.cat([found.slope - eye, found.intercept[None]])
            state.update(self._best(affine, layer, [regressed, torch.zeros_like(regressed)]))
            x, probes = self._probes(layer, fit, 1, lambda by, x: affine(engine, state["start"], x) + by[0])
            state.update(curvature.of_affine(found, x, probes[0]))
        start, left, right = state["start"], state["left"], state["right"]

        def changed(theta: Tensor, x: Stream) -> Stream:  # without forming the weights, which costs more
            return affine(engine, start, x) + (x @ left[:-1] + left[-1]) @ theta @ right.T

        return self._descend(affine, changed, layer, fit, state)

    def oca(self, layer: int, means: Tensor, later: Tensor, fit: LensFit, state: Checkpoint) -> Fit:
        """Starts from the mean attention outputs, or from a `later` layer's vectors where it has them.

        The means are kept unless the fit is clearly better on the validation windows.
        """
        lens = partial(without_attention, self.samples.engine)
        if not state:
            warm = torch.cat([means[layer : len(means) - len(later)], later])
            state.update(self._best(without_attention, layer, [means[layer:], warm]))
            _, probes = self._probes(
                layer, fit, len(warm), lambda by, x: lens(state["start"][:, None] + by, x)
            )
            state.update(curvature.of_vectors(probes))
        found = self._descend(
            without_attention, lambda theta, x: lens(_weights(state, theta), x), layer, fit, state
        )
        fitted, mean = (
            self._kl(without_attention, layer, x).cpu() for x in (found["weights"], means[layer:])
        )
        return found if clearly_lower(fitted, mean) else found | {"weights": means[layer:].clone()}

    def _best(self, lens: Form, layer: int, starts: Sequence[Tensor]) -> dict[str, Tensor]:
        losses = torch.tensor([self._validate(lens, layer, start) for start in starts])
        return {"start": starts[int(losses.argmin())], "loss": losses.min()}

    def _validate(self, lens: Form, layer: int, weights: Tensor) -> float:
        return float(self._kl(lens, layer, weights).mean())

    def _kl(self, lens: Form, layer: int, weights: Tensor) -> Tensor:
        return self.validation.kl(partial(lens, self.engine, weights), layer)

    @torch.enable_grad()
    def _probes(self, layer: int, fit: LensFit, places: int, nudged: Changed) -> tuple[Stream, Tensor]:
        """Some streams, and for each a random gradient at every place where `nudged` adds its change."""
        generator, streams, gradients = torch.Generator().manual_seed(self.seed), [], list[Tensor]()
        for each in self.samples.first(fit.curvature_samples):
            streams.append(each.streams[layer].float())
            nudge = each.targets.new_zeros(places, *each.targets.shape).requires_grad_()
            log_probs = each.shortlist.logits(self.engine.norm(nudged(nudge, streams[-1]))).log_softmax(-1)
            gradients += torch.autograd.grad(log_probs, nudge, probe(log_probs, generator))
        return torch.cat(streams), torch.cat(gradients, dim=1)

    def _descend(self, lens: Form, changed: Changed, layer: int, fit: LensFit, state: Checkpoint) -> Fit:
        gains = curvature.gains(state["curvature"], _RATE, fit.unknowns * len(self.samples[0].targets))

        @torch.enable_grad()
        def gradient(theta: Tensor, step: int) -> Tensor:
            theta, each = theta.detach().requires_grad_(), self.samples[step - 1]
            final = changed(theta, each.streams[layer].float())
            return torch.autograd.grad(each.loss(self.engine, final), theta)[0]

        def rule(gradient: Tensor, step: int, memory: dict[str, Tensor]) -> Tensor:
            return gains * running_mean(memory, "drift", gradient, _MOMENTUM, step)

        def validate(theta: Tensor) -> float:
            return self._validate(lens, layer, _weights(state, theta))

        loss = float(state["loss"])
        best, curve = descend(torch.zeros_like(gains), loss, gradient, validate, rule, fit.schedule, state)
        return {
            "weights": _weights(state, best),
            "curve": torch.cat([curve.new_tensor([[0, loss, 0]]), curve]),
        }


def _weights(state: Checkpoint, theta: Tensor) -> Tensor:
    return state["start"] + state["left"] @ theta @ state["right"].T
