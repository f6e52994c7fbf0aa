"""The unablated run of a batch, which every ablation of that batch starts from."""

from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Batch
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import BlockState, Engine, Final
from optablate_lite.engine.plain import PlainEngine, PlainRun
from optablate_lite.engine.targets import Target, components

AnyEngine = Engine | PlainEngine


class CleanRun:
    """Holds one block's activations at a time, so a sweep in layer order costs one forward pass."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine, self.batch, self.nbytes = engine, batch, 16 * len(batch.tokens) * engine.d_model
        self._layer, self._state = 0, engine.block(0, engine.embed(batch), batch)

    def state(self, layer: int) -> BlockState:
        if layer < self._layer:
            self._layer, self._state = 0, self.engine.block(0, self.engine.embed(self.batch), self.batch)
        for later in range(self._layer + 1, layer + 1):
            self._layer, self._state = later, self.engine.block(later, self._state.post, self.batch)
        return self._state

    def value(self, target: Target) -> Float[Tensor, "row width"]:
        if isinstance(target, Component):
            return self.state(target.layer).value(target)
        values = {part: self.value(part) for part in sorted(components(target), key=lambda part: part.layer)}
        return torch.cat([values[part] for part in components(target)], dim=1)

    @cached_property
    def final(self) -> Final:
        return self.engine.run_from(self._layer + 1, self._state.post, self.batch)

    def log_probs(self) -> Float[Tensor, "prompt vocab"]:
        return self.engine.log_probs(self.final)

    def ablated(self, target: Target, value: Float[Tensor, "row width"]) -> Float[Tensor, "prompt vocab"]:
        """Log-probabilities of the next token with `value` in place of the target's own."""
        engine, parts = self.engine, components(target)
        if isinstance(target, Component):
            return engine.log_probs(engine.run_replaced(target, value, self.state(target.layer), self.batch))
        values = dict(zip(parts, value.split([engine.width(part) for part in parts], dim=1), strict=True))
        first = min(part.layer for part in parts)
        stream = self.state(first - 1).post if first else engine.embed(self.batch)
        return engine.log_probs(engine.run_together(values, first, stream, self.batch))


def clean_run(engine: AnyEngine, batch: Batch) -> CleanRun | PlainRun:
    return CleanRun(engine, batch) if isinstance(engine, Engine) else PlainRun(engine, batch)
