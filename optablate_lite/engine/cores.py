"""Keep a job fast while another process competes for the cores.

Between operations, PyTorch's threads spin as they wait for each other. That is fastest on an idle machine.
But when one thread has lost its core, the others spin in place of giving it theirs, and a job takes three
times as long. GNU OpenMP reads its setting for this only as PyTorch is imported. However, it also stops
spinning whenever it has more threads than cores. So while the job is short of processor time, an idle second
team of threads is kept alive. The work is divided as before, so no number changes.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_INTERVAL = 0.5  # seconds between measurements
_CROWDED = 0.8  # the job is short of processor time if its threads get less than this share of theirs
_PARALLEL_SIZE = 2**20  # enough numbers that PyTorch sums them with a team of threads


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within this block, PyTorch's waiting threads give up their cores whenever those are crowded."""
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
    began, used = time.monotonic(), time.process_time()
    if finished.wait(_INTERVAL):
        return False
    return time.process_time() - used < _CROWDED * threads * (time.monotonic() - began)
