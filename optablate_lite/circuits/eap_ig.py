"""EAP with integrated gradients (Hanna et al. 2024): the gradient is averaged as the input is restored.

Each prompt stands at one point of that path, so the integral costs no more than EAP does.
"""

from optablate_lite.circuits.eap import Attributions, attribute
from optablate_lite.circuits.problem import Problem
from optablate_lite.optimize.checkpoint import Checkpoint

_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill (0, 1) evenly, and keep in step with no cycle of templates


def eap_ig(problem: Problem, prompts: int, state: Checkpoint) -> Attributions:
    return attribute(problem, prompts, lambda index: (0.5 + _GOLDEN * index) % 1, state)
