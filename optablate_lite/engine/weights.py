"""Reads a TransformerLens model into the engine's form, whether or not it is in compatibility mode.

Norms before a matrix are folded into it, value biases into b_O, and (under layer norm) everything
written to the residual stream is centred. The model's own tensors are never changed.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optablate_lite.engine.layers import ACTIVATIONS, Affine, ScaledNorm
from optablate_lite.engine.transformer import Architecture, Block, Engine, Weights

# A TransformerLens `TransformerBridge`, whose attributes are resolved at run time.
Model = Any

HALF_DTYPES = (torch.bfloat16, torch.float16)  # a model may be held in these, but is computed in fp32

# The norms of a block that `tl_parameters` leaves out.
_OTHER_NORMS = ("attn.q_norm", "attn.k_norm", "ln1_post", "ln2_post")


def read_engine(model: Model) -> Engine:
    """Copy a model into an engine, unchecked. Raises KeyError if it lacks a part of the usual transformer."""
    parameters = _read_parameters(model)
    architecture = _read_architecture(model, d_vocab=parameters["unembed.b_U"].numel())
    return Engine(model.cfg.model_name, architecture, read_weights(parameters, architecture))


def context(model: Model) -> int:
    """The longest prompt, in tokens."""
    return int(model.cfg.n_ctx)


def centred(stream: Tensor, rms_norm: bool) -> Tensor:
    """Remove the mean of the stream's coordinates, which layer norm ignores. RMS norm does not."""
    return stream if rms_norm else stream - stream.mean(-1, keepdim=True)


def _for_autograd(tensor: Tensor) -> Tensor:
    """The tensor in fp32, and copied if it was made in inference mode, since autograd refuses those."""
    tensor = tensor.detach()
    return (tensor.clone() if tensor.is_inference() else tensor).float()


def _read_parameters(model: Model) -> dict[str, Tensor]:
    """Every parameter in fp32, by TransformerLens's name, with the value by which the model multiplies."""
    stored = dict(model.tl_parameters())
    for layer, block in enumerate(model.blocks):
        for norm in _OTHER_NORMS:
            with suppress(AttributeError):
                stored[f"blocks.{layer}.{norm}.w"] = attrgetter(norm)(block).weight
    parameters = {name: _for_autograd(tensor) for name, tensor in stored.items()}

    # Gemma stores each norm's scale less 1, and scales its embeddings as it looks them up.
    if model.cfg.rmsnorm_uses_offset:
        parameters |= {name: 1 + scale for name, scale in parameters.items() if name.endswith(".w")}
    if hasattr(model.embed, "embed_scale"):
        parameters["embed.W_E"] = parameters["embed.W_E"] * float(model.embed.embed_scale)
    return parameters


def _read_architecture(model: Model, d_vocab: int) -> Architecture:
    cfg = model.cfg
    if cfg.act_fn not in ACTIVATIONS:
        raise KeyError(cfg.act_fn)
    config = model.original_model.config
    # A model that has a window and lists no kinds of layer, as Mistral, has it in every layer.
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * cfg.n_layers
    window = getattr(config, "sliding_window", None) or None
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
        norm_before=hasattr(model.blocks[0], "ln1"),
        rotary_frequencies=_rotary_frequencies(model, kinds),
        sliding_windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        query_scale=(cfg.d_head / getattr(config, "query_pre_attn_scalar", cfg.d_head)) ** 0.5,
        # TransformerLens writes "no cap" as a negative one.
        score_cap=cfg.attn_scores_soft_cap if cfg.attn_scores_soft_cap > 0 else None,
        logit_cap=cfg.output_logits_soft_cap if cfg.output_logits_soft_cap > 0 else None,
    )


def _rotary_frequencies(model: Model, kinds: Sequence[str]) -> tuple[Tensor, ...]:
    """The model's own frequencies for each layer, since they may be scaled. Gemma 3's go by its kind."""
    buffers = dict(model.original_model.named_buffers())
    frequencies = []
    for kind in kinds:
        names = [name for name in buffers if name.endswith((".inv_freq", f".{kind}_inv_freq"))]
        if not names:
            return ()
        frequencies.append(buffers[names[0]].float().clone())
    return tuple(frequencies)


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

    def scaled_norm(scale: Tensor | None) -> ScaledNorm | None:
        return None if scale is None else ScaledNorm(scale.clone(), architecture.eps)

    def head_norm(scale: Tensor | None) -> ScaledNorm | None:
        """The norm of queries or keys, whose scale is as wide as one head or else as all of them."""
        if scale is None or scale.shape == (architecture.d_head,):
            return scaled_norm(scale)
        # Each head has a copy of its group's key, and such copies leave the root mean square as it was.
        by_group = scale.view(-1, architecture.d_head)
        return scaled_norm(by_group.repeat_interleave(architecture.n_heads // len(by_group), dim=0))

    def read_block(layer: int) -> Block:
        at = f"blocks.{layer}"
        own = {name.removeprefix(f"{at}."): tensor for name, tensor in parameters.items()}
        if architecture.query_scale != 1:
            # It joins whatever makes the queries last, since a norm would undo it.
            last = ["attn.q_norm.w"] if "attn.q_norm.w" in own else ["attn.W_Q", "attn.b_Q"]
            own |= {name: architecture.query_scale * own[name] for name in last}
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
            query_norm=head_norm(own.get("attn.q_norm.w")),
            key_norm=head_norm(own.get("attn.k_norm.w")),
            attn_out_norm=scaled_norm(own.get("ln1_post.w")),
            mlp_out_norm=scaled_norm(own.get("ln2_post.w")),
        )

    positions = parameters.get("pos_embed.W_pos")
    unembed_weight = parameters["unembed.W_U"]
    unembed_bias = parameters["unembed.b_U"]
    if architecture.logit_cap is None:
        # Softmax ignores the logits' mean, and bf16 would spend its precision on it. But a cap sees it.
        unembed_weight = centred(unembed_weight, rms_norm=False)
        unembed_bias = centred(unembed_bias, rms_norm=False)
    return Weights(
        embed=writing(parameters["embed.W_E"]),
        pos_embed=None if positions is None else writing(positions),
        blocks=tuple(read_block(layer) for layer in range(architecture.n_layers)),
        unembed=reading("ln_final", unembed_weight, unembed_bias),
    )
