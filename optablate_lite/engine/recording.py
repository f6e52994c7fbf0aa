"""A run that keeps every layer's activations."""

from optablate_lite.engine.batch import Batch
from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.engine.suffixes import Memory

MAX_TOKENS = 640  # of a batch that is recorded


class Recording:
    """`streams` are those that enter each layer, and then the last. `outputs` are by site and layer."""

    def __init__(self, engine: Engine, batch: Batch, first: Stream | None = None) -> None:
        self.streams, self.memory = [engine.embed(batch) if first is None else first], Memory()
        self.outputs: dict[str, list[Stream]] = {"attn": [], "mlp": []}
        for layer in range(engine.n_layers):
            block = engine.block(layer, self.streams[-1], batch, memory=self.memory)
            self.outputs["attn"].append(block.mid - self.streams[-1])
            self.outputs["mlp"].append(block.mlp)
            self.streams.append(block.post)
