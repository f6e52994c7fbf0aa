"""Edge attribution patching (Syed et al. 2023): a first-order estimate of every edge's effect at once.

An edge's attribution is the gradient at its destination times what ablating it would take away: its source's
unablated value minus the replacement. KL has no gradient at the full model, so we take it where the input is
ablated. Under `cf`, that is the counterfactual prompt's own run.
"""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.circuits.frontier import Frontier
from optablate_lite.circuits.masked import MaskedRun
from optablate_lite.circuits.problem import Problem
from optablate_lite.optimize.checkpoint import Checkpoint

Attributions = Float[Tensor, "2 destination source"]  # the mean over prompts, and the mean absolute value
_BATCH = 15


def eap(problem: Problem, prompts: int, state: Checkpoint) -> Attributions:
    return attribute(problem, prompts, torch.zeros_like, state)


def attribute(
    problem: Problem, prompts: int, share: Callable[[Tensor], Tensor], state: Checkpoint
) -> Attributions:
    """How much keeping each edge lowers the gap, by prompt `i`'s gradient with `share(i)` of its input."""
    evaluator, possible, steps = problem.rough, problem.graph.possible, -(-prompts // _BATCH)
    if not state:
        state.update(step=torch.tensor(0), sums=torch.zeros(2, *possible.shape, device=possible.device))
    for step in range(int(state["step"]), steps):
        batch = problem.batch(step, _BATCH)
        shares = share(torch.arange(len(batch), device=possible.device) + float(step * len(batch)))
        sums = torch.zeros_like(state["sums"])
        for part in evaluator.parts(batch):
            run = MaskedRun(evaluator.network, batch[part], problem.replacement, possible)
            mask = possible.float().repeat(len(batch[part]), 1, 1)
            with torch.no_grad():
                run.forward(mask)
            unablated = run.deviations.clone()
            mask[:, :, 0] = shares[part, None]
            with torch.enable_grad():
                run.backward(evaluator.measure(batch[part], run.forward(mask)))
            worth = -run.edge_gradients(possible.expand_as(mask), unablated)
            sums += torch.stack([worth.sum(0), worth.abs().sum(0)]) / len(batch)
        state.update(step=torch.tensor(step + 1), sums=state["sums"] + sums)
        state.reached((step + 1) / steps)
        if state.out_of_time():
            break
    return state["sums"] / int(state["step"])


def keep_top(problem: Problem, attributions: Attributions, sizes: Sequence[int], prompts: int) -> Frontier:
    """The top edges by the mean, by its size or by the mean size: whichever is best on validation prompts."""
    frontier, (mean, mean_size) = Frontier({}), attributions
    for size in sizes:
        for scores in (mean, mean.abs(), mean_size):
            circuit = problem.graph.top(scores, size)
            frontier.offer(size, circuit, scores, problem.validate(circuit), prompts)
    return frontier
