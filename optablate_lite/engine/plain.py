"""Plain TransformerLens hooks in place of the engine: slower, but for any model and any hook point."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.engine.batch import MAX_TOKENS, Batch, Tokens, batch_indices, equal_length_indices
from optablate_lite.engine.targets import HookPoint, Target, hook_point, members
from optablate_lite.engine.weights import Model, checksum, context, fingerprint

Hooks = list[tuple[str, Callable[..., Tensor | None]]]
Values = Float[Tensor, "prompt pos width"]


@contextmanager
def without_dropout(model: Model) -> Iterator[None]:
    modes = {module: module.training for module in [*model.modules(), *model.original_model.modules()]}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def with_ordinary_weights(model: Model) -> Iterator[None]:
    """Put copies in place of the weights that were made in inference mode, since autograd refuses those."""
    modules = dict.fromkeys([*model.modules(), *model.original_model.modules()])
    swapped = [
        (table, name, tensor)
        for module in modules
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor.is_inference()
    ]
    try:
        for table, name, tensor in swapped:
            table[name] = torch.nn.Parameter(tensor.detach().clone(), requires_grad=False)
        yield
    finally:
        for table, name, tensor in swapped:
            table[name] = tensor


def part(activation: Tensor, point: HookPoint) -> Tensor:
    return activation if point.index is None else activation[:, :, point.index]


def replacing(point: HookPoint, replacement: Callable[[Values], Values]) -> Hooks:
    """Puts `replacement(own values)` at every position but the first."""

    def ablate(activation: Tensor, hook: Any) -> Tensor:
        activation = activation.clone()
        own = part(activation, point)
        own[:, 1:] = replacement(own.detach().reshape(*own.shape[:2], -1)).reshape(own.shape)[:, 1:]
        return activation

    return [(point.name, ablate)]


class PlainEngine:
    """Runs the model itself. It refuses any of `targets` that has no value at each position."""

    def __init__(self, model: Model, targets: Sequence[Target]) -> None:
        self.model, self.device, self.context = model, next(model.parameters()).device, context(model)
        self.name: str = model.cfg.model_name
        self.memory_scale = 1.0  # of the usual size of batches and caches
        self.pads = True  # whether prompts of unequal length may share a batch
        self.points = list(dict.fromkeys(hook_point(m) for target in targets for m in members(target)))
        for name in {point.name for point in self.points} - set(model.hook_dict):
            like = ", ".join(difflib.get_close_matches(name, model.hook_dict))
            raise ValueError(
                f"{self.name} has no hook point {name!r}. See `model.hook_dict`. Nearest: {like}."
            )
        (logits, short), (_, long) = (self.record(torch.ones(2, n, dtype=torch.long)) for n in (3, 5))
        self.d_vocab: int = logits.shape[-1]
        self._widths = {
            point: _width(point, short.get(point.name), long.get(point.name)) for point in self.points
        }

    def width(self, target: Target) -> int:
        return sum(self._widths[hook_point(member)] for member in members(target))

    def fingerprint(self) -> str:
        """Unlike the engine's, it changes with compatibility mode, as the values at hook points do."""
        return fingerprint(weight for weight in self.model.parameters() if weight.ndim == 2)

    def checksum(self) -> list[float]:
        return checksum(weight.detach().reshape(len(weight), -1) for weight in self.model.parameters())

    def batches(self, prompts: Sequence[Tokens]) -> Iterator[list[int]]:
        """The indices of the prompts, in batches of a size that suits the device."""
        split = batch_indices if self.pads else equal_length_indices
        return split(prompts, int(self.memory_scale * MAX_TOKENS))

    def logits(self, tokens: Int[Tensor, "prompt pos"], hooks: Hooks) -> Float[Tensor, "prompt pos vocab"]:
        weights = with_ordinary_weights(self.model) if torch.is_grad_enabled() else nullcontext()
        with without_dropout(self.model), weights:
            logits: Tensor = self.model.run_with_hooks(tokens.to(self.device), fwd_hooks=hooks)
        return logits

    @torch.no_grad()
    def record(self, tokens: Int[Tensor, "prompt pos"]) -> tuple[Tensor, dict[str, Tensor]]:
        found: dict[str, Tensor] = {}

        def keep(name: str, activation: Tensor, hook: Any) -> None:
            found[name] = activation

        names = dict.fromkeys(point.name for point in self.points)
        return self.logits(tokens, [(name, partial(keep, name)) for name in names]), found


class PlainRun:
    """What `CleanRun` is to the engine."""

    def __init__(self, engine: PlainEngine, batch: Batch) -> None:
        self.engine, self.batch, self._tokens = engine, batch, batch.tokens[batch.grid]
        self.nbytes = 4 * batch.grid.numel() * sum(map(engine.width, engine.points))

    @cached_property
    def _recorded(self) -> dict[str, Tensor]:
        return self.engine.record(self._tokens)[1]

    def value(self, target: Target) -> Float[Tensor, "row width"]:
        parts = [part(self._recorded[point.name], point) for point in map(hook_point, members(target))]
        return torch.cat([x.reshape(self._tokens.numel(), -1)[self.batch.cells] for x in parts], dim=1)

    @torch.no_grad()
    def log_probs(self) -> Float[Tensor, "prompt vocab"]:
        return self._last([])

    def ablated(self, target: Target, value: Float[Tensor, "row width"]) -> Float[Tensor, "prompt vocab"]:
        points = [hook_point(member) for member in members(target)]
        values = self.batch.padded(value).split([self.engine.width(point) for point in points], dim=-1)
        hooks = [replacing(point, lambda _, x=x: x)[0] for point, x in zip(points, values, strict=True)]  # type: ignore[misc]
        return self._last(hooks)

    def _last(self, hooks: Hooks) -> Float[Tensor, "prompt vocab"]:
        logits = self.engine.logits(self._tokens, hooks)
        return logits[torch.arange(len(logits)), self.batch.positions[self.batch.last]].log_softmax(-1)


def _width(point: HookPoint, short: Tensor | None, long: Tensor | None) -> int:
    """From its activations on two prompts of 3 tokens, and on two of 5."""
    if short is None or long is None:
        raise ValueError(f"The model does not call {point.name}. Some hook points must be switched on first.")
    if not short.is_floating_point() or (short.shape, long.shape) != tuple(
        (2, n, *short.shape[2:]) for n in (3, 5)
    ):
        raise ValueError(
            f"Cannot ablate {point.name}: it does not hold real numbers laid out as [prompt, position, ...]."
        )
    if point.index is not None and point.index >= (size := short.shape[2] if short.ndim > 2 else 0):
        raise ValueError(f"Unknown component {str(point)!r}. Its index must be below {size}.")
    return part(short, point)[0, 0].numel()
