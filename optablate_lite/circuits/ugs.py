"""Uniform gradient sampling (Li and Janson 2024).

Each edge is kept with probability θ = sigmoid(logit). What it is worth, L(kept) − L(ablated), is the mean of
∂L/∂α over a uniform α. So now and then an edge is given a uniform α, and its gradient is read there.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class UniformGates:
    # α is uniform with probability window · θ(1 − θ). The paper's window is 1, and 2 is the widest possible.
    window: float = 1.0

    def sample(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        theta = logits.sigmoid()
        width = self.window * theta * (1 - theta)
        alpha = (0.5 + (theta - noise) / width).clamp(0, 1)
        # A uniform draw comes as often as dθ/dlogit asks for, so the chain rule needs no other factor.
        return alpha, ((alpha > 0) & (alpha < 1)) / self.window

    def cost(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
