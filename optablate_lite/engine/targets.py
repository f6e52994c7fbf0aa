"""What can be ablated, and a batch's run without it.

A *member* is one value inside the model, such as a head's output, at some positions. A *target* is a member,
or a set of members that are ablated together. `directions.py` has two more kinds of member.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from optablate_lite.engine.batch import Batch, Stream
from optablate_lite.engine.transformer import (
    ALL_ROWS,
    Activations,
    Architecture,
    Block,
    Engine,
    KeptRows,
    LogProbs,
    Site,
)

Value = Float[Tensor, "row width"]  # a target's, at each row
# Where a member is ablated: at one position, at "last" or another span's name, or by default after BOS.
Place = int | str | None

# TransformerLens's hook point for each of the engine's sites, after "blocks.LAYER.".
HOOK_NAMES: dict[Site, str] = {
    "pre": "hook_resid_pre",
    "z": "attn.hook_z",
    "attn": "hook_attn_out",
    "neurons": "mlp.hook_post",
    "mlp": "hook_mlp_out",
    "post": "hook_resid_post",
}


class Location(NamedTuple):
    """Where the engine computes an activation."""

    layer: int
    site: Site

    @property
    def hook(self) -> str:
        """The same activation's name in TransformerLens."""
        return f"blocks.{self.layer}.{HOOK_NAMES[self.site]}"


class Combinable:
    """Lets targets be written as their names are: `direction @ "last" + "a9.h9"`."""

    def __add__(self, other: "Combinable | str") -> "Sum":
        return Sum((self, other))

    def __radd__(self, other: str) -> "Sum":
        return Sum((other, self))


@dataclass(frozen=True)
class Sum(Combinable):
    """A set as the user wrote it, whose names have yet to be looked up in a model."""

    terms: tuple[Combinable | str, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.terms))


@dataclass(frozen=True, eq=False)
class Member(Combinable):
    """The base of every kind of member. The engine and plain hooks ask nothing more of one than this.

    An `activation` is the whole `[row, ...]` tensor at the member's hook point. Members that are read from it
    in the same way, such as a layer's heads, are one *family*. Two members of one name are equal.
    """

    at: Place = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        """Its name, without its place."""
        raise NotImplementedError

    @property
    def location(self) -> Location:
        """Where the engine has its activation, if it is `on_engine`."""
        raise NotImplementedError

    @property
    def on_engine(self) -> bool:
        return True

    @property
    def hook(self) -> str:
        """The TransformerLens hook point that has its activation."""
        return self.location.hook

    @property
    def family(self) -> Hashable:
        """Something that only the members of its family have in common."""
        return self.location

    @property
    def family_index(self) -> int:
        """Its place in its family."""
        return 0

    def width(self, architecture: Architecture) -> int:
        """How many numbers its value has."""
        return 1

    def read_family(self, activation: Tensor) -> Float[Tensor, "row member width"]:
        """The values of its whole family."""
        raise NotImplementedError

    def family_gradient(self, gradient: Tensor) -> Float[Tensor, "row member width"]:
        """The gradients for its family's values, from the gradient for the activation."""
        return self.read_family(gradient)

    def read(self, activation: Tensor) -> Value:
        """Its own value."""
        return self.read_family(activation)[:, self.family_index]

    def write(self, activation: Tensor, value: Value, own: Value) -> Tensor:
        """The activation with `value` in place of its `own`. By default, a family is a view of it."""
        return self.read_family(activation).select_scatter(value, 1, self.family_index).view_as(activation)

    def ablated_rows(self, batch: Batch) -> Bool[Tensor, " row"]:
        """The rows at which an ablation replaces its value."""
        if self.at is None:
            return batch.positions > 0
        return batch.positions == self.at if isinstance(self.at, int) else batch.spans[self.at]

    def __matmul__(self, at: int | str) -> Self:
        """The same member, at only these positions."""
        return replace(self, at=as_place(at))

    def __str__(self) -> str:
        return self.name if self.at is None else f"{self.name}@{self.at}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


