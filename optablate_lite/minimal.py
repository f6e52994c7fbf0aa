"""Optimal ablation (Li and Janson 2024) in one file, on plain TransformerLens hooks.

The file needs only PyTorch and a TransformerLens model, so you can paste it into your own project. It is
written to be read and not to be fast. No function changes the model or leaves a gradient on its weights.

`tokens` is always a `[batch, position]` tensor on the model's device. Its prompts start with BOS and are of
one length, so nothing is padded. `batches` is a list of such tensors, whose lengths may differ.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Generator, Tensor

Model = Any  # a TransformerBridge, in evaluation mode
Hook = tuple[str, Callable[..., Tensor | None]]


# 1. The loss gap: how far does a change inside the model move its prediction?


def predict(model: Model, tokens: Tensor, hooks: Sequence[Hook] = ()) -> Tensor:
    """Return the `[batch, vocab]` log-probabilities of each prompt's next token, under the hooks."""
    logits = model.run_with_hooks(tokens, fwd_hooks=list(hooks))
    return logits[:, -1].log_softmax(-1)


def kl_divergence(full: Tensor, ablated: Tensor) -> Tensor:
    """Return KL(p ‖ q) = Σ p (log p − log q) in nats, from log p and log q along the last axis."""
    # Many gaps are as small as the rounding errors of fp32, so normalise again in fp64.
    log_p = full.double().log_softmax(-1)
    log_q = ablated.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def gaps(model: Model, tokens: Tensor, hooks: Sequence[Hook]) -> Tensor:
    """Return KL(full model ‖ hooked model) for each prompt. The mean over a task is the loss gap Δ."""
    return kl_divergence(predict(model, tokens).detach(), predict(model, tokens, hooks))


@torch.enable_grad()
def minimize(
    loss: Callable[..., Tensor], start: Tensor, batches: Sequence, steps: int, rate: float
) -> Tensor:
    """Minimise the mean of `loss(parameter, batch)` with Adam, taking the batches in turn."""
    parameter = start.detach().clone().requires_grad_()
    adam = torch.optim.Adam([parameter], lr=rate)
    for batch in islice(cycle(batches), steps):
        adam.zero_grad()
        loss(parameter, batch).mean().backward(inputs=[parameter])  # `inputs` spares the model's weights
        adam.step()
    return parameter.detach()


# 2. Six ablations: they differ only in the replacement for a component's value.
#
# A replacement is a `[batch, position, width]` value, or a `[slot, width]` constant. Position p takes slot
# min(p, slots − 1), so the last slot serves all later positions. Position 0, the BOS token, is never ablated.


def components(model: Model) -> list[str]:
    """List what writes to the residual stream, in order: "input", heads ("a9.h6") and MLPs ("m9")."""
    names = ["input"]
    for layer in range(model.cfg.n_layers):
        names += [f"a{layer}.h{head}" for head in range(model.cfg.n_heads)]
        names.append(f"m{layer}")
    return names


def locate(component: str) -> tuple[str, tuple]:
    """Return the hook point that holds a component's value, and the value's index in that activation.

    A head's value is its z, before W_O. In compatibility mode, as in the paper, z has no value bias.
    """
    if component == "input":
        return "blocks.0.hook_resid_pre", (...,)
    layer, _, head = component[1:].partition(".h")
    if head:
        return f"blocks.{layer}.attn.hook_z", (..., int(head), slice(None))
    return f"blocks.{layer}.hook_mlp_out", (...,)


@torch.no_grad()
def values(model: Model, tokens: Tensor) -> dict[str, Tensor]:
    """Return each component's `[batch, position, width]` value A(x)."""
    places = {component: locate(component) for component in components(model)}
    _, cache = model.run_with_cache(tokens, names_filter=[point for point, _ in places.values()])
    return {component: cache[point][index] for component, (point, index) in places.items()}


def replace(value: Tensor, replacement: Tensor) -> Tensor:
    """Return a `[batch, position, width]` value with the replacement at every position but 0."""
    positions = torch.arange(value.shape[1], device=value.device)
    slots = positions.clamp(max=replacement.shape[-2] - 1)
    return torch.where(positions[:, None] > 0, replacement[..., slots, :], value)


