"""Ties a run's replacements to a live model, so that they can become hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optablate_lite.ablation.hooks import Hooks, constant_hooks, donor_hooks
from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.components import parse_component
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine, describe, same_model
from optablate_lite.engine.weights import Model
from optablate_lite.runs.files import Manifest
from optablate_lite.tasks.samples import describe_task, mean_prompts
from optablate_lite.tasks.task import Prompt, Task


@dataclass(frozen=True)
class Binding:
    """Without a model, hooks assume compatibility mode. Without a task, only constants have hooks."""

    model: Model = None
    value_biases: Sequence[Tensor] = ()
    task: Task | None = None
    manifest: Manifest = field(default_factory=dict)

    def hooks(self, key: str, constant: NDArray[np.float32] | None) -> Hooks:
        name, method = key.split("/")
        component = parse_component(name)
        assert component is not None
        known = component.head is not None and self.value_biases
        bias = self.value_biases[component.layer][component.head] if known else None
        if constant is not None:
            return constant_hooks(component, torch.tensor(constant), bias)
        if self.task is None:
            raise ValueError(
                f"Hooks for {method!r} run other prompts. Give `load_run` the model and the task."
            )
        return donor_hooks(self.engine, component, self._donor(self.task, method), bias)

    @cached_property
    def engine(self) -> Engine:
        """A second copy of the weights, so it is made only when a hook or a lens needs it."""
        return Engine(self.model)

    def _donor(self, task: Task, method: str) -> Callable[[Tokens], Tokens]:
        samples, tokenizer = self.manifest["samples"], task.encoder.tokenizer
        pool = mean_prompts(task, samples["means"])
        resample = RandomDonor([prompt.tokens for prompt in pool], self.manifest["seed"])
        listed = [*pool, *task.validation[: samples["validation"]], *task.test[: samples["test"]]]
        twins: Mapping[Tokens, Tokens | None] = {prompt.tokens: prompt.counterfactual for prompt in listed}

        def donor(tokens: Tokens) -> Tokens:
            while len(tokens) > 1 and tokens[-1] in (tokenizer.pad_token_id, task.encoder.bos):
                tokens = tokens[:-1]
            text = tokenizer.decode(tokens[1:])
            if method == "resample":
                return resample(Prompt(text, tokens))
            if (twin := twins.get(tokens)) is None:
                raise ValueError(f"{text!r} is not a prompt of this run, so it has no counterfactual.")
            return twin

        return donor


def bind(manifest: Manifest, model: Model, task: Task | None, engine: Engine | None = None) -> Binding:
    """Refuses a model or a task other than the run's."""
    engine = engine or checked_engine(model)
    if not same_model(ours := describe(engine), manifest["model"]):
        raise ValueError(
            f"This run was made with {manifest['model']['name']}, and {ours['name']} has other weights."
        )
    if task is not None and describe_task(task)["sha256"] != manifest["data"]["sha256"]:
        raise ValueError("This run was made with other prompts, or with the same prompts and another seed.")
    return Binding(model, [block.value_bias for block in engine.weights.blocks], task, manifest)
