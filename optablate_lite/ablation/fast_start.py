"""The fast start: one forward and one backward pass for each sample serve every target at once.

This file gathers the samples (g, y), and `optimize/fisher.py` says why their regression is a good constant.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optablate_lite.ablation.methods import Constant, at_positions, slots_of, sum_by_slot
from optablate_lite.ablation.positions import LAST_TOKEN, Positions
from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.engine.batch import MAX_TOKENS, Batch, Tokens, private_keys
from optablate_lite.engine.targets import Location, Member, all_components
from optablate_lite.engine.transformer import Engine, KeptRows, Site
from optablate_lite.optimize.checkpoint import Checkpoint, Tensors
from optablate_lite.optimize.fisher import (
    Effects,
    Expansion,
    KeptSamples,
    ProbeGradients,
    SampleSums,
    expand_samples,
    expand_sums,
    probe,
)

# For a whole model's sums, and again for its kept samples. Shares go by the whole model, so that a
# component's room does not depend on which others were asked for.
MEMORY_BYTES = 2**29
CHUNK = 30  # samples that share a seed, and after which the work may be saved
_ALWAYS_SUMMED = 256  # unknowns, as of a neuron or a direction
_ONE_UNIT = 10_000  # samples


@dataclass
class Gathered:
    """What is kept of the samples of one span. Each member, by name, is in one of the dictionaries."""

    sums: dict[str, SampleSums]
    kept: dict[str, KeptSamples]
    seen: int = 0

    @staticmethod
    def upgraded(tensors: Tensors) -> Tensors:
        """Rename the tensors of a unit that release 0.1.0 saved, which named them MEMBER/FIELD."""
        seen = tensors["seen"]
        upgraded = {"seen": seen}
        for path, tensor in tensors.items():
            match path.split("/"):
                case [name, "gram" | "moment" | "squares" as field]:
                    upgraded |= {f"sums/{name}/{field}": tensor, f"sums/{name}/count": seen}
                case [name, "rows"]:
                    upgraded[f"kept/{name}/gradients"] = tensor
                case [name, "targets"]:
                    upgraded |= {
                        f"kept/{name}/effects": tensor,
                        f"kept/{name}/count": seen.clamp(max=len(tensor)),
                    }
                case _:
                    upgraded[path] = tensor
        return upgraded


def spans(samples: int) -> list[range]:
    """Split a long start into two units of work, so that it can be shared. Each holds sums of its own."""
    if samples <= _ONE_UNIT:
        return [range(samples)]
    middle = samples // (2 * CHUNK) * CHUNK
    return [range(middle), range(middle, samples)]


@dataclass(frozen=True)
class FastStart:
    """Takes so many `samples` for the members that have `means`, going round `prompts` if they run out."""

    engine: Engine
    means: Mapping[Member, Constant]
    prompts: Sequence[Prompt]
    samples: int
    seed: int
    slots: int  # of a constant that has one for each position
    positions: Positions = LAST_TOKEN

    def gather(self, span: range, checkpoint: Checkpoint) -> Gathered:
        """Take the samples with these numbers."""
        gathered = checkpoint.restore("gathered", Gathered) or self._empty(span)
        regressions: dict[str, SampleSums | KeptSamples] = {**gathered.sums, **gathered.kept}
        needed = len(span) if gathered.sums else max(len(each.effects) for each in gathered.kept.values())
        while gathered.seen < needed:
            numbers = span[gathered.seen : gathered.seen + CHUNK]
            chunk = [self.prompts[number % len(self.prompts)] for number in numbers]
            generator = torch.Generator().manual_seed(stable_hash(self.seed, "probe", numbers[0]))
            for prompts in probe_batches(self.engine, self.positions, chunk):
                for member, g, y in self._sample(prompts, generator):
                    regressions[str(member)].add(g, y)
            gathered.seen += len(chunk)
            checkpoint.keep(gathered=gathered)
            checkpoint.reached(gathered.seen / needed)
            if checkpoint.out_of_time():
                break
        return gathered

    def _sample(
        self, prompts: Sequence[Prompt], generator: torch.Generator
    ) -> Iterator[tuple[Member, ProbeGradients, Effects]]:
        """Yield each member's sample from each prompt: g by slot, and y = gᵀ(value − mean)."""
        batch = pack_apart(self.engine, self.positions, prompts)
        probed = probe_run(self.engine, batch, {member.location for member in self.means}, generator)
        families: dict[Hashable, tuple[Tensor, Tensor]] = {}
        for member, mean in self.means.items():
            if member.family not in families:
                activation, gradient = probed[member.location]
                families[member.family] = member.read_family(activation), member.family_gradient(gradient)
            value, gradient = (each[:, member.family_index] for each in families[member.family])
            gradient = gradient * member.ablated_rows(batch)[:, None]
            effect = (gradient * (value - at_positions(mean, batch.positions))).sum(1, keepdim=True)
            # Slot 0 is BOS, which is never ablated.
            g = sum_by_slot(gradient, batch, len(mean))[:, 1:].flatten(1)
            y = sum_by_slot(effect, batch, len(mean))[:, 1:].flatten(1).sum(1)
            yield member, g, y

    def _empty(self, span: range) -> Gathered:
        device = self.engine.device
        storage = _Storage.of(self.engine, self.slots, self.samples)
        gathered = Gathered({}, {})
        for member, mean in self.means.items():
            unknowns = mean[1:].numel()
            if unknowns <= storage.widest_summed:
                gathered.sums[str(member)] = SampleSums.empty(unknowns, device)
            else:
                in_span = len(range(span.start, min(span.stop, storage.room)))
                gathered.kept[str(member)] = KeptSamples.empty(unknowns, in_span, device)
        return gathered


