"""Reads a TransformerLens model into the engine's form, whether or not it is in compatibility mode.

Norm scales are folded into the next matrix, value biases into b_O, and (under layer norm) everything
written to the residual stream is centred. The model's own tensors are never changed.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from optablate_lite.engine.layers import ACTIVATIONS, Affine
from optablate_lite.engine.transformer import Architecture, Block, Engine, Weights

# A TransformerLens `TransformerBridge`, whose attributes are resolved at run time.
Model = Any


def read_engine(model: Model) -> Engine:
    """Copy a model into an engine, unchecked. Raises KeyError if it lacks a part of the usual transformer."""
    parameters = {name: _for_autograd(tensor) for name, tensor in model.tl_parameters().items()}
    architecture = _read_architecture(model, d_vocab=parameters["unembed.b_U"].numel())
    return Engine(model.cfg.model_name, architecture, read_weights(parameters, architecture))


def context(model: Model) -> int:
    """The longest prompt. Within a sliding window, such as Mistral's, attention is the usual kind."""
    window = getattr(model.original_model.config, "sliding_window", None)
    return int(min(model.cfg.n_ctx, window or model.cfg.n_ctx))


def centred(stream: Tensor, rms_norm: bool) -> Tensor:
    """Remove the mean of the stream's coordinates, which layer norm ignores. RMS norm does not."""
    return stream if rms_norm else stream - stream.mean(-1, keepdim=True)


def _for_autograd(tensor: Tensor) -> Tensor:
    """The tensor in fp32, and copied if it was made in inference mode, since autograd refuses those."""
    tensor = tensor.detach()
    return (tensor.clone() if tensor.is_inference() else tensor).float()


def _read_architecture(model: Model, d_vocab: int) -> Architecture:
    cfg = model.cfg
    if cfg.act_fn not in ACTIVATIONS:
        raise KeyError(cfg.act_fn)
    # The model's own frequencies, since they may be scaled.
    buffers = model.original_model.named_buffers()
    frequencies = next(
        (buffer.float().clone() for name, buffer in buffers if name.endswith(".inv_freq")), None
    )
    return Architecture(
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        d_head=cfg.d_head,
        d_model=cfg.d_model,
        d_vocab=d_vocab,
        context=context(model),
        eps=cfg.eps,
        activation=cfg.act_fn,
        rms_norm=cfg.normalization_type.startswith("RMS"),
        parallel=cfg.parallel_attn_mlp,
        rotary_frequencies=frequencies,
    )


def read_weights(parameters: Mapping[str, Tensor], architecture: Architecture) -> Weights:
    """Prepare the weights from parameters with TransformerLens's names."""
    rms_norm = architecture.rms_norm

    def reading(norm: str, weight: Tensor, bias: Tensor | None) -> Affine:
        """A map that reads the stream, with the scale and shift of the norm before it folded in."""
        bias = weight.new_zeros(weight.shape[1]) if bias is None else bias.flatten()
        if f"{norm}.b" in parameters:
            bias = bias + parameters[f"{norm}.b"] @ weight
        if f"{norm}.w" in parameters:
            weight = parameters[f"{norm}.w"][:, None] * weight
        return Affine(weight if rms_norm else weight - weight.mean(0), bias)

    def writing(tensor: Tensor) -> Tensor:
        """A matrix or a bias that writes to the stream."""
        return centred(tensor, rms_norm).contiguous()

    def read_block(layer: int) -> Block:
        at = f"blocks.{layer}"
        own = {name.removeprefix(f"{at}."): tensor for name, tensor in parameters.items()}
        query, key, value = (
            reading(f"{at}.ln1", own[f"attn.W_{x}"].transpose(0, 1).flatten(1), own[f"attn.b_{x}"])
            for x in "QKV"
        )
        # Attention's weights sum to 1, so the value bias reaches the output whole. It joins b_O.
        w_o = own["attn.W_O"].flatten(0, 1)
        key_value_bias = torch.cat([key.bias, torch.zeros_like(value.bias)])
        gate = None
        if "mlp.W_gate" in own:
            gate = reading(f"{at}.ln2", own["mlp.W_gate"], own.get("mlp.b_gate"))
        return Block(
            layer=layer,
            architecture=architecture,
            query=query,
            key_value=Affine(torch.cat([key.weight, value.weight], 1), key_value_bias),
            attn_out=Affine(writing(w_o), writing(own["attn.b_O"] + value.bias @ w_o)),
            head_out=writing(own["attn.W_O"]),
            mlp_in=reading(f"{at}.ln2", own["mlp.W_in"], own["mlp.b_in"]),
            mlp_gate=gate,
            mlp_out=Affine(writing(own["mlp.W_out"]), writing(own["mlp.b_out"])),
            value_bias=value.bias.view(architecture.n_heads, -1),
        )

    positions = parameters.get("pos_embed.W_pos")
    # Softmax ignores the logits' mean, and bf16 would spend its precision on it.
    unembed_weight = centred(parameters["unembed.W_U"], rms_norm=False)
    unembed_bias = centred(parameters["unembed.b_U"], rms_norm=False)
    return Weights(
        embed=writing(parameters["embed.W_E"]),
        pos_embed=None if positions is None else writing(positions),
        blocks=tuple(read_block(layer) for layer in range(architecture.n_layers)),
        unembed=reading("ln_final", unembed_weight, unembed_bias),
    )
