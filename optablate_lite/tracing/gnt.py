"""Gaussian noise tracing (Meng et al. 2022): noise is added to the embedding of each subject token."""

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.data.facts import Fact
from optablate_lite.data.task import stable_hash
from optablate_lite.engine.transformer import Engine
from optablate_lite.tracing.restore import CleanFacts, Embeddings

NOISE_SCALE = 3.0

Spread = Float[Tensor, " d_model"]  # the standard deviation of each coordinate of the token embeddings


def noise(fact: Fact, spread: Spread, seed: int, draw: int) -> Float[Tensor, "subject d_model"]:
    """Draw noise from N(0, (3 · spread)²) for each of the subject's tokens.

    Each fact has a generator of its own, so its noise does not depend on what else is in the batch.
    """
    generator = torch.Generator().manual_seed(stable_hash(seed, "noise", draw, fact.tokens))
    standard_normal = torch.randn(len(fact.subject), len(spread), generator=generator)
    return NOISE_SCALE * spread * standard_normal.to(spread.device)


def with_noise(engine: Engine, clean: CleanFacts, spread: Spread, seed: int, draw: int) -> Embeddings:
    """Return the facts' token embeddings, with one draw of noise added to each subject's."""
    embeddings = engine.weights.embed[clean.tokens]
    embeddings[clean.at["all_subject"]] += torch.cat(
        [noise(fact, spread, seed, draw) for fact in clean.facts]
    )
    return embeddings
