"""A finished run's ablations as plain TransformerLens hooks, which refuse a pass that they would get wrong.

A replacement belongs to a position, counted from BOS. So the hooks check the token ids for exactly one BOS,
the attention pattern for a key-value cache, and the target's value at BOS for the right model.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from optablate_lite.ablation.methods import Constant, RandomDonor, at_positions
from optablate_lite.data.encoder import Encoder
from optablate_lite.data.task import Prompt, Task, mean_prompts, without_strays
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.plain import Hook, Hooks, PaddedValue, replacing
from optablate_lite.engine.targets import (
    CleanRun,
    Component,
    Member,
    Target,
    hook_point,
    members,
    parse_target,
)
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.runs.binding import Binding

_TOKENS = "embed.hook_in"
_FIRST_PATTERN = "blocks.0.attn.hook_pattern"
_ADVICE = "Use task.tokenize, pad a batch on the right, and use no key-value cache."


def targets_of(manifest: Mapping[str, Any]) -> dict[str, Target]:
    """What an ablation run replaced, by name."""
    parsed = {name: parse_target(name) for name in manifest["options"]["components"]}
    return {name: target for name, target in parsed.items() if target is not None}


@default_torch_state()
def ablation_hooks(
    manifest: Mapping[str, Any], binding: Binding | None, key: str, constant: NDArray[np.float32] | None
) -> Hooks:
    """Make the hooks for `component/method`, after those that check what the model is run on.

    Without a `binding`, hooks assume compatibility mode, and only constants have them.
    """
    name, method = key.split("/")
    parts = members(targets_of(manifest)[name])
    bos = _bos(manifest, binding)
    # Under plain hooks the model may have no attention, so a filter picks that hook point if it is there.
    pattern: Any = _is_first_pattern if manifest["options"].get("plain_hooks") else _FIRST_PATTERN
    hooks: Hooks = [(_TOKENS, partial(_check_tokens, bos)), (pattern, _check_pattern)]
    if constant is None:
        return hooks + [hook for part in parts for hook in _donor_hooks(manifest, binding, part, method)]
    widths = manifest["options"].get("widths", {name: constant.shape[1]})
    values = torch.tensor(constant).split([widths[str(part)] for part in parts], dim=1)
    for part, value in zip(parts, values, strict=True):
        hooks.append(_constant_hook(part, _in_model_terms(binding, part, value), bos_known=bos is not None))
    return hooks


def _bos(manifest: Mapping[str, Any], binding: Binding | None) -> int | None:
    """The id of the BOS token. A manifest may lack it, and then only the model's tokeniser can tell."""
    bos: int | None = manifest["model"].get("bos")
    if bos is None and binding is not None and binding.model.tokenizer is not None:
        return Encoder(binding.model).bos
    return bos


def _in_model_terms(binding: Binding | None, member: Member, value: Tensor) -> Tensor:
    """Give a head's z its value bias back, where the model has not folded that away as the engine has."""
    if (
        binding is None
        or not binding.value_biases
        or not isinstance(member, Component)
        or member.head is None
    ):
        return value
    return value + binding.value_biases[member.layer][member.head].to(value.device)


def _constant_hook(member: Member, constant: Constant, bos_known: bool) -> Hook:
    def replacement(own: PaddedValue) -> PaddedValue:
        on_device = constant.to(own.device)
        _check_start(member, own[:, 0], on_device[0], bos_known)
        positions = torch.arange(own.shape[1], device=own.device)
        return at_positions(on_device, positions).to(own.dtype).expand_as(own)

    return replacing(hook_point(member), replacement)


def _donor_hooks(manifest: Mapping[str, Any], binding: Binding | None, member: Member, method: str) -> Hooks:
    """Make one hook that sees which prompts are running, and one that puts in their donors' values."""
    if manifest["options"].get("plain_hooks") or not isinstance(member, Component):
        raise ValueError(
            f"Hooks for {method!r} run other prompts on the engine, which this run could not use."
        )
    if binding is None or binding.task is None:
        raise ValueError(f"Hooks for {method!r} run other prompts. Give `load_run` the model and the task.")
    engine = binding.engine
    donor = _donor_of_tokens(manifest, binding.task, method)
    running: list[Tokens] = []

    def watch(tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
        running[:] = map(tuple, tokens.tolist())

    def replacement(own: PaddedValue) -> PaddedValue:
        if not running:
            raise ValueError(f"The hooks for {member} need the prompts. Run the model on tokens.")
        prompts = running.copy()
        running.clear()  # so that a later pass, which starts from a residual stream, cannot use them
        with default_torch_state(), torch.no_grad():
            batch = pack([donor(tokens) for tokens in prompts], engine.device)
            values = batch.padded(CleanRun(engine, batch).value(member))
        values = _in_model_terms(binding, member, values).to(own.device)
        _check_start(member, own[:, 0], values[0, 0], bos_known=True)
        padding = own[:, values.shape[1] :]
        return torch.cat([values.to(own.dtype), padding], dim=1)

    return [(_TOKENS, watch), replacing(member.hook_point, replacement)]


def _donor_of_tokens(manifest: Mapping[str, Any], task: Task, method: str) -> Callable[[Tokens], Tokens]:
    """The run's own donor, for prompts that come as tokens and may be padded."""
    if method not in ("resample", "cf"):
        raise ValueError(f"The method {method!r} has no constant, and only resample and cf have other hooks.")
    counts = manifest["samples"]
    tokenizer = task.encoder.tokenizer
    for_means = mean_prompts(without_strays(task) if "strays" in counts else task, counts["means"])
    random_donor = RandomDonor([prompt.tokens for prompt in for_means], manifest["seed"])
    listed = [*for_means, *task.validation[: counts["validation"]], *task.test[: counts["test"]]]
    counterfactuals = {prompt.tokens: prompt.counterfactual for prompt in listed}

    def donor(tokens: Tokens) -> Tokens:
        while len(tokens) > 1 and tokens[-1] in (tokenizer.pad_token_id, task.encoder.bos):
            tokens = tokens[:-1]
        text = tokenizer.decode(tokens[1:])
        if method == "resample":
            return random_donor(Prompt(text, tokens))
        counterfactual = counterfactuals.get(tokens)
        if counterfactual is None:
            raise ValueError(f"{text!r} is not a prompt of this run, so it has no counterfactual.")
        return counterfactual

    return donor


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
    member: Member,
    found: Float[Tensor, "prompt width"],
    expected: Float[Tensor, " width"],
    bos_known: bool,
) -> None:
    """Refuse a model other than the run's. The value at BOS shows it, being the same for every prompt."""
    if found.shape[1] == len(expected):
        error = found.float() - expected
        if hook_point(member).index is None and len(expected) > 1:
            error = error - error.mean(1, keepdim=True)  # only compatibility mode centres an MLP's output
        if error.norm(dim=1).max() <= _allowed_error(found, float(expected.norm()), bos_known):
            return
    cause = "this is another model, or it is not in compatibility mode and `load_run` was not given it"
    if not bos_known:
        cause = f"the prompts do not start with BOS (use task.tokenize), or {cause}"
    raise ValueError(f"The hooks for {member} do not fit this run. Either {cause}.")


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
