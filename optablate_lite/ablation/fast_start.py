"""The fast start: one forward and one backward pass for each sample serve every head and MLP at once.

This file gathers the samples (g, y), and `optimize/fisher.py` says why their regression is a good constant.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optablate_lite.ablation.methods import Constant, at_positions, sum_by_slot
from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.engine.batch import MAX_TOKENS, Batch, Tokens, batch_indices, pack, private_keys
from optablate_lite.engine.targets import Component, all_components
from optablate_lite.engine.transformer import Activations, Engine
from optablate_lite.optimize.checkpoint import Checkpoint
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
_CHUNK = 30  # samples that share a seed, and after which the work may be saved
_ONE_UNIT = 10_000  # samples


@dataclass
class Gathered:
    """What is kept of the samples of one span. Each component, by name, is in one of the dictionaries."""

    sums: dict[str, SampleSums]
    kept: dict[str, KeptSamples]
    seen: int = 0


def spans(samples: int) -> list[range]:
    """Split a long start into two units of work, so that it can be shared. Each holds sums of its own."""
    if samples <= _ONE_UNIT:
        return [range(samples)]
    middle = samples // (2 * _CHUNK) * _CHUNK
    return [range(middle), range(middle, samples)]


@dataclass(frozen=True)
class FastStart:
    """Takes so many `samples` for the components that have `means`, going round `prompts` if they run out."""

    engine: Engine
    means: Mapping[Component, Constant]
    prompts: Sequence[Prompt]
    samples: int
    seed: int

    def gather(self, span: range, checkpoint: Checkpoint) -> Gathered:
        """Take the samples with these numbers."""
        gathered = checkpoint.restore("gathered", Gathered) or self._empty(span)
        regressions: dict[str, SampleSums | KeptSamples] = {**gathered.sums, **gathered.kept}
        needed = len(span) if gathered.sums else max(len(each.effects) for each in gathered.kept.values())
        max_tokens = int(min(1, self.engine.memory_scale) * MAX_TOKENS)
        while gathered.seen < needed:
            numbers = span[gathered.seen : gathered.seen + _CHUNK]
            chunk = [self.prompts[number % len(self.prompts)].tokens for number in numbers]
            generator = torch.Generator().manual_seed(stable_hash(self.seed, "probe", numbers[0]))
            for chosen in batch_indices(chunk, max_tokens):
                for component, g, y in self._sample([chunk[index] for index in chosen], generator):
                    regressions[str(component)].add(g, y)
            gathered.seen += len(chunk)
            checkpoint.keep(gathered=gathered)
            checkpoint.reached(gathered.seen / needed)
            if checkpoint.out_of_time():
                break
        return gathered

    def _sample(
        self, prompts: Sequence[Tokens], generator: torch.Generator
    ) -> Iterator[tuple[Component, ProbeGradients, Effects]]:
        """Yield each component's sample from each prompt: g by slot, and y = gᵀ(value − mean)."""
        # Each prompt needs its own gradient, so only the BOS row is shared.
        batch = pack(prompts, self.engine.device, private_keys(prompts, shared=[1] * len(prompts)))
        values, gradients = self._probe(batch, generator)
        for component, mean in self.means.items():
            value = component.read(values[component.layer, component.site])
            gradient = component.read(gradients[component.layer, component.site])
            if component.layer == self.engine.n_layers - 1:  # which was computed only at the scored rows
                blank = value.new_zeros(len(batch.tokens), value.shape[1])
                value = blank.index_copy(0, batch.scored, value)
                gradient = blank.index_copy(0, batch.scored, gradient)
            effect = (gradient * (value - at_positions(mean, batch.positions))).sum(1, keepdim=True)
            # Slot 0 is BOS, which is never ablated.
            g = sum_by_slot(gradient, batch, len(mean))[:, 1:].flatten(1)
            y = sum_by_slot(effect, batch, len(mean))[:, 1:].flatten(1).sum(1)
            yield component, g, y

    @torch.enable_grad()
    def _probe(
        self, batch: Batch, generator: torch.Generator
    ) -> tuple[dict[tuple[int, str], Tensor], dict[tuple[int, str], Tensor]]:
        """Return the value at each of the components' layers and sites, and a probe's gradient there."""
        engine = self.engine
        first = min(component.layer for component in self.means)
        stream = engine.run(batch, engine.embed(batch), stop=first).requires_grad_()
        blocks: list[Activations] = []
        log_probs = engine.log_probs(engine.run(batch, stream, start=first, record=blocks.append))
        values: dict[tuple[int, str], Tensor] = {
            (component.layer, component.site): getattr(blocks[component.layer - first], component.site)
            for component in self.means
        }
        blocks.clear()  # the backward pass frees the other activations as it goes
        gradients = torch.autograd.grad(log_probs, list(values.values()), probe(log_probs, generator))
        detached = {place: value.detach() for place, value in values.items()}
        return detached, dict(zip(values, gradients, strict=True))

    def _empty(self, span: range) -> Gathered:
        device = self.engine.device
        slots = len(next(iter(self.means.values())))
        rooms = _rooms(self.engine, slots, self.samples)
        gathered = Gathered({}, {})
        for component, mean in self.means.items():
            unknowns = mean[1:].numel()
            room = rooms[component]
            if room is None:
                gathered.sums[str(component)] = SampleSums.empty(unknowns, device)
            else:
                in_span = len(range(span.start, min(span.stop, room)))
                gathered.kept[str(component)] = KeptSamples.empty(unknowns, in_span, device)
        return gathered


def expansion_of(component: Component, parts: Sequence[Gathered]) -> Expansion:
    """Find the component's expansion, from what was gathered in each span."""
    name = str(component)
    if name in parts[0].sums:
        return expand_sums([part.sums[name] for part in parts])
    return expand_samples([part.kept[name] for part in parts])


def gathered_bytes(engine: Engine, components: Sequence[Component], slots: int, samples: int) -> int:
    """The memory that a fast start fills, over all its spans."""
    rooms = _rooms(engine, slots, samples)
    total = 0
    for component in components:
        unknowns = (slots - 1) * component.width(engine.architecture)
        room = rooms[component]
        total += 4 * unknowns**2 * len(spans(samples)) if room is None else 2 * unknowns * room
    return total


def _rooms(engine: Engine, slots: int, samples: int) -> dict[Component, int | None]:
    """Decide how each component holds its samples: None for `SampleSums`, or the room of its `KeptSamples`.

    Sums take unknowns² numbers, so they go to the narrowest components, for as long as memory lasts. The
    others share a second allowance, and drop the samples that they have no room for.
    """
    everything = all_components(engine.n_layers, engine.architecture.n_heads)
    unknowns = {component: (slots - 1) * component.width(engine.architecture) for component in everything}
    sizes = list(unknowns.values())
    summed = set()
    bytes_left = MEMORY_BYTES
    for size in sorted(set(sizes)):
        bytes_left -= 4 * size**2 * sizes.count(size)
        if size <= samples and bytes_left >= 0:
            summed.add(size)
    bytes_per_sample = 2 * sum(size for size in sizes if size not in summed)
    room = min(samples, max(1, MEMORY_BYTES // max(bytes_per_sample, 1)))
    return {component: None if size in summed else room for component, size in unknowns.items()}
