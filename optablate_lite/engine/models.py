"""Load a model, and build an engine that is checked against it."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.affine import search_dtype
from optablate_lite.engine.batch import Tokens, equal_length_indices, pack, spread_by_length
from optablate_lite.engine.clean import AnyEngine, clean_run
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.plain import PlainEngine, without_dropout
from optablate_lite.engine.targets import Target, components, members
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model

# In nats of KL. Pythia's attention scores are so large that its own rounding in fp32 comes to 1e-7 on a usual
# prompt, which moves a log-probability by up to 0.004, and to 1e-5 on a rare one. bf16 ruins its predictions.
_TOLERANCE = 1e-5  # on the median prompt
_WORST_TOLERANCE = 2e-4
_BF16_TOLERANCE = 5e-3
_EDIT = 0.02  # of a log-probability
_CHECKSUM_ROUNDING = 3e-5
CHECKED_PROMPTS = 6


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


@default_torch_state()
def load_model(name: str | Path = "gpt2", device: str | None = None) -> Model:
    """A TransformerLens model in fp32 and compatibility mode, by Hugging Face name or from a folder."""
    model = load_raw(name, device)
    with warnings.catch_warnings(action="ignore"):
        model.enable_compatibility_mode(disable_warnings=True)
    return model.eval()


@default_torch_state()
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
    """The model's name (of a folder, only the last part), and what tells it from any other model."""
    local = Path(engine.name).exists() or PurePath(engine.name).is_absolute()
    name = Path(engine.name).resolve().name if local else engine.name
    log_probs = [
        round(value, 4) for value in predictions(engine, _fixed_prompts(engine))[:, :4].flatten().tolist()
    ]
    return {
        "name": name,
        "fingerprint": engine.fingerprint(),
        "log_probs": log_probs,
        "checksum": engine.checksum(),
    }


def same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two descriptions are of one model, rounding aside. A saved one may have no checksum."""
    log_probs = zip(one["log_probs"], other["log_probs"], strict=True)
    checksums = zip(one.get("checksum", ()), other.get("checksum", ()), strict=False)
    return (
        one["fingerprint"] == other["fingerprint"]
        and all(abs(a - b) <= _EDIT for a, b in log_probs)
        and all(abs(a - b) <= _CHECKSUM_ROUNDING for a, b in checksums)
    )


@torch.no_grad()
def predictions(engine: AnyEngine, prompts: Sequence[Tokens]) -> Float[Tensor, "prompt vocab"]:
    """The log-probabilities of each prompt's next token."""
    log_probs = torch.empty(len(prompts), engine.d_vocab, device=engine.device)
    for chosen in engine.batches(prompts):
        batch = pack([prompts[index] for index in chosen], engine.device)
        log_probs[chosen] = clean_run(engine, batch).log_probs()
    return log_probs


def _fixed_prompts(engine: AnyEngine) -> list[Tokens]:
    """Two strings of tokens that any model can read."""
    length = min(16, engine.context)
    tokens = (torch.arange(2 * length).view(2, length) * 7919 + 13) % engine.d_vocab
    return [tuple(row) for row in tokens.tolist()]


def _divergence(one: Tensor, other: Tensor) -> Float[Tensor, " prompt"]:
    one, other = (x.double().log_softmax(-1) for x in (one, other))
    return (one.exp() * (one - other)).sum(-1)


def _differences(engine: Engine, model: Model, prompts: Sequence[Tokens]) -> Float[Tensor, " prompt"]:
    """The KL from the model's own prediction to the engine's, with the prompts in order of length."""
    differences = []
    for chosen in equal_length_indices(prompts):
        alike = [prompts[index] for index in chosen]
        with without_dropout(model):
            theirs = model(torch.tensor(alike, device=engine.device))[:, -1]
        differences.append(_divergence(theirs, predictions(engine, alike)).cpu())
    return torch.cat(differences)


def has_hooks(model: Model) -> bool:
    """Whether any function is attached to the forward pass, apart from the libraries' own."""
    return any(
        not getattr(hook, "__module__", "").startswith(("transformer_lens.model_bridge", "transformers."))
        for module in [*model.modules(), *model.original_model.modules()]
        for hook in [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    )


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
def checked_engine(model: Model, prompts: Sequence[Tokens] = ()) -> Engine:
    """An engine for `model`, refused unless their predictions agree on the job's `prompts`.

    A few are enough, if the longest is among them. But a hook may act on any one token, so a model that has
    hooks is compared on them all.
    """
    require_usable(model)
    refusal = (
        f"Only `ablate` can run {model.cfg.model_name}, a {type(model.original_model).__name__}. Either it "
        "has hooks attached, or it is not in the style of GPT-2, GPT-NeoX or Llama"
    )
    try:
        engine = Engine(model)
        fixed = _fixed_prompts(engine)
        exact = predictions(engine, fixed)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Unsupported(f"{refusal}: its weights do not fit ({error}).") from error
    checked = list(set(prompts)) if has_hooks(model) else spread_by_length(prompts, CHECKED_PROMPTS)
    differences = _differences(engine, model, [*fixed, *checked])
    if not (differences.median() <= _TOLERANCE and differences.max() <= _WORST_TOLERANCE):
        raise Unsupported(
            f"{refusal}: our predictions differ from its own by up to {differences.max():.2g} nats."
        )
    if search_dtype(engine.device) == torch.float32:
        engine.forgo_bf16()  # on a cluster's workers too, since it has not been tried
    elif not _divergence(exact, predictions(engine.rounded(torch.bfloat16), fixed)).mean() <= _BF16_TOLERANCE:
        engine.forgo_bf16()
    return engine


def plain_engine(model: Model, targets: Sequence[Target], prompts: Sequence[Tokens] = ()) -> PlainEngine:
    """Plain hooks, which pad no prompt if padding would change its prediction.

    That happens where rotary frequencies depend on a batch's width, or where a hook counts from its end.
    """
    require_usable(model)
    engine = PlainEngine(model, targets)
    if ends := spread_by_length(prompts, 2):
        with torch.no_grad():
            padded = clean_run(engine, pack(ends, engine.device)).log_probs()[:1]
        engine.pads = float(_divergence(predictions(engine, ends[:1]), padded)) <= _TOLERANCE
    return engine


def engine_for(model: Model, targets: Sequence[Target], prompts: Sequence[Tokens]) -> AnyEngine:
    """The engine if it can ablate all of `targets` on `prompts`, and otherwise plain hooks."""
    try:
        if all(len(components(target)) == len(members(target)) for target in targets):
            return checked_engine(model, prompts)
        cause = "the engine has only heads and MLPs"
    except Unsupported:
        cause = "the engine does not compute what this model does"
    engine = plain_engine(model, targets, prompts)
    warnings.warn(f"Using plain hooks, which are several times slower: {cause}.", stacklevel=5)
    return engine
