"""Loss gaps of any replacement on a fixed set of prompts."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.constants import at_positions
from optablate_lite.ablation.losses import LogProbs, Loss, kl_divergence, loss_gap
from optablate_lite.ablation.methods import Donor, Replacement
from optablate_lite.engine.batch import batch_indices, pack
from optablate_lite.engine.clean import CleanRun
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import Engine
from optablate_lite.tasks.task import Prompt

# Clean activations kept between calls, for each set of prompts and donor. The rest are computed again.
CACHE_BYTES = 600_000_000


class PromptBatch:
    """One batch with its clean run and, if there is a donor, the donors' run on matching rows."""

    def __init__(self, engine: Engine, prompts: Sequence[Prompt], donor: Donor | None = None) -> None:
        self.prompts = prompts
        own = [prompt.tokens for prompt in prompts]
        given = None if donor is None else [donor(prompt) for prompt in prompts]
        self.clean = CleanRun(engine, pack(own, engine.device, keys=given))
        self.donors = None if given is None else CleanRun(engine, pack(given, engine.device, keys=own))

    @cached_property
    def full(self) -> LogProbs:
        return self.clean.log_probs()

    @property
    def nbytes(self) -> int:
        engine, runs = self.clean.engine, 1 if self.donors is None else 2
        return 4 * (
            runs * len(self.clean.batch.tokens) * 4 * engine.d_model + len(self.prompts) * engine.d_vocab
        )

    def gaps(self, component: Component, replacement: Replacement, loss: Loss) -> Float[Tensor, " prompt"]:
        if isinstance(replacement, Tensor):
            value = at_positions(replacement, self.clean.batch.positions)
        else:
            assert self.donors is not None
            value = self.donors.value(component)
        ablated = self.clean.ablated(component, value)
        return loss_gap(loss, self.full, ablated, self.prompts)


class Scorer:
    """Scores replacements on `prompts`. It is fastest when components come in the model's order."""

    def __init__(self, engine: Engine, prompts: Sequence[Prompt], loss: Loss = kl_divergence) -> None:
        self.engine, self.prompts, self.loss = engine, prompts, loss
        self._indices = list(batch_indices([prompt.tokens for prompt in prompts]))
        self._kept: dict[Donor | None, dict[int, PromptBatch]] = {}

    @torch.no_grad()
    def gaps(self, component: Component, replacement: Replacement) -> Float[Tensor, " prompt"]:
        gaps = torch.empty(len(self.prompts), device=self.engine.device)
        for chosen, batch in self._batches(None if isinstance(replacement, Tensor) else replacement):
            gaps[chosen] = batch.gaps(component, replacement, self.loss).float()
        return gaps

    def _batches(self, donor: Donor | None) -> Iterator[tuple[list[int], PromptBatch]]:
        kept, size = self._kept.setdefault(donor, {}), 0
        for number, chosen in enumerate(self._indices):
            batch = kept.get(number) or PromptBatch(self.engine, [self.prompts[i] for i in chosen], donor)
            if (size := size + batch.nbytes) <= CACHE_BYTES:
                kept[number] = batch
            yield chosen, batch
