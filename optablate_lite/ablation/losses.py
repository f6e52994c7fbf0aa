"""How far an ablated model's prediction is from the full model's."""

import inspect
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.tasks.task import Prompt

LogProbs = Float[Tensor, "prompt vocab"]
# loss(full, ablated), or loss(full, ablated, prompts): one number a prompt, from log-probabilities.
Loss = Callable[..., Tensor]
_SIGNED_TOGETHER = 16  # prompts


def kl_divergence(full: LogProbs, ablated: LogProbs) -> Float[Tensor, " prompt"]:
    """KL(full ‖ ablated) in nats for each prompt, from log-probabilities."""
    p = full.exp()
    # q - p sums to zero, but adding it cancels the rounding of normalising, which would swamp small gaps.
    return torch.addcmul(ablated.exp() - p, p, full - ablated).sum(-1)


def loss_gap(
    loss: Loss, full: LogProbs, ablated: LogProbs, prompts: Sequence[Prompt]
) -> Float[Tensor, " prompt"]:
    """The ablated model's loss minus the full model's, for each prompt."""
    if loss is kl_divergence:
        gap = kl_divergence(full, ablated)
    else:
        arguments = inspect.signature(getattr(loss, "forward", loss)).parameters
        extra = {"prompts": prompts} if "prompts" in arguments else {}
        gap = loss(full, ablated, **extra) - loss(full, full, **extra)
        if not isinstance(gap, Tensor) or gap.shape != (len(prompts),):
            raise ValueError("The loss must return a tensor with one number for each prompt.")
    if not (finite := gap.isfinite()).all():
        raise ValueError(
            f"The loss is NaN or infinite on the prompt {prompts[int(finite.int().argmin())].text!r}."
        )
    return gap


def describe_loss(
    loss: Loss, prompts: Sequence[Prompt], vocabulary: int, device: torch.device
) -> dict[str, str]:
    """Its name, and its value on fixed predictions, which tells two losses of one name apart."""
    value = _trial(loss, prompts, vocabulary, device).detach().mean()
    return {"name": getattr(loss, "__name__", type(loss).__name__), "trial_value": f"{value:.3g}"}


@torch.no_grad()
def loss_signature(loss: Loss, prompts: Sequence[Prompt], samples: LogProbs) -> list[float]:
    """Numbers that change when the loss does: its gaps on the job's `prompts`, summed in groups.

    The full predictions are the model's real `samples` in turn. Each ablated one is moved part of the way to
    another sample, and tilted, so that a loss and its mirror image differ.
    """
    tilt = torch.arange(samples.shape[1], device=samples.device).float().sin()
    sums = []
    for start in range(0, len(prompts), _SIGNED_TOGETHER):
        group = prompts[start : start + _SIGNED_TOGETHER]
        turns = torch.arange(start, start + len(group), device=samples.device)
        full, other = samples[turns % len(samples)], samples[(turns + 1) % len(samples)]
        share = (1 + turns[:, None] % 5) / 10
        ablated = ((1 - share) * full.lerp(other, share) + share * tilt).log_softmax(-1)
        sums.append(float(f"{loss_gap(loss, full, ablated, group).sum():.6g}"))
    return sums


def require_gradient(loss: Loss, prompts: Sequence[Prompt], vocabulary: int, device: torch.device) -> None:
    if not _trial(loss, prompts, vocabulary, device).requires_grad:
        raise ValueError(
            "The method 'optimal' needs a loss with a gradient. Leave it out, or use a smooth loss."
        )


@torch.enable_grad()
def _trial(loss: Loss, prompts: Sequence[Prompt], vocabulary: int, device: torch.device) -> Tensor:
    logits = torch.arange(vocabulary, dtype=torch.float32, device=device).expand(len(prompts), -1)
    return loss_gap(
        loss, logits.sin().log_softmax(-1), logits.cos().requires_grad_().log_softmax(-1), prompts
    )
