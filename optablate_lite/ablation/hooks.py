"""Any ablation as plain TransformerLens hooks, which refuse a forward pass that they would get wrong.

A replacement belongs to a position, counted from BOS. So the hooks check the token ids for exactly one BOS,
the attention pattern for a key-value cache, and the component's value at BOS for the right model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.ablation.constants import Constant, at_positions
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.clean import CleanRun
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.plain import Hooks, Values, replacing
from optablate_lite.engine.targets import Member, hook_point
from optablate_lite.engine.torch_state import default_torch_state

_TOKENS = "embed.hook_in"
_FIRST_PATTERN = "blocks.0.attn.hook_pattern"

_ADVICE = "Use task.tokenize, pad a batch on the right, and use no key-value cache."


def token_guard(bos: int | None) -> Hooks:
    """A hook that refuses prompts unless each starts with one `bos`, which is None where it is not known."""
    return [(_TOKENS, partial(_check_tokens, bos))]


def cache_guard(has_attention: bool) -> Hooks:
    """A hook that refuses tokens which continue a key-value cache, even if the first of them is BOS.

    Unless the model is known to have attention, a filter picks the hook point, which may then be absent.
    """
    where: Any = _FIRST_PATTERN if has_attention else _is_first_pattern
    return [(where, _check_pattern)]


def constant_hooks(component: Member, constant: Constant, bias: Tensor | None, bos_known: bool) -> Hooks:
    """A hook that puts in `constant`. `bias` is a head's value bias, where the model has not folded it."""

    def replacement(own: Values) -> Values:
        shifted = constant.to(own.device)
        if bias is not None:
            shifted = shifted + bias.to(own.device)
        _check_start(component, own[:, 0], shifted[0], bos_known)
        positions = torch.arange(own.shape[1], device=own.device)
        return at_positions(shifted, positions).to(own.dtype).expand_as(own)

    return replacing(hook_point(component), replacement)


def donor_hooks(
    engine: Engine, component: Component, donor: Callable[[Tokens], Tokens], bias: Tensor | None
) -> Hooks:
    """One hook sees which prompts are running, and the other puts in the value from their donors."""
    running: list[Tokens] = []

    def watch(tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
        running[:] = map(tuple, tokens.tolist())

    def replacement(own: Values) -> Values:
        if not running:
            raise ValueError(f"The hooks for {component} need the prompts. Run the model on tokens.")
        prompts = running.copy()
        running.clear()  # so that a later pass, which starts from a residual stream, cannot use them
        with default_torch_state(), torch.no_grad():
            batch = pack([donor(tokens) for tokens in prompts], engine.device)
            values = batch.padded(CleanRun(engine, batch).value(component))
        if bias is not None:
            values = values + bias
        values = values.to(own.device)
        _check_start(component, own[:, 0], values[0, 0], bos_known=True)
        padding = own[:, values.shape[1] :]
        return torch.cat([values.to(own.dtype), padding], dim=1)

    return [(_TOKENS, watch), *replacing(hook_point(component), replacement)]


def _check_tokens(bos: int | None, tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
    first = tokens[:, :1]
    expected = first[0] if bos is None else bos  # whatever BOS is, it is the same in every prompt
    if (first != expected).any():
        raise ValueError(f"A prompt does not start with BOS, so its positions do not fit this run. {_ADVICE}")
    if (tokens[:, 1:2] == first).any():
        raise ValueError(f"A prompt starts with BOS twice, which would shift every position. {_ADVICE}")


def _is_first_pattern(name: str) -> bool:
    return name == _FIRST_PATTERN


def _check_pattern(pattern: Float[Tensor, "prompt head query key"], hook: Any) -> None:
    queries, keys = pattern.shape[-2:]
    if keys != queries:
        raise ValueError(
            f"These tokens continue a key-value cache, so their positions do not fit this run. {_ADVICE}"
        )


def _check_start(
    component: Member,
    found: Float[Tensor, "prompt width"],
    expected: Float[Tensor, " width"],
    bos_known: bool,
) -> None:
    """The value at BOS is the same for every prompt, so it shows whether the model is the run's."""
    if found.shape[1] == len(expected):
        error = found.float() - expected
        if hook_point(component).index is None and len(expected) > 1:
            error = error - error.mean(1, keepdim=True)  # only compatibility mode centres an MLP's output
        if error.norm(dim=1).max() <= _allowed_error(found, float(expected.norm()), bos_known):
            return
    cause = "this is another model, or it is not in compatibility mode and `load_run` was not given it"
    if not bos_known:
        cause = f"the prompts do not start with BOS (use task.tokenize), or {cause}"
    raise ValueError(f"The hooks for {component} do not fit this run. Either {cause}.")


def _allowed_error(found: Tensor, norm: float, bos_known: bool) -> float:
    """How far the value at BOS, of this `norm`, may be from the run's.

    On GPT-2, Pythia and SmolLM2, rounding moves it by up to 5e-6 of its norm in fp32, and 0.02 in bf16.
    Another first token may move it by only 2e-4, since a few huge coordinates mark the first position.
    """
    if found.dtype.itemsize < 4 or _autocasts(found.device) or "bf16" in _product_precisions():
        return 0.05 * norm + 0.05
    if bos_known or "tf32" in _product_precisions():
        return 0.01 * norm + 1e-4
    return 1e-4 * norm + 1e-4


def _autocasts(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def _product_precisions() -> set[str]:
    """The precisions in which the caller lets PyTorch multiply fp32 matrices."""
    backends: Any = torch.backends
    return {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
