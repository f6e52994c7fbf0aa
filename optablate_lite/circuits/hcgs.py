"""Hard-concrete gradient sampling: UGS's loop with the gates of Louizos et al. (2018)."""

import math

from torch import Tensor

TEMPERATURE, LOW, HIGH = 2 / 3, -0.1, 1.1


class HardConcreteGates:
    def sample(self, logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        soft = ((logits - noise.logit()) / TEMPERATURE).sigmoid()
        alpha = (LOW + (HIGH - LOW) * soft).clamp(0, 1)
        return alpha, ((alpha > 0) & (alpha < 1)) * (HIGH - LOW) * soft * (1 - soft) / TEMPERATURE

    def cost(self, logits: Tensor) -> Tensor:
        """The probability that α is above 0."""
        return (logits - TEMPERATURE * math.log(-LOW / HIGH)).sigmoid()
