"""Load a model, and build an engine that is checked against it."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from optablate_lite.engine.batch import pack
from optablate_lite.engine.clean import AnyEngine, clean_run
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.plain import PlainEngine, without_dropout
from optablate_lite.engine.targets import Target, components, members
from optablate_lite.engine.weights import Model

# In nats of KL. Pythia's attention scores are so large that its own rounding in fp32 comes to 1e-7, which
# moves a log-probability by up to 0.004, and that bf16 ruins its predictions.
_TOLERANCE, _BF16_TOLERANCE = 1e-5, 5e-3
_EDIT = 0.02  # of a log-probability


class Unsupported(ValueError):
    """The model runs, but the engine does not compute what it does."""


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
    model = load_raw(name, device)
    with warnings.catch_warnings(action="ignore"):
        model.enable_compatibility_mode(disable_warnings=True)
    return model.eval()


def load_raw(name: str | Path, device: str | None) -> Model:
    """Enough for the engine, without compatibility mode's copies of the weights."""
    chosen = choose_device(device)
    from transformer_lens.model_bridge import TransformerBridge
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = TransformerBridge.boot_transformers(str(name), device=chosen, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load model {str(name)!r}. Give a Hugging Face name, such as gpt2, gpt2-medium or "
            f"EleutherAI/pythia-70m, or a folder written by save_pretrained. ({str(error).splitlines()[0]})"
        ) from error
    finally:
        if bars:
            logging.enable_progress_bar()
    return model.eval()


def describe(engine: AnyEngine) -> dict[str, Any]:
    """The model's name (of a folder, only the last part), its fingerprint, and a few of its predictions."""
    local = Path(engine.name).exists() or PurePath(engine.name).is_absolute()
    name = Path(engine.name).resolve().name if local else engine.name
    log_probs = [round(value, 4) for value in _trial(engine)[1][:, :4].flatten().tolist()]
    return {"name": name, "fingerprint": engine.fingerprint(), "log_probs": log_probs}


def same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A fingerprint survives rounding, and so small edits too. The predictions show those."""
    pairs = zip(one["log_probs"], other["log_probs"], strict=True)
    return one["fingerprint"] == other["fingerprint"] and all(abs(a - b) <= _EDIT for a, b in pairs)


def _trial(engine: AnyEngine) -> tuple[Tensor, Tensor]:
    """Two fixed strings of tokens, and the engine's log-probabilities of what follows them."""
    length = min(16, engine.context)
    tokens = (torch.arange(2 * length).view(2, length) * 7919 + 13) % engine.d_vocab
    batch = pack([tuple(row) for row in tokens.tolist()], engine.device)
    return tokens, clean_run(engine, batch).log_probs()


def _divergence(one: Tensor, other: Tensor) -> float:
    one, other = (x.double().log_softmax(-1) for x in (one, other))
    return float((one.exp() * (one - other)).sum(-1).mean())


def require_usable(model: Model) -> None:
    if not all(hasattr(model, name) for name in ("cfg", "run_with_hooks", "original_model")):
        raise ValueError(
            f"This is a {type(model).__name__}, not a TransformerLens model. `load_model` gives one."
        )
    first = next(model.parameters())
    choose_device(first.device.type)
    if first.dtype != torch.float32:
        raise ValueError(
            f"The model is in {first.dtype}, whose rounding hides most gaps. Load it in torch.float32."
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise ValueError(f"{model.cfg.model_name} has weights that are NaN or infinite.")


@torch.no_grad()
def checked_engine(model: Model) -> Engine:
    """An engine for `model`, refused unless their predictions agree."""
    require_usable(model)
    refusal = (
        f"Only `ablate` can run {model.cfg.model_name}, a {type(model.original_model).__name__}. Either it "
        "has hooks attached, or it is not in the style of GPT-2, GPT-NeoX or Llama"
    )
    try:
        tokens, ours = _trial(engine := Engine(model))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"{refusal}: its weights do not fit ({error}).") from error
    with without_dropout(model):
        theirs = model(tokens.to(engine.device))[:, -1]
    if not (difference := _divergence(theirs, ours)) <= _TOLERANCE:
        raise Unsupported(
            f"{refusal}: our predictions differ from its own by {difference:.2g} nats "
            f"(the limit is {_TOLERANCE})."
        )
    if not _divergence(ours, _trial(engine.rounded(torch.bfloat16))[1]) <= _BF16_TOLERANCE:
        engine.forgo_bf16()
    return engine


def engine_for(model: Model, targets: Sequence[Target]) -> AnyEngine:
    """The engine if it can ablate all of `targets`, and otherwise plain hooks."""
    try:
        if all(len(components(target)) == len(members(target)) for target in targets):
            return checked_engine(model)
        cause = "the engine has only heads and MLPs"
    except Unsupported:
        cause = "the engine does not compute what this model does"
    engine = PlainEngine(model, targets)
    warnings.warn(f"Using plain hooks, which are several times slower: {cause}.", stacklevel=4)
    return engine
