"""What every search works with: a circuit's gaps and gradients, and the prompts to take them on.

An `Evaluator` measures masked runs. A `Problem` adds one ablation and one seed. A `Setup` makes the problems
of one model and one task, which all share its evaluators and so the runs that those have cached.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.losses import Gaps, Loss, has_gradient, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Replacement, counterfactual
from optablate_lite.ablation.samples import TaskSamples, checked_prompts
from optablate_lite.arguments import choose
from optablate_lite.circuits.budgets import CircuitBudget
from optablate_lite.circuits.graph import Circuit, Graph, Scores
from optablate_lite.circuits.losses import as_large_as_kl, select_loss
from optablate_lite.circuits.masked import DenseRun, Mask, MaskedRun, WeightedDeviations
from optablate_lite.circuits.network import Network
from optablate_lite.circuits.replacements import (
    Background,
    Biased,
    Carried,
    SourceStatistics,
    source_statistics,
)
from optablate_lite.circuits.sparse import SparseRun
from optablate_lite.data.task import Prompt, Task, stable_hash
from optablate_lite.engine.batch import Stream, pack
from optablate_lite.engine.identity import predictions
from optablate_lite.engine.models import checked_engine, require_agreement
from optablate_lite.engine.resources import GB, Cache, Footprint, Operations
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.engine.weights import Model
from optablate_lite.optimize.fisher import probe
from optablate_lite.runs.job import within_memory

ABLATIONS = ("zero", "mean", "resample", "optimal", "cf")

RUN_BYTES = 1_300_000_000  # of one masked run that needs every cell; a larger batch goes in parts
FINAL_BYTES = 500_000_000  # of the full model's last residual streams
DONOR_BYTES = 1_800_000_000  # of the donors' runs for validation and test prompts
_PROMPT_BYTES = 2.5 * GB  # that one prompt's masked run may take, unless the budget has a memory limit
_SHORT_PROMPT = 64  # tokens, which are allowed however large the model is
_SCALING_PROMPTS = 15  # on which the size of a loss is compared with KL's


@dataclass(frozen=True)
class MaskedGradients:
    """Each prompt's gap under its mask, and that gap's gradients. One that was not asked for is empty."""

    gaps: Gaps
    edges: Scores  # ∂gap/∂α
    constants: Float[Tensor, "prompt unknown"]  # or the biases', where there are any
    deviations: Sequence[WeightedDeviations] = ()  # where there are biases, for each part of the prompts


class Evaluator:
    """Measures masked runs of one network against its full model, by one loss."""

    def __init__(self, network: Network, loss: Loss = kl_divergence) -> None:
        self.network = network
        self.loss = loss
        self._final_streams: Cache[Stream] = Cache(network.engine.memory_scale * FINAL_BYTES)
        self._donor_runs: Cache[Background] = Cache(network.engine.memory_scale * DONOR_BYTES)

    def parts(self, prompts: Sequence[Prompt]) -> Iterator[slice]:
        """Split the prompts into parts whose masked runs fit in memory."""
        engine = self.network.engine
        n_destinations, n_sources = self.network.graph.possible.shape
        row_bytes = 4 * engine.d_model * (n_sources + 2 * n_destinations)
        longest = max(len(prompt.tokens) for prompt in prompts)
        size = max(1, int(engine.memory_scale * RUN_BYTES) // (row_bytes * longest))
        return (slice(start, start + size) for start in range(0, len(prompts), size))

    def run(
        self, prompts: Sequence[Prompt], replacement: Carried, edges: Circuit, keep_donors: bool = False
    ) -> MaskedRun:
        """Start the kind of run that suits the device, for masks that keep no more than these `edges`."""
        cache = self._donor_runs if keep_donors else None
        if edges.is_cpu:
            return SparseRun(self.network, prompts, replacement, edges, cache)
        return DenseRun(self.network, prompts, replacement, cache)

    def full(self, prompts: Sequence[Prompt]) -> LogProbs:
        """The unablated model's predictions."""
        engine = self.network.engine
        tokens = tuple(prompt.tokens for prompt in prompts)

        def final_stream() -> Stream:
            batch = pack(tokens, engine.device)
            return engine.run(batch, engine.embed(batch))

        return engine.log_probs(self._final_streams.get(tokens, final_stream))

    def measure(self, prompts: Sequence[Prompt], ablated: LogProbs) -> Gaps:
        """The loss gap of each of the `ablated` predictions."""
        return loss_gap(self.loss, self.full(prompts), ablated, prompts)

    @torch.no_grad()
    def predict(self, prompts: Sequence[Prompt], circuit: Circuit, replacement: Carried) -> LogProbs:
        """The predictions for one of the `parts`, with every edge outside the circuit ablated."""
        run = self.run(prompts, replacement, circuit, keep_donors=True)
        return run.forward(circuit.float().expand(len(prompts), -1, -1))

    @torch.no_grad()
    def gaps(self, prompts: Sequence[Prompt], circuit: Circuit, replacement: Carried) -> Gaps:
        """Each prompt's loss gap, with every edge outside the circuit ablated."""
        gaps = []
        for part in self.parts(prompts):
            gaps.append(self.measure(prompts[part], self.predict(prompts[part], circuit, replacement)))
        return torch.cat(gaps)

    @torch.enable_grad()
    def gradients(
        self,
        prompts: Sequence[Prompt],
        mask: Mask,
        replacement: Carried,
        edges: Circuit | None = None,
        constants: bool = False,
    ) -> MaskedGradients:
        """Run each prompt under its own mask, forwards and backwards.

        Args:
            edges: Those whose gradients each prompt wants. On a CPU, an edge gets 0 unless
                that prompt's mask calls for both its ends.
            constants: Whether their gradients are wanted. None comes through a partly kept edge, since they
                would learn to lean on its value. Biases take theirs through every edge.
        """
        gaps = []
        at_edges = []
        at_constants = []
        deviations = []
        empty = mask.new_empty(0)
        carrying = torch.ones_like(mask, dtype=torch.bool) if isinstance(replacement, Biased) else mask == 0
        for part in self.parts(prompts):
            run = self.run(prompts[part], replacement, mask[part] > 0)
            part_gaps = self.measure(prompts[part], run.forward(mask[part]))
            run.backward(part_gaps)
            gaps.append(part_gaps.detach())
            at_edges.append(empty if edges is None else run.edge_gradients(edges[part]))
            at_constants.append(run.constant_gradients(carrying[part]) if constants else empty)
            if isinstance(replacement, Biased):
                deviations.append(run.weighted_deviations())
        return MaskedGradients(torch.cat(gaps), torch.cat(at_edges), torch.cat(at_constants), deviations)

    @torch.enable_grad()
    def fisher(
        self, prompts: Sequence[Prompt], mask: Mask, replacement: Carried, generator: torch.Generator
    ) -> Scores:
        """Estimate the Fisher information of each edge's α under these masks: mean (∂probe/∂α)²."""
        possible = self.network.graph.possible
        squares = torch.zeros_like(mask[0])
        for part in self.parts(prompts):
            run = self.run(prompts[part], replacement, mask[part] > 0)
            log_probs = run.forward(mask[part])
            run.backward((log_probs * probe(log_probs, generator)).sum(1))
            squares += run.edge_gradients(possible.expand_as(mask[part])).square().sum(0)
        return squares / len(prompts)


