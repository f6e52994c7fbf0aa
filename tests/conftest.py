"""Tiny random models, which load as real ones do: from a folder, through TransformerLens."""

from functools import cache

import pytest

import optablate_lite as oa

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 48}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2},
}
# Heads that together are wider than the stream, and a window that most prompts outgrow.
WIDE_AND_SLIDING = ARCHITECTURES["llama"] | {"head_dim": 12, "sliding_window": 5}
GEMMA = WIDE_AND_SLIDING | {
    "query_pre_attn_scalar": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
OTHERS = {
    "qwen2": ARCHITECTURES["llama"],
    "mistral": ARCHITECTURES["llama"] | {"sliding_window": 5},
    "qwen3": WIDE_AND_SLIDING | {"use_sliding_window": True, "max_window_layers": 1},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},  # low enough to matter
    "gemma3_text": GEMMA,
    "olmo2": ARCHITECTURES["llama"],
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
    monkeypatch.setattr("optablate_lite.engine.kv_cache._FEW_KEYS", request.param)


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

    from optablate_lite import minimal

    @torch.no_grad()
    def hooked_gaps(model, prompts, hooks):
        batches = [torch.tensor([prompt.tokens], device=model.cfg.device) for prompt in prompts]
        return [minimal.gaps(model, tokens, hooks).item() for tokens in batches]

    return hooked_gaps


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
def small_budget():
    """Adds the budget "test" for the whole session."""
    from small_budgets import APPLICATIONS

    with pytest.MonkeyPatch.context() as patch:
        for application in APPLICATIONS:
            known, budget = application()
            patch.setitem(known, "test", budget)
        yield "test"
