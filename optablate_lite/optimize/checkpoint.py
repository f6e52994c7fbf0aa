"""How a long computation lets itself be interrupted."""

import math
import time

from torch import Tensor


class Checkpoint(dict[str, Tensor]):
    """All the state of a long computation: empty at first, or as it was last saved."""

    deadline = math.inf  # by `time.monotonic`

    def reached(self, share: float) -> None:
        """Called with the share of the work done, whenever the state is consistent and may be saved."""

    def out_of_time(self) -> bool:
        """Whether a fit has used up its part of the user's time limit, and should give what it has."""
        return time.monotonic() >= self.deadline
