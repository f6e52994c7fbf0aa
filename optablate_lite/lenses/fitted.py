"""Lenses that were fitted earlier: by a run of `fit_lens`, or by the tuned-lens package."""

import hashlib
from pathlib import Path

import torch

from optablate_lite.engine.transformer import Engine
from optablate_lite.engine.weights import Model
from optablate_lite.lenses.lens import LensWeights
from optablate_lite.lenses.result import LensResult
from optablate_lite.lenses.tuned_lens import CONFIG, read_tuned_lens
from optablate_lite.runs.binding import require_same_model
from optablate_lite.runs.folder import read_run

# What a user may give: the result of `fit_lens`, its folder, or a folder of the tuned-lens package.
Fitted = LensResult | str | Path


def fitted_weights(fitted: Fitted, model: Model, engine: Engine) -> LensWeights:
    """Read the lenses' weights, and refuse those of another model."""
    if not isinstance(fitted, LensResult):
        if Path(fitted, CONFIG).exists():
            return read_tuned_lens(Path(fitted), model, engine)
        fitted = LensResult(read_run(Path(fitted)))
    saved = fitted._run.contents.arrays.get("lenses")
    if saved is None:
        raise ValueError("That run holds no lenses. Give one from `fit_lens` or `optablate lens fit`.")
    require_same_model(fitted.manifest, engine)
    return {key: torch.tensor(array).to(engine.device, torch.float32) for key, array in saved.items()}


def weights_hash(weights: LensWeights) -> str | None:
    """Hash the weights for a manifest, so that a folder is never resumed with another fit of the lenses."""
    if not weights:
        return None
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(key.encode() + weights[key].half().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
