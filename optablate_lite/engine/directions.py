"""Members that the user defines: a direction or a subspace of an activation, and a dictionary's features."""

import hashlib
import operator
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.targets import HOOK_NAMES, Location, Member, Value, as_place
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.transformer import Architecture

_DEPENDENT = 1e-4  # a vector adds nothing if less than this share of it lies outside the earlier ones' span


@dataclass(frozen=True, eq=False)
class OwnMember(Member):
    """A member at any hook `point`, with a `label` for its name. Changing its value moves along vectors."""

    point: str
    label: str

    @property
    def name(self) -> str:
        return self.label

    @property
    def hook(self) -> str:
        return self.point

    @property
    def on_engine(self) -> bool:
        return _location(self.point) is not None

    @property
    def location(self) -> Location:
        location = _location(self.point)
        assert location is not None
        return location

    @property
    def vectors(self) -> Float[Tensor, "width activation"]:
        """What a unit of each of its numbers adds to the activation."""
        raise NotImplementedError

    def width(self, architecture: Architecture) -> int:
        return len(self.vectors)

    def write(self, activation: Tensor, value: Value, own: Value) -> Tensor:
        """Add (new − old) × its vectors, which leaves all the rest of the activation as it is."""
        change = (value - own) @ self.vectors.to(activation.device)
        return activation + change.view_as(activation).to(activation.dtype)

    def _flattened(self, activation: Tensor) -> Float[Tensor, "row activation"]:
        """The activation in fp32, refused unless it is as wide as the vectors."""
        rows = activation.reshape(len(activation), -1).float()
        if rows.shape[1] != self.vectors.shape[1]:
            raise ValueError(
                f"{self.name} has vectors of {self.vectors.shape[1]} numbers, and {self.point} has "
                f"{rows.shape[1]}."
            )
        return rows


@dataclass(frozen=True, eq=False)
class Subspace(OwnMember):
    """The coordinates of an activation in an orthonormal `basis`."""

    basis: Float[Tensor, "width activation"] = field(repr=False)

    @property
    def vectors(self) -> Tensor:
        return self.basis

    @property
    def family(self) -> Hashable:
        return self.label

    def read_family(self, activation: Tensor) -> Tensor:
        return (self._flattened(activation) @ self.basis.to(activation.device).T)[:, None]


@default_torch_state()
def Direction(hook: str, vector: Any, name: str | None = None) -> Subspace:
    """The coordinate of an activation along a vector, to give to `ablate` or `screen` as a component.

    Ablating it sets that coordinate, and leaves the rest of the activation alone. Write `direction @ "last"`
    for some positions only, and `direction + "a9.h9"` for a set.

    Args:
        hook: A TransformerLens hook point, such as "blocks.6.hook_resid_pre".
        vector: Its length does not matter. Several, as the rows of a matrix or a list, span a subspace.
        name: For tables. By default, the hook point and a hash of the vectors.
    """
    vectors = _matrix(vector, "A direction's vector").double()
    q, r = torch.linalg.qr(vectors.T)
    outside = r.diagonal()  # the length of what each vector adds to those before it
    if len(vectors) > vectors.shape[1] or not (outside.abs() > _DEPENDENT * vectors.norm(dim=1)).all():
        raise ValueError("A direction's vector is zero, or is a combination of the vectors before it.")
    basis = (q * outside.sign()).T.float().contiguous()
    return Subspace(hook, _label(name or f"{hook}.d{digest(vectors.float())[:6]}"), basis)


