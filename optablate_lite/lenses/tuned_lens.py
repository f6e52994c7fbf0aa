"""Tuned lenses as the tuned-lens package stores them: a folder with `config.json` and `params.pt`."""

import hashlib
import json
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.data.text import read_text
from optablate_lite.engine.identity import describe, same_model
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.transformer import Engine
from optablate_lite.engine.weights import Model
from optablate_lite.lenses.hub import find_saved_model, is_revision, source_name
from optablate_lite.lenses.lens import LensWeights, Reader, layers_of

CONFIG = "config.json"
PARAMS = "params.pt"
# The key of our own record of the model in the config. The tuned-lens package passes over unknown keys.
_OUR_KEY = "optablate_model"

Config = Mapping[str, Any]


@default_torch_state()
def write_tuned_lens(folder: Path, model: Model, engine: Engine, weights: LensWeights) -> None:
    """Write the tuned lens among `weights`, which must have every layer of `model`, to a new folder."""
    layers = layers_of(engine, weights, "tuned")
    if len(layers) < engine.n_layers:
        raise ValueError(f"That format holds every layer, and this run fitted only {layers}.")
    if folder.is_file() or any(folder.glob("*")):
        raise ValueError(f"{folder} is not empty. Choose a new or empty folder.")
    description = describe(engine)
    saved = find_saved_model(model, engine)
    config = {
        "base_model_name_or_path": description["name"],
        "d_model": engine.d_model,
        "num_hidden_layers": engine.n_layers,
        "bias": True,
        "base_model_revision": None if saved is None else saved.commit,
        "unembed_hash": None if saved is None else unembedding_hash(saved.unembedding),
        "lens_type": "linear_tuned_lens",
        _OUR_KEY: description,
    }
    params = {}
    for layer in layers:
        matrix_and_bias = weights[Reader("tuned", layer).key].cpu()
        params[f"{layer}.weight"] = matrix_and_bias[:-1].T.contiguous()
        params[f"{layer}.bias"] = matrix_and_bias[-1].clone()
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(params, folder / PARAMS)
    (folder / CONFIG).write_text(json.dumps(config) + "\n", encoding="utf-8")


@default_torch_state()
def read_tuned_lens(folder: Path, model: Model, engine: Engine) -> LensWeights:
    """Read a lens's weights for each layer. A lens of another model or another checkpoint is refused."""
    config, layers = _read_files(folder)
    description = describe(engine)
    named = str(config["base_model_name_or_path"])
    same_name = PurePosixPath(named).name.lower() == PurePosixPath(description["name"]).name.lower()
    same_shape = layers.shape == (engine.n_layers, engine.d_model + 1, engine.d_model)
    if not same_shape or not (same_name or _OUR_KEY in config):  # weights say more than a name does
        raise ValueError(
            f"{folder} holds a lens for {named}, of {len(layers)} layers by {layers.shape[-1]}, not for "
            f"{description['name']}."
        )
    if _OUR_KEY in config:
        _require_same_weights(folder, config, description)
    else:
        _require_same_checkpoint(folder, config, model, engine)
    if not engine.architecture.rms_norm and layers[:, :-1].sum(1).abs().max() > 0.01:
        warnings.warn(
            f"The lens in {folder} reads the mean of the stream's coordinates, which TransformerLens "
            "removes. So it predicts differently here than in the tuned-lens package.",
            stacklevel=5,
        )
    return {Reader("tuned", layer).key: weights.to(engine.device) for layer, weights in enumerate(layers)}


def unembedding_hash(unembedding: Float[Tensor, "vocab d_model"]) -> str:
    """Compute the tuned-lens package's hash: of the matrix's corners, as NumPy prints them by default."""
    defaults: dict[str, Any] = {"threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
    with np.printoptions(precision=1, **defaults):
        printed = np.array_str(unembedding.detach().cpu().float().numpy())
    return hashlib.sha256(printed.encode()).hexdigest()


def _read_files(folder: Path) -> tuple[Config, Float[Tensor, "layer d_model+1 d_model"]]:
    try:
        config = json.loads(read_text(folder / CONFIG))
        if not isinstance(config["base_model_name_or_path"], str):
            raise TypeError("the model's name is not text")
        params = torch.load(folder / PARAMS, map_location="cpu", weights_only=True)
        layers = []
        for index in range(config["num_hidden_layers"]):
            weight = params[f"{index}.weight"].float()
            bias = params.get(f"{index}.bias", torch.zeros_like(weight[0]))
            layers.append(torch.cat([weight.T, bias[None]]))
        return config, torch.stack(layers)
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        RuntimeError,
        json.JSONDecodeError,
        pickle.UnpicklingError,
    ) as error:
        raise _damaged(folder, error) from error


def _damaged(folder: Path, error: Exception) -> ValueError:
    return ValueError(f"{folder} does not hold a tuned lens in {CONFIG} and {PARAMS} ({error!r}).")


def _another_checkpoint(folder: Path, config: Config, evidence: str) -> ValueError:
    checkpoint = config["base_model_name_or_path"]
    revision = config.get("base_model_revision")
    if revision:
        checkpoint += f" (revision {revision})"
    return ValueError(f"{folder} holds a lens for another checkpoint of {checkpoint}: {evidence}.")


def _require_same_weights(folder: Path, config: Config, description: Config) -> None:
    """Check a lens that we exported, as a run folder is checked."""
    try:
        same = same_model(description, config[_OUR_KEY])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(folder, error) from error
    if not same:
        raise _another_checkpoint(folder, config, f"{description['name']} has other weights")


def _require_same_checkpoint(folder: Path, config: Config, model: Model, engine: Engine) -> None:
    """Check a lens of the tuned-lens package by its hash and by its revision, where it gives them.

    The hash reads 36 weights to one decimal, so it can miss a nearby checkpoint that the revision tells.
    """
    given_hash = config.get("unembed_hash")
    if given_hash:
        unembedding = _original_unembedding(folder, model, engine)
        dtypes = (torch.float32, torch.float16, torch.bfloat16)  # any of which the lens was trained in
        if given_hash not in [unembedding_hash(unembedding.to(dtype)) for dtype in dtypes]:
            raise _another_checkpoint(folder, config, "its unembed_hash is not this model's")
    revision = config.get("base_model_revision")
    if not revision or Path(source_name(model)).is_dir():  # a folder on disk has no revisions
        return
    same = is_revision(model, engine, str(revision))
    if same is False:
        raise _another_checkpoint(folder, config, "this model predicts differently")
    if same is None and not given_hash:
        raise ValueError(
            f"{folder} holds a lens for revision {revision} of {source_name(model)}, which cannot be "
            "downloaded to compare with this model. If you know that they are the same, set "
            f"base_model_revision to null in its {CONFIG}."
        )


def _original_unembedding(folder: Path, model: Model, engine: Engine) -> Float[Tensor, "vocab d_model"]:
    """Return the unembedding as it was before compatibility mode folded the final norm into it."""
    if not model.compatibility_mode:
        unembedding: Tensor = model.original_model.get_output_embeddings().weight
        return unembedding
    saved = find_saved_model(model, engine)
    if saved is None:
        raise ValueError(
            f"Cannot tell whether the lens in {folder} is for this model, which is no longer the one saved "
            f"as {source_name(model)}. Give the model without compatibility mode."
        )
    return saved.unembedding
