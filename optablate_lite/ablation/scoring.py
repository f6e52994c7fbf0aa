"""Loss gaps of any replacement on a fixed set of prompts."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.constants import at_positions
from optablate_lite.ablation.losses import LogProbs, Loss, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Donor, Replacement
from optablate_lite.engine.batch import pack
from optablate_lite.engine.cache import Cache
from optablate_lite.engine.clean import AnyEngine, clean_run
from optablate_lite.engine.targets import Target
from optablate_lite.tasks.task import Prompt

# Clean activations kept between calls, for each set of prompts and donor. The rest are computed again.
CACHE_BYTES = 600_000_000


class PromptBatch:
    """One batch with its clean run and, if there is a donor, the donors' run on matching rows.

    Prompts that are kept `apart` share no row, so that each can have a gradient of its own.
    """

    def __init__(
        self, engine: AnyEngine, prompts: Sequence[Prompt], donor: Donor | None = None, apart: bool = False
    ) -> None:
        self.prompts = prompts
        own = [prompt.tokens for prompt in prompts]
        given = None if donor is None else [donor(prompt) for prompt in prompts]
        keys = [(i,) * len(tokens) for i, tokens in enumerate(own)] if apart else given
        self.clean = clean_run(engine, pack(own, engine.device, keys))
        self.donors = None if given is None else clean_run(engine, pack(given, engine.device, keys=own))

    @cached_property
    def full(self) -> LogProbs:
        return self.clean.log_probs()

    @property
    def nbytes(self) -> int:
        runs = 1 if self.donors is None else 2
        return runs * self.clean.nbytes + 4 * len(self.prompts) * self.clean.engine.d_vocab

    def gaps(self, component: Target, replacement: Replacement, loss: Loss) -> Float[Tensor, " prompt"]:
        if isinstance(replacement, Tensor):
            value = at_positions(replacement, self.clean.batch.positions)
        else:
            assert self.donors is not None
            value = self.donors.value(component)
        return self.gaps_with(component, value, loss)

    def gaps_with(
        self, component: Target, value: Float[Tensor, "row width"], loss: Loss
    ) -> Float[Tensor, " prompt"]:
        ablated = self.clean.ablated(component, value)
        return loss_gap(loss, self.full, ablated, self.prompts)


class Scorer:
    """Scores replacements on `prompts`. It is fastest when components come in the model's order."""

    def __init__(self, engine: AnyEngine, prompts: Sequence[Prompt], loss: Loss = kl_divergence) -> None:
        self.engine, self.prompts, self.loss = engine, prompts, loss
        self._indices = list(engine.batches([prompt.tokens for prompt in prompts]))
        self._kept: dict[Donor | None, Cache[PromptBatch]] = {}

    @torch.no_grad()
    def gaps(self, component: Target, replacement: Replacement) -> Float[Tensor, " prompt"]:
        gaps = torch.empty(len(self.prompts), device=self.engine.device)
        for chosen, batch in self._batches(None if isinstance(replacement, Tensor) else replacement):
            gaps[chosen] = batch.gaps(component, replacement, self.loss).float()
        return gaps

    def _batches(self, donor: Donor | None) -> Iterator[tuple[list[int], PromptBatch]]:
        kept = self._kept.setdefault(donor, Cache(self.engine.memory_scale * CACHE_BYTES))
        for number, chosen in enumerate(self._indices):
            prompts = [self.prompts[i] for i in chosen]
            yield chosen, kept.get(number, partial(PromptBatch, self.engine, prompts, donor))
