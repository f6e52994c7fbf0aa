"""Any ablation as plain TransformerLens hooks."""

from collections.abc import Callable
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

_TOKENS = "embed.hook_in"


def constant_hooks(component: Member, constant: Constant, bias: Tensor | None) -> Hooks:
    """`bias` is the head's value bias, where the model has not folded it away."""

    def replacement(own: Values) -> Values:
        shifted = constant.to(own) if bias is None else constant.to(own) + bias.to(own)
        _check_start(component, own[:, 0], shifted[0])
        return at_positions(shifted, torch.arange(own.shape[1], device=own.device)).expand_as(own)

    return [*replacing(hook_point(component), replacement), (_TOKENS, _check_tokens)]


def donor_hooks(
    engine: Engine, component: Component, donor: Callable[[Tokens], Tokens], bias: Tensor | None
) -> Hooks:
    """One hook sees which prompts are running, and the other puts in the value from their donors."""
    running: list[Tokens] = []

    def watch(tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
        _check_tokens(tokens, hook)
        running[:] = map(tuple, tokens.tolist())

    @torch.no_grad()
    def replacement(own: Values) -> Values:
        batch = pack([donor(tokens) for tokens in running], engine.device)
        values = batch.padded(CleanRun(engine, batch).value(component))
        values = values if bias is None else values + bias
        _check_start(component, own[:, 0], values[0, 0])
        return torch.cat([values, own[:, values.shape[1] :]], dim=1)

    return [*replacing(hook_point(component), replacement), (_TOKENS, watch)]


def _check_tokens(tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
    if (tokens[:, 1:2] == tokens[:, :1]).any():
        raise ValueError(
            "A prompt starts with BOS twice, which would shift every position. Use task.tokenize, and pad "
            "a batch on the right."
        )


def _check_start(
    component: Member, found: Float[Tensor, "prompt width"], expected: Float[Tensor, " width"]
) -> None:
    """The value at BOS is the same for every prompt, so it shows whether model and tokens are as fitted."""
    if found.shape[1] == len(expected):
        error = found - expected
        if hook_point(component).index is None:  # only compatibility mode centres an MLP's output
            error = error - error.mean(1, keepdim=True)
        if error.norm(dim=1).max() <= 0.01 * expected.norm() + 1e-4:
            return
    raise ValueError(
        f"The hooks for {component} do not fit this run. Either the prompts do not start with BOS (use "
        "task.tokenize, and no key-value cache), or this is another model, or it is not in compatibility "
        "mode and `load_run` was not given it."
    )
