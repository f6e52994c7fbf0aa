"""Twenty queries after one prefix on GPT-2 small: shared keys and values against whole prompts."""

import time

import torch

import optablate_lite as oa
from optablate_lite import minimal
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses.elicitation import query_streams


@torch.no_grad()
def test_a_shared_prefix_against_whole_prompts(gpt2):
    engine = checked_engine(gpt2)
    prompts = [prompt.tokens for prompt in oa.ioi(gpt2).train[:29]]
    prefix = sum((prompt[1:] for prompt in prompts[1:9]), prompts[0])
    queries = [prompt[1:] for prompt in prompts[9:]]

    began = time.perf_counter()
    shared = engine.log_probs(query_streams(engine, prefix, queries)[-1])
    middle = time.perf_counter()
    finals = [query_streams(engine, prefix[:1], [prefix[1:] + query])[-1] for query in queries]
    whole = engine.log_probs(torch.cat(finals))
    end = time.perf_counter()

    print(f"\n{len(prefix)} tokens. Whole prompts: {end - middle:.1f} s. Shared: {middle - began:.1f} s.")
    assert torch.allclose(shared, whole, atol=1e-3)
    assert torch.allclose(shared[0], minimal.predict(gpt2, torch.tensor([prefix + queries[0]]))[0], atol=1e-3)
