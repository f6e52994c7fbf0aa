"""What `ablate` replaces at once: a component, any hook point, or a set of these."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from optablate_lite.engine.components import Component, all_components, parse_component, split_names


@dataclass(frozen=True)
class HookPoint:
    """A TransformerLens hook point, or one `index` (a head, a neuron) of the axis after its positions."""

    name: str
    index: int | None = None

    def __str__(self) -> str:
        return self.name if self.index is None else f"{self.name}[{self.index}]"


Member = Component | HookPoint


@dataclass(frozen=True)
class Together:
    """Its value is that of its members, side by side."""

    members: tuple[Member, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.members))


Target = Member | Together


def members(target: Target) -> tuple[Member, ...]:
    return target.members if isinstance(target, Together) else (target,)


def components(target: Target) -> list[Component]:
    """The members that the engine can replace."""
    return [member for member in members(target) if isinstance(member, Component)]


def hook_point(member: Member) -> HookPoint:
    if isinstance(member, HookPoint):
        return member
    site = "hook_mlp_out" if member.head is None else "attn.hook_z"
    return HookPoint(f"blocks.{member.layer}.{site}", member.head)


def parse_target(name: str) -> Target | None:
    """What `name` spells, whether or not a given model has it."""
    found: dict[Member, None] = {}
    for part in name.split("+"):
        if (member := parse_component(part)) is not None:
            found[member] = None
        elif match := re.fullmatch(r"([\w.]*hook_\w+)(?:\[(\d+)\])?", part.strip()):
            found[HookPoint(match[1], None if match[2] is None else int(match[2]))] = None
        else:
            return None
    return Together(tuple(found)) if len(found) > 1 else next(iter(found))


def select_targets(names: Iterable[str] | None, n_layers: int, n_heads: int) -> list[Target]:
    """Each once: components in the model's order, then the rest as given. For None, every component."""
    known = all_components(n_layers, n_heads)
    if names is None:
        return list(known)
    valid = (
        f"This model has heads a0.h0 to a{n_layers - 1}.h{n_heads - 1} and MLPs m0 to m{n_layers - 1}. "
        "A hook point is named like blocks.0.hook_resid_post, and a set like a0.h0+m0."
    )
    wanted: dict[Target, None] = {}
    for name in split_names(names):
        target = parse_target(name)
        if target is None or any(isinstance(m, Component) and m not in known for m in members(target)):
            raise ValueError(f"Unknown component {name!r}. {valid}")
        wanted[target] = None
    if not wanted:
        raise ValueError(f"No components were given. {valid}")
    return [*(c for c in known if c in wanted), *(t for t in wanted if not isinstance(t, Component))]
