"""Many members of one family, such as a layer's neurons, with their values and gradients as one tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.ablation.methods import (
    slots_of,
    sum_by_slot,
)
from optablate_lite.engine.batch import Batch
from optablate_lite.engine.targets import Member

FamilyValues = Float[Tensor, "row member width"]
FamilyConstant = Float[Tensor, "slot member width"]


@dataclass(frozen=True)
class Group:
    """The members of one family that are ablated at the same place."""

    members: Sequence[Member]
    indices: Tensor | slice  # theirs, in the family
    slots: int

    @property
    def first(self) -> Member:
        """Any one member knows how to read them all."""
        return self.members[0]

    def values(self, activation: Tensor) -> FamilyValues:
        """The members' values."""
        return self.first.read_family(activation)[:, self.indices]

    def gradients(self, gradient: Tensor, batch: Batch) -> FamilyValues:
        """The members' gradients, with 0 at the rows that are not ablated."""
        return (
            self.first.family_gradient(gradient)[:, self.indices]
            * self.first.ablated_rows(batch)[:, None, None]
        )


@dataclass(frozen=True)
class Probed:
    """A group's values and probe gradients on one batch."""

    batch: Batch
    values: FamilyValues
    gradients: FamilyValues

    def effects(self, replacement: FamilyValues | float) -> Float[Tensor, "prompt member"]:
        """Compute y = Σ gᵀ(A − a) over each prompt's rows."""
        by_row = (self.values - replacement).mul_(self.gradients).sum(-1)
        in_prompt = by_row.new_zeros(len(self.batch.grid), len(by_row)).scatter_(1, self.batch.grid, 1)
        return in_prompt @ by_row

    def gradients_by_slot(self, slots: int) -> Float[Tensor, "member prompt unknown"]:
        """Compute g for a shift of the constant in each slot but that of BOS."""
        summed = sum_by_slot(self.gradients.flatten(1), self.batch, slots)[:, 1:]
        return summed.unflatten(2, self.gradients.shape[1:]).permute(2, 0, 1, 3).flatten(2)

    def effects_of(self, constant: FamilyConstant) -> Float[Tensor, "prompt member"]:
        """Compute y for a constant."""
        return self.effects(constant[self.batch.positions.clamp(max=len(constant) - 1)])


def grouped(members: Sequence[Member], slots: int, device: torch.device) -> list[Group]:
    """Sort members into groups, by their family and by where they are ablated."""
    by_family: dict[Hashable, list[Member]] = {}
    for member in members:
        by_family.setdefault((member.family, member.at), []).append(member)
    groups = []
    for own in by_family.values():
        indices = [member.family_index for member in own]
        in_order = indices == list(range(len(own)))  # as a whole family is, which then needs no copy
        groups.append(
            Group(
                own,
                slice(len(own)) if in_order else torch.tensor(indices, device=device),
                slots_of(own[0], slots),
            )
        )
    return groups
