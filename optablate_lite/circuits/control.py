"""The paper's control: how far a found circuit lies below random circuits of its size.

It asks whether fitted constants would make any circuit look good. So under optimal ablation, the found
circuit and the random ones all get the same few steps of fitting.
"""

from collections.abc import Callable

import pandas as pd
import torch

from optablate_lite.circuits.graph import Circuit, Graph
from optablate_lite.circuits.search import random_circuit
from optablate_lite.circuits.tables import Entry
from optablate_lite.data.task import stable_hash
from optablate_lite.runs.folder import Contents
from optablate_lite.runs.runner import Runner

CONTROL_STEPS = 200
# A random circuit's fit may diverge and start again. If it does so late, an earlier check counts.
CONTROL_CHECK_EVERY = 50
RANDOM_CIRCUITS = 10


def control_entries(found: Circuit, size: int, ablation: str, graph: Graph, seed: int) -> list[Entry]:
    """UGS's circuit, and random ones of its size that are the same under every ablation."""
    entries = [Entry(f"ugs-{ablation}-{size}", "ugs", ablation, found, max_edges=size, seed=seed)]
    for draw in range(RANDOM_CIRCUITS):
        generator = torch.Generator().manual_seed(stable_hash(seed, "control", draw))
        circuit, _ = random_circuit(graph, size, generator)
        entries.append(Entry(f"random-{size}-{draw}", "random", ablation, circuit, max_edges=size, seed=seed))
    return entries


def with_control_table(work: Callable[[Runner], Contents], runner: Runner) -> Contents:
    """Do a job's work on the `control_entries`, and add the table that sums it up."""
    contents = work(runner)
    return contents.with_tables(control=control_table(contents.tables["frontier"]))


def control_table(frontier: pd.DataFrame) -> pd.DataFrame:
    """For each ablation, z = (UGS's gap − the random circuits' mean gap) ÷ their standard deviation."""
    found = frontier[frontier.search == "ugs"].set_index("ablation")[["edges", "gap"]]
    random_gaps = frontier[frontier.search == "random"].groupby("ablation").gap
    table = found.assign(
        random_mean=random_gaps.mean(), random_sd=random_gaps.std(), draws=random_gaps.size()
    )
    return table.assign(z=(table.gap - table.random_mean) / table.random_sd).reset_index()
