"""What tells one model from another, so that a run is never reused with the wrong weights."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.plain import AnyEngine
from optablate_lite.engine.transformer import Engine, LogProbs

# By how much another machine's rounding may move these.
_LOG_PROB_ROUNDING = 0.02
_CHECKSUM_ROUNDING = 3e-5


def describe(engine: AnyEngine) -> dict[str, Any]:
    """Describe a model for a manifest. Of a folder, only the last part of its name is kept."""
    is_folder = Path(engine.name).exists() or PurePath(engine.name).is_absolute()
    log_probs = predictions(engine, fixed_prompts(engine))[:, :4]
    return {
        "name": Path(engine.name).resolve().name if is_folder else engine.name,
        "fingerprint": _fingerprint(_main_matrices(engine)),
        "log_probs": [round(value, 4) for value in log_probs.flatten().tolist()],
        "checksum": _checksum(_every_parameter(engine)),
    }


def same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two descriptions are of one model, rounding aside. A saved one may have no checksum."""
    log_probs = zip(one["log_probs"], other["log_probs"], strict=True)
    checksums = zip(one.get("checksum", ()), other.get("checksum", ()), strict=False)
    return (
        one["fingerprint"] == other["fingerprint"]
        and all(abs(a - b) <= _LOG_PROB_ROUNDING for a, b in log_probs)
        and all(abs(a - b) <= _CHECKSUM_ROUNDING for a, b in checksums)
    )


@torch.no_grad()
def predictions(engine: AnyEngine, prompts: Sequence[Tokens]) -> LogProbs:
    """The log-probabilities of each prompt's next token."""
    log_probs = torch.empty(len(prompts), engine.d_vocab, device=engine.device)
    for chosen in engine.batches(prompts):
        log_probs[chosen] = engine.predict(pack([prompts[index] for index in chosen], engine.device))
    return log_probs


def fixed_prompts(engine: AnyEngine) -> list[Tokens]:
    """Two strings of tokens that any model can read."""
    length = min(16, engine.context)
    tokens = (torch.arange(2 * length).view(2, length) * 7919 + 13) % engine.d_vocab
    return [tuple(row) for row in tokens.tolist()]


def _main_matrices(engine: AnyEngine) -> Iterator[Tensor]:
    """Under plain hooks these change with compatibility mode, as the values at hook points do."""
    if not isinstance(engine, Engine):
        yield from (weight.float() for weight in engine.model.parameters() if weight.ndim == 2)
        return
    yield engine.weights.embed
    for block in engine.blocks:
        for affine in (block.query, block.key_value, block.attn_out, block.mlp_in, block.mlp_out):
            yield affine.weight


def _every_parameter(engine: AnyEngine) -> Iterator[Tensor]:
    """Every weight and bias, as matrices."""
    if not isinstance(engine, Engine):
        return (weight.detach().float().reshape(len(weight), -1) for weight in engine.model.parameters())
    weights = engine.weights
    tables = [table for table in (weights.embed, weights.pos_embed) if table is not None]
    maps = [affine for block in engine.blocks for affine in block.affine_maps().values()]
    with_biases = (torch.cat([affine.weight, affine.bias[None]]) for affine in [*maps, weights.unembed])
    scales = (scale.reshape(1, -1) for block in engine.blocks for scale in block.norm_scales())
    return itertools.chain(tables, with_biases, scales)


def _fingerprint(matrices: Iterable[Tensor]) -> str:
    """A hash of where sampled rows of each matrix peak, which rounding errors leave alone."""
    peaks = []
    for matrix in matrices:
        sampled = matrix[:: max(1, len(matrix) // 24)]
        peaks.append((list(matrix.shape), sampled.argmax(1).tolist()))
    return hashlib.sha256(repr(peaks).encode()).hexdigest()[:16]


def _checksum(matrices: Iterable[Tensor]) -> list[float]:
    """Four numbers that any edit of a matrix moves, and that rounding moves by only about a millionth.

    Each is the sum over the matrices W of uᵀWv / ‖W‖ + log ‖W‖, for fixed vectors u and v.
    """
    total = torch.zeros(4, dtype=torch.float64)
    for number, matrix in enumerate(matrices):
        norm = torch.linalg.vector_norm(matrix, dim=1).cpu().double().norm()
        if norm > 0:
            u = _scrambled(len(matrix), seed=number)
            v = _scrambled(matrix.shape[1], seed=-1).float().to(matrix.device)
            total += ((matrix @ v).cpu().double() * u).sum(0) / norm + norm.log()
    return [round(value, 7) for value in total.tolist()]


def _scrambled(length: int, seed: int) -> Float[Tensor, "length 4"]:
    """Numbers from -1 to 1 with no pattern, which are the same in every version of PyTorch."""
    noise = bytearray(hashlib.shake_128(str(seed).encode()).digest(4 * length))
    return torch.frombuffer(noise, dtype=torch.int8).view(length, 4).double() / 128