def as_place(at: Any) -> int | str:
    """Return a position as a number and a span's name in lower case, or refuse what is neither."""
    written = str(at).strip().lower()
    if written.isdecimal() and int(written) > 0:
        return int(written)
    if written[:1].isalpha() and all(character.isalnum() or character in "_- " for character in written):
        return written
    raise ValueError(
        f"Cannot ablate at {str(at)!r}. After @ comes last, a span's name, or a position from 1 up: "
        "position 0 is BOS, which is never ablated."
    )


@dataclass(frozen=True, eq=False)
class Component(Member):
    """An attention head, or an MLP if `head` is None."""

    layer: int
    head: int | None = None

    @property
    def name(self) -> str:
        return f"m{self.layer}" if self.head is None else f"a{self.layer}.h{self.head}"

    @property
    def location(self) -> Location:
        return Location(self.layer, "mlp" if self.head is None else "z")

    @property
    def family_index(self) -> int:
        return self.head or 0

    def width(self, architecture: Architecture) -> int:
        return architecture.d_model if self.head is None else architecture.d_head

    def read_family(self, activation: Tensor) -> Tensor:
        return activation[:, None] if self.head is None else activation

    def to_stream(self, block: Block, change: Value) -> Stream:
        """What a change of its value adds to its sublayer's output."""
        return change if self.head is None else change @ block.head_out[self.head]


@dataclass(frozen=True, eq=False)
class Neuron(Member):
    """One neuron of an MLP, after its activation."""

    layer: int
    index: int

    @property
    def name(self) -> str:
        return f"m{self.layer}.n{self.index}"

    @property
    def location(self) -> Location:
        return Location(self.layer, "neurons")

    @property
    def family_index(self) -> int:
        return self.index

    def read_family(self, activation: Tensor) -> Tensor:
        return activation[..., None]


@dataclass(frozen=True, eq=False)
class HookPoint(Member):
    """Any TransformerLens hook point, or one `index` of the axis after its positions, for plain hooks."""

    point: str
    index: int | None = None

    @property
    def name(self) -> str:
        return self.point if self.index is None else f"{self.point}[{self.index}]"

    @property
    def on_engine(self) -> bool:
        return False

    @property
    def hook(self) -> str:
        return self.point

    @property
    def family_index(self) -> int:
        return self.index or 0

    def read_family(self, activation: Tensor) -> Tensor:
        if self.index is None:
            return activation.reshape(len(activation), 1, -1)
        size = activation.shape[1] if activation.ndim > 1 else 0
        if self.index >= size:
            raise ValueError(f"Unknown component {self.name!r}. Its index must be below {size}.")
        return activation.reshape(len(activation), size, -1)


@dataclass(frozen=True)
class TargetSet:
    """Members that are ablated together. Its value is theirs, side by side."""

    members: tuple[Member, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.members))


Target = Member | TargetSet


def members(target: Target) -> tuple[Member, ...]:
    """The members of a set. Any other target is its own only member."""
    return target.members if isinstance(target, TargetSet) else (target,)


def first_layer(target: Target) -> int:
    """The first layer that an ablation of the target changes, or 0 if the engine does not know it."""
    return min(member.location.layer if member.on_engine else 0 for member in members(target))


def all_components(n_layers: int, n_heads: int) -> list[Component]:
    """Every head and MLP, in the order in which the model computes them."""
    return [Component(layer, head) for layer in range(n_layers) for head in (*range(n_heads), None)]


class Overwrite(NamedTuple):
    """A member's new value, and the rows that take it."""

    member: Member
    value: Value
    rows: Bool[Tensor, " row"]


