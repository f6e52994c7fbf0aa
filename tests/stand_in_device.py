"""A stand-in for a GPU, as a pytest plugin: `pytest -p stand_in_device tests/test_cuda.py`.

A tensor on the stand-in wraps one on the CPU, which does the arithmetic. But it refuses what CUDA refuses: to
be mixed with tensors on the CPU, to become a NumPy array, and to use the CPU's random generator or oneDNN.
So it finds tensors that are on the wrong device. It says nothing of CUDA's kernels, rounding or memory.

Importing this module registers a PyTorch backend for the whole process, so run no other tests with it.
"""

from functools import partial

import pytest
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

# PyTorch keeps one device type, PrivateUse1, for backends that are not its own.
_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin", 0)
CPU = torch.device("cpu")

aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_}


class StandInTensor(torch.Tensor):
    """A tensor that says it is on `DEVICE`, and keeps its numbers in `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        tensor = cls._make_wrapper_subclass(
            cls, on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset(), dtype=on_cpu.dtype, device=DEVICE
        )
        tensor.on_cpu = on_cpu
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        """PyTorch calls this for every operator that is given such a tensor."""
        return run_on_cpu(operator, *args, **(kwargs or {}))

    # These few read a tensor's memory without any operator.

    def tolist(self):
        return self.on_cpu.tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"Cannot convert a tensor on {DEVICE} to NumPy. Use Tensor.cpu() first.")
        return self.on_cpu.numpy()

    def __reduce_ex__(self, protocol):
        return StandInTensor, (self.on_cpu,)

    def __format__(self, spec):
        return format(self.on_cpu, spec)

    def __repr__(self):
        return f"StandInTensor({self.on_cpu!r})"


def run_on_cpu(operator, /, *args, **kwargs):
    """Refuse the call if CUDA would. Otherwise make it on the CPU, and put its result on the device."""
    values = flatten([*args, *kwargs.values()])
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if operator.namespace == "mkldnn" or torch.Generator in map(type, values):
        raise RuntimeError(f"{operator} uses oneDNN or a generator of the CPU, and cannot run on {DEVICE}.")
    if not all(isinstance(tensor, StandInTensor) for tensor in tensors):
        refuse_mixed_devices(operator, args, kwargs)

    destination = kwargs.get("device") or DEVICE
    cpu_kwargs = {name: CPU if name == "device" else unwrap(value) for name, value in kwargs.items()}
    result = operator(*unwrap(args), **cpu_kwargs)

    def wrap(output):
        if isinstance(output, list | tuple):
            return [wrap(each) for each in output] if isinstance(output, list) else tuple(map(wrap, output))
        if not isinstance(output, torch.Tensor):
            return output
        for tensor in tensors:
            if output is unwrap(tensor):  # an operator that writes to an argument returns that very tensor
                return follow_shape(tensor)
        return StandInTensor(output) if destination.type == DEVICE.type else output

    return wrap(result)


def refuse_mixed_devices(operator, args, kwargs):
    """CUDA takes a tensor on the CPU only to copy it, as an index, or as a single number."""
    family = operator.overloadpacket
    if family in COPIES:
        return
    if family in INDEXING:
        args = (args[0], *args[2:])  # all but the indices
    takes_numbers = torch.Tag.pointwise in operator.tags or family in INDEXING | FILLS
    target = args[0] if operator._schema.is_mutable or family in INDEXING else None
    for value in flatten([*args, *kwargs.values()]):
        on_cpu = isinstance(value, torch.Tensor) and not isinstance(value, StandInTensor)
        if on_cpu and not (takes_numbers and value.ndim == 0 and value is not target):
            raise RuntimeError(f"{operator} expected all tensors on one device, and found {DEVICE} and cpu.")


def flatten(arguments):
    """An operator's arguments, with each list replaced by its members."""
    values = []
    for argument in arguments:
        values += argument if isinstance(argument, list | tuple) else [argument]
    return values


def unwrap(value):
    if isinstance(value, list | tuple):
        return [unwrap(each) for each in value]
    return value.on_cpu if isinstance(value, StandInTensor) else value


def follow_shape(tensor):
    """Give a wrapper the shape of the tensor inside it, which an operator such as `squeeze_` has changed."""
    inner = unwrap(tensor)
    if (tensor.shape, tensor.stride()) != (inner.shape, inner.stride()):
        # Under these guards, an operator changes only the wrapper's record of its shape.
        with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.as_strided_(inner.shape, inner.stride(), inner.storage_offset())
    return tensor


# A call such as `torch.zeros(3, device=DEVICE)` has no wrapper to dispatch on, so it needs the backend's
# own kernels. Most such calls fill an empty tensor. Those that would resize one are listed too.
KERNELS = torch.library.Library("aten", "IMPL", "PrivateUse1")
for basic in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
    aten.logspace.default,
    aten.copy_.default,
    aten._local_scalar_dense.default,
):
    KERNELS.impl(basic, partial(run_on_cpu, basic))


@pytest.fixture(scope="module")
def stand_in():
    """The stand-in device, which the package is made to accept beside the CPU and CUDA."""
    from optablate_lite.engine import models

    def choose_device(name, usual=models.choose_device):
        return DEVICE if str(name).startswith(DEVICE.type) else usual(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "choose_device", choose_device)
        yield DEVICE
