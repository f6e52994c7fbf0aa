"""A finished run's ablations as plain TransformerLens hooks, which refuse a pass that they would get wrong.

A replacement belongs to a position, counted from BOS. So the hooks check the token ids for exactly one BOS,
the attention pattern for a key-value cache, and the target's value at BOS for the right model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from optablate_lite.ablation.manifest import target_of
from optablate_lite.ablation.methods import Constant, Donor, RandomDonor, at_positions
from optablate_lite.ablation.positions import Positions
from optablate_lite.data.encoder import Chat, Encoder
from optablate_lite.data.task import Prompt, Task, mean_prompts, without_strays
from optablate_lite.engine.batch import Tokens, pack
from optablate_lite.engine.directions import Feature
from optablate_lite.engine.plain import Hooks, PaddedValue, replacing, without_dropout
from optablate_lite.engine.targets import CleanRun, Component, HookPoint, Member, members
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.runs.binding import Binding
from optablate_lite.runs.folder import Run

_TOKENS = "embed.hook_in"
_FIRST_PATTERN = "blocks.0.attn.hook_pattern"
_ADVICE = "Use task.tokenize, pad a batch on the right, and use no key-value cache."
_SCALAR_SHARE = 0.01  # of an activation's norm, which sets the scale of one neuron's or direction's rounding


class Running(NamedTuple):
    """One sequence of a forward pass: a prompt, and whatever follows it."""

    prompt: Prompt
    continuation: Tokens


class AblationHooks:
    """Makes the hooks for one `component/method` of a run.

    Args:
        binding: Without one, hooks assume compatibility mode, and only constants have them.
        prompt: Sequences that start with it are taken to be it and a continuation, as in generating.
        spans: By name, the words of spans, for prompts that are not the run's own.
    """

    @default_torch_state()
    def __init__(
        self,
        run: Run,
        binding: Binding | None,
        key: str,
        prompt: str | Chat | None = None,
        spans: Mapping[str, str] | None = None,
    ) -> None:
        name, self._method = key.split("/")
        self._manifest = run.manifest
        self._binding = binding
        self._members = members(target_of(run, name, binding.dictionaries if binding else ()))
        self._encoder = _encoder_of(binding)
        self._spans = {span.strip().lower(): words for span, words in (spans or {}).items()}
        self._bos: int | None = run.manifest["model"].get("bos", self._encoder and self._encoder.bos)
        self._running: dict[Member, list[Running]] = {}

        self._constants: dict[Member, Constant] = {}
        constant = run.contents.arrays["constants"].get(key)
        if constant is None:
            self._require_donors()
        else:
            widths = run.manifest["options"].get("widths", {name: constant.shape[1]})
            split = torch.tensor(constant).split([widths[str(member)] for member in self._members], dim=1)
            self._constants = dict(zip(self._members, split, strict=True))

        self._has_spans = any(isinstance(member.at, str) for member in self._members)
        if (self._has_spans or prompt is not None) and self._encoder is None:
            raise ValueError(f"Hooks for {name} must read their prompts. Give `load_run` the model.")
        self._given = None
        if prompt is not None and self._encoder is not None:
            text = self._encoder.as_text(prompt)
            self._given = self._recognized(self._encoder(text), text).prompt

    def hooks(self) -> Hooks:
        """The hooks that check what the model is run on, and then those that ablate."""
        # Under plain hooks the model may have no attention, so a filter picks that hook point if it is there.
        pattern: Any = _is_first_pattern if self._manifest["options"].get("plain_hooks") else _FIRST_PATTERN
        hooks: Hooks = [(_TOKENS, partial(_check_tokens, self._bos)), (pattern, _check_pattern)]
        if self._has_spans or not self._constants:
            hooks.append((_TOKENS, partial(AblationHooks._watch, self)))
        return hooks + replacing(self._members, self._choose)

    def _watch(self, tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
        """Note which prompts are running, once for each member."""
        running = [self._identified(tuple(sequence)) for sequence in tokens.tolist()]
        self._running = dict.fromkeys(self._members, running)

    def _choose(self, member: Member, activation: Tensor) -> tuple[PaddedValue, Bool[Tensor, "prompt pos"]]:
        """Return the member's replacement, and the tokens that take it."""
        n_prompts, length = activation.shape[:2]
        positions = torch.arange(length, device=activation.device)
        # Taken away, so that a later pass which starts from a residual stream cannot use these prompts.
        running = self._running.pop(member, [])
        if not running and (isinstance(member.at, str) or not self._constants):
            raise ValueError(f"The hooks for {member} need the prompts. Run the model on tokens.")

        if self._constants:
            constant = self._constants[member].to(activation.device)
            value = at_positions(constant, positions).expand(n_prompts, -1, -1)
        else:
            value = self._donated(member, running, length).to(activation.device)
        value = self._in_model_terms(member, value)
        _check_start(member, activation[:, 0].detach(), value[0, 0], bos_known=self._bos is not None)
        return value, self._ablated(member, running, positions).expand(n_prompts, -1)

    def _ablated(self, member: Member, running: Sequence[Running], positions: Tensor) -> Tensor:
        if member.at is None:
            return positions > 0
        if isinstance(member.at, int):
            if member.at >= len(positions):
                raise ValueError(
                    f"The hooks for {member} got prompts that end at position {len(positions) - 1}."
                )
            return positions == member.at
        ablated = torch.zeros(len(running), len(positions), dtype=torch.bool)
        for index, (prompt, _) in enumerate(running):
            if member.at != "last" and member.at not in prompt.spans:
                raise ValueError(
                    f"{prompt.text!r} is not a prompt of this run, so its {member.at} is not known. Name its "
                    f'words, as in spans={{"{member.at}": "Paris"}}.'
                )
            ablated[index, Positions(encoder=self._encoder).span(prompt, member.at)] = True
        return ablated.to(positions.device)

    @default_torch_state()
    @torch.no_grad()
    def _donated(self, member: Member, running: Sequence[Running], length: int) -> PaddedValue:
        """The member's value on each prompt's donor, with the prompt's own continuation after it."""
        assert self._binding is not None
        engine = self._binding.engine
        batch = pack([self._donor(prompt) + continuation for prompt, continuation in running], engine.device)
        values = batch.padded(CleanRun(engine, batch).value(member))
        return torch.cat([values, values[:, -1:].expand(-1, length - values.shape[1], -1)], dim=1)

    def _in_model_terms(self, member: Member, value: Tensor) -> Tensor:
        """Give a head's z its value bias back, where the model has not folded that away as the engine has."""
        biases = self._binding.value_biases if self._binding else ()
        if biases and isinstance(member, Component) and member.head is not None:
            return value + biases[member.layer][member.head].to(value.device)
        return value

    def _identified(self, tokens: Tokens) -> Running:
        """Find the prompt that a padded sequence starts with."""
        assert self._encoder is not None
        if self._given is not None and tokens[: len(self._given.tokens)] == self._given.tokens:
            return Running(self._given, tokens[len(self._given.tokens) :])
        while len(tokens) > 1 and tokens[-1] in (self._encoder.tokenizer.pad_token_id, self._encoder.bos):
            tokens = tokens[:-1]
        return self._recognized(tokens, self._encoder.tokenizer.decode(tokens[1:]))

    def _recognized(self, tokens: Tokens, text: str) -> Running:
        """Take tokens as one of the run's own prompts, perhaps with its answer, or else as a new prompt."""
        prompt = self._own_prompts.get(tokens, Prompt(text, tokens))
        return Running(replace(prompt, spans={**prompt.spans, **self._spans}), tokens[len(prompt.tokens) :])

    @cached_property
    def _own_prompts(self) -> dict[Tokens, Prompt]:
        """The run's prompts, by their tokens alone and with their answers."""
        task = self._binding.task if self._binding else None
        if task is None:
            return {}
        counts = self._manifest["samples"]
        prompts = [
            *self._for_means(task),
            *task.validation[: counts.get("validation", 0)],
            *task.test[: counts["test"]],
        ]
        answered = {
            prompt.tokens + answer: prompt
            for prompt in prompts
            for answer in (prompt.answer_tokens, prompt.answer_tokens[:-1])
        }
        return answered | {prompt.tokens: prompt for prompt in prompts}

    def _for_means(self, task: Task) -> Sequence[Prompt]:
        counts = self._manifest["samples"]
        return mean_prompts(without_strays(task) if "strays" in counts else task, counts.get("means", 0))

    @cached_property
    def _donor(self) -> Donor:
        """The run's own donor."""
        assert self._binding is not None
        assert self._binding.task is not None
        if self._method == "cf":
            return _own_counterfactual
        pool = [prompt.tokens for prompt in self._for_means(self._binding.task)]
        return RandomDonor(pool, self._manifest["seed"])

    def _require_donors(self) -> None:
        method = self._method
        if method not in ("resample", "cf"):
            raise ValueError(
                f"The method {method!r} has no constant, and only resample and cf have other hooks."
            )
        if self._manifest["options"].get("plain_hooks"):
            raise ValueError(
                f"Hooks for {method!r} run other prompts on the engine, which this run could not use."
            )
        if self._binding is None or self._binding.task is None:
            raise ValueError(
                f"Hooks for {method!r} run other prompts. Give `load_run` the model and the task."
            )


