"""Plain TransformerLens hooks in place of the engine: slower, but for any model and any hook point.

`clean_run` and `width` give the same answers from either, so the ablations need not know which they have.
"""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from optablate_lite.engine.batch import MAX_TOKENS, Batch, Tokens, batch_indices, equal_length_indices
from optablate_lite.engine.targets import CleanRun, Member, Overwrite, Target, Value, members, overwritten
from optablate_lite.engine.torch_internals import tensor_tables
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.engine.weights import HALF_DTYPES, Model, context

Hook = tuple[str, Callable[..., Tensor | None]]
Hooks = list[Hook]
PaddedValue = Float[Tensor, "prompt pos width"]
# Gives a member's new value, and the tokens that take it, from the activation at its hook point.
Chooser = Callable[[Member, Tensor], tuple[PaddedValue, Bool[Tensor, "prompt pos"]]]


@dataclass(frozen=True, eq=False)
class PlainEngine:
    """Runs the model itself, and can ablate the members that have `widths`."""

    model: Model
    widths: Mapping[Member, int]
    d_vocab: int
    pads: bool = True  # whether prompts of unequal length may share a batch
    memory_scale: float = 1.0  # of the usual size of batches and caches

    @classmethod
    def for_targets(cls, model: Model, targets: Sequence[Target]) -> Self:
        """Measure the targets on two short runs, and refuse any that has no value at each position."""
        parts = list(dict.fromkeys(member for target in targets for member in members(target)))
        for part in parts:
            if part.hook not in model.hook_dict:
                nearest = ", ".join(difflib.get_close_matches(part.hook, model.hook_dict))
                raise ValueError(
                    f"{model.cfg.model_name} has no hook point {part.hook!r}. See `model.hook_dict`. "
                    f"Nearest: {nearest}."
                )
        logits, short = _record(model, torch.ones(2, 3, dtype=torch.long), parts)
        _, long = _record(model, torch.ones(2, 5, dtype=torch.long), parts)
        widths = {part: _measure_width(part, short.get(part.hook), long.get(part.hook)) for part in parts}
        return cls(model, widths, d_vocab=logits.shape[-1])

    def batches(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        """The indices of the prompts, in batches of a size that suits the device."""
        split = batch_indices if self.pads else equal_length_indices
        return split(prompts, int(self.memory_scale * MAX_TOKENS))

    def predict(self, batch: Batch) -> LogProbs:
        """The unedited model's log-probabilities at the scored rows."""
        return PlainRun(self, batch).log_probs()

    @property
    def name(self) -> str:
        return str(self.model.cfg.model_name)

    @property
    def device(self) -> torch.device:
        return _device(self.model)

    @property
    def context(self) -> int:
        return context(self.model)


class PlainRun:
    """What `CleanRun` is to the engine."""

    def __init__(self, engine: PlainEngine, batch: Batch) -> None:
        self.engine = engine
        self.batch = batch
        self.nbytes = 4 * batch.grid.numel() * sum(engine.widths.values())
        self._tokens = batch.tokens[batch.grid]

    def value(self, target: Target) -> Value:
        """The target's unablated value."""
        return torch.cat([member.read(self.activation(member.hook)) for member in members(target)], dim=1)

    def activation(self, hook: str) -> Tensor:
        """The unablated `[row, ...]` activation at a member's hook point."""
        return self.batch.packed(self._recorded[hook])

    @torch.no_grad()
    def log_probs(self) -> LogProbs:
        """The unablated prediction."""
        return self._predict([])

    def ablated(self, target: Target, value: Value) -> LogProbs:
        """The prediction with `value` in place of the target's own."""
        parts = members(target)
        split = self.batch.padded(value).split([self.engine.widths[part] for part in parts], dim=-1)
        values = dict(zip(parts, split, strict=True))

        def choose(member: Member, activation: Tensor) -> tuple[PaddedValue, Tensor]:
            return values[member], self.batch.padded(member.ablated_rows(self.batch))

        return self._predict(replacing(parts, choose))

    @cached_property
    def _recorded(self) -> dict[str, Tensor]:
        return _record(self.engine.model, self._tokens, list(self.engine.widths))[1]

    def _predict(self, hooks: Hooks) -> LogProbs:
        logits = _logits(self.engine.model, self._tokens, hooks)
        prompts, places = (self.batch.scored_positions >= 0).nonzero(as_tuple=True)
        return logits[prompts, self.batch.scored_positions[prompts, places]].log_softmax(-1)


AnyEngine = Engine | PlainEngine


def clean_run(engine: AnyEngine, batch: Batch) -> CleanRun | PlainRun:
    """The unablated run of a batch, on either kind of engine."""
    return CleanRun(engine, batch) if isinstance(engine, Engine) else PlainRun(engine, batch)


def width(engine: AnyEngine, target: Target) -> int:
    """How many numbers the target's value has."""
    if isinstance(engine, Engine):
        return sum(member.width(engine.architecture) for member in members(target))
    return sum(engine.widths[member] for member in members(target))


def replacing(parts: Sequence[Member], choose: Chooser) -> Hooks:
    """Make a hook for each of the members' hook points, which overwrites them as `choose` says."""

    def ablate(point: str, activation: Tensor, hook: Any) -> Tensor:
        overwrites = []
        for member in parts:
            if member.hook == point:
                value, ablated = choose(member, activation)
                overwrites.append(Overwrite(member, value.flatten(0, 1), ablated.flatten()))
        return overwritten(activation.flatten(0, 1), overwrites).reshape(activation.shape)

    return [(point, partial(ablate, point)) for point in dict.fromkeys(member.hook for member in parts)]


def all_modules(model: Model) -> list[nn.Module]:
    """The modules of TransformerLens's bridge and of the model under it, each once."""
    return list(dict.fromkeys([*model.modules(), *model.original_model.modules()]))


@contextmanager
def without_dropout(model: Model) -> Iterator[None]:
    """Put the model in evaluation mode, and then each module back as it was."""
    modes = {module: module.training for module in all_modules(model)}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def in_fp32(model: Model) -> Iterator[None]:
    """Put fp32 copies in place of the weights that are in half precision, and then the model's own back."""
    is_half = any(parameter.dtype in HALF_DTYPES for parameter in model.parameters())
    tables = [table for module in all_modules(model) for table in tensor_tables(module)] if is_half else []
    swapped = [
        (table, name, tensor)
        for table in tables
        for name, tensor in table.items()
        if tensor is not None and tensor.dtype in HALF_DTYPES
    ]
    copies: dict[int, Tensor] = {}  # by the tensor's identity, so that tied weights are copied once
    try:
        for table, name, tensor in swapped:
            if id(tensor) not in copies:
                copies[id(tensor)] = nn.Parameter(tensor.detach().float(), requires_grad=False)
            table[name] = copies[id(tensor)]
        yield
    finally:
        for table, name, tensor in swapped:
            table[name] = tensor


@contextmanager
def _with_weights_for_autograd(model: Model) -> Iterator[None]:
    """Put copies in place of the weights that were made in inference mode, since autograd refuses those."""
    swapped = [
        (table, name, tensor)
        for module in all_modules(model)
        for table in tensor_tables(module)
        for name, tensor in table.items()
        if tensor is not None and tensor.is_inference()
    ]
    try:
        for table, name, tensor in swapped:
            table[name] = nn.Parameter(tensor.detach().clone(), requires_grad=False)
        yield
    finally:
        for table, name, tensor in swapped:
            table[name] = tensor


def _device(model: Model) -> torch.device:
    return torch.device(next(model.parameters()).device)


def _logits(
    model: Model, tokens: Int[Tensor, "prompt pos"], hooks: Hooks
) -> Float[Tensor, "prompt pos vocab"]:
    weights = _with_weights_for_autograd(model) if torch.is_grad_enabled() else nullcontext()
    with without_dropout(model), in_fp32(model), weights:
        logits: Tensor = model.run_with_hooks(tokens.to(_device(model)), fwd_hooks=hooks)
    return logits


@torch.no_grad()
def _record(
    model: Model, tokens: Int[Tensor, "prompt pos"], parts: Sequence[Member]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and the activations at the members' hook points by name."""
    activations: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, hook: Any) -> None:
        activations[name] = activation

    names = dict.fromkeys(part.hook for part in parts)
    return _logits(model, tokens, [(name, partial(keep, name)) for name in names]), activations


def _measure_width(member: Member, short: Tensor | None, long: Tensor | None) -> int:
    """Find a member's width from its activations on two prompts of 3 tokens, and on two of 5."""
    if short is None or long is None:
        raise ValueError(
            f"The model does not call {member.hook}. Some hook points must be switched on first."
        )
    rest = short.shape[2:]
    if not short.is_floating_point() or short.shape != (2, 3, *rest) or long.shape != (2, 5, *rest):
        raise ValueError(
            f"Cannot ablate {member.hook}: it does not hold real numbers laid out as [prompt, position, ...]."
        )
    return member.read(short.flatten(0, 1)).shape[1]
