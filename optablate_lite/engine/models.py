"""Load a model, and build an engine that is checked against it."""

import warnings
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from optablate_lite.engine.batch import pack
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.weights import Model

TOLERANCE = 1e-3


def choose_device(name: str | None) -> torch.device:
    """CUDA if present, else the CPU. Never MPS, which has given wrong numbers without an error."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    valid = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in valid:
        raise ValueError(f"Cannot use device {name!r}. Choose from: {', '.join(valid)}.")
    return torch.device(name)


def load_model(name: str | Path = "gpt2", device: str | None = None) -> Model:
    """A TransformerLens model in fp32 and compatibility mode, by Hugging Face name or from a folder."""
    chosen = choose_device(device)
    from transformer_lens.model_bridge import TransformerBridge
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = TransformerBridge.boot_transformers(str(name), device=chosen, dtype=torch.float32)
            model.enable_compatibility_mode(disable_warnings=True)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load model {str(name)!r}. Give a Hugging Face name, such as gpt2, gpt2-medium or "
            f"EleutherAI/pythia-70m, or a folder written by save_pretrained. ({str(error).splitlines()[0]})"
        ) from error
    finally:
        if bars:
            logging.enable_progress_bar()
    return model.eval()


def describe(engine: Engine) -> dict[str, Any]:
    """The model's name (of a folder, only the last part), its fingerprint, and a few of its predictions."""
    local = Path(engine.name).exists() or PurePath(engine.name).is_absolute()
    name = Path(engine.name).resolve().name if local else engine.name
    log_probs = [round(value, 4) for value in _trial(engine)[1][:, :4].flatten().tolist()]
    return {"name": name, "fingerprint": engine.weights.fingerprint(), "log_probs": log_probs}


def same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A fingerprint survives rounding, and so small edits too. The predictions show those."""
    pairs = zip(one["log_probs"], other["log_probs"], strict=True)
    return one["fingerprint"] == other["fingerprint"] and all(abs(a - b) <= 2 * TOLERANCE for a, b in pairs)


def _trial(engine: Engine) -> tuple[Tensor, Tensor]:
    """Two fixed strings of tokens, and the engine's log-probabilities of what follows them."""
    length = min(16, engine.context)
    tokens = (torch.arange(2 * length).view(2, length) * 7919 + 13) % engine.d_vocab
    batch = pack([tuple(row) for row in tokens.tolist()], engine.device)
    return tokens, engine.log_probs(engine.run_from(0, engine.embed(batch), batch))


@torch.no_grad()
def checked_engine(model: Model) -> Engine:
    """An engine for `model`, refused unless their log-probabilities agree."""
    try:
        engine = Engine(model)
    except (AttributeError, KeyError) as error:
        raise ValueError(
            f"This is not a TransformerLens model in the style of GPT-2, GPT-NeoX or Llama ({error}). "
            "`load_model` gives one."
        ) from error
    choose_device(engine.device.type)
    if (dtype := next(model.parameters()).dtype) != torch.float32:
        raise ValueError(
            f"The model is in {dtype}, whose rounding hides most gaps. Load it in torch.float32."
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError(f"{engine.name} has weights that are NaN or infinite.")

    tokens, ours = _trial(engine)
    modes = {module: module.training for module in [*model.modules(), *model.original_model.modules()]}
    try:
        for module in modes:
            module.training = False
        theirs = model(tokens.to(engine.device))[:, -1].log_softmax(-1)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not (difference := float((ours - theirs).abs().max())) <= TOLERANCE:
        raise ValueError(
            f"Cannot run {engine.name}: our log-probabilities differ from the model's by {difference:.2g} "
            f"(the limit is {TOLERANCE}). Either it has hooks attached, or its architecture is not in the "
            "style of GPT-2, GPT-NeoX or Llama."
        )
    return engine
