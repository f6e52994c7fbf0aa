"""Causal faithfulness: does a lens respond to a change in the last position's stream as the model does?"""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.engine.recording import Recording
from optablate_lite.engine.suffixes import Past, Suffixes
from optablate_lite.lenses.lens import Translator
from optablate_lite.lenses.moments import Regression

SHIFT = 0.2  # nats by which perturbations move the model, on average
_RESAMPLED = 100  # basis directions, or half of all that there are
_ROWS = 256  # in one run, so that their logits stay small

Changed = Float[Tensor, "window direction d_model"]
# The model's KL shift, the lens's, and the cosine between the two changes.
Responses = Float[Tensor, "lens 3 window direction"]


class Intervened:
    """Some windows, whose last position can be run again from `layer`."""

    def __init__(self, engine: Engine, windows: Sequence[Tokens], layer: int) -> None:
        run = Recording(engine, batch := pack(windows, engine.device))
        self.engine, self.layer, self.stream = engine, layer, run.streams[layer][batch.last]
        self._past = Past.of(run.memory, batch, batch.real.sum(1) - 1)

    def model(self, changed: Stream) -> Stream:
        """The model as a translator, for as many rows of each window as of every other."""
        rows = Suffixes(
            self._past, self._past.lengths.new_ones(len(self.stream), len(changed) // len(self.stream))
        )
        return self.engine.run_from(self.layer, changed, rows)

    def responses(self, lenses: Sequence[Translator], changed: Changed) -> Responses:
        clean = [self._log_probs(each, self.stream[:, None]) for each in (self.model, *lenses)]
        weights, found = clean[0].exp(), []
        roots = weights.sqrt()

        def respond(translate: Translator, before: Tensor, part: Changed) -> tuple[Tensor, Tensor]:
            shift = kl_divergence(before, after := self._log_probs(translate, part))
            change = after.sub_(before)
            change.sub_(change @ weights.mT).mul_(roots)
            return shift, change.div_(change.norm(dim=-1, keepdim=True).clamp(min=1e-20))

        for part in self._parts(changed):
            shift, change = respond(self.model, clean[0], part)
            own = (respond(lens, before, part) for lens, before in zip(lenses, clean[1:], strict=True))
            found.append(torch.stack([torch.stack([shift, kl, way.mul_(change).sum(-1)]) for kl, way in own]))
        if not (responses := torch.cat(found, dim=-1)).isfinite().all():
            raise ValueError(
                f"An intervention at layer {self.layer} gives NaN or infinite log-probabilities."
            )
        return responses

    def scale(self, directions: Tensor) -> float:
        """One factor for all directions, so that some still matter more than others."""
        scale, stream = 1.0, self.stream[:, None]
        clean = self._log_probs(self.model, stream)
        for _ in range(5):  # KL grows with about the square of the factor
            parts = self._parts(stream + scale * directions)
            shift = torch.cat([kl_divergence(clean, self._log_probs(self.model, x)) for x in parts], 1).mean()
            scale *= (factor := min(30.0, (SHIFT / max(float(shift), 1e-9)) ** 0.5))
            if 0.8 < factor < 1.25:
                break
        return scale

    def _log_probs(self, translate: Translator, changed: Changed) -> Float[Tensor, "window direction vocab"]:
        return self.engine.log_probs(translate(changed.flatten(0, 1))).unflatten(0, changed.shape[:2])

    @staticmethod
    def _parts(changed: Changed) -> Sequence[Changed]:
        return changed.split(max(1, _ROWS // len(changed)), dim=1)


def basis(fit: Regression) -> Float[Tensor, "direction d_model"]:
    """The directions that the fitted map is most sensitive to, first to last, each one deviation long."""
    root = torch.linalg.cholesky(fit.covariance).float()
    return torch.linalg.svd(fit.slope.T @ root).Vh @ root.T


def random_changes(
    windows: Intervened, fit: Regression, count: int, generator: torch.Generator
) -> Iterator[tuple[str, Changed]]:
    """Along directions with the stream's covariance, which are the same for every lens."""
    root, width = torch.linalg.cholesky(fit.covariance).float(), len(fit.mean)
    directions = torch.randn(count, width, generator=generator).to(root.device) @ root.T / width**0.5
    return _along("random", windows, fit.mean, directions)


def basis_changes(windows: Intervened, fit: Regression, count: int) -> Iterator[tuple[str, Changed]]:
    """Along the directions of one lens, which are spread evenly from its first to its last."""
    stream, ordered, width = windows.stream[:, None], basis(fit), len(fit.mean)
    # The last direction of a centred stream is the one that it lacks.
    spread = ordered[torch.linspace(0, width - 2, min(count, width - 1)).round().long()]
    yield from _along("basis", windows, fit.mean, spread)
    span = torch.linalg.qr(ordered[: min(_RESAMPLED, width // 2)].T).Q
    donors = torch.stack([windows.stream.roll(n, 0) for n in range(1, len(stream))[:count]], dim=1)
    yield "resample_basis", stream + (donors - stream) @ span @ span.T


def _along(kind: str, windows: Intervened, mean: Tensor, directions: Tensor) -> Iterator[tuple[str, Changed]]:
    stream, unit = windows.stream[:, None], torch.nn.functional.normalize(directions, dim=1)
    yield f"perturb_{kind}", stream + windows.scale(directions[:: max(1, len(directions) // 8)]) * directions
    yield f"project_{kind}", stream - ((windows.stream - mean) @ unit.T)[..., None] * unit
