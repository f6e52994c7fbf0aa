"""A TransformerLens model's weights in one canonical form, whether or not it is in compatibility mode.

Norm scales are folded into the next matrix, value biases into b_O, and (under layer norm) everything
written to the residual stream is centred. The model's own tensors are never changed.
"""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.affine import Affine

# A TransformerLens `TransformerBridge`, whose attributes are resolved at run time.
Model = Any


@dataclass(frozen=True)
class Block:
    query: Affine
    key_value: Affine
    attn_out: Affine
    head_out: Float[Tensor, "head d_head d_model"]  # the same matrix, head by head
    mlp_in: Affine
    mlp_gate: Affine | None
    mlp_out: Affine
    value_bias: Float[Tensor, "head d_head"]  # the model's `hook_z` minus our z


@dataclass(frozen=True)
class Weights:
    embed: Float[Tensor, "vocab d_model"]
    pos_embed: Float[Tensor, "pos d_model"] | None
    blocks: tuple[Block, ...]
    unembed: Affine
    rms: bool

    def rounded(self, dtype: torch.dtype) -> "Weights":
        """The same maps, with their products taken in `dtype`."""

        def block(exact: Block) -> Block:
            maps: dict[str, Any] = {
                k: v.rounded(dtype) for k, v in vars(exact).items() if isinstance(v, Affine)
            }
            return replace(exact, **maps)

        return replace(self, blocks=tuple(map(block, self.blocks)), unembed=self.unembed.rounded(dtype))

    def checksum(self) -> list[float]:
        """Of every weight and bias, where the fingerprint reads only a sample."""
        maps = [part for block in self.blocks for part in vars(block).values() if isinstance(part, Affine)]
        tables = [table for table in (self.embed, self.pos_embed) if table is not None]
        with_biases = (torch.cat([part.weight, part.bias[None]]) for part in [*maps, self.unembed])
        return checksum(itertools.chain(tables, with_biases))

    def fingerprint(self) -> str:
        maps = [part for b in self.blocks for part in (b.query, b.key_value, b.attn_out, b.mlp_in, b.mlp_out)]
        return fingerprint(itertools.chain([self.embed], (part.weight for part in maps)))


def fingerprint(matrices: Iterable[Tensor]) -> str:
    """A hash of where sampled rows of each matrix peak, which rounding errors leave alone."""
    peaks = [(list(m.shape), m[:: max(1, len(m) // 24)].argmax(1).tolist()) for m in matrices]
    return hashlib.sha256(repr(peaks).encode()).hexdigest()[:16]


def checksum(matrices: Iterable[Tensor]) -> list[float]:
    """Four numbers that any edit of a matrix moves, and that rounding moves by only about a millionth.

    Each is the sum over the matrices W of uᵀWv / ‖W‖ + log ‖W‖, for fixed vectors u and v.
    """
    total = torch.zeros(4, dtype=torch.float64)
    for number, matrix in enumerate(matrices):
        norm = torch.linalg.vector_norm(matrix, dim=1).cpu().double().norm()
        if norm > 0:
            left = _scrambled(len(matrix), number)
            right = _scrambled(matrix.shape[1], -1).float().to(matrix.device)
            total += ((matrix @ right).cpu().double() * left).sum(0) / norm + norm.log()
    return [round(value, 7) for value in total.tolist()]


def _scrambled(length: int, seed: int) -> Float[Tensor, "length 4"]:
    """Numbers from -1 to 1 with no pattern, which are the same in every version of PyTorch."""
    noise = bytearray(hashlib.shake_128(str(seed).encode()).digest(4 * length))
    return torch.frombuffer(noise, dtype=torch.int8).view(length, 4).double() / 128


def context(model: Model) -> int:
    """The longest prompt. Within a sliding window, such as Mistral's, attention is the usual kind."""
    window = getattr(model.original_model.config, "sliding_window", None)
    return int(min(model.cfg.n_ctx, window or model.cfg.n_ctx))


def centred(stream: Tensor, rms: bool) -> Tensor:
    """Without the mean of its coordinates, which layer norm ignores and RMS norm does not."""
    return stream if rms else stream - stream.mean(-1, keepdim=True)


def ordinary(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it was made in inference mode, since autograd refuses those."""
    return tensor.clone() if tensor.is_inference() else tensor


def read_weights(model: Model) -> Weights:
    """Raises KeyError if the model lacks a part of the standard transformer."""
    given = {name: ordinary(tensor.detach()).float() for name, tensor in model.tl_parameters().items()}
    rms = model.cfg.normalization_type.startswith("RMS")

    def reader(norm: str, weight: Tensor, bias: Tensor | None) -> Affine:
        bias = weight.new_zeros(weight.shape[1]) if bias is None else bias.flatten()
        if (shift := given.get(f"{norm}.b")) is not None:
            bias = bias + shift @ weight
        if (scale := given.get(f"{norm}.w")) is not None:
            weight = scale[:, None] * weight
        return Affine(weight if rms else weight - weight.mean(0), bias)

    def written(tensor: Tensor) -> Tensor:
        return centred(tensor, rms).contiguous()

    def block(at: str) -> Block:
        q, k, v = (
            reader(
                f"{at}.ln1", given[f"{at}.attn.W_{x}"].transpose(0, 1).flatten(1), given[f"{at}.attn.b_{x}"]
            )
            for x in "QKV"
        )
        w_o = given[f"{at}.attn.W_O"].flatten(0, 1)
        gate = given.get(f"{at}.mlp.W_gate")
        return Block(
            query=q,
            key_value=Affine(
                torch.cat([k.weight, v.weight], 1), torch.cat([k.bias, torch.zeros_like(v.bias)])
            ),
            attn_out=Affine(written(w_o), written(given[f"{at}.attn.b_O"] + v.bias @ w_o)),
            head_out=written(given[f"{at}.attn.W_O"]),
            mlp_in=reader(f"{at}.ln2", given[f"{at}.mlp.W_in"], given[f"{at}.mlp.b_in"]),
            mlp_gate=None if gate is None else reader(f"{at}.ln2", gate, given.get(f"{at}.mlp.b_gate")),
            mlp_out=Affine(written(given[f"{at}.mlp.W_out"]), written(given[f"{at}.mlp.b_out"])),
            value_bias=v.bias.view(model.cfg.n_heads, -1),
        )

    return Weights(
        embed=written(given["embed.W_E"]),
        pos_embed=written(given["pos_embed.W_pos"]) if "pos_embed.W_pos" in given else None,
        blocks=tuple(block(f"blocks.{layer}") for layer in range(model.cfg.n_layers)),
        # Softmax ignores the logits' mean, and bf16 would spend its precision on it.
        unembed=reader("ln_final", *(centred(given[f"unembed.{x}_U"], rms=False) for x in "Wb")),
        rms=rms,
    )