def ablation_hooks(component: str, replacement: Tensor) -> list[Hook]:
    """Return hooks that set the component's value to the replacement, and change nothing else."""
    point, index = locate(component)

    def ablate(activation: Tensor, hook: Any) -> Tensor:
        ablated = activation.clone()
        ablated[index] = replace(activation[index], replacement)
        return ablated

    return [(point, ablate)]


def mean_values(model: Model, batches: Sequence[Tensor], slots: int | None = None) -> dict[str, Tensor]:
    """Return each component's `[slot, width]` mean over the prompts.

    By default there is a slot for each token of the shortest prompt. Two slots give one shared vector.
    """
    slots = slots or min(tokens.shape[1] for tokens in batches)
    sums: dict[str, Any] = defaultdict(float)
    counts: Any = 0
    for tokens in batches:
        slot_of_position = torch.arange(tokens.shape[1], device=tokens.device).clamp(max=slots - 1)
        in_slot = torch.eye(slots, device=tokens.device)[:, slot_of_position]  # [slot, position]
        counts += len(tokens) * in_slot.sum(1, keepdim=True)
        for component, value in values(model, tokens).items():
            sums[component] += in_slot @ value.sum(0)
    return {component: total / counts for component, total in sums.items()}


def draw_donors(tokens: Tensor, batches: Sequence[Tensor], generator: Generator | None = None) -> Tensor:
    """Draw another prompt for each prompt, and pad it on the left with BOS or cut it to the same length."""
    pool = [prompt for batch in batches for prompt in batch.tolist()]
    donors = []
    for prompt in tokens.tolist():
        others = [other for other in pool if other != prompt]
        donor = others[torch.randint(len(others), (), generator=generator)]
        padding = [prompt[0]] * (len(prompt) - len(donor))
        donors.append(padding + donor[: len(prompt)])
    return tokens.new_tensor(donors)


def optimal_constant(
    model: Model, batches: Sequence[Tensor], component: str, steps: int = 10_000, rate: float = 0.002
) -> Tensor:
    """Fit a* = argmin over a of E KL(M(X) ‖ M(X) with the component set to a), by Adam from the mean."""

    def loss(constant: Tensor, tokens: Tensor) -> Tensor:
        return gaps(model, tokens, ablation_hooks(component, constant))

    return minimize(loss, mean_values(model, batches)[component], batches, steps, rate)


def six_replacements(
    model: Model,
    component: str,
    tokens: Tensor,
    counterfactuals: Tensor,
    train: Sequence[Tensor],
    train_counterfactuals: Sequence[Tensor],
    steps: int = 10_000,
    generator: Generator | None = None,
) -> dict[str, Tensor]:
    """Return each method's replacement for the component on `tokens`.

    Given the prompt's length, all but "cf" are independent of the prompt: they are total ablations.
    """
    mean = mean_values(model, train)[component]
    return {
        "zero": torch.zeros_like(mean),
        "mean": mean,
        "resample": values(model, draw_donors(tokens, train, generator))[component],
        "cf_mean": mean_values(model, train_counterfactuals)[component],
        "optimal": optimal_constant(model, train, component, steps),
        "cf": values(model, counterfactuals)[component],
    }


# 3. Circuits: ablate edges, and search for a few that are enough to keep.
#
# An edge such as "m0->a9.h6<q>" runs from a component to a later reader of the residual stream: a head's q, k
# or v, an MLP, or the logits. It carries α · (the source's value) + (1 − α) · (the source's replacement).


