"""What every search works with: batches of training prompts, their gradients, and the validation gap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import LogProbs, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.graph import Circuit, Graph, Scores
from optablate_lite.circuits.masked import Mask, MaskedRun
from optablate_lite.circuits.replacements import Background
from optablate_lite.circuits.stages import Network
from optablate_lite.engine.batch import pack
from optablate_lite.engine.cache import Cache
from optablate_lite.engine.forward import Final
from optablate_lite.tasks.task import Prompt, stable_hash

RUN_BYTES = 1_300_000_000  # of one masked run with every node live; a larger batch goes in parts
FINAL_BYTES = 500_000_000  # of the full model's last residual streams
DONOR_BYTES = 1_800_000_000  # of the donors' runs for validation and test prompts


@dataclass(frozen=True)
class Gradients:
    gaps: Float[Tensor, " prompt"]
    # Each of these is empty unless it was asked for.
    edges: Scores  # ∂gap/∂α, for each prompt
    constants: Float[Tensor, "prompt unknown"]


class Evaluator:
    """Measures masked runs of one network against its full model."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._finals: Cache[Final] = Cache(network.engine.memory_scale * FINAL_BYTES)
        self._donors: Cache[Background] = Cache(network.engine.memory_scale * DONOR_BYTES)

    def parts(self, prompts: Sequence[Prompt]) -> Iterator[slice]:
        destinations, sources = self.network.graph.possible.shape
        row = 4 * self.network.engine.d_model * (sources + 2 * destinations)
        room = int(self.network.engine.memory_scale * RUN_BYTES)
        size = max(1, room // (row * max(len(prompt.tokens) for prompt in prompts)))
        return (slice(start, start + size) for start in range(0, len(prompts), size))

    def full(self, prompts: Sequence[Prompt]) -> LogProbs:
        engine, tokens = self.network.engine, tuple(prompt.tokens for prompt in prompts)

        def run() -> Final:
            batch = pack(tokens, engine.device)
            return engine.run_from(0, engine.embed(batch), batch)

        return engine.log_probs(self._finals.get(tokens, run))

    def measure(self, prompts: Sequence[Prompt], ablated: LogProbs) -> Float[Tensor, " prompt"]:
        return loss_gap(kl_divergence, self.full(prompts), ablated, prompts)

    @torch.no_grad()
    def gaps(
        self, prompts: Sequence[Prompt], circuit: Circuit, replacement: Replacement
    ) -> Float[Tensor, " prompt"]:
        gaps = []
        for part in self.parts(prompts):
            run = MaskedRun(self.network, chosen := prompts[part], replacement, circuit, self._donors)
            gaps.append(self.measure(chosen, run.forward(circuit.float().expand(len(chosen), -1, -1))))
        return torch.cat(gaps)

    @torch.enable_grad()
    def gradients(
        self,
        prompts: Sequence[Prompt],
        mask: Mask,
        replacement: Replacement,
        edges: Circuit | None = None,
        constants: bool = False,
    ) -> Gradients:
        """For those `edges` that the mask keeps a share of, and for constants.

        Constants take no gradient through a partly kept edge, which would bias them.
        """
        found = []
        for part in self.parts(prompts):
            run = MaskedRun(self.network, prompts[part], replacement, mask[part] > 0)
            gaps = self.measure(prompts[part], run.forward(mask[part]))
            run.backward(gaps)
            at_edges = mask.new_empty(0) if edges is None else run.edge_gradients(edges[part])
            at_constants = run.constant_gradients(mask[part] == 0) if constants else mask.new_empty(0)
            found.append((gaps.detach(), at_edges, at_constants))
        return Gradients(*map(torch.cat, zip(*found, strict=True)))


@dataclass(frozen=True)
class Problem:
    """One subtask under one ablation. Searching uses `rough`, and every gap that is compared, `exact`."""

    exact: Evaluator
    rough: Evaluator
    replacement: Replacement
    train: Sequence[Prompt]
    pool: int  # how many of `train` to go round
    validation: Sequence[Prompt]
    seed: int

    @property
    def graph(self) -> Graph:
        return self.exact.network.graph

    def batch(self, step: int, size: int) -> list[Prompt]:
        """Every search takes the same batches, so that each full run is computed once."""
        size = min(size, self.pool)
        first = (stable_hash(self.seed, "batch") % (self.pool // size) + step) * size
        return [self.train[index % self.pool] for index in range(first, first + size)]

    def generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed(stable_hash(self.seed, "mask", step))

    def validate(self, circuit: Circuit, replacement: Replacement | None = None) -> float:
        replacement = self.replacement if replacement is None else replacement
        return float(self.exact.gaps(self.validation, circuit, replacement).mean())
