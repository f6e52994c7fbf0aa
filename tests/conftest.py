"""Tiny random models, which load as real ones do: from a folder, through TransformerLens."""

from functools import cache, partial

import pytest

import optablate_lite as oa

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 48}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2},
}
OTHERS = {
    "qwen2": ARCHITECTURES["llama"],
    "mistral": ARCHITECTURES["llama"] | {"sliding_window": 40},
    "bloom": {},  # whose attention the engine does not have
}


@cache
def tiny_tokenizer():
    """Byte-level, so it reads any text, and with a token for each of IOI's words."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from optablate_lite.data.ioi import WORDS

    texts = [
        *WORDS["templates"],
        *(f" {word}" for kind in ("names", "places", "objects") for word in WORDS[kind]),
    ]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False)
    special = dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>")
    return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, **special)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    @cache
    def save(architecture="gpt2", seed=0):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        tokenizer = tiny_tokenizer()
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
        config = AutoConfig.for_model(
            architecture, **SIZES, **tokens, **(ARCHITECTURES | OTHERS)[architecture]
        )
        model, generator = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(seed)
        for (
            name,
            parameter,
        ) in model.named_parameters():  # biases and norms too, so that folding them is tested
            scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.data = scale + 0.2 * torch.randn(parameter.shape, generator=generator)
        folder = tmp_path_factory.mktemp("models") / f"tiny-{architecture}-{seed}"
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def load(model_folder):
    """`raw` gives the model as a user might load it, without compatibility mode."""

    @cache
    def load(architecture="gpt2", raw=False, seed=0):
        from transformer_lens.model_bridge import TransformerBridge

        folder = model_folder(architecture, seed)
        if raw:
            return TransformerBridge.boot_transformers(str(folder), device="cpu").eval()
        return oa.load_model(folder, "cpu")

    return load


@pytest.fixture(params=[0, 10**6], ids=["grid", "mask"])
def either_attention(request, monkeypatch):
    monkeypatch.setattr("optablate_lite.engine.suffixes._FEW", request.param)


@pytest.fixture(scope="session")
def model(load):
    return load()


@pytest.fixture(
    scope="session",
    params=[(architecture, raw) for architecture in ARCHITECTURES for raw in (False, True)],
    ids=lambda param: f"{param[0]}-{'raw' if param[1] else 'compatible'}",
)
def any_model(request, load):
    return load(*request.param)


@pytest.fixture(scope="session")
def task(model):
    return oa.ioi(model)


@pytest.fixture(scope="session")
def engine(model):
    from optablate_lite.engine.models import checked_engine

    return checked_engine(model)


@pytest.fixture(scope="session")
def gpt2():
    return oa.load_model("gpt2", "cpu")


@pytest.fixture(scope="session")
def hooked_gaps():
    """KL on each prompt by plain TransformerLens, one prompt at a time."""
    import torch

    @torch.no_grad()
    def hooked_gaps(model, prompts, hooks):
        gaps = []
        for prompt in prompts:
            tokens = torch.tensor([prompt.tokens], device=model.cfg.device)
            full = model(tokens)[0, -1].double().log_softmax(-1)
            ablated = model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].double().log_softmax(-1)
            gaps.append(float(full.exp() @ (full - ablated)))
        return gaps

    return hooked_gaps


@pytest.fixture(scope="session")
def edge_by_edge():
    """Log-probabilities from plain TransformerLens hooks, which take one edge at a time.

    `alpha` maps edge names to shares, and `replaced` each source to what it writes, `[position, d_model]`.
    """
    import torch

    def run(model, tokens, alpha, replaced):
        written, last = {}, model.cfg.n_layers - 1

        def save(activation, hook, name):
            written[name] = activation[0]

        def save_heads(z, hook, layer):
            for head in range(model.cfg.n_heads):
                written[f"a{layer}.h{head}"] = z[0, :, head] @ model.W_O[layer, head]

        def read(stream, destination):
            for source, value in written.items():
                if (edge := f"{source}->{destination}") in alpha:
                    change = (1 - alpha[edge]) * (replaced[source] - value)
                    stream = stream + change * (torch.arange(len(tokens)) > 0)[:, None]
            return stream

        def read_heads(streams, hook, layer, port):
            group = model.cfg.n_heads // streams.shape[2]  # of heads that share keys and values
            names = [f"a{layer}.h{head}<{port}>" for head in range(0, model.cfg.n_heads, group)]
            return torch.stack(list(map(read, streams.unbind(2), names)), dim=2)

        hooks = [("blocks.0.hook_resid_pre", partial(save, name="input"))]
        for layer in range(last + 1):
            at = f"blocks.{layer}"
            hooks += [(f"{at}.hook_{x}_input", partial(read_heads, layer=layer, port=x)) for x in "qkv"]
            hooks += [
                (f"{at}.attn.hook_z", partial(save_heads, layer=layer)),
                (f"{at}.hook_mlp_in", lambda stream, hook, name=f"m{layer}": read(stream, name)),
                (f"{at}.hook_mlp_out", partial(save, name=f"m{layer}")),
            ]
        hooks.append((f"blocks.{last}.hook_resid_post", lambda stream, hook: read(stream, "logits")))
        model.set_use_split_qkv_input(True)
        model.set_use_hook_mlp_in(True)
        try:
            logits = model.run_with_hooks(torch.tensor([tokens]), fwd_hooks=hooks)
        finally:
            model.set_use_split_qkv_input(False)
            model.set_use_hook_mlp_in(False)
        return logits[0, -1].log_softmax(-1), written

    return run


@pytest.fixture(scope="session")
def facts_of():
    """Facts that a random model knows: the answer is whatever it predicts, where that is a word."""
    import itertools

    from optablate_lite.data.ioi import WORDS

    templates = [
        "{} went to the",
        "Then, {} gave a",
        "When the friends and {} had a lot of fun at",
        "The {} said",
    ]

    @cache
    def facts_of(model, count=80):
        facts, names, task = [], WORDS["names"], oa.ioi(model)
        for subject, template in itertools.product(
            [*names[:20], *map(" ".join, itertools.pairwise(names))], templates
        ):
            word = model.tokenizer.decode(
                model(task.tokenize(prompt := template.format(subject)))[0, -1].argmax()
            )
            if word[0] == " " and word[1:].isalpha() and len(model.tokenizer.tokenize(word)) == 1:
                facts.append((prompt, subject, word[1:]))
            if len(facts) == count:
                break
        return facts

    return facts_of


@pytest.fixture(scope="session")
def documents(task):
    return [". ".join(prompt.text for prompt in task.train[i : i + 8]) for i in range(0, 400, 8)]


@pytest.fixture(scope="session")
def hooked_loss():
    """max(0, p_clean − p) by plain TransformerLens. `corrupt` changes the subject's token embeddings."""
    import torch

    @torch.no_grad()
    def hooked_loss(model, fact, corrupt, site="attn", position="last", layers=()):
        tokens, subject = torch.tensor([fact.tokens], device=model.cfg.device), list(fact.subject)
        at = {"last": [-1], "last_subject": subject[-1:], "all_subject": subject}[position]
        names = [f"blocks.{layer}.hook_{site}_out" for layer in layers]
        logits, cache = model.run_with_cache(tokens, names_filter=names)

        def embed(embeddings, hook):
            embeddings = embeddings.clone()
            embeddings[0, subject] = corrupt(embeddings[0, subject])
            return embeddings

        def restore(output, hook, name):
            output = output.clone()
            output[0, at] = cache[name][0, at]
            return output

        hooks = [("hook_embed", embed), *((name, partial(restore, name=name)) for name in names)]
        p = [
            x[0, -1].softmax(-1)[fact.answer] for x in (logits, model.run_with_hooks(tokens, fwd_hooks=hooks))
        ]
        return max(0, float(p[0] - p[1]))

    return hooked_loss


