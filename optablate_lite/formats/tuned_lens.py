"""Tuned lenses as the tuned-lens package stores them: a folder with `config.json` and `params.pt`."""

import json
import pickle
import warnings
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from optablate_lite.engine.forward import Engine
from optablate_lite.formats.text import read_text

CONFIG, PARAMS = "config.json", "params.pt"


def write_tuned_lens(folder: Path, model: str, layers: Sequence[Tensor]) -> None:
    """`layers` are `[d_model + 1, d_model]`, with the bias last."""
    if folder.is_file() or any(folder.glob("*")):
        raise ValueError(f"{folder} is not empty. Choose a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    params = {f"{i}.weight": x[:-1].T.contiguous() for i, x in enumerate(layers)}
    torch.save(params | {f"{i}.bias": x[-1].clone() for i, x in enumerate(layers)}, folder / PARAMS)
    config = {
        "base_model_name_or_path": model,
        "d_model": layers[0].shape[1],
        "num_hidden_layers": len(layers),
    }
    config |= {
        "bias": True,
        "base_model_revision": None,
        "unembed_hash": None,
        "lens_type": "linear_tuned_lens",
    }
    (folder / CONFIG).write_text(json.dumps(config) + "\n", encoding="utf-8")


def read_tuned_lens(folder: Path, engine: Engine, model: str) -> dict[str, Tensor]:
    """Refuses a lens that names another `model`, or has another shape."""
    try:
        config = json.loads(read_text(folder / CONFIG))
        named, shape = config["base_model_name_or_path"], (config["num_hidden_layers"], config["d_model"])
        params = torch.load(folder / PARAMS, map_location=engine.device, weights_only=True)
        weights = [params[f"{i}.weight"].float() for i in range(shape[0])]
        biases = [params.get(f"{i}.bias", torch.zeros_like(w[0])) for i, w in enumerate(weights)]
        layers = torch.stack([torch.cat([w.T, b[None]]) for w, b in zip(weights, biases, strict=True)])
    except (
        OSError,
        EOFError,
        KeyError,
        TypeError,
        RuntimeError,
        json.JSONDecodeError,
        pickle.UnpicklingError,
    ) as error:
        raise ValueError(
            f"{folder} does not hold a tuned lens in {CONFIG} and {PARAMS} ({error!r})."
        ) from error
    same_name = PurePosixPath(str(named)).name.lower() == PurePosixPath(model).name.lower()
    if not same_name or layers.shape != (engine.n_layers, engine.d_model + 1, engine.d_model):
        raise ValueError(
            f"{folder} holds a lens for {named}, of {shape[0]} layers by {shape[1]}, not for {model}."
        )
    if not engine.weights.rms and layers[:, :-1].sum(1).abs().max() > 0.01:
        warnings.warn(
            f"The lens in {folder} reads the mean of the stream's coordinates, which TransformerLens "
            "removes. So it predicts differently here than in the tuned-lens package.",
            stacklevel=4,
        )
    return {f"tuned/{layer}": weights for layer, weights in enumerate(layers)}
