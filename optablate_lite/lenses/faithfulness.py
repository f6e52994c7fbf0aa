"""Causal faithfulness: does a lens respond to a change in the last position's stream as the model does?"""

from collections.abc import Callable, Iterator, Sequence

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
Responses = Float[Tensor, "3 window direction"]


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

    def responses(self, lens: Translator, changed: Changed) -> Responses:
        clean = [self.engine.log_probs(each(self.stream))[:, None] for each in (self.model, lens)]
        weights, found = clean[0].exp(), []
        for part in changed.split(max(1, _ROWS // len(changed)), dim=1):
            shifts, changes = [], []
            for translate, before in zip((self.model, lens), clean, strict=True):
                after = self.engine.log_probs(translate(part.flatten(0, 1))).unflatten(0, part.shape[:2])
                shifts.append(kl_divergence(before, after))
                change = after.sub_(before)
                changes.append(change.sub_(change @ weights.mT).mul_(weights.sqrt()))
            found.append(
                torch.stack([*shifts, torch.cosine_similarity(changes[0], changes[1], dim=-1, eps=1e-20)])
            )
        if not (responses := torch.cat(found, dim=2)).isfinite().all():
            raise ValueError(
                f"An intervention at layer {self.layer} gives NaN or infinite log-probabilities."
            )
        return responses


def basis(fit: Regression) -> Float[Tensor, "direction d_model"]:
    """The directions that the fitted map is most sensitive to, first to last, each one deviation long."""
    root = torch.linalg.cholesky(fit.covariance).float()
    return torch.linalg.svd(fit.slope.T @ root).Vh @ root.T


def interventions(
    windows: Intervened, fit: Regression, count: int, generator: torch.Generator
) -> Iterator[tuple[str, Changed]]:
    """`count` changes of each kind. Basis directions are spread evenly from the first to the last."""
    stream, ordered = windows.stream[:, None], basis(fit)
    root, width = torch.linalg.cholesky(fit.covariance).float(), len(ordered)
    random = torch.randn(count, width, generator=generator).to(root.device) @ root.T / width**0.5
    # The last direction of a centred stream is the one that it lacks.
    spread = ordered[torch.linspace(0, width - 2, min(count, width - 1)).round().long()]
    for kind, directions in (("random", random), ("basis", spread)):
        yield f"perturb_{kind}", stream + _scale(windows, directions[:: max(1, count // 8)]) * directions
        unit = torch.nn.functional.normalize(directions, dim=1)
        yield f"project_{kind}", stream - ((windows.stream - fit.mean) @ unit.T)[..., None] * unit
    span = torch.linalg.qr(ordered[: min(_RESAMPLED, width // 2)].T).Q
    donors = torch.stack([windows.stream.roll(n, 0) for n in range(1, len(stream))[:count]], dim=1)
    yield "resample_basis", stream + (donors - stream) @ span @ span.T


def _scale(windows: Intervened, directions: Tensor) -> float:
    """One factor for all directions, so that some still matter more than others."""
    scale, measure = 1.0, _model_shift(windows)
    for _ in range(5):  # KL grows with about the square of the factor
        scale *= min(30.0, (SHIFT / max(measure(windows.stream[:, None] + scale * directions), 1e-9)) ** 0.5)
    return scale


def _model_shift(windows: Intervened) -> Callable[[Changed], float]:
    def log_probs(changed: Changed) -> Tensor:
        return windows.engine.log_probs(windows.model(changed.flatten(0, 1))).unflatten(0, changed.shape[:2])

    clean = log_probs(windows.stream[:, None])
    return lambda changed: float(
        torch.cat([kl_divergence(clean, log_probs(x)) for x in changed.split(4, 1)], 1).mean()
    )
