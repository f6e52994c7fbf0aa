"""How a long computation lets itself be interrupted."""

from torch import Tensor


class Checkpoint(dict[str, Tensor]):
    """All the state of a long computation: empty at first, or as it was last saved."""

    def reached(self, share: float) -> None:
        """Called with the share of the work done, whenever the state is consistent and may be saved."""
