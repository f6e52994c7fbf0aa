"""What can be ablated: a head or an MLP, any hook point, or a set of these. And a batch's run without it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from optablate_lite.arguments import split_names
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


@dataclass(frozen=True)
class HookPoint:
    """A TransformerLens hook point, or one `index` (a head, a neuron) of the axis after its positions."""

    name: str
    index: int | None = None

    def __str__(self) -> str:
        return self.name if self.index is None else f"{self.name}[{self.index}]"


@dataclass(frozen=True)
class Component:
    """An attention head, or an MLP if `head` is None.

    Its methods are all that the engine asks of a target: where its value lies, how to read and write that,
    and at which rows.
    """

    layer: int
    head: int | None = None

    def __str__(self) -> str:
        return f"m{self.layer}" if self.head is None else f"a{self.layer}.h{self.head}"

    @property
    def site(self) -> Site:
        return "mlp" if self.head is None else "z"

    @property
    def hook_point(self) -> HookPoint:
        """The same value in TransformerLens."""
        name = "hook_mlp_out" if self.head is None else "attn.hook_z"
        return HookPoint(f"blocks.{self.layer}.{name}", self.head)

    def width(self, architecture: Architecture) -> int:
        """How many numbers its value has."""
        return architecture.d_model if self.head is None else architecture.d_head

    def ablated_rows(self, batch: Batch) -> Bool[Tensor, " row"]:
        """The rows at which an ablation replaces its value: every position but BOS."""
        return batch.positions > 0

    def read(self, at_site: Tensor) -> Value:
        """Its own part of the activation at its site, or of the gradient there."""
        return at_site if self.head is None else at_site[:, self.head]

    def write(self, at_site: Tensor, value: Value) -> Tensor:
        """The activation at its site, with `value` in place of its own part."""
        return value if self.head is None else at_site.select_scatter(value, 1, self.head)

    def to_stream(self, block: Block, change: Value) -> Stream:
        """What a change of its value adds to its sublayer's output."""
        return change if self.head is None else change @ block.head_out[self.head]


Member = Component | HookPoint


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


def components(target: Target) -> list[Component]:
    """The members that the engine can replace. The rest need plain hooks."""
    return [member for member in members(target) if isinstance(member, Component)]


def hook_point(member: Member) -> HookPoint:
    """Where TransformerLens holds the member's value."""
    return member if isinstance(member, HookPoint) else member.hook_point


def all_components(n_layers: int, n_heads: int) -> list[Component]:
    """Every head and MLP, in the order in which the model computes them."""
    return [Component(layer, head) for layer in range(n_layers) for head in (*range(n_heads), None)]


def parse_target(name: str) -> Target | None:
    """Return what `name` spells, whether or not a given model has it, or None if it spells nothing."""
    found: list[Member] = []
    for part in name.split("+"):
        member = _parse_member(part.strip())
        if member is None:
            return None
        if member not in found:
            found.append(member)
    return TargetSet(tuple(found)) if len(found) > 1 else found[0]


def _parse_member(name: str) -> Member | None:
    if head := re.fullmatch(r"a(\d+)\.h(\d+)", name.lower()):
        return Component(int(head[1]), int(head[2]))
    if mlp := re.fullmatch(r"m(\d+)", name.lower()):
        return Component(int(mlp[1]))
    if hook := re.fullmatch(r"([\w.]*hook_\w+)(?:\[(\d+)\])?", name):
        return HookPoint(hook[1], None if hook[2] is None else int(hook[2]))
    return None


def select_targets(names: Iterable[str] | None, n_layers: int, n_heads: int) -> list[Target]:
    """Return each target once: components in the model's order, then the rest. None means every component."""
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
        if target is None or any(component not in known for component in components(target)):
            raise ValueError(f"Unknown component {name!r}. {valid}")
        wanted[target] = None
    if not wanted:
        raise ValueError(f"No components were given. {valid}")
    in_order = [component for component in known if component in wanted]
    return [*in_order, *(target for target in wanted if not isinstance(target, Component))]


class CleanRun:
    """The unablated run of a batch on the engine, from which every ablation of that batch starts.

    It holds one block's activations at a time, so a sweep in layer order costs one forward pass.
    """

    def __init__(self, engine: Engine, batch: Batch) -> None:
        self.engine = engine
        self.batch = batch
        self.nbytes = 16 * len(batch.tokens) * engine.d_model  # four activations in fp32
        self._layer = 0
        self._activations = engine.blocks[0](engine.embed(batch), batch)

    def value(self, target: Target) -> Value:
        """The target's unablated value."""
        if isinstance(target, Component):
            return target.read(getattr(self._at(target.layer), target.site))
        parts = components(target)
        values = {part: self.value(part) for part in sorted(parts, key=lambda part: part.layer)}
        return torch.cat([values[part] for part in parts], dim=1)

    def log_probs(self) -> LogProbs:
        """The unablated prediction."""
        return self.engine.log_probs(self._final)

    def ablated(self, target: Target, value: Value) -> LogProbs:
        """The prediction with `value` in place of the target's own."""
        if isinstance(target, Component) and self.engine.blocks[target.layer].has_shortcut:
            return self.engine.log_probs(self._run_with_one(target, value))
        return self.engine.log_probs(self._run_with_several(components(target), value))

    def _run_with_one(self, component: Component, value: Value) -> Stream:
        """Only what comes after the component is computed again."""
        block = self.engine.blocks[component.layer]
        is_last_block = block is self.engine.blocks[-1]
        kept = self.batch.scored if is_last_block else ALL_ROWS
        change = (value - self.value(component)) * component.ablated_rows(self.batch)[:, None]
        written = component.to_stream(block, change[kept])
        stream = block.after_change(self._at(component.layer), component.site, written, kept)
        return stream if is_last_block else self.engine.run(self.batch, stream, start=component.layer + 1)

    def _run_with_several(self, parts: list[Component], value: Value) -> Stream:
        """The run starts again at the first member's layer, with an edit for them all."""
        values = value.split([part.width(self.engine.architecture) for part in parts], dim=1)

        def edit(layer: int, site: Site, at_site: Tensor, kept: KeptRows) -> Tensor:
            for part, replacement in zip(parts, values, strict=True):
                if (part.layer, part.site) == (layer, site):
                    ablated = part.ablated_rows(self.batch)[kept, None]
                    at_site = part.write(at_site, torch.where(ablated, replacement[kept], part.read(at_site)))
            return at_site

        first = min(part.layer for part in parts)
        stream = self._at(first - 1).post if first else self.engine.embed(self.batch)
        return self.engine.run(self.batch, stream, start=first, edit=edit)

    def _at(self, layer: int) -> Activations:
        """One layer's activations. The run goes on to that layer, or starts again if it is past it."""
        if layer != self._layer:
            start = self._layer + 1 if layer > self._layer else 0
            stream = self._activations.post if start else self.engine.embed(self.batch)
            stream = self.engine.run(self.batch, stream, start, stop=layer)
            self._activations = self.engine.blocks[layer](stream, self.batch)
            self._layer = layer
        return self._activations

    @cached_property
    def _final(self) -> Stream:
        return self.engine.run(self.batch, self._activations.post, start=self._layer + 1)