def overwritten(activation: Tensor, overwrites: Sequence[Overwrite]) -> Tensor:
    """Return an activation with new values for some of its members. Each one's old value is read first."""
    olds = [member.read(activation) for member, _, _ in overwrites]
    for (member, value, rows), old in zip(overwrites, olds, strict=True):
        in_rows = rows.view(-1, *[1] * (activation.ndim - 1))
        activation = torch.where(in_rows, member.write(activation, value.to(old.dtype), old), activation)
    return activation


class CleanRun:
    """The unablated run of a batch on the engine, from which every ablation of that batch starts.

    It holds one block's activations at a time, so a sweep in layer order costs one forward pass.
    """

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine = engine
        self.batch = batch
        self.nbytes = 20 * len(batch.tokens) * engine.d_model  # five activations in fp32
        self._layer = 0
        self._entering = engine.embed(batch)
        self._activations = engine.blocks[0](self._entering, batch)

    def value(self, target: Target) -> Value:
        """The target's unablated value."""
        if isinstance(target, Member):
            return target.read(self.activation(target.location))
        values = {member: self.value(member) for member in sorted(target.members, key=first_layer)}
        return torch.cat([values[member] for member in target.members], dim=1)

    def activation(self, location: Location) -> Tensor:
        """The unablated activation at one site. Those that are not held are computed when asked for."""
        held = self._at(location.layer)
        if location.site == "pre":
            return self._entering
        if location.site == "attn":
            return held.mid - self._entering
        if location.site == "neurons":
            mlp_input = self._entering if self.engine.architecture.parallel else held.mid
            return self.engine.blocks[location.layer].neurons(mlp_input)
        return {"z": held.z, "mlp": held.mlp, "post": held.post}[location.site]

    def log_probs(self) -> LogProbs:
        """The unablated prediction."""
        return self.engine.log_probs(self._final)

    def ablated(self, target: Target, value: Value) -> LogProbs:
        """The prediction with `value` in place of the target's own."""
        if isinstance(target, Component) and self.engine.blocks[target.layer].has_shortcut:
            return self.engine.log_probs(self._run_after(target, value))
        return self.engine.log_probs(self._run_edited(target, value))

    def _run_after(self, component: Component, value: Value) -> Stream:
        """Run only what comes after one head or MLP."""
        layer, site = component.location
        block = self.engine.blocks[layer]
        is_last_block = block is self.engine.blocks[-1]
        kept = self.batch.scored if is_last_block else ALL_ROWS
        change = (value - self.value(component)) * component.ablated_rows(self.batch)[:, None]
        stream = block.after_change(self._at(layer), site, component.to_stream(block, change[kept]), kept)
        return stream if is_last_block else self.engine.run(self.batch, stream, start=layer + 1)

    def _run_edited(self, target: Target, value: Value) -> Stream:
        """Run again from the target's first layer, with an edit that overwrites each of its members."""
        parts = members(target)
        values = value.split([part.width(self.engine.architecture) for part in parts], dim=1)

        def edit(layer: int, site: Site, activation: Tensor, kept: KeptRows) -> Tensor:
            overwrites = [
                Overwrite(part, new[kept], part.ablated_rows(self.batch)[kept])
                for part, new in zip(parts, values, strict=True)
                if part.location == (layer, site)
            ]
            return overwritten(activation, overwrites)

        first = first_layer(target)
        stream = self.activation(Location(first, "pre"))
        return self.engine.run(self.batch, stream, start=first, edit=edit)

    def _at(self, layer: int) -> Activations:
        """One layer's activations. The run goes on to that layer, or starts again if it is past it."""
        if layer != self._layer:
            start = self._layer + 1 if layer > self._layer else 0
            stream = self._activations.post if start else self.engine.embed(self.batch)
            self._entering = self.engine.run(self.batch, stream, start, stop=layer)
            self._activations = self.engine.blocks[layer](self._entering, self.batch)
            self._layer = layer
        return self._activations

    @cached_property
    def _final(self) -> Stream:
        return self.engine.run(self.batch, self._activations.post, start=self._layer + 1)
