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


@cache
def tiny_tokenizer():
    """Byte-level, so it reads any text, and with a token for each of IOI's words."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from optablate_lite.tasks.ioi import WORDS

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
        config = AutoConfig.for_model(architecture, **SIZES, **tokens, **ARCHITECTURES[architecture])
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
            tokens = torch.tensor([prompt.tokens])
            full = model(tokens)[0, -1].double().log_softmax(-1)
            ablated = model.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].double().log_softmax(-1)
            gaps.append(float(full.exp() @ (full - ablated)))
        return gaps

    return hooked_gaps


@pytest.fixture(scope="session")
def small_budget():
    """Adds the budget "test" for the whole session."""
    from optablate_lite.optimize.loop import Schedule
    from optablate_lite.runs.budgets import ABLATION, AblationBudget

    steps = Schedule(4, check_every=2, averaged=True), Schedule(6, check_every=3)
    ABLATION["test"] = AblationBudget("test", 30, 15, 6, "fast", 90, 0.0, *steps)
    yield "test"
    del ABLATION["test"]