def probe_batches(engine: Engine, positions: Positions, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
    """Split prompts for `probe_run`. A larger device gets no larger batches, which would change the draws."""
    for chosen in positions.batches(engine, prompts, int(min(1, engine.memory_scale) * MAX_TOKENS)):
        yield [prompts[index] for index in chosen]


def pack_apart(
    engine: Engine, positions: Positions, prompts: Sequence[Prompt], donors: Sequence[Tokens] | None = None
) -> Batch:
    """Pack prompts, or their donors, so that each has its own gradient: only the BOS row is shared."""
    keys = private_keys([positions.tokens(prompt) for prompt in prompts], shared=[1] * len(prompts))
    return positions.pack(prompts, engine.device, keys, donors)


@torch.enable_grad()
def probe_run(
    engine: Engine, batch: Batch, locations: Collection[Location], generator: torch.Generator
) -> dict[Location, tuple[Tensor, Tensor]]:
    """Run forwards, and backwards with a probe. Return each location's activation and gradient, by row."""
    activations: dict[Location, Tensor] = {}
    rows: dict[Location, KeptRows] = {}

    def record(layer: int, site: Site, activation: Tensor, kept: KeptRows) -> Tensor:
        if (layer, site) in locations:
            activations[Location(layer, site)] = activation
            rows[Location(layer, site)] = kept
        return activation

    first = min(location.layer for location in locations)
    stream = engine.run(batch, engine.embed(batch), stop=first).requires_grad_()
    log_probs = engine.log_probs(engine.run(batch, stream, start=first, edit=record))
    at_log_probs = probe(log_probs, generator)
    # A prompt's loss is a mean over its scored positions, and a gap goes with the square of the probe.
    scored = batch.scored_positions >= 0
    at_log_probs *= scored.sum(1, keepdim=True).rsqrt().expand_as(scored)[scored][:, None]
    gradients = torch.autograd.grad(log_probs, list(activations.values()), at_log_probs)

    def at_every_row(tensor: Tensor, kept: KeptRows) -> Tensor:
        if isinstance(kept, slice):
            return tensor
        return tensor.new_zeros(len(batch.tokens), *tensor.shape[1:]).index_copy(0, kept, tensor)

    return {
        location: (at_every_row(activation.detach(), rows[location]), at_every_row(gradient, rows[location]))
        for (location, activation), gradient in zip(activations.items(), gradients, strict=True)
    }


def expansion_of(member: Member, parts: Sequence[Gathered]) -> Expansion:
    """Find the member's expansion, from what was gathered in each span."""
    name = str(member)
    if name in parts[0].sums:
        return expand_sums([part.sums[name] for part in parts])
    return expand_samples([part.kept[name] for part in parts])


def gathered_bytes(engine: Engine, parts: Sequence[Member], slots: int, samples: int) -> int:
    """The memory that a fast start fills, over all its spans."""
    storage = _Storage.of(engine, slots, samples)
    total = 0
    for member in parts:
        unknowns = (slots_of(member, slots) - 1) * member.width(engine.architecture)
        is_summed = unknowns <= storage.widest_summed
        total += 4 * unknowns**2 * len(spans(samples)) if is_summed else 2 * unknowns * storage.room
    return total


class _Storage(NamedTuple):
    """How members hold their samples: as `SampleSums` if they are narrow, and otherwise as `KeptSamples`."""

    widest_summed: int  # in unknowns
    room: int  # for so many kept samples; any more are dropped

    @classmethod
    def of(cls, engine: Engine, slots: int, samples: int) -> "_Storage":
        """Sums take unknowns² numbers, so they go to the heads and then the MLPs while memory lasts."""
        everything = all_components(engine.n_layers, engine.architecture.n_heads)
        sizes = [(slots - 1) * component.width(engine.architecture) for component in everything]
        widest_summed = min(_ALWAYS_SUMMED, min(sizes) - 1)
        bytes_left = MEMORY_BYTES
        for size in sorted(set(sizes)):
            bytes_left -= 4 * size**2 * sizes.count(size)
            if size <= samples and bytes_left >= 0:
                widest_summed = size
        bytes_per_sample = 2 * sum(size for size in sizes if size > widest_summed)
        return cls(widest_summed, min(samples, max(1, MEMORY_BYTES // max(bytes_per_sample, 1))))
