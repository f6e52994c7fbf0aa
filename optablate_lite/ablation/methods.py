"""The six ablations. They differ only in what they put in a target's place: a constant, or a donor's value.

A constant is a `[slot, width]` tensor. Position p uses *slot* min(p, slots − 1), so the last slot pools all
later positions, and a shared constant has two slots. Position 0 is never ablated: slot 0 records the
target's own value there. Values are the engine's, which are those of a model in compatibility mode.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.ablation.positions import Positions
from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.engine.batch import Batch, Tokens
from optablate_lite.engine.plain import AnyEngine, clean_run, width
from optablate_lite.engine.targets import Member, Place, Target, Value, first_layer, members

Constant = Float[Tensor, "slot width"]
# Gives the tokens, of equal length, on which to compute the value that a prompt receives.
Donor = Callable[[Prompt], Tokens]
Replacement = Constant | Donor

KINDS_OF_CONSTANT = ("per_position", "shared")


@dataclass(frozen=True)
class Materials:
    """What a method can make its replacement from. None of it comes from the test prompts."""

    engine: AnyEngine
    prompts: Sequence[Prompt]  # those that the means were taken over
    positions: Positions
    means: Mapping[Target, Constant]
    cf_means: Mapping[Target, Constant]  # empty unless `cf_mean` was asked for
    optima: Mapping[Target, Constant]  # empty unless `optimal` was asked for
    random_donor: Donor

    def values(self, target: Target) -> Iterator[Float[Tensor, "pos width"]]:
        """Yield the target's unablated value on each of the `prompts`, position by position."""
        for batch in self.positions.packed(self.engine, self.prompts):
            padded = batch.padded(clean_run(self.engine, batch).value(target))
            yield from (own[real] for own, real in zip(padded, batch.real, strict=True))


# A method is such a function, with a line in `METHODS` in `job.py`.
Method = Callable[[Materials, Target], Replacement]


def zero(materials: Materials, target: Target) -> Replacement:
    """Zeros."""
    at_bos = materials.means[target][0]
    return torch.stack([at_bos, torch.zeros_like(at_bos)])


def mean(materials: Materials, target: Target) -> Replacement:
    """The target's mean over the training prompts."""
    return materials.means[target]


def resample(materials: Materials, target: Target) -> Replacement:
    """Its value on a random training prompt."""
    return materials.random_donor


def cf_mean(materials: Materials, target: Target) -> Replacement:
    """Its mean over the training prompts' counterfactuals."""
    return materials.cf_means[target]


def optimal(materials: Materials, target: Target) -> Replacement:
    """The constant that was fitted to leave the least gap."""
    return materials.optima[target]


def cf(materials: Materials, target: Target) -> Replacement:
    """Its value on the prompt's own counterfactual."""
    return counterfactual


def counterfactual(prompt: Prompt) -> Tokens:
    """The donor that gives each prompt its counterfactual."""
    if prompt.counterfactual is None:
        raise ValueError(f"The prompt {prompt.text!r} has no counterfactual.")
    return prompt.counterfactual


@dataclass(frozen=True, eq=False)
class RandomDonor:
    """Gives another prompt from `pool`, padded on the left with BOS or cut on the right to the same length.

    The draw is a hash of the seed and the prompt, so it does not depend on the batch or its order.
    """

    pool: Sequence[Tokens]
    seed: int

    def __call__(self, prompt: Prompt) -> Tokens:
        own = prompt.tokens
        first = stable_hash(self.seed, "donor", own)
        for offset in range(len(self.pool)):
            donor = self.pool[(first + offset) % len(self.pool)]
            if donor != own:
                padding = own[:1] * (len(own) - len(donor))
                return (padding + donor)[: len(own)]
        raise ValueError(f"Resampling needs a training prompt other than {prompt.text!r}.")


def usual_constants(score_at: str) -> str:
    """Prompts from templates line up by position. Ordinary text, scored throughout, does not."""
    return "shared" if score_at == "all" else "per_position"


def count_slots(kind: str, prompts: Sequence[Tokens]) -> int:
    """Per position, there is a slot for each before the shortest prompt's last, and one for the rest."""
    if kind not in KINDS_OF_CONSTANT:
        raise ValueError(f"Unknown kind of constants {kind!r}. Choose from: {', '.join(KINDS_OF_CONSTANT)}.")
    return 2 if kind == "shared" else min(map(len, prompts))


def at_positions(constant: Constant, positions: Int[Tensor, " row"]) -> Value:
    """The constant's value for rows at these positions."""
    return constant.index_select(0, positions.clamp(max=len(constant) - 1))


def sum_by_slot(values: Value, batch: Batch, slots: int) -> Float[Tensor, "prompt slot width"]:
    """Add up each prompt's values over the positions that share a slot."""
    padded = batch.padded(values) * batch.real[..., None]
    if padded.shape[1] < slots:
        padded = functional.pad(padded, (0, 0, 0, slots - padded.shape[1]))
    pooled = padded[:, slots - 1 :].sum(1, keepdim=True)
    return torch.cat([padded[:, : slots - 1], pooled], dim=1)


def slots_of(target: Target, slots: int) -> int:
    """A member that is ablated at chosen positions has one vector for them all, so two slots are enough."""
    return 2 if all(member.at is not None for member in members(target)) else slots


def mean_constants(
    engine: AnyEngine, targets: Sequence[Target], batches: Iterable[Batch], slots: int
) -> dict[Target, Constant]:
    """Compute each target's mean over the batches' prompts: slot by slot, at the tokens that are ablated."""
    parts = sorted(dict.fromkeys(member for target in targets for member in members(target)), key=first_layer)
    by_place = {part.at: part for part in parts}
    sums: dict[Member, Any] = dict.fromkeys(parts, 0.0)
    counts: dict[Place, Any] = dict.fromkeys(by_place, 0.0)
    for batch in batches:
        run = clean_run(engine, batch)
        included = {at: in_constant(part, batch) for at, part in by_place.items()}
        for at, part in by_place.items():
            counts[at] += sum_by_slot(included[at], batch, slots_of(part, slots)).sum(0)
        for part in parts:
            values = run.value(part) * included[part.at]
            sums[part] += sum_by_slot(values, batch, slots_of(part, slots)).sum(0).double()

    means = {}
    for target in targets:
        every_slot = torch.arange(slots_of(target, slots), device=engine.device)
        own = [(sums[member] / counts[member.at]).float() for member in members(target)]
        means[target] = torch.cat([at_positions(mean, every_slot) for mean in own], dim=1)
    return means


def in_constant(member: Member, batch: Batch) -> Float[Tensor, "row 1"]:
    """1 at the rows that a member's constant stands for, which are BOS and those ablated, and 0 elsewhere."""
    return (member.ablated_rows(batch) | (batch.positions == 0))[:, None].float()


def tied(engine: AnyEngine, target: Target, gradients: Float[Tensor, "prompt slot width"]) -> Tensor:
    """Average the slots' gradients for each member at chosen positions, so that its slots stay one vector.

    That is needed only in a set whose other members have a vector for each position.
    """
    if gradients.shape[1] == 1 or all(member.at is None for member in members(target)):
        return gradients
    split = gradients.split([width(engine, member) for member in members(target)], dim=2)
    pooled = [
        own if member.at is None else own.mean(1, keepdim=True).expand_as(own)
        for member, own in zip(members(target), split, strict=True)
    ]
    return torch.cat(pooled, dim=2)
