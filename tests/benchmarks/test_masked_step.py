"""One masked prompt of GPT-2 small, forward and backward: the package against plain autograd."""

import time

import torch

import optablate_lite as oa
from optablate_lite.ablation.losses import kl_divergence
from optablate_lite.circuits.problem import Evaluator
from optablate_lite.circuits.replacements import Background, source_statistics
from optablate_lite.circuits.stages import Network
from optablate_lite.circuits.ugs import UniformGates
from optablate_lite.engine.batch import pack
from optablate_lite.engine.models import checked_engine

PROMPTS, EDGES = 15, 1000


def plain(network, weights, prompt, mask, means, full):
    """Every destination reads a masked sum of every earlier source, and autograd does the rest."""
    engine, mask = network.engine, mask.clone().requires_grad_()
    batch = pack([prompt.tokens], engine.device)
    base = Background.of_constants(engine, means, batch)
    deviations = [(engine.embed(batch) - base.embedding[base.rows])[None]]
    for stage in network.graph.stages:
        layer, sources = stage.layer, torch.cat(deviations)
        x = (base.blocks[layer].mid if stage.kind == "mlp" else base.entering(layer))[base.rows]
        x = x + torch.einsum("ds,spm->dpm", mask[stage.destinations, : stage.reads], sources)
        if stage.kind == "heads":
            weight, bias, out = weights[layer]
            z = batch.attend(
                layer, *(engine.norm(x) @ weight + bias[:, None]).transpose(0, 1).chunk(3, dim=1), False
            )
            deviations.append((z - base.blocks[layer].z[base.rows]).transpose(0, 1) @ out)
        elif stage.kind == "mlp":
            deviations.append((engine.mlp(layer, x[0]) - base.blocks[layer].mlp[base.rows])[None])
    return torch.autograd.grad(kl_divergence(full, engine.log_probs(x[0, -1:])[0]), mask)[0]


def test_a_masked_step_against_plain_autograd(gpt2):
    engine, prompts = checked_engine(gpt2), oa.ioi(gpt2).train[:PROMPTS]
    exact, dtype = Evaluator(network := Network(engine)), engine.search_dtype
    graph, means = network.graph, source_statistics(engine, [prompt.tokens for prompt in prompts])["mean"]
    # Edges drawn at random leave nearly every head live, which is the slowest case.
    draws = torch.rand(1 + PROMPTS, graph.n_edges, generator=torch.Generator().manual_seed(0))
    mask = graph.matrix(
        UniformGates(2).sample(torch.where(draws[0] < EDGES / graph.n_edges, 2.0, -6.0), draws[1:])[0]
    )
    mask[:, :, 0] = graph.possible[:, 0]

    rough = Evaluator(Network(engine, dtype))
    rough.gradients(prompts, mask, means, mask > 0)  # computes the full runs, which a search does once
    began = time.perf_counter()
    rough.gradients(prompts, mask, means, mask > 0)
    ours, full = time.perf_counter() - began, exact.full(prompts)
    weights = [[x.contiguous() for x in network.head_weights(layer)] for layer in range(engine.n_layers)]
    began = time.perf_counter()
    theirs = torch.stack(
        [plain(network, weights, *each, means, row) for *each, row in zip(prompts, mask, full, strict=True)]
    )
    print(f"\nA masked prompt: {1000 * ours / PROMPTS:.0f} ms in {dtype}.")
    print(f"Plain autograd in fp32: {1000 * (time.perf_counter() - began) / PROMPTS:.0f} ms.")
    found = exact.gradients(prompts, mask, means, mask > 0).edges
    assert (found - theirs)[mask > 0].norm() < 0.005 * theirs[mask > 0].norm()
