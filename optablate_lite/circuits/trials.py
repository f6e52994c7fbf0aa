"""One batch under a series of circuits that differ by few edges, as ACDC tries them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor

from optablate_lite.ablation.methods import Replacement
from optablate_lite.circuits.graph import Circuit
from optablate_lite.circuits.kernels import Streams
from optablate_lite.circuits.masked import MaskedRun
from optablate_lite.circuits.stages import Network, Step
from optablate_lite.engine.forward import Final
from optablate_lite.tasks.task import Prompt


class Trials(MaskedRun):
    """Keeps what each destination read, so that a circuit costs only the nodes that it changes."""

    def __init__(
        self, network: Network, prompts: Sequence[Prompt], replacement: Replacement, edges: Circuit
    ) -> None:
        super().__init__(network, prompts, replacement, edges)
        self._count, self._inputs = len(prompts), network.zeros(self._layout.destinations.span.stop)
        # A destination's input holds these edges. It is stale if one of their sources has changed since.
        self._held, self._stale = torch.zeros_like(edges), edges.new_ones(len(edges))

    def _allot(self, cells: int) -> Streams:
        """Its own memory, since other runs come between its trials."""
        return self.network.zeros(cells)

    @torch.no_grad()
    def final(self, circuit: Circuit) -> Final:
        """The last residual stream under any part of the edges."""
        used = circuit.any(0)
        for step in self._steps:
            own, nodes = step.stage.destinations, used[step.stage.nodes]
            outdated = self._stale[own] | (self._held[own] != circuit[own]).any(1)
            if (nodes := nodes & outdated.view(-1, len(nodes)).any(0)).any():
                self._update(step, nodes, circuit)
        return self._read_final(self._padded(circuit[-1:].float().expand(self._count, -1, -1)))

    def _update(self, step: Step, nodes: Bool[Tensor, " node"], circuit: Circuit) -> None:
        own = step.stage.destinations
        held, stale, kept = self._held[own], self._stale[own], circuit[own]
        ports = nodes.repeat(len(kept) // len(nodes))
        reads, writes = step.reads.among(ports), step.writes.among(nodes)
        if len(writes.rows):
            # A stale input is summed afresh. Any other only gains or loses the edges that differ.
            change = kept.float() - (held & ~stale[:, None]).float()
            shares = self._padded(change.expand(self._count, -1, -1), background=stale)
            cells = step.reads.numbers[reads.nodes, reads.rows]
            inputs = self._inputs[cells].masked_fill_(stale[reads.nodes, None], 0)
            self._inputs[cells] = inputs.add_(self._read(step.stage, reads, shares))
            deviations = inputs.new_empty(len(writes.rows), inputs.shape[1])
            replace(step, reads=reads, writes=writes).forward(inputs, deviations)
            self.deviations[step.writes.numbers[writes.nodes, writes.rows]] = deviations
        held[ports], stale[ports] = kept[ports], False
        self._stale |= (self._held[:, step.stage.nodes] & nodes).any(1)
