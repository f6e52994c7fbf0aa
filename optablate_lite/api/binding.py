"""Ties a run's replacements to a live model, so that they can become hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from optablate_lite.ablation.hooks import cache_guard, constant_hooks, donor_hooks, token_guard
from optablate_lite.ablation.methods import RandomDonor
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.clean import AnyEngine
from optablate_lite.engine.components import Component
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.models import checked_engine, describe, require_usable, same_model
from optablate_lite.engine.plain import Hooks, PlainEngine
from optablate_lite.engine.targets import Member, Target, members, parse_target
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.runs.files import Manifest
from optablate_lite.tasks.encoder import Encoder
from optablate_lite.tasks.samples import describe_task, mean_prompts, without_strays
from optablate_lite.tasks.task import Prompt, Task


@dataclass(frozen=True)
class Binding:
    """Without a model, hooks assume compatibility mode. Without a task, only constants have hooks."""

    manifest: Manifest
    model: Model = None
    value_biases: Sequence[Tensor] = ()
    task: Task | None = None

    @default_torch_state()
    def hooks(self, key: str, constant: NDArray[np.float32] | None) -> Hooks:
        """The hooks for `component/method`, after those that check what the model is run on."""
        name, method = key.split("/")
        parts = members(targets_of(self.manifest)[name])
        ran_on_engine = not self.manifest["options"].get("plain_hooks")
        hooks = token_guard(self.bos) + cache_guard(has_attention=ran_on_engine)
        if constant is None:
            for part in parts:
                hooks += self._donor_hooks(part, method)
            return hooks
        widths = self.manifest["options"].get("widths", {name: constant.shape[1]})
        values = torch.tensor(constant).split([widths[str(part)] for part in parts], dim=1)
        for part, value in zip(parts, values, strict=True):
            hooks += constant_hooks(part, value, self._bias(part), bos_known=self.bos is not None)
        return hooks

    @cached_property
    def bos(self) -> int | None:
        """The id of the BOS token. A manifest may lack it, and then only the model's tokeniser can tell."""
        bos: int | None = self.manifest["model"].get("bos")
        if bos is None and self.model is not None and self.model.tokenizer is not None:
            return Encoder(self.model).bos
        return bos

    def _bias(self, part: Member) -> Tensor | None:
        if self.value_biases and isinstance(part, Component) and part.head is not None:
            return self.value_biases[part.layer][part.head]
        return None

    def _donor_hooks(self, part: Member, method: str) -> Hooks:
        if self.manifest["options"].get("plain_hooks") or not isinstance(part, Component):
            raise ValueError(
                f"Hooks for {method!r} run other prompts on the engine, which this run could not use."
            )
        if self.task is None:
            raise ValueError(
                f"Hooks for {method!r} run other prompts. Give `load_run` the model and the task."
            )
        return donor_hooks(self.engine, part, self._donor(self.task, method), self._bias(part))

    @cached_property
    def engine(self) -> Engine:
        """A second copy of the weights, so it is made only when a hook or a lens needs it."""
        with default_torch_state():
            return Engine(self.model)

    def _donor(self, task: Task, method: str) -> Callable[[Tokens], Tokens]:
        samples, tokenizer = self.manifest["samples"], task.encoder.tokenizer
        usual = without_strays(task) if "strays" in samples else task
        pool = mean_prompts(usual, samples["means"])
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


def targets_of(manifest: Manifest) -> dict[str, Target]:
    """What an ablation run replaced, by name."""
    return {name: target for name in manifest["options"]["components"] if (target := parse_target(name))}


def engine_of(manifest: Manifest, model: Model) -> AnyEngine:
    """Of the kind that made the run."""
    if not manifest["options"].get("plain_hooks"):
        return checked_engine(model)
    require_usable(model)
    return PlainEngine(model, list(targets_of(manifest).values()))


@default_torch_state()
def bind(manifest: Manifest, model: Model, task: Task | None, engine: AnyEngine | None = None) -> Binding:
    """Refuses a model or a task other than the run's."""
    engine = engine or engine_of(manifest, model)
    if not same_model(ours := describe(engine), manifest["model"]):
        raise ValueError(
            f"This run was made with {manifest['model']['name']}, and {ours['name']} has other weights."
        )
    if task is not None and describe_task(task)["sha256"] != manifest["data"]["sha256"]:
        raise ValueError("This run was made with other prompts, or with the same prompts and another seed.")
    blocks = engine.weights.blocks if isinstance(engine, Engine) else ()
    return Binding(manifest, model, [block.value_bias for block in blocks], task)
