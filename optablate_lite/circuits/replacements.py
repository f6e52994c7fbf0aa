"""What an ablated edge carries in place of its source's value: a constant, or the value on a donor prompt.

All the sources' constants are one `[slot, unknown]` tensor, with the slots of `ablation.methods`. A slot
holds the sources side by side: the input's value, and then for each layer its heads' z and its MLP's output.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.ablation.methods import Replacement, count_slots, sum_by_slot
from optablate_lite.circuits.graph import Sublayer
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Stream, Tokens, pack
from optablate_lite.engine.resources import Cache
from optablate_lite.engine.targets import all_components
from optablate_lite.engine.transformer import Activations, Engine
from optablate_lite.engine.weights import centred

Constants = Float[Tensor, "slot unknown"]
_FIRST_LATE_POSITION = 9  # the authors start their constants at the mean over this position and later ones


def source_widths(engine: Engine) -> list[int]:
    """How many of a slot's numbers belong to each source."""
    architecture = engine.architecture
    components = all_components(architecture.n_layers, architecture.n_heads)
    return [engine.d_model, *(component.width(architecture) for component in components)]


def sublayer_widths(engine: Engine) -> list[int]:
    """How many of a slot's numbers belong to the input, and then to each layer's heads and to its MLP."""
    all_heads = engine.architecture.n_heads * engine.architecture.d_head
    return [engine.d_model, *[all_heads, engine.d_model] * engine.n_layers]


@dataclass(frozen=True)
class Biased:
    """Constants, and for each source a bias that all its edges carry, whether they are kept or ablated.

    Only a search uses biases, and `following.py` says why.
    """

    constants: Constants
    biases: Constants


Carried = Replacement | Biased  # what a masked run's edges carry, apart from their sources' values


@dataclass(frozen=True)
class Background:
    """The run in which every edge is ablated, so that every source writes its replacement."""

    embedding: Stream
    first_stream: Stream  # which differs from the embedding only by its bias
    blocks: list[Activations]
    grid: Int[Tensor, "prompt pos"]  # the background's row for each position of the masked prompts

    @classmethod
    def of(
        cls,
        engine: Engine,
        prompts: Sequence[Prompt],
        replacement: Carried,
        cache: Cache[Self] | None = None,
    ) -> Self:
        """The background of these prompts. A `cache` keeps the runs of donors."""
        tokens = [prompt.tokens for prompt in prompts]
        if isinstance(replacement, Tensor):
            return cls.of_constants(engine, replacement, tokens)
        if isinstance(replacement, Biased):
            return cls.of_biased(engine, replacement, tokens)
        donors = tuple(map(replacement, prompts))
        run = partial(cls.of_donors, engine, donors)
        return run() if cache is None else cache.get(donors, run)

    @classmethod
    def of_donors(cls, engine: Engine, donors: Sequence[Tokens]) -> Self:
        """Run the model on each prompt's donor."""
        donor_batch = pack(donors, engine.device)
        embedding = engine.embed(donor_batch)
        blocks: list[Activations] = []
        engine.run(donor_batch, embedding, stop=engine.n_layers, record=blocks.append)
        return cls(embedding, embedding, blocks, donor_batch.grid)

    @classmethod
    def of_constants(cls, engine: Engine, constants: Constants, prompts: Sequence[Tokens]) -> Self:
        """Add the constants up into a residual stream, which has a row for each slot."""
        architecture = engine.architecture
        embedding, *outputs = constants.split(sublayer_widths(engine), dim=1)
        embedding = centred(embedding, architecture.rms_norm)
        stream = embedding
        blocks = []
        for block, z, mlp in zip(engine.blocks, outputs[::2], outputs[1::2], strict=True):
            mlp = centred(mlp, architecture.rms_norm)
            mid, _, stream = block.join(stream, block.attn_out(z), mlp.expand_as)
            blocks.append(Activations(z.unflatten(1, (architecture.n_heads, -1)), mid, mlp, stream))
        slots = torch.arange(max(map(len, prompts)), device=engine.device).clamp(max=len(constants) - 1)
        return cls(embedding, embedding, blocks, slots.expand(len(prompts), -1))

    @classmethod
    def of_biased(cls, engine: Engine, biased: Biased, prompts: Sequence[Tokens]) -> Self:
        """The streams have the biases and the sources' replacements do not, so no kept edge takes one out."""
        plain = cls.of_constants(engine, biased.constants, prompts)
        streams = cls.of_constants(engine, biased.constants + biased.biases, prompts)
        blocks = [
            replace(block, mid=stream.mid, post=stream.post)
            for block, stream in zip(plain.blocks, streams.blocks, strict=True)
        ]
        return cls(plain.embedding, streams.first_stream, blocks, plain.grid)

    @property
    def nbytes(self) -> int:
        activations = [activation for block in self.blocks for activation in vars(block).values()]
        return self.embedding.nbytes + sum(activation.nbytes for activation in activations)

    def read_by(self, sublayer: Sublayer, parallel: bool) -> Stream:
        """The residual stream that a sublayer reads in this run."""
        if sublayer.kind == "mlp" and not parallel:
            return self.blocks[sublayer.layer].mid
        return self.blocks[sublayer.layer - 1].post if sublayer.layer else self.first_stream

    def values(self) -> Float[Tensor, "row unknown"]:
        """Every source's replacement at each of the background's rows."""
        outputs = [output for block in self.blocks for output in (block.z.flatten(1), block.mlp)]
        return torch.cat([self.embedding, *outputs], dim=1)


@dataclass(frozen=True)
class SourceStatistics:
    """The sources' values over some training prompts."""

    mean: Constants  # for each position
    start: Constants  # from which optimal constants are fitted: one mean of late positions, for all but BOS
    # For each unknown, the standard deviation of the input, the layer's z or the MLP's output that holds it.
    spread: Float[Tensor, " unknown"]


def source_statistics(engine: Engine, prompts: Sequence[Tokens]) -> SourceStatistics:
    """Take the statistics in one pass over the prompts."""
    slots = count_slots("per_position", prompts)
    # The sums of the values and of their squares. A first column of ones counts the tokens.
    sums = torch.zeros(2, slots, 1 + sum(source_widths(engine)), dtype=torch.float64, device=engine.device)
    for chosen in engine.batches(prompts):
        tokens = [prompts[index] for index in chosen]
        batch = pack(tokens, engine.device)
        values = Background.of_donors(engine, tokens).values()
        values = torch.cat([torch.ones_like(values[:, :1]), values], dim=1)
        sums += torch.stack([sum_by_slot(power, batch, slots).sum(0) for power in (values, values**2)])

    def mean(total: Tensor) -> Tensor:
        return (total[..., 1:] / total[..., :1]).float()

    by_slot = sums[0]
    late = by_slot[min(_FIRST_LATE_POSITION, slots - 1) :].sum(0)
    first_moment, second_moment = mean(sums[:, 1:].sum(1))
    variances = (second_moment - first_moment**2).clamp(min=0).split(sublayer_widths(engine))
    return SourceStatistics(
        mean=mean(by_slot),
        start=mean(torch.stack([by_slot[0], late])),
        spread=torch.cat([variance.mean().sqrt().expand_as(variance) for variance in variances]),
    )