@torch.no_grad()
def generate(binding: Binding, hooks: Hooks, prompt: str | Chat, max_new_tokens: int) -> str:
    """Continue a prompt greedily under the hooks, until the model ends its text or has no more room."""
    encoder = Encoder(binding.model)
    tokens = list(encoder(encoder.as_text(prompt)))
    start = len(tokens)
    while len(tokens) < min(start + max_new_tokens, encoder.context):
        with without_dropout(binding.model):
            logits = binding.model.run_with_hooks(
                torch.tensor([tokens], device=encoder.device), fwd_hooks=hooks
            )
        token = int(logits[0, -1].argmax())
        if token in (encoder.tokenizer.eos_token_id, encoder.bos):
            break
        tokens.append(token)
    # Decoded with the prompt, since some tokenisers drop a space at the start of a text.
    before = encoder.tokenizer.decode(tokens[1:start])
    return str(encoder.tokenizer.decode(tokens[1:]))[len(before) :]


def _encoder_of(binding: Binding | None) -> Encoder | None:
    if binding is None or binding.model.tokenizer is None:
        return None
    return Encoder(binding.model)


def _own_counterfactual(prompt: Prompt) -> Tokens:
    if prompt.counterfactual is None:
        raise ValueError(f"{prompt.text!r} is not a prompt of this run, so it has no counterfactual.")
    return prompt.counterfactual