class Features:
    """Each feature of a sparse dictionary, to give to `ablate` or `screen` as components.

    Ablating a feature adds (new − old) × its decoder row to the activation, so the dictionary's
    reconstruction error stays. `features[123]` is one feature, and takes `@` and `+` as a direction does.

    Args:
        hook: The TransformerLens hook point that the dictionary reads.
        encode: A function from `[token, width]` activations to `[token, feature]` values. Or, with no
            `decoder`, an object that has `encode` and `W_dec`, as those of SAELens do.
        decoder: A `[feature, width]` matrix.
        name: Feature 123 is called NAME.f123. By default, the name is the hook point.
    """

    @default_torch_state()
    def __init__(self, hook: str, encode: Any, decoder: Any = None, name: str | None = None) -> None:
        if decoder is None and not (hasattr(encode, "encode") and hasattr(encode, "W_dec")):
            raise ValueError("Give `encode` and `decoder`, or one object that has `encode` and `W_dec`.")
        given = encode.W_dec if decoder is None else decoder
        self.hook = hook
        self.name = _label(name or hook)
        self.decoder = _matrix(given, "A dictionary's decoder")
        self.digest = digest(self.decoder)
        self._encode: Callable[[Tensor], Tensor] = encode.encode if decoder is None else encode
        # The encoder is taken to be where its decoder is, and in the same precision.
        self._example = given.detach()[:0] if isinstance(given, Tensor) else self.decoder[:0]
        if not callable(self._encode):
            raise ValueError("A dictionary's `encode` must be a function of activations.")

    def encode(self, activations: Float[Tensor, "row width"]) -> Float[Tensor, "row feature"]:
        """Every feature's value, in fp32 and on the activations' device."""
        values = self._encode(activations.to(self._example))
        if not isinstance(values, Tensor) or values.shape != (len(activations), len(self)):
            raise ValueError(f"`encode` must give {len(self)} values a token, one for each decoder row.")
        values = values.to(activations)
        # Gradients pass through to the activations, but the dictionary's own weights take none.
        return values if activations.requires_grad else values.detach()

    def __len__(self) -> int:
        return len(self.decoder)

    def __getitem__(self, index: int) -> "Feature":
        index = operator.index(index)
        if not 0 <= index < len(self):
            raise ValueError(f"{self.name} has the features 0 to {len(self) - 1}, and not {index}.")
        return Feature(self.hook, f"{self.name}.f{index}", self, index)

    def __iter__(self) -> Iterator["Feature"]:
        return (self[index] for index in range(len(self)))

    def __matmul__(self, at: int | str) -> "list[Feature]":
        """Each feature, at only these positions."""
        place = as_place(at)
        return [feature @ place for feature in self]

    def __repr__(self) -> str:
        return f"<Features: {len(self)} at {self.hook}>"


@dataclass(frozen=True, eq=False)
class Feature(OwnMember):
    """One feature of a dictionary."""

    dictionary: Features = field(repr=False)
    index: int

    @property
    def vectors(self) -> Tensor:
        return self.dictionary.decoder[self.index, None]

    @property
    def family(self) -> Hashable:
        return self.dictionary.name

    @property
    def family_index(self) -> int:
        return self.index

    def read_family(self, activation: Tensor) -> Tensor:
        return self.dictionary.encode(self._flattened(activation))[..., None]

    def family_gradient(self, gradient: Tensor) -> Tensor:
        return (self._flattened(gradient) @ self.dictionary.decoder.to(gradient.device).T)[..., None]


def as_dictionaries(features: Any) -> list[Features]:
    """Return no dictionary, one or several as a list."""
    listed = list(features) if isinstance(features, list | tuple) else [] if features is None else [features]
    if not all(isinstance(each, Features) for each in listed):
        raise ValueError("`features` is a `Features`, or a list of them.")
    return listed


def digest(matrix: Tensor) -> str:
    """A hash of a matrix on the CPU, which tells one direction or dictionary from another."""
    return hashlib.sha256(matrix.contiguous().numpy().tobytes()).hexdigest()[:16]


def _location(hook: str) -> Location | None:
    """Where the engine has this hook point's activation, if it has."""
    in_block = re.fullmatch(r"blocks\.(\d+)\.(.+)", hook)
    for site, name in HOOK_NAMES.items():
        if in_block and in_block[2] == name:
            return Location(int(in_block[1]), site)
    return None


def _label(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(
            f"A name may hold only letters, digits, dots, hyphens and underscores: not {name!r}."
        )
    if re.fullmatch(r"a\d+\.h\d+|m\d+(\.n\d+)?", name.lower()):
        raise ValueError(f"The name {name!r} already means a part of the model. Choose another.")
    return name


def _matrix(given: Any, what: str) -> Float[Tensor, "vector width"]:
    """Copy a vector, a list of them or a matrix to the CPU, as the rows of a matrix in fp32."""
    try:
        if isinstance(given, list | tuple):
            given = torch.stack([torch.as_tensor(each) for each in given])
        matrix = torch.as_tensor(given).detach().to("cpu", torch.float32).clone()
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{what} must be numbers, in a tensor or a list ({error}).") from error
    if matrix.ndim not in (1, 2) or not matrix.numel() or not matrix.isfinite().all():
        raise ValueError(f"{what} must have one or two axes, and only finite numbers.")
    return torch.atleast_2d(matrix)
