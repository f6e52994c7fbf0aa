"""The unablated run of a batch, which every ablation of that batch starts from."""

from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Batch
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import BlockState, Engine, Final


class CleanRun:
    """Holds one block's activations at a time, so a sweep in layer order costs one forward pass."""

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine, self.batch = engine, batch
        self._layer, self._state = 0, engine.block(0, engine.embed(batch), batch)

    def state(self, layer: int) -> BlockState:
        if layer < self._layer:
            self._layer, self._state = 0, self.engine.block(0, self.engine.embed(self.batch), self.batch)
        for later in range(self._layer + 1, layer + 1):
            self._layer, self._state = later, self.engine.block(later, self._state.post, self.batch)
        return self._state

    def value(self, component: Component) -> Float[Tensor, "row width"]:
        return self.state(component.layer).value(component)

    @cached_property
    def final(self) -> Final:
        return self.engine.run_from(self._layer + 1, self._state.post, self.batch)

    def log_probs(self) -> Float[Tensor, "prompt vocab"]:
        return self.engine.log_probs(self.final)

    def ablated(
        self, component: Component, value: Float[Tensor, "row width"]
    ) -> Float[Tensor, "prompt vocab"]:
        """Log-probabilities of the next token with `value` in place of the component's own."""
        final = self.engine.run_replaced(component, value, self.state(component.layer), self.batch)
        return self.engine.log_probs(final)
