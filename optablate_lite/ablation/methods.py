"""The six ablations. They differ only in what they put in a target's place: a constant, or a donor's value.

A constant is a `[slot, width]` tensor. Position p uses *slot* min(p, slots − 1), so the last slot pools all
later positions, and a shared constant has two slots. Position 0 is never ablated: slot 0 records the
target's own value there. Values are the engine's, which are those of a model in compatibility mode.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.engine.batch import Batch, Tokens, pack
from optablate_lite.engine.plain import AnyEngine, clean_run, width
from optablate_lite.engine.targets import Target, Value

Constant = Float[Tensor, "slot width"]
# Gives the tokens, of equal length, on which to compute the value that a prompt receives.
Donor = Callable[[Prompt], Tokens]
Replacement = Constant | Donor

KINDS_OF_CONSTANT = ("per_position", "shared")


@dataclass(frozen=True)
class Materials:
    """What a method can make its replacement from. None of it comes from the test prompts."""

    engine: AnyEngine
    prompts: Sequence[Tokens]  # those that the means were taken over
    means: Mapping[Target, Constant]
    cf_means: Mapping[Target, Constant]  # empty unless `cf_mean` was asked for
    optima: Mapping[Target, Constant]  # empty unless `optimal` was asked for
    random_donor: Donor

    def values(self, target: Target) -> Iterator[Float[Tensor, "pos width"]]:
        """Yield the target's unablated value on each of the `prompts`, position by position."""
        for chosen in self.engine.batches(self.prompts):
            batch = pack([self.prompts[index] for index in chosen], self.engine.device)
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


def mean_constants(
    engine: AnyEngine, targets: Sequence[Target], prompts: Sequence[Tokens], slots: int
) -> dict[Target, Constant]:
    """Compute each target's mean over the prompts, slot by slot."""
    with engine.device:
        sums = {target: torch.zeros(slots, width(engine, target), dtype=torch.float64) for target in targets}
        counts = torch.zeros(slots, 1)
    for chosen in engine.batches(prompts):
        batch = pack([prompts[index] for index in chosen], engine.device)
        run = clean_run(engine, batch)
        counts += sum_by_slot(torch.ones_like(batch.tokens)[:, None], batch, slots).sum(0)
        for target in targets:
            sums[target] += sum_by_slot(run.value(target), batch, slots).sum(0)
    return {target: (total / counts).float() for target, total in sums.items()}
