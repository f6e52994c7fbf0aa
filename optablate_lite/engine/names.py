"""From the components that a user asks for, by name or as objects, to targets."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from optablate_lite.arguments import split_names
from optablate_lite.engine.directions import Feature, Features, OwnMember, Subspace
from optablate_lite.engine.targets import (
    Combinable,
    Component,
    HookPoint,
    Member,
    Neuron,
    Sum,
    Target,
    TargetSet,
    all_components,
    as_place,
)

# One component or several. Each is a name, which may have wildcards, or a direction, features or a set.
Components = str | Combinable | Features | Iterable[Any]

_INDEX = r"(\d+|\*)"
_NOT_ORTHOGONAL = 1e-4


class MemberName(str):
    """The name of a direction or a feature, which brings that member along when it is given to `ablate`."""

    member: Member


@dataclass(frozen=True)
class Shape:
    """How many of each part a model has."""

    n_layers: int
    n_heads: int
    n_neurons: int = 0

    @classmethod
    def of(cls, model: Any) -> "Shape":
        return cls(model.cfg.n_layers, model.cfg.n_heads, model.cfg.d_mlp or 4 * model.cfg.d_model)

    def listing(self) -> str:
        """Say what may be named, for a message."""
        layer = self.n_layers - 1
        neurons = f", and neurons m0.n0 to m{layer}.n{self.n_neurons - 1}" if self.n_neurons else ""
        return (
            f"This model has heads a0.h0 to a{layer}.h{self.n_heads - 1} and MLPs m0 to m{layer}{neurons}. "
            "A hook point is named like blocks.0.hook_resid_post, a set like a0.h0+m0, and a position like "
            "m0@last. A direction or a feature is given as an object, such as features[123]."
        )


def select_targets(components: Components | None, shape: Shape) -> list[Target]:
    """Return each target once: heads and MLPs in the model's order, then the rest. None means all those."""
    everything = all_components(shape.n_layers, shape.n_heads)
    if components is None:
        return list(everything)
    targets: list[Target] = []
    for component in listed(components):
        found = _members(component, shape)
        is_set = isinstance(component, Sum) or (isinstance(component, str) and "+" in component)
        targets += [_as_target(found)] if is_set else found
    if not targets:
        raise ValueError(f"No components were given. {shape.listing()}")
    _require_distinct_names(targets)
    wanted = dict.fromkeys(targets)
    in_order = [component for component in everything if component in wanted]
    return list(dict.fromkeys([*in_order, *wanted]))


def listed(components: Components) -> list[Any]:
    """Return the components as a list, whether they came as one, as a list or as a string with commas."""
    if isinstance(components, Combinable | Features | MemberName):
        return [components]
    if isinstance(components, str):
        return split_names(components)
    return [
        each
        for component in components
        for each in (component if isinstance(component, list) else [component])
    ]


def parse_target(name: str, own: Mapping[str, Member] | None = None) -> Target:
    """Return the target that a finished run called `name`. `own` has its directions and features, by name."""
    found = []
    for term in name.split("+"):
        base, _, place = term.partition("@")
        (member,) = [own[base]] if own and base in own else _spelled(base, None)
        found.append(member @ place if place else member)
    return _as_target(found)


def _members(component: Any, shape: Shape) -> list[Member]:
    """Return the members that one component stands for."""
    if isinstance(component, Sum):
        return [member for term in component.terms for member in _members(term, shape)]
    if isinstance(component, Features):
        return list(component)
    if isinstance(component, MemberName):
        return [component.member]
    if isinstance(component, Member):
        return [component]
    found = []
    for term in str(component).split("+"):
        base, has_place, place = term.partition("@")
        spelled = _spelled(base.strip(), shape)
        if not spelled:
            raise ValueError(f"Unknown component {str(component)!r}. {shape.listing()}")
        found += [member @ as_place(place) for member in spelled] if has_place else spelled
    return found


def _spelled(name: str, shape: Shape | None) -> list[Member]:
    """Return the members that a name spells, or none. With no `shape`, any number goes, and no wildcard."""

    def numbers(written: str, kind: str) -> Iterable[int]:
        if shape is None:
            return [int(written)]
        every = range(getattr(shape, kind))
        return every if written == "*" else every[int(written) : int(written) + 1]

    if heads := re.fullmatch(rf"a{_INDEX}\.(?:h{_INDEX}|\*)", name.lower()):
        pairs = itertools.product(numbers(heads[1], "n_layers"), numbers(heads[2] or "*", "n_heads"))
        return [Component(layer, head) for layer, head in pairs]
    if mlps := re.fullmatch(rf"m{_INDEX}", name.lower()):
        return [Component(layer) for layer in numbers(mlps[1], "n_layers")]
    if neurons := re.fullmatch(rf"m{_INDEX}\.n{_INDEX}", name.lower()):
        pairs = itertools.product(numbers(neurons[1], "n_layers"), numbers(neurons[2], "n_neurons"))
        return [Neuron(layer, index) for layer, index in pairs]
    if hook := re.fullmatch(r"([\w.]*hook_\w+)(?:\[(\d+)\])?", name):
        return [HookPoint(hook[1], None if hook[2] is None else int(hook[2]))]
    return []


def _as_target(found: list[Member]) -> Target:
    """Join members into a set. Directions that overlap are refused, since each would move the other."""
    _require_distinct_names(found)
    distinct = tuple(dict.fromkeys(found))
    subspaces = [member for member in distinct if isinstance(member, Subspace)]
    for one, other in itertools.combinations(subspaces, 2):
        together = (one.hook, one.at, one.basis.shape[1]) == (other.hook, other.at, other.basis.shape[1])
        if together and (one.basis @ other.basis.T).abs().max() > _NOT_ORTHOGONAL:
            raise ValueError(
                f"{one} and {other} are not orthogonal, so setting one would move the other. Give their "
                "vectors to one Direction."
            )
    return TargetSet(distinct) if len(distinct) > 1 else distinct[0]


def _require_distinct_names(targets: Iterable[Target]) -> None:
    """Refuse two directions or dictionaries of one name, which a table could not tell apart."""
    first_of: dict[str, OwnMember] = {}
    for target in targets:
        for member in target.members if isinstance(target, TargetSet) else [target]:
            if not isinstance(member, OwnMember):
                continue
            first = first_of.setdefault(str(member.family).lower(), member)
            if isinstance(member, Feature) and isinstance(first, Feature):
                alike = member.dictionary is first.dictionary
            else:
                alike = member.hook == first.hook and torch.equal(member.vectors, first.vectors)
            if not alike:
                raise ValueError(
                    f"Two directions or dictionaries are called {member.family}. Give each a name."
                )