@pytest.fixture(scope="session")
def small_budget():
    """Adds the budget "test" for the whole session."""
    from dataclasses import replace

    from optablate_lite.optimize.loop import Schedule
    from optablate_lite.runs import budgets
    from optablate_lite.tracing.oat import VectorFit

    steps, quick = (
        (Schedule(4, check_every=2, averaged=True), Schedule(6, check_every=3)),
        budgets.CIRCUITS["quick"],
    )
    gates = {
        k: replace(v, steps=4, check_every=2, prompts=5, warm_up=min(v.warm_up, 1))
        for k, v in quick.gates.items()
    }
    constants = replace(quick.constants, schedule=steps[0], prompts=5)
    fits = {k: replace(v, schedule=Schedule(20, 10, True)) for k, v in budgets.LENSES["quick"].fits.items()}
    vectors = VectorFit(steps[1], 0.2, "scaled_adam"), VectorFit(steps[0], 0.012)
    with pytest.MonkeyPatch.context() as patch:
        for known, budget in [
            (budgets.ABLATION, budgets.AblationBudget("test", 30, 15, 6, "fast", 90, 0.0, *steps)),
            (budgets.CIRCUITS, budgets.CircuitBudget("test", 30, 5, 6, 60, 30, 2, gates, constants)),
            (budgets.TRACING, budgets.TracingBudget("test", 70, 10, 12, 2, *vectors)),
            (budgets.LENSES, budgets.LensBudget("test", 130, 24, 256, 10**6, 60, 30, 40, fits, 6, 8)),
            (budgets.ELICITATION, budgets.ElicitBudget("test", prefixes=5, queries=6)),
        ]:
            patch.setitem(known, "test", budget)
        yield "test"
