"""The MLP's nonlinearity."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


class _TanhGelu(torch.autograd.Function):
    """GPT-2's GELU, through ½(1 + tanh u) = sigmoid(2u): PyTorch's tanh is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC).mul_(x).sigmoid_()
        if ctx.needs_input_grad[0]:
            inner = torch.addcmul(x.new_tensor(_LINEAR), x, x, value=3 * _CUBIC).mul_(x)
            ctx.save_for_backward(inner.addcmul_(inner, gate, value=-1).add_(1).mul_(gate))
        return gate.mul_(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        slope: Tensor = ctx.saved_tensors[0]
        return gradients[0] * slope


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": _TanhGelu.apply,
    "gelu_fast": _TanhGelu.apply,
    "gelu_pytorch_tanh": _TanhGelu.apply,
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
}
