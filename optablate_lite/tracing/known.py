"""Which facts the model knows. Only those can be traced, since the rest have no answer to lose."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool
from torch import Tensor

from optablate_lite.data.facts import Fact
from optablate_lite.data.task import MIN_PROMPTS
from optablate_lite.engine.batch import batch_indices, pack
from optablate_lite.engine.transformer import Engine
from optablate_lite.optimize.checkpoint import Checkpoint

_TRIED_AT_ONCE = 256  # facts
_CHECKED_AT_ONCE = 64  # by `require_known`, which usually needs no more


@torch.no_grad()
def completes(engine: Engine, facts: Sequence[Fact]) -> list[bool]:
    """Say for each fact whether the model's likeliest next token is its answer."""
    prompts = [fact.tokens for fact in facts]
    likeliest: dict[int, int] = {}
    for chosen in batch_indices(prompts):
        log_probs = engine.predict(pack([prompts[index] for index in chosen], engine.device))
        if log_probs.isnan().any():
            raise ValueError("The model's prediction is NaN for some fact.")
        likeliest.update(zip(chosen, log_probs.argmax(-1).tolist(), strict=True))
    return [likeliest[index] == fact.answer for index, fact in enumerate(facts)]


def require_known(engine: Engine, facts: Sequence[Fact]) -> None:
    """Refuse the facts unless those that the model completes have enough subjects to be split."""
    known: list[Fact] = []
    subjects: set[str] = set()
    for start in range(0, len(facts), _CHECKED_AT_ONCE):
        chunk = facts[start : start + _CHECKED_AT_ONCE]
        known += [fact for fact, right in zip(chunk, completes(engine, chunk), strict=True) if right]
        subjects = {fact.name for fact in known}
        if len(subjects) >= MIN_PROMPTS:
            return
    raise ValueError(
        f"The model's likeliest next token starts the answer in {len(known)} of the {len(facts)} "
        f"facts, about {len(subjects)} subject(s). It takes {MIN_PROMPTS} subjects to split them into "
        "training, validation and test. Give more facts, or end each prompt just before its answer."
    )


def find_known(
    engine: Engine, facts: Sequence[Fact], enough: int, checkpoint: Checkpoint
) -> Bool[Tensor, " tried"]:
    """Try the facts in order until the model has completed `enough`, and mark those that it completes."""
    completed = checkpoint.restore("completed", list[bool]) or []
    while len(completed) < len(facts) and sum(completed) < enough:
        checkpoint.keep(completed=completed)
        checkpoint.reached(max(len(completed) / len(facts), sum(completed) / enough))
        tried = len(completed)
        completed = completed + completes(engine, facts[tried : tried + _TRIED_AT_ONCE])
    marks = torch.tensor(completed)
    completed_earlier = marks.cumsum(0) - marks.long()
    return marks[completed_earlier < enough]