@dataclass(frozen=True)
class Problem:
    """One task under one ablation."""

    exact: Evaluator  # for every gap that is compared or reported
    low_precision: Evaluator  # for gradients, which only steer; its gaps are of KL's size under any loss
    replacement: Replacement
    train: Sequence[Prompt]
    n_train: int  # batches go round so many of `train`
    validation: Sequence[Prompt]
    seed: int

    @property
    def graph(self) -> Graph:
        return self.exact.network.graph

    def batch(self, step: int, size: int) -> list[Prompt]:
        """A step's training prompts. Every search takes the same, so that each full run is computed once."""
        size = min(size, self.n_train)
        first_batch = stable_hash(self.seed, "batch") % (self.n_train // size)
        first = (first_batch + step) * size
        return [self.train[index % self.n_train] for index in range(first, first + size)]

    def generator(self, step: int, purpose: str = "mask") -> torch.Generator:
        """The source of a step's random draws, which depends on no earlier step."""
        return torch.Generator().manual_seed(stable_hash(self.seed, purpose, step))

    def validate(self, circuit: Circuit, replacement: Carried | None = None) -> float:
        """A circuit's mean gap on the validation prompts, by default under the problem's own replacement."""
        replacement = self.replacement if replacement is None else replacement
        return float(self.exact.gaps(self.validation, circuit, replacement).mean())


def _require_edges(model: Model, engine: Engine) -> None:
    """Refuse a model whose residual stream is not a sum of what each head and each MLP writes."""
    if any(block.normalises_outputs for block in engine.blocks):
        raise ValueError(
            f"Circuits cannot run {engine.name}, a {type(model.original_model).__name__}. Like Gemma 2, "
            "Gemma 3 and OLMo 2, it normalises attention's output after adding up the heads. So what one "
            "head writes depends on all the others, and an edge from it has no meaning. Every other job "
            "takes this model."
        )


class Setup:
    """A model's graph and a task's prompts, within a budget. Making one checks them, and keeps no model.

    Args:
        trains: Whether anything will be searched for or fitted, which takes more memory than scoring.
        loss: A function or a name. By default, KL.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        budget: CircuitBudget,
        seed: int,
        trains: bool = True,
        loss: str | Loss | None = None,
    ) -> None:
        self.checked_prompts = checked_prompts(model, task)
        engine = checked_engine(model)
        _require_edges(model, engine)
        architecture = engine.architecture
        self.budget = budget
        self.seed = operator.index(seed)
        self.samples = TaskSamples.choose(task, budget, seed)
        self.loss = select_loss(loss, self.samples.listed(task))
        self.n_train = min(budget.train_prompts, len(self.samples.train))
        self.graph = Graph(architecture.n_layers, architecture.n_heads, architecture.parallel, engine.device)
        self.operations = Operations.of(model, self.checked_prompts)
        ordinary = Footprint.of(model, engine, self.checked_prompts)
        footprint = _masked_footprint(ordinary, self.graph, engine.d_model, trains)
        self.engine = within_memory(engine, footprint, budget)
        # This comes last, since it takes long on the very prompts that are refused for their length.
        require_agreement(model, engine, self.checked_prompts)

    # These three are made on first use, so that a cluster's workers make their own and are not sent them.

    @cached_property
    def exact(self) -> Evaluator:
        return Evaluator(Network(self.engine), self.loss)

    @cached_property
    def low_precision(self) -> Evaluator:
        dtype = self.engine.search_dtype
        network = self.exact.network if dtype == torch.float32 else Network(self.engine, dtype)
        if self.loss is kl_divergence:
            return self.exact if dtype == torch.float32 else Evaluator(network)
        prompts = self.samples.train[:_SCALING_PROMPTS]
        full = predictions(self.engine, [prompt.tokens for prompt in prompts])
        return Evaluator(network, as_large_as_kl(self.loss, full, prompts))

    @cached_property
    def statistics(self) -> SourceStatistics:
        return source_statistics(self.engine, self.samples.donor.pool)

    def require(self, ablation: str, trains: bool) -> None:
        """Refuse an ablation that is unknown, or that the task's prompts do not allow."""
        samples = self.samples
        choose("ablation", ablation, dict.fromkeys(ABLATIONS))
        if trains and not samples.validation:
            raise ValueError(
                "There are too few training prompts to keep any for validation. Give at least 3."
            )
        if ablation == "optimal":
            self.require_gradient("The ablation 'optimal'")
        used = [samples.train[0], *samples.validation, *samples.test] if trains else samples.test
        if ablation == "cf" and any(prompt.counterfactual is None for prompt in used):
            raise ValueError("The ablation 'cf' needs a counterfactual for every prompt.")
        if ablation == "resample":
            for prompt in used:
                samples.donor(prompt)  # refuses a prompt that has no donor

    def require_gradient(self, needed_by: str) -> None:
        """Refuse a loss that cannot be differentiated."""
        if not has_gradient(self.loss, self.samples.test, self.engine):
            raise ValueError(f"{needed_by} needs a loss with a gradient. Use a smooth loss.")

    def replacement(self, ablation: str, statistics: SourceStatistics) -> Replacement:
        """What an ablated edge carries. Under optimal ablation, this is where the constants start."""
        at_bos = statistics.start[0]
        replacements: dict[str, Replacement] = {
            "zero": torch.stack([at_bos, torch.zeros_like(at_bos)]),
            "mean": statistics.mean,
            "resample": self.samples.donor,
            "optimal": statistics.start,
            "cf": counterfactual,
        }
        return replacements[ablation]

    def problem(self, ablation: str, statistics: SourceStatistics, seed: int) -> Problem:
        """The problem of finding circuits, or their constants, under one ablation."""
        return Problem(
            exact=self.exact,
            low_precision=self.low_precision,
            replacement=self.replacement(ablation, statistics),
            train=self.samples.train,
            n_train=self.n_train,
            validation=self.samples.validation,
            seed=seed,
        )


def _masked_footprint(ordinary: Footprint, graph: Graph, d_model: int, trains: bool) -> Footprint:
    """A masked run holds streams for each source. With gradients, each destination has one too."""
    n_destinations, n_sources = graph.possible.shape
    stream_bytes = 4 * d_model
    per_token = 2 * n_sources * stream_bytes
    if trains:
        copies = 1 if graph.possible.is_cpu else 3  # a dense run keeps its input and its norm as well
        per_token += copies * n_destinations * stream_bytes + ordinary.per_token
    return replace(ordinary, per_token=per_token, usual_room=max(_PROMPT_BYTES, _SHORT_PROMPT * per_token))
