"""Constants as `[slot, width]` tensors, and the means that are the simplest of them.

Position p uses slot min(p, slots - 1), so the last slot pools all later positions, and a shared constant
has two slots. Position 0 is never ablated; slot 0 records the component's own value there.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from optablate_lite.engine.batch import Batch, Tokens, pack
from optablate_lite.engine.clean import AnyEngine, clean_run
from optablate_lite.engine.targets import Target

Constant = Float[Tensor, "slot width"]
CONSTANTS = ("per_position", "shared")


def count_slots(kind: str, prompts: Sequence[Tokens]) -> int:
    """Per position: one for each position before the shortest prompt's last token, and one for the rest."""
    if kind not in CONSTANTS:
        raise ValueError(f"Unknown kind of constants {kind!r}. Choose from: {', '.join(CONSTANTS)}.")
    return 2 if kind == "shared" else min(map(len, prompts))


def at_positions(constant: Constant, positions: Int[Tensor, " row"]) -> Float[Tensor, "row width"]:
    return constant.index_select(0, positions.clamp(max=len(constant) - 1))


def sum_by_slot(
    values: Float[Tensor, "row width"], batch: Batch, slots: int
) -> Float[Tensor, "prompt slot width"]:
    padded = batch.padded(values) * batch.real[..., None]
    if padded.shape[1] < slots:
        padded = torch.nn.functional.pad(padded, (0, 0, 0, slots - padded.shape[1]))
    return torch.cat([padded[:, : slots - 1], padded[:, slots - 1 :].sum(1, keepdim=True)], dim=1)


def mean_constants(
    engine: AnyEngine, components: Sequence[Target], prompts: Sequence[Tokens], slots: int
) -> dict[Target, Constant]:
    """Each component's mean over the prompts, slot by slot."""
    sums = {
        c: torch.zeros(slots, engine.width(c), dtype=torch.float64, device=engine.device) for c in components
    }
    counts = torch.zeros(slots, 1, device=engine.device)
    for chosen in engine.batches(prompts):
        run = clean_run(engine, pack([prompts[index] for index in chosen], engine.device))
        counts += sum_by_slot(torch.ones_like(run.batch.tokens)[:, None], run.batch, slots).sum(0)
        for component in components:
            sums[component] += sum_by_slot(run.value(component), run.batch, slots).sum(0)
    return {component: (total / counts).float() for component, total in sums.items()}
