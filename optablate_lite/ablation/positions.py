"""Which of a prompt's positions are scored and which belong to a span, and batches that know both."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from optablate_lite.arguments import choose
from optablate_lite.data.encoder import Encoder, find_words
from optablate_lite.data.task import Prompt, stable_hash
from optablate_lite.data.text import quote
from optablate_lite.engine.batch import MAX_TOKENS, Batch, Tokens, batch_indices, pack
from optablate_lite.engine.plain import AnyEngine
from optablate_lite.engine.targets import Target, members

SCORE_AT = ("last", "answer", "all")
_MAX_SCORED = 384  # rows of a batch, since each has a whole vocabulary of log-probabilities


@dataclass(frozen=True)
class Positions:
    """How a job lays each prompt out. The default scores the last token, and knows no span."""

    score_at: str = "last"
    spans: tuple[str, ...] = ()  # their names; "last" is the prompt's last token
    encoder: Encoder | None = None  # which finds the spans
    with_answers: bool = False  # whether each answer's tokens are predicted too, for metrics

    @classmethod
    def checked(
        cls, score_at: str, targets: Sequence[Target], encoder: Encoder, prompts: Sequence[Prompt]
    ) -> Self:
        """Lay prompts out for these targets, and refuse any of the `prompts` that lacks what that needs."""
        choose("score_at", score_at, dict.fromkeys(SCORE_AT))
        places = list(dict.fromkeys(member.at for target in targets for member in members(target)))
        positions = cls(score_at, tuple(place for place in places if isinstance(place, str)), encoder)
        furthest = max((place for place in places if isinstance(place, int)), default=0)
        for prompt in prompts:
            positions.require(prompt, furthest)
        return positions

    def require(self, prompt: Prompt, position: int = 0) -> None:
        """Refuse a prompt that lacks this position, a span, or room for an answer that is to be scored."""
        if self.score_at == "answer" and not prompt.answer_tokens:
            raise ValueError(
                f"{_where(prompt)} has no answer, and score_at='answer' needs one for each prompt."
            )
        if position >= len(prompt.tokens):
            raise ValueError(
                f"{_where(prompt)} ends at position {len(prompt.tokens) - 1}, so it has no position "
                f"{position}. Use @last or a span for prompts of mixed length."
            )
        length = len(self.tokens(prompt))
        if self.encoder is not None and length > self.encoder.context:
            raise ValueError(
                f"{_where(prompt)} has {length} tokens with its answer, and the model's context is "
                f"{self.encoder.context}."
            )
        for name in self.spans:
            self.span(prompt, name)

    def tokens(self, prompt: Prompt, donor: Tokens | None = None) -> Tokens:
        """The tokens to run: the prompt's or its `donor`'s, then its answer but for the last token."""
        appends = self.score_at == "answer" or self.with_answers
        return (donor or prompt.tokens) + (prompt.answer_tokens[:-1] if appends else ())

    def in_loss(self, prompt: Prompt) -> range:
        """The positions over which the loss is averaged."""
        last = len(prompt.tokens) - 1
        if self.score_at == "answer":
            return range(last, last + len(prompt.answer_tokens))
        return range(1 if self.score_at == "all" else last, last + 1)

    def scored(self, prompt: Prompt) -> range:
        """The positions whose predictions are needed: those of the loss, and then any more of the answer."""
        return range(self.in_loss(prompt).start, len(self.tokens(prompt)))

    def span(self, prompt: Prompt, name: str) -> list[int]:
        """The positions of one of the prompt's spans."""
        if name == "last":
            return [len(prompt.tokens) - 1]
        span = prompt.spans.get(name)
        if span is None or (isinstance(span, str) and not span.strip()):
            others = ", ".join(["last", *(other for other in prompt.spans if other != name)])
            raise ValueError(f"{_where(prompt)} has no span {name!r}. It has: {others}.")
        if isinstance(span, str):
            found = find_words(prompt.text, span)
            if len(found) != 1:
                times = f"is in it {len(found)} times" if found else "is not among its words"
                raise ValueError(
                    f"{_where(prompt)}: the {name} {quote(span)} {times}, and must be there once."
                )
            (span,) = found
        assert self.encoder is not None
        positions = self.encoder.positions_of(prompt.text, span)
        if not positions or positions[-1] >= len(prompt.tokens):
            raise ValueError(f"{_where(prompt)}: the {name} has no tokens of its own before the answer.")
        return positions

    def mean_scored(self, prompts: Sequence[Prompt]) -> float:
        """How many of a prompt's positions are scored, on average."""
        return sum(len(self.scored(prompt)) for prompt in prompts) / len(prompts)

    def digest(self, prompts: Sequence[Prompt]) -> str:
        """A hash of where the spans are, so that a folder is not reused after they have changed."""
        return f"{stable_hash([[self.span(prompt, name) for name in self.spans] for prompt in prompts]):016x}"

    def batches(
        self, engine: AnyEngine, prompts: Sequence[Prompt], max_tokens: int | None = None
    ) -> Iterator[list[int]]:
        """The indices of the prompts, in batches that suit the engine and have few enough scored rows."""
        tokens = [self.tokens(prompt) for prompt in prompts]
        split = engine.batches(tokens) if max_tokens is None else batch_indices(tokens, max_tokens)
        for chosen in split:
            most_scored = max(len(self.scored(prompts[index])) for index in chosen)
            size = (
                max(1, int(engine.memory_scale * _MAX_SCORED) // most_scored)
                if most_scored > 1
                else MAX_TOKENS
            )
            yield from (chosen[start : start + size] for start in range(0, len(chosen), size))

    def packed(
        self, engine: AnyEngine, prompts: Sequence[Prompt], donor: Callable[[Prompt], Tokens] | None = None
    ) -> Iterator[Batch]:
        """Yield the prompts in batches, or what a `donor` gives in their place."""
        given = [prompt.tokens if donor is None else donor(prompt) for prompt in prompts]
        for chosen in engine.batches(list(map(self.tokens, prompts, given))):
            own = [prompts[index] for index in chosen]
            yield self.pack(own, engine.device, donors=[given[index] for index in chosen])

    def pack(
        self,
        prompts: Sequence[Prompt],
        device: torch.device,
        keys: Sequence[Sequence[Hashable]] | None = None,
        donors: Sequence[Tokens] | None = None,
    ) -> Batch:
        """Pack the prompts, or their `donors` in their place. `keys` are as for `batch.pack`."""
        given = donors or [prompt.tokens for prompt in prompts]
        tokens = [self.tokens(prompt, own) for prompt, own in zip(prompts, given, strict=True)]
        spans = {name: [self.span(prompt, name) for prompt in prompts] for name in self.spans}
        return pack(tokens, device, keys, [self.scored(prompt) for prompt in prompts], spans)


LAST_TOKEN = Positions()


def _where(prompt: Prompt) -> str:
    return f"{prompt.where}: the prompt" if prompt.where else f"The prompt {quote(prompt.text)}"
