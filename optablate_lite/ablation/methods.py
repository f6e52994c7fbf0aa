"""The six ablations. They differ only in what they put in a component's place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from optablate_lite.ablation.constants import Constant
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.components import split_names
from optablate_lite.engine.targets import Target
from optablate_lite.tasks.task import Prompt, stable_hash

# Names the prompt, of equal length, on which to compute the value that a given prompt receives.
Donor = Callable[[Prompt], Tokens]
Replacement = Constant | Donor


@dataclass(frozen=True)
class Sources:
    """What the methods draw on, all of it from training prompts."""

    means: Mapping[Target, Constant]
    cf_means: Mapping[Target, Constant]
    optima: Mapping[Target, Constant]
    other_prompt: Donor


@dataclass(frozen=True, eq=False)
class RandomDonor:
    """Another prompt from `pool`, padded on the left with BOS or cut on the right to the same length.

    The draw is a hash of the seed and the prompt, so it does not depend on the batch or its order.
    """

    pool: Sequence[Tokens]
    seed: int

    def __call__(self, prompt: Prompt) -> Tokens:
        own, start = prompt.tokens, stable_hash(self.seed, "donor", prompt.tokens)
        for offset in range(len(self.pool)):
            if (donor := self.pool[(start + offset) % len(self.pool)]) != own:
                return (own[:1] * (len(own) - len(donor)) + donor)[: len(own)]
        raise ValueError(f"Resampling needs a training prompt other than {prompt.text!r}.")


def counterfactual(prompt: Prompt) -> Tokens:
    if prompt.counterfactual is None:
        raise ValueError(f"The prompt {prompt.text!r} has no counterfactual.")
    return prompt.counterfactual


def zero(sources: Sources, component: Target) -> Replacement:
    start = sources.means[component][0]
    return torch.stack([start, torch.zeros_like(start)])


def mean(sources: Sources, component: Target) -> Replacement:
    return sources.means[component]


def resample(sources: Sources, component: Target) -> Replacement:
    return sources.other_prompt


def cf_mean(sources: Sources, component: Target) -> Replacement:
    return sources.cf_means[component]


def optimal(sources: Sources, component: Target) -> Replacement:
    return sources.optima[component]


def cf(sources: Sources, component: Target) -> Replacement:
    return counterfactual


METHODS = {method.__name__: method for method in (zero, mean, resample, cf_mean, optimal, cf)}


def select_methods(names: Iterable[str] | None, train: Prompt, test: Prompt) -> list[str]:
    """The named methods in the paper's order; for None, all that prompts like these allow."""
    lacking = [name for name, prompt in (("cf_mean", train), ("cf", test)) if prompt.counterfactual is None]
    if names is None:
        return [name for name in METHODS if name not in lacking]
    wanted = [name.strip().lower() for name in split_names(names)]
    for name in wanted or [""]:
        if name not in METHODS:
            raise ValueError(f"Unknown method {name!r}. Choose from: {', '.join(METHODS)}.")
        if name in lacking:
            raise ValueError(f"The method {name!r} needs a counterfactual for every prompt.")
    return [name for name in METHODS if name in wanted]
