"""How much arithmetic a model takes, and how fast this device does it."""

import time
from dataclasses import dataclass
from typing import Self

import torch

from optablate_lite.engine.affine import Affine
from optablate_lite.engine.weights import Model

_EFFICIENCY = 0.65  # the share of the plain rate for matrix products that whole jobs reach
_TRIAL_SECONDS = 0.05


@dataclass(frozen=True)
class Operations:
    """Multiplications and additions for one token. A backward pass takes as many as a forward one."""

    block: float
    unembed: float
    n_layers: int
    d_model: int

    @classmethod
    def of(cls, model: Model) -> Self:
        cfg = model.cfg
        mlp = (3 if cfg.gated_mlp else 2) * (cfg.d_mlp or 4 * cfg.d_model)
        block = 2 * cfg.d_model * (4 * cfg.n_heads * cfg.d_head + mlp)
        return cls(block, 2 * cfg.d_model * cfg.d_vocab, cfg.n_layers, cfg.d_model)

    def forward(self, tokens: float, layers: float | None = None) -> float:
        """For a prompt of so many `tokens`, through so many `layers` or all, and its next token's logits."""
        return tokens * self.block * (self.n_layers if layers is None else layers) + self.unembed


@torch.no_grad()
def operations_per_second(device: torch.device) -> float:
    """Timed on one product like an MLP's."""
    affine = Affine(torch.ones(768, 3072, device=device), torch.ones(3072, device=device))
    rows = torch.ones(256, 768, device=device)
    affine.forward(rows)[0, 0].item()  # the first call sets up its kernel
    began, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < _TRIAL_SECONDS or not calls:
        affine.forward(rows)[0, 0].item()  # reading a number waits for a GPU
        calls += 1
    return _EFFICIENCY * calls * 2 * len(rows) * affine.weight.numel() / elapsed
