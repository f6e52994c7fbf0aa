"""The five lenses. Each carries the stream that enters a layer to a final one, for the model to unembed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.forward import Engine, Stream
from optablate_lite.engine.torch_state import default_torch_state

LENSES = ("logit", "tuned", "mean", "resample", "oca")
LEARNED = ("tuned", "oca")

Translator = Callable[[Stream], Stream]
# `tuned/LAYER` and `oca/LAYER`, and every layer's attention outputs as `mean` and `resample`.
Weights = Mapping[str, Tensor]


def affine(engine: Engine, weights: Float[Tensor, "d_model+1 d_model"], stream: Stream) -> Stream:
    """The tuned lens of Belrose et al. (2023). The last row is the bias."""
    return stream + stream @ weights[:-1] + weights[-1]


def without_attention(
    engine: Engine, outputs: Float[Tensor, "layer *donor d_model"], stream: Stream
) -> Stream:
    """The last blocks with their real MLPs, and `outputs` for their attention's. Rows take donors in turn."""
    for layer, output in enumerate(outputs, engine.n_layers - len(outputs)):
        mid = stream + (output if output.ndim == 1 else output[torch.arange(len(stream)) % len(output)])
        stream = mid + engine.mlp(layer, stream if engine.parallel else mid)
    return stream


def translator(engine: Engine, weights: Weights, lens: str, layer: int) -> Translator:
    if lens == "logit":
        return lambda stream: stream
    if lens == "tuned":
        return partial(affine, engine, weights[f"tuned/{layer}"])
    return partial(
        without_attention, engine, weights[f"oca/{layer}"] if lens == "oca" else weights[lens][layer:]
    )


def layers_of(engine: Engine, weights: Weights, lens: str) -> list[int]:
    """Where the lens can be read."""
    everywhere = lens == "logit" or lens in weights
    return [layer for layer in range(engine.n_layers) if everywhere or f"{lens}/{layer}" in weights]


@dataclass(frozen=True)
class Lens:
    """`lens(cache["blocks.6.hook_resid_pre"], 6)` gives log-probabilities of the next token."""

    name: str
    _engine: Engine = field(repr=False)
    _weights: Weights = field(repr=False)

    @property
    def layers(self) -> list[int]:
        return layers_of(self._engine, self._weights, self.name)

    def __call__(self, stream: Float[Tensor, "*token d_model"], layer: int) -> Float[Tensor, "*token vocab"]:
        engine = self._engine
        if layer not in self.layers:
            raise ValueError(f"The {self.name} lens has no layer {layer!r}. It has: {self.layers}.")
        if stream.shape[-1:] != (engine.d_model,):
            raise ValueError(f"A residual stream ends in {engine.d_model} numbers, not {list(stream.shape)}.")
        wants_gradients = torch.is_grad_enabled()
        with default_torch_state(), torch.set_grad_enabled(wants_gradients):
            rows = stream.to(engine.device, torch.float32).reshape(-1, engine.d_model)
            final = translator(engine, self._weights, self.name, layer)(rows)
            return engine.log_probs(final).view(*stream.shape[:-1], -1)
