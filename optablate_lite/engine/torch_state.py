"""PyTorch's global settings and threads, as every job needs them whatever the caller has chosen."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_INTERVAL = 0.5  # seconds between measurements
_CROWDED = 0.8  # the job is short of processor time if its threads get less than this share of theirs
_PARALLEL_SIZE = 2**20  # enough numbers that PyTorch sums them with a team of threads


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Compute in full fp32 with gradients allowed, and give the caller's settings back afterwards.

    It also works as a decorator.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_full_precision_products())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # random draws are made on the CPU
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def _full_precision_products() -> Iterator[None]:
    """Turn off TF32 and bf16 for products of fp32 matrices.

    PyTorch has one overall setting and one for each backend, and refuses to read the overall one while they
    disagree. So the backends are set first, and restored last.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within this block, PyTorch's waiting threads give up their cores whenever those are crowded.

    Between operations, PyTorch's threads spin as they wait for each other. That is fastest on an idle
    machine. But when one thread has lost its core, the others spin in place of giving it theirs, and a job
    takes three times as long. GNU OpenMP reads its setting for this only as PyTorch is imported. However, it
    also stops spinning whenever it has more threads than cores. So while the job is short of processor time,
    an idle second team of threads is kept alive. The work is divided as before, so no number changes.
    """
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    finished = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, finished), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _watch(threads: int, finished: threading.Event) -> None:
    while not finished.is_set():
        if _crowded(threads, finished):
            leader = threading.Thread(target=_keep_idle_team, args=(threads, finished), daemon=True)
            leader.start()
            leader.join()


def _keep_idle_team(threads: int, finished: threading.Event) -> None:
    """A team is made by a thread's first parallel operation, and lasts until that thread ends."""
    torch.ones(_PARALLEL_SIZE).sum()
    while _crowded(threads, finished):
        pass


def _crowded(threads: int, finished: threading.Event) -> bool:
    """Wait for one interval, and say whether the job was short of processor time in it."""
    began = time.monotonic()
    used = time.process_time()
    if finished.wait(_INTERVAL):
        return False
    return time.process_time() - used < _CROWDED * threads * (time.monotonic() - began)
