"""How the prediction responds to each component's value: the samples that the fast start regresses."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.constants import Constant, at_positions, sum_by_slot
from optablate_lite.engine.batch import MAX_TOKENS, Tokens, batch_indices, pack
from optablate_lite.engine.components import Component, all_components
from optablate_lite.engine.forward import Engine
from optablate_lite.optimize.checkpoint import Checkpoint
from optablate_lite.optimize.fisher import (
    Expansion,
    Statistics,
    add_samples,
    combine,
    empty_statistics,
    expand,
    filled,
    probe,
)
from optablate_lite.tasks.task import Prompt, stable_hash

# For a whole model's sums, and again for its kept samples. Shares go by the whole model, so that a
# component's constant does not depend on which others were asked for.
MEMORY_BYTES = 2**29
_CHUNK = 30
_SHORT = 10_000  # samples


def spans(samples: int) -> list[range]:
    """A long start is two units of work, so that it can be shared. More would each hold their own sums."""
    middle = samples // (2 * _CHUNK) * _CHUNK
    return [range(samples)] if samples <= _SHORT else [range(middle), range(middle, samples)]


def gather_statistics(
    engine: Engine,
    means: Mapping[Component, Constant],
    prompts: Sequence[Prompt],
    samples: int,
    seed: int,
    span: range,
    state: Checkpoint,
) -> dict[str, Tensor]:
    """One forward and one backward pass for each sample in `span`, going round `prompts` if they run out."""
    if not state:
        rows = _rows_kept(engine, len(next(iter(means.values()))), samples)
        state["seen"] = torch.tensor(0)
        for component, mean in means.items():
            kept = rows[component]
            here = None if kept is None else len(range(span.start, min(span.stop, kept)))
            empty = empty_statistics(mean[1:].numel(), here, engine.device)
            state.update({f"{component}/{name}": tensor for name, tensor in empty.items()})
    statistics = {component: _own(state, component) for component in means}
    needed = max(len(each["rows"]) if "rows" in each else len(span) for each in statistics.values())
    while (seen := int(state["seen"])) < needed:
        chunk = [prompts[index % len(prompts)].tokens for index in span[seen : seen + _CHUNK]]
        generator = torch.Generator().manual_seed(stable_hash(seed, "probe", span[seen]))
        for chosen in batch_indices(chunk, int(min(1, engine.memory_scale) * MAX_TOKENS)):
            for component, g, y in _samples(engine, means, [chunk[index] for index in chosen], generator):
                add_samples(statistics[component], seen, g, y)
            seen += len(chosen)
        state["seen"] = torch.tensor(seen)
        state.reached(seen / needed)
        if state.out_of_time():
            break
    return dict(state)


def expansion_of(gathered: Sequence[Mapping[str, Tensor]], component: Component) -> Expansion:
    """From what `gather_statistics` found in each span."""
    parts = [filled(_own(part, component), int(part["seen"])) for part in gathered]
    return expand(combine(parts), sum(int(part["seen"]) for part in gathered))


def statistics_bytes(engine: Engine, components: Sequence[Component], slots: int, samples: int) -> int:
    """The memory that `gather_statistics` fills, over all its spans."""
    rows, total = _rows_kept(engine, slots, samples), 0
    for component in components:
        unknowns, kept = (slots - 1) * engine.width(component), rows[component]
        total += 4 * unknowns**2 * len(spans(samples)) if kept is None else 2 * unknowns * kept
    return total


def _own(gathered: Mapping[str, Tensor], component: Component) -> Statistics:
    prefix = f"{component}/"
    return {name.removeprefix(prefix): tensor for name, tensor in gathered.items() if name.startswith(prefix)}


def _rows_kept(engine: Engine, slots: int, samples: int) -> dict[Component, int | None]:
    """None where sums fit in memory and are the smaller form; else how many samples fit."""
    sizes = {c: (slots - 1) * engine.width(c) for c in all_components(engine.n_layers, engine.n_heads)}
    summed, room = set(), MEMORY_BYTES
    for size in sorted(set(sizes.values())):
        room -= 4 * size**2 * list(sizes.values()).count(size)
        if size <= samples and room >= 0:
            summed.add(size)
    row_bytes = 2 * sum(size for size in sizes.values() if size not in summed)
    rows = min(samples, max(1, MEMORY_BYTES // max(row_bytes, 1)))
    return {component: None if size in summed else rows for component, size in sizes.items()}


def _samples(
    engine: Engine, means: Mapping[Component, Constant], prompts: Sequence[Tokens], generator: torch.Generator
) -> Iterator[tuple[Component, Float[Tensor, "prompt unknown"], Float[Tensor, " prompt"]]]:
    # Each prompt needs its own gradient, so only the BOS row is shared.
    keys = [(0, *[index] * (len(prompt) - 1)) for index, prompt in enumerate(prompts)]
    batch = pack(prompts, engine.device, keys)
    layers, last = sorted({component.layer for component in means}), engine.n_layers - 1
    stream, values = engine.embed(batch), {}
    with torch.enable_grad():
        for layer in range(engine.n_layers):
            block = engine.block(layer, stream.requires_grad_(layer >= layers[0]), batch, layer == last)
            stream = block.post
            if layer in layers:
                values[layer, "z"], values[layer, "mlp"] = block.z, block.mlp
        log_probs = engine.log_probs(stream)
        found = torch.autograd.grad(log_probs, list(values.values()), probe(log_probs, generator))
    gradients = dict(zip(values, found, strict=True))
    for component, mean in means.items():
        key = component.layer, "mlp" if component.head is None else "z"
        value, gradient = values[key].detach(), gradients[key]
        if component.head is not None:
            value, gradient = value[:, component.head], gradient[:, component.head]
        if component.layer == last:
            blank = value.new_zeros(len(batch.tokens), value.shape[1])
            value, gradient = (blank.index_copy(0, batch.last, rows) for rows in (value, gradient))
        effect = (gradient * (value - at_positions(mean, batch.positions))).sum(1, keepdim=True)
        g, y = (sum_by_slot(rows, batch, len(mean))[:, 1:].flatten(1) for rows in (gradient, effect))
        yield component, g, y.sum(1)