def head_inputs(model: Model, layer: int, port: str) -> list[str]:
    """Name a layer's inputs at port q, k or v. Heads that share keys and values go by the first one."""
    n_heads = model.cfg.n_heads
    n_inputs = n_heads if port == "q" else model.cfg.n_key_value_heads or n_heads
    return [f"a{layer}.h{head}<{port}>" for head in range(0, n_heads, n_heads // n_inputs)]


def edges(model: Model) -> list[str]:
    """List every edge. GPT-2 small has 32,491."""
    sources = components(model)
    names = []
    for layer in range(model.cfg.n_layers):
        before_heads = sources[: sources.index(f"a{layer}.h0")]
        before_mlp = before_heads if model.cfg.parallel_attn_mlp else sources[: sources.index(f"m{layer}")]
        inputs = [name for port in "qkv" for name in head_inputs(model, layer, port)]
        names += [f"{source}->{name}" for name in inputs for source in before_heads]
        names += [f"{source}->m{layer}" for source in before_mlp]
    return names + [f"{source}->logits" for source in sources]


@contextmanager
def separate_inputs(model: Model) -> Iterator[None]:
    """Give each q, k, v and MLP a copy of the residual stream to hook, until the block is left."""
    was_split = model.cfg.use_split_qkv_input
    had_mlp_in = model.cfg.use_hook_mlp_in
    try:
        model.set_use_split_qkv_input(True)
        model.set_use_hook_mlp_in(True)
        yield
    finally:
        model.set_use_split_qkv_input(was_split)
        model.set_use_hook_mlp_in(had_mlp_in)


def predict_with_edges(
    model: Model, tokens: Tensor, alpha: Mapping[str, Tensor | float], replacements: Mapping[str, Tensor]
) -> Tensor:
    """Return the next token's log-probabilities when each edge keeps the share α of its source's value.

    `alpha` maps an edge to one share, or to one for each prompt. An edge that it leaves out is kept.
    A replacement takes gradient only through edges with α = 0, since a partly kept edge would bias it.
    """
    w_o = model.W_O
    changes = {}  # what ablating an edge from each source adds to its reader's stream
    gradient_paths = {}  # zeros, through which gradient reaches each source's replacement

    def written(source: str, value: Tensor) -> Tensor:
        layer, _, head = source[1:].partition(".h")
        return value @ w_o[int(layer), int(head)] if head else value

    def record(activation: Tensor, hook: Any, source: str) -> None:
        value = activation[locate(source)[1]]
        fixed = replacements[source].detach()
        changes[source] = written(source, replace(value, fixed) - value)
        gradient_paths[source] = written(
            source, replace(torch.zeros_like(value), replacements[source] - fixed)
        )

    def read(stream: Tensor, hook: Any, reader: str) -> Tensor:
        for source in changes:
            edge = f"{source}->{reader}"
            if edge in alpha:
                share = torch.as_tensor(alpha[edge]).to(stream).reshape(-1, 1, 1)
                stream = stream + (1 - share) * changes[source] + (share == 0) * gradient_paths[source]
        return stream

    def read_heads(streams: Tensor, hook: Any, readers: list[str]) -> Tensor:
        return torch.stack([read(streams[:, :, i], hook, reader) for i, reader in enumerate(readers)], dim=2)

    ablated_sources = dict.fromkeys(edge.partition("->")[0] for edge in alpha)
    hooks: list[Hook] = [(locate(source)[0], partial(record, source=source)) for source in ablated_sources]
    for layer in range(model.cfg.n_layers):
        for port in "qkv":
            readers = head_inputs(model, layer, port)
            hooks.append((f"blocks.{layer}.hook_{port}_input", partial(read_heads, readers=readers)))
        hooks.append((f"blocks.{layer}.hook_mlp_in", partial(read, reader=f"m{layer}")))
    hooks.append((f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", partial(read, reader="logits")))
    with separate_inputs(model):
        return predict(model, tokens, hooks)


def edge_gaps(
    model: Model, tokens: Tensor, alpha: Mapping[str, Tensor | float], replacements: Mapping[str, Tensor]
) -> Tensor:
    """Return KL(full model ‖ model with those shares on its edges) for each prompt."""
    full = predict(model, tokens).detach()
    return kl_divergence(full, predict_with_edges(model, tokens, alpha, replacements))


def sample_alpha(theta: Tensor, noise: Tensor) -> Tensor:
    """Turn `[batch, edge]` uniform noise into shares, for edges that are to be kept with probability θ.

    With w = θ(1 − θ), α is 1 with probability θ − w/2, uniform on (0, 1) with probability w, and else 0.
    """
    return (0.5 + (theta - noise) / (theta * (1 - theta))).clamp(0, 1)


def ugs_gradient(alpha: Tensor, slopes: Tensor) -> Tensor:
    """Estimate the loss's gradient in each edge's logit, from `[batch, edge]` shares α and slopes ∂L/∂α.

    This is uniform gradient sampling (UGS). Over a uniform α, the mean of ∂L/∂α is L(kept) − L(ablated),
    which is the gradient in θ. The chain rule asks for the factor dθ/dlogit = w, and α is uniform with
    just that probability. So E[∂L/∂α · 1(0 < α < 1)] = w · (L(kept) − L(ablated)).
    """
    uniform = (alpha > 0) & (alpha < 1)
    return (slopes * uniform).mean(0)


@torch.enable_grad()
def find_circuit(
    model: Model,
    batches: Sequence[Tensor],
    edge_cost: float,
    steps: int = 6_000,
    rate: float = 0.1,
    constant_rate: float = 0.002,
    generator: Generator | None = None,
) -> tuple[list[str], dict[str, Tensor]]:
    """Minimise Δ + λ · (number of edges) by UGS, where λ is `edge_cost`. Return the edges and the constants.

    An edge is in the circuit if it ends with θ = sigmoid(logit) > ½. Each source has one constant, which
    starts at its mean and is trained along with the logits.
    """
    names = edges(model)
    logits = torch.ones(len(names), device=batches[0].device)
    constants = {source: mean.requires_grad_() for source, mean in mean_values(model, batches, 2).items()}
    edge_adam = torch.optim.Adam([logits], lr=rate, betas=(0.9, 0.995))
    constant_adam = torch.optim.Adam(constants.values(), lr=constant_rate)
    for tokens in islice(cycle(batches), steps):
        theta = logits.sigmoid()
        noise = torch.rand(len(tokens), len(names), generator=generator).to(theta)
        alpha = sample_alpha(theta, noise).requires_grad_()
        losses = edge_gaps(model, tokens, dict(zip(names, alpha.T, strict=True)), constants)
        slopes, *gradients = torch.autograd.grad(losses.sum(), [alpha, *constants.values()])
        logits.grad = ugs_gradient(alpha, slopes) + edge_cost * theta * (1 - theta)
        for constant, gradient in zip(constants.values(), gradients, strict=True):
            constant.grad = gradient / len(tokens)
        edge_adam.step()
        constant_adam.step()
    circuit = [name for name, logit in zip(names, logits.tolist(), strict=True) if logit > 0]
    return circuit, {source: constant.detach() for source, constant in constants.items()}


# 4. Causal tracing: corrupt a fact's subject, restore some layers, and see how much of the answer returns.


def lost_probability(
    model: Model,
    tokens: Tensor,
    subject: Sequence[int],
    corrupt: Callable[[Tensor], Tensor],
    site: str = "attn",
    position: str = "last",
    layers: Sequence[int] = (),
) -> Tensor:
    """Return max(0, p_clean − p) for each prompt, where p is the probability of the clean run's top token.

    `corrupt` changes the `[batch, subject, d_model]` token embeddings at the positions `subject`. In
    `layers`, the output of `site` ("attn" or "mlp") is restored to the clean run's at `position`.
    """
    subject = list(subject)
    restored = {"last": [-1], "last_subject": subject[-1:], "all_subject": subject}[position]
    points = [f"blocks.{layer}.hook_{site}_out" for layer in layers]
    with torch.no_grad():
        logits, clean = model.run_with_cache(tokens, names_filter=points)
    p_clean, answers = logits[:, -1].softmax(-1).max(-1, keepdim=True)

    def corrupt_subject(embeddings: Tensor, hook: Any) -> Tensor:
        corrupted = embeddings.clone()
        corrupted[:, subject] = corrupt(embeddings[:, subject])
        return corrupted

    def restore(output: Tensor, hook: Any, point: str) -> Tensor:
        output = output.clone()
        output[:, restored] = clean[point][:, restored]
        return output

    hooks: list[Hook] = [(point, partial(restore, point=point)) for point in points]
    p = predict(model, tokens, [("hook_embed", corrupt_subject), *hooks]).gather(-1, answers).exp()
    return (p_clean - p).clamp(min=0)[:, 0]


def add_noise(model: Model, embeddings: Tensor, generator: Generator | None = None) -> Tensor:
    """Corrupt as Meng et al. (2022) do: add noise of 3 times each coordinate's standard deviation."""
    noise = torch.randn(embeddings.shape, generator=generator).to(embeddings)
    return embeddings + 3 * model.W_E.detach().std(0) * noise


def optimal_subject(
    model: Model,
    facts: Sequence[tuple[Tensor, Sequence[int]]],
    site: str = "attn",
    position: str = "last",
    layers: Sequence[int] = (),
    steps: int = 1_000,
    rate: float = 0.001,
) -> Tensor:
    """Fit the `[d_model]` vector that loses the least probability in place of each subject token's embedding.

    `facts` are pairs of `tokens` and `subject`. Each restored window, and restoring nothing, needs a vector
    of its own. To corrupt with it, give `vector.expand_as` to `lost_probability`.
    """

    def loss(vector: Tensor, fact: tuple[Tensor, Sequence[int]]) -> Tensor:
        return lost_probability(model, *fact, vector.expand_as, site, position, layers)

    subject_tokens = torch.cat([tokens[:, list(subject)].flatten() for tokens, subject in facts])
    return minimize(loss, model.W_E[subject_tokens].mean(0), facts, steps, rate)


def indirect_effect(restored: Tensor, corrupted: Tensor) -> Tensor:
    """Return AIE = max(0, 1 − E[lost with the window restored] / E[lost with nothing restored])."""
    return (1 - restored.mean() / corrupted.mean()).clamp(min=0)


# 5. Lenses: predict the model's output from h, the `[batch, d_model]` stream that enters a layer.


@torch.no_grad()
def last_activations(model: Model, tokens: Tensor, point: str) -> Tensor:
    """Return `[layer, batch, d_model]` activations at the last token, of a point such as "hook_resid_pre"."""
    points = [f"blocks.{layer}.{point}" for layer in range(model.cfg.n_layers)]
    _, cache = model.run_with_cache(tokens, names_filter=points)
    return torch.stack([cache[name][:, -1] for name in points])


def logit_lens(model: Model, stream: Tensor) -> Tensor:
    """Return the log-probabilities that the model's final norm and unembedding read from h."""
    return model.unembed(model.ln_final(stream)).log_softmax(-1)


def tuned_lens(model: Model, weights: Tensor, stream: Tensor) -> Tensor:
    """Read h + hW + b (Belrose et al. 2023). `weights` is `[d_model + 1, d_model]`: W, and then b."""
    return logit_lens(model, stream + stream @ weights[:-1] + weights[-1])


def attention_lens(model: Model, outputs: Tensor, stream: Tensor) -> Tensor:
    """Run h through the last `len(outputs)` blocks, with their real MLPs and `outputs` for their attention's.

    `outputs` is `[layer, d_model]` or `[layer, batch, d_model]`. Without attention no position sees another,
    so a run on any one token will do, once h takes the place of its stream.
    """

    def overwrite(activation: Tensor, hook: Any, value: Tensor) -> Tensor:
        return value[..., None, :].expand_as(activation).clone()

    first = model.cfg.n_layers - len(outputs)
    hooks: list[Hook] = [(f"blocks.{first}.hook_resid_pre", partial(overwrite, value=stream))]
    for layer, output in enumerate(outputs, first):
        hooks.append((f"blocks.{layer}.hook_attn_out", partial(overwrite, value=output)))
    return predict(model, stream.new_zeros(len(stream), 1, dtype=torch.long), hooks)


def lens_gaps(model: Model, tokens: Tensor, layer: int, lens: Callable[[Tensor], Tensor]) -> Tensor:
    """Return KL(model ‖ lens) for each prompt, where the lens reads the stream that enters `layer`."""
    stream = last_activations(model, tokens, "hook_resid_pre")[layer]
    return kl_divergence(predict(model, tokens).detach(), lens(stream))


def five_lenses(
    model: Model,
    batches: Sequence[Tensor],
    layer: int,
    donors: Tensor,
    steps: int = 30_000,
    rate: float = 0.001,
) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return each lens at `layer`, as a function of h. `donors` holds another prompt for each one to be read.

    The tuned lens starts as the logit lens, and optimal constant attention (OCA) starts as the mean lens.
    """

    def fit(lens: Callable[[Model, Tensor, Tensor], Tensor], start: Tensor) -> Tensor:
        def loss(parameter: Tensor, tokens: Tensor) -> Tensor:
            return lens_gaps(model, tokens, layer, partial(lens, model, parameter))

        return minimize(loss, start, batches, steps, rate)

    def attention_outputs(tokens: Tensor) -> Tensor:
        return last_activations(model, tokens, "hook_attn_out")[layer:]

    means = torch.cat([attention_outputs(tokens) for tokens in batches], dim=1).mean(1)
    zeros = means.new_zeros(model.cfg.d_model + 1, model.cfg.d_model)
    return {
        "logit": partial(logit_lens, model),
        "tuned": partial(tuned_lens, model, fit(tuned_lens, zeros)),
        "mean": partial(attention_lens, model, means),
        "resample": partial(attention_lens, model, attention_outputs(donors)),
        "oca": partial(attention_lens, model, fit(attention_lens, means)),
    }
