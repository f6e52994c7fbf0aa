"""Names of the parts of a model that can be ablated."""

import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Component:
    """An attention head, or an MLP if `head` is None."""

    layer: int
    head: int | None = None

    def __str__(self) -> str:
        return f"m{self.layer}" if self.head is None else f"a{self.layer}.h{self.head}"


def all_components(n_layers: int, n_heads: int) -> list[Component]:
    """Every head and MLP, in the order that the model computes them."""
    return [Component(layer, head) for layer in range(n_layers) for head in (*range(n_heads), None)]


def parse_component(name: str) -> Component | None:
    """The component that `name` spells, whether or not a given model has it."""
    match = re.fullmatch(r"a(\d+)\.h(\d+)|m(\d+)", name.strip().lower())
    if match is None:
        return None
    return Component(int(match[3])) if match[3] else Component(int(match[1]), int(match[2]))


def split_names(names: Iterable[str]) -> list[str]:
    """A list of names, given as one or as a comma-separated string."""
    return (
        [name.strip() for name in names.split(",") if name.strip()]
        if isinstance(names, str)
        else list(map(str, names))
    )
