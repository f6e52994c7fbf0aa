"""x ↦ xW + b for a frozen W, which is where nearly all of the time goes."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_STRIDE = 8  # rows are spared so many at a time, since oneDNN compiles a kernel for each shape


def _uses_onednn(device: torch.device) -> bool:
    """PyTorch's usual product packs the weight in every call, and on AMD leaves AVX-512 idle.

    With AVX2 alone it is the faster of the two.
    """
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return device.type == "cpu" and wide and torch.backends.mkldnn.is_available()


def search_dtype(device: torch.device) -> torch.dtype:
    """The precision for numbers that only steer a search: bf16 on a processor that has it."""
    return torch.bfloat16 if _uses_onednn(device) and torch.cpu._is_avx512_bf16_supported() else torch.float32


def _pack(weight: Float[Tensor, "d_out d_in"]) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return packed


def _product(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    x = x.to(packed.dtype).contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return product


def _prepared(weight: Float[Tensor, "d_in d_out"]) -> Tensor:
    packs = _uses_onednn(weight.device) and weight.dtype in (torch.float32, search_dtype(weight.device))
    return _pack(weight.T) if packs else weight.contiguous().float()


def multiplier(weight: Float[Tensor, "d_in d_out"]) -> Callable[[Tensor], Tensor]:
    """x ↦ xW, in W's precision where the device has it, and outside autograd."""
    ready = _prepared(weight)
    return (lambda x: _product(x, ready, None)) if ready.is_mkldnn else (lambda x: x.float() @ ready)


class Affine:
    """Takes and gives fp32.

    Values are multiplied in the weight's precision, and gradients in `search_dtype` unless `fine`.
    """

    def __init__(self, weight: Float[Tensor, "d_in d_out"], bias: Tensor, fine: bool = False) -> None:
        self._weight, self.bias, self._fine = _prepared(weight), bias, fine

    @property
    def weight(self) -> Float[Tensor, "d_in d_out"]:
        return self._weight.to_dense().T if self._weight.is_mkldnn else self._weight

    @cached_property
    def _transposed(self) -> Tensor:
        return _pack(self.weight if self._fine else self.weight.to(search_dtype(self.bias.device)))

    def __reduce__(self) -> tuple[type, tuple[Tensor, Tensor, bool]]:
        """A packed weight suits one processor, so a worker packs its own."""
        return Affine, (self.weight, self.bias, self._fine)

    def rounded(self, dtype: torch.dtype) -> "Affine":
        if dtype != torch.float32:
            return Affine(self.weight.to(dtype), self.bias)
        exact = copy.copy(self)  # it shares the weight
        exact._fine = True
        vars(exact).pop("_transposed", None)
        return exact

    def __copy__(self) -> "Affine":
        """Without this, a copy would be made by `__reduce__`, which packs the weight again."""
        twin = object.__new__(Affine)
        vars(twin).update(vars(self))
        return twin

    def __call__(self, x: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
        result: Tensor = _Sparing.apply(x, self) if x.is_cpu else self.forward(x)
        return result

    def forward(self, x: Float[Tensor, "row d_in"]) -> Float[Tensor, "row d_out"]:
        if self._weight.is_mkldnn:
            return _product(x, self._weight, self.bias).float()
        return torch.addmm(self.bias, x, self._weight)

    def backward(self, gradient: Float[Tensor, "row d_out"]) -> Float[Tensor, "row d_in"]:
        if self._weight.is_mkldnn:
            return _product(gradient, self._transposed, None).float()
        return gradient @ self._weight.T


class _Sparing(torch.autograd.Function):
    """Passes over rows whose gradient is 0, as a third of them are in tracing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: Affine) -> Tensor:
        ctx.affine, ctx.shape = affine, x.shape
        return affine.forward(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        gradient = gradients[0]
        idle = torch.linalg.vector_norm(gradient, dim=1) == 0
        if (spared := int(idle.sum()) // _STRIDE * _STRIDE) in (0, len(idle)):
            return ctx.affine.backward(gradient), None
        rows = idle.argsort(stable=True)[:-spared]
        return gradient.new_zeros(ctx.shape).index_copy_(0, rows, ctx.affine.backward(gradient[rows])), None
