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


def select_components(names: Iterable[str] | None, n_layers: int, n_heads: int) -> list[Component]:
    """The named components (all of them for None), once each and in the model's order."""
    known = all_components(n_layers, n_heads)
    if names is None:
        return known
    wanted = {name: parse_component(name) for name in split_names(names)}
    valid = f"This model has heads a0.h0 to a{n_layers - 1}.h{n_heads - 1} and MLPs m0 to m{n_layers - 1}."
    if not wanted:
        raise ValueError(f"No components were given. {valid}")
    for name, component in wanted.items():
        if component not in known:
            raise ValueError(f"Unknown component {name!r}. {valid}")
    return [component for component in known if component in wanted.values()]
