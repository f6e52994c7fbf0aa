"""Twenty queries after one prefix on GPT-2 small: shared keys and values against whole prompts."""

import time

import torch

import optablate_lite as oa
from optablate_lite.engine.models import checked_engine
from optablate_lite.lenses.elicitation import last_streams


@torch.no_grad()
def test_a_shared_prefix_against_whole_prompts(gpt2):
    engine, prompts = checked_engine(gpt2), [prompt.tokens for prompt in oa.ioi(gpt2).train[:29]]
    prefix, queries = sum((p[1:] for p in prompts[1:9]), prompts[0]), [p[1:] for p in prompts[9:]]
    began = time.perf_counter()
    ours, middle = engine.log_probs(last_streams(engine, prefix, queries)[-1]), time.perf_counter()
    finals = [last_streams(engine, prefix[:1], [prefix[1:] + query])[-1] for query in queries]
    whole, end = engine.log_probs(torch.cat(finals)), time.perf_counter()
    print(f"\n{len(prefix)} tokens. Whole prompts: {end - middle:.1f} s. Shared: {middle - began:.1f} s.")
    assert torch.allclose(ours, whole, atol=1e-3)
    assert torch.allclose(
        ours[0], gpt2(torch.tensor([prefix + queries[0]]))[0, -1].log_softmax(-1), atol=1e-3
    )