def _check_tokens(bos: int | None, tokens: Int[Tensor, "prompt pos"], hook: Any) -> None:
    first = tokens[:, :1]
    expected = first[0] if bos is None else bos  # whatever BOS is, it is the same in every prompt
    if (first != expected).any():
        raise ValueError(f"A prompt does not start with BOS, so its positions do not fit this run. {_ADVICE}")
    if (tokens[:, 1:2] == first).any():
        raise ValueError(f"A prompt starts with BOS twice, which would shift every position. {_ADVICE}")


def _is_first_pattern(name: str) -> bool:
    return name == _FIRST_PATTERN


def _check_pattern(pattern: Float[Tensor, "prompt head query key"], hook: Any) -> None:
    queries, keys = pattern.shape[-2:]
    if keys != queries:
        raise ValueError(
            f"These tokens continue a key-value cache, so their positions do not fit this run. {_ADVICE}"
        )


def _check_start(member: Member, at_bos: Tensor, expected: Float[Tensor, " width"], bos_known: bool) -> None:
    """Refuse a model other than the run's. The value at BOS shows it, being the same for every prompt."""
    if isinstance(member, Feature):  # an encoder may magnify rounding without limit
        return
    found = member.read(at_bos)
    if found.shape[1] == len(expected):
        error = found.float() - expected
        norm = float(expected.norm())
        if not isinstance(member, Component | HookPoint):
            norm += _SCALAR_SHARE * float(at_bos[0].float().norm())
        elif found.numel() == at_bos.numel() and len(expected) > 1:
            error = error - error.mean(1, keepdim=True)  # only compatibility mode centres an MLP's output
        if error.norm(dim=1).max() <= _allowed_error(at_bos, norm, bos_known):
            return
    cause = "this is another model, or it is not in compatibility mode and `load_run` was not given it"
    if not bos_known:
        cause = f"the prompts do not start with BOS (use task.tokenize), or {cause}"
    raise ValueError(f"The hooks for {member} do not fit this run. Either {cause}.")


def _allowed_error(found: Tensor, norm: float, bos_known: bool) -> float:
    """How far the value at BOS, of this `norm`, may be from the run's.

    On GPT-2, Pythia and SmolLM2, rounding moves it by up to 5e-6 of its norm in fp32, and 0.02 in bf16.
    Another first token may move it by only 2e-4, since a few huge coordinates mark the first position.
    """
    if found.dtype.itemsize < 4 or _autocasts(found.device) or "bf16" in _product_precisions():
        return 0.05 * norm + 0.05
    if bos_known or "tf32" in _product_precisions():
        return 0.01 * norm + 1e-4
    return 1e-4 * norm + 1e-4


def _autocasts(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def _product_precisions() -> set[str]:
    """The precisions in which the caller lets PyTorch multiply fp32 matrices."""
    backends: Any = torch.backends
    return {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
