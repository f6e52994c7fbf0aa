"""The five lenses. From h, the stream that enters a layer, each guesses the model's final residual stream.

logit      leaves h as it is
tuned      gives h + hW + b, with W and b learned
mean       runs the remaining MLPs, with each attention output replaced by its mean
resample   does the same with the attention outputs of another window of text, the *donor*
oca        does the same with learned vectors: optimal constant attention
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Stream
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.transformer import Engine
from optablate_lite.runs.folder import Arrays

LENSES = ("logit", "tuned", "mean", "resample", "oca")
LEARNED = ("tuned", "oca")

Translator = Callable[[Stream], Stream]  # gives that guess, for the model to unembed

# The weights of a run's lenses, by their names in `lenses.safetensors`:
#     tuned/LAYER   [d_model + 1, d_model]
#     oca/LAYER     [layer, d_model], for LAYER and those after it
#     mean          [layer, d_model], for every layer
#     resample      [layer, donor, d_model], for every layer
LensWeights = Mapping[str, Tensor]


class Reader(NamedTuple):
    """The name of one lens at one layer."""

    lens: str
    layer: int

    @property
    def key(self) -> str:
        """Its name in a run's arrays."""
        return f"{self.lens}/{self.layer}"


def with_affine_map(weights: Float[Tensor, "d_model+1 d_model"], stream: Stream) -> Stream:
    """Compute h + hW + b, the tuned lens of Belrose et al. (2023). `weights` holds W, and then b."""
    return stream + stream @ weights[:-1] + weights[-1]


def without_attention(
    engine: Engine, outputs: Float[Tensor, "layer *donor d_model"], stream: Stream
) -> Stream:
    """Run the last `len(outputs)` blocks with their real MLPs, and with `outputs` for their attention's.

    If a layer has the outputs of several donors, the stream's rows take them in turn.
    """
    first = engine.n_layers - len(outputs)
    for block, output in zip(engine.blocks[first:], outputs, strict=True):
        attention = output if output.ndim == 1 else output[torch.arange(len(stream)) % len(output)]
        _, _, stream = block.join(stream, attention)
    return stream


def translator(engine: Engine, weights: LensWeights, reader: Reader) -> Translator:
    """Return the function by which one lens carries the stream of one layer to the last."""
    if reader.lens == "logit":
        return lambda stream: stream
    if reader.lens == "tuned":
        return partial(with_affine_map, weights[reader.key])
    if reader.lens == "oca":
        return partial(without_attention, engine, weights[reader.key])
    return partial(without_attention, engine, weights[reader.lens][reader.layer :])


def layers_of(engine: Engine, weights: LensWeights, lens: str) -> list[int]:
    """List the layers at which these weights let the lens be read."""
    everywhere = lens == "logit" or lens in weights
    return [layer for layer in range(engine.n_layers) if everywhere or Reader(lens, layer).key in weights]


@dataclass(frozen=True)
class Lens:
    """`lens(cache["blocks.6.hook_resid_pre"], 6)` gives log-probabilities of the next token."""

    name: str
    _engine: Engine = field(repr=False)
    _weights: LensWeights = field(repr=False)

    @property
    def layers(self) -> list[int]:
        """The layers whose input it can read."""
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
            final = translator(engine, self._weights, Reader(self.name, layer))(rows)
            return engine.log_probs(final).view(*stream.shape[:-1], -1)


@default_torch_state()
def saved_lens(name: str, engine: Engine, saved: Arrays) -> Lens:
    """Make a lens from the weights that a run saved, or refuse one that the run lacks."""
    weights = {key: torch.tensor(array).float() for key, array in saved.items()}
    held = [lens for lens in LENSES if layers_of(engine, weights, lens)]
    if name not in held:
        raise ValueError(f"This run has no lens {name!r}. It has: {', '.join(held)}.")
    if not engine.architecture.rms_norm:
        # W was fitted on centred streams. Once centred too, it gives the same on a stream that is not.
        for layer in layers_of(engine, weights, "tuned"):
            matrix = weights[Reader("tuned", layer).key][:-1]
            matrix -= matrix.mean(0)
    return Lens(name, engine, {key: tensor.to(engine.device) for key, tensor in weights.items()})
