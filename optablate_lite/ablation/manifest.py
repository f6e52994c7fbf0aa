"""How a run records its targets and its scoring, and how those targets are found again.

A direction's vectors are saved with the run. A dictionary's encoder is a function, which is never saved, so
the run holds only what tells that dictionary from any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from optablate_lite.ablation.losses import kl_divergence, loss_signature
from optablate_lite.ablation.metrics import Answering, Metrics, OwnMetric
from optablate_lite.ablation.positions import Positions
from optablate_lite.ablation.samples import TaskSamples
from optablate_lite.ablation.scoring import Scorer
from optablate_lite.data.task import Prompt
from optablate_lite.engine.batch import Tokens
from optablate_lite.engine.directions import Feature, Features, Subspace, digest
from optablate_lite.engine.names import MemberName, parse_target
from optablate_lite.engine.plain import AnyEngine, width
from optablate_lite.engine.targets import Member, Target, members
from optablate_lite.engine.transformer import Engine, LogProbs
from optablate_lite.runs.folder import Contents, Run
from optablate_lite.runs.job import sample_predictions
from optablate_lite.runs.reuse import same_signature

Signatures = dict[str, list[float]]


def describe_targets(
    engine: AnyEngine, targets: Sequence[Target], positions: Positions, prompts: Sequence[Prompt]
) -> dict[str, Any]:
    """For the manifest's options: what fixes the targets, and what it takes to make hooks for them."""
    described: dict[str, Any] = {"components": list(map(str, targets))}
    if any(len(members(target)) > 1 for target in targets):
        described["widths"] = {str(member): width(engine, member) for member in _every_member(targets)}
    if not isinstance(engine, Engine):
        described["plain_hooks"] = True
    if positions.spans:
        described["spans"] = positions.digest(prompts)
    if directions := _directions_of(targets):
        described["directions"] = {
            each.name: {"hook": each.hook, "sha256": digest(each.basis)} for each in directions
        }
    if dictionaries := dictionaries_of(targets):
        described["dictionaries"] = {each.name: _describe_dictionary(each) for each in dictionaries}
    return described


def scoring_choices(scorer: Scorer, metrics: Metrics | None) -> dict[str, Any]:
    """For the manifest's options: where the loss is scored and which metrics, unless they are the usual."""
    choices: dict[str, Any] = {}
    if scorer.positions.score_at != "last":
        choices["score_at"] = scorer.positions.score_at
    if metrics is not None and scorer.metrics:
        choices["metrics"] = list(scorer.metrics)
    return choices


def as_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Spell options as the command line does."""
    return {name.replace("_", "-"): value for name, value in options.items()}


def signatures(
    scorer: Scorer, targets: Sequence[Target], samples: TaskSamples, checked: Sequence[Tokens]
) -> Signatures:
    """Record what the user's own functions give, so that a folder is not reused after one has changed."""
    found = dictionary_signatures(targets)
    losses = (
        {} if scorer.loss is kl_divergence else {"loss": (scorer.loss, [*samples.test, *samples.validation])}
    )
    for name, metric in scorer.metrics.items():
        if isinstance(metric, OwnMetric):
            losses[f"metric {name}"] = _as_loss(metric), list(samples.test)
    if losses:
        predictions = sample_predictions(scorer.engine, checked)
        found |= {
            name: loss_signature(loss, prompts, predictions) for name, (loss, prompts) in losses.items()
        }
    return found


def dictionary_signatures(targets: Sequence[Target]) -> Signatures:
    """Record what each dictionary's encoder gives."""
    return {f"dictionary {each.name}": _encoder_signature(each) for each in dictionaries_of(targets)}


def dictionaries_of(targets: Sequence[Target]) -> list[Features]:
    """The dictionaries that the targets' features belong to."""
    features = [member for member in _every_member(targets) if isinstance(member, Feature)]
    return list(dict.fromkeys(feature.dictionary for feature in features))


def with_directions(contents: Contents, targets: Sequence[Target]) -> Contents:
    """Add the vectors of the targets' directions to a run's contents."""
    bases = {direction.name: direction.basis.numpy() for direction in _directions_of(targets)}
    return replace(contents, arrays=contents.arrays | {"directions": bases}) if bases else contents


def target_of(run: Run, name: str, dictionaries: Sequence[Features]) -> Target:
    """Return the target that a run called `name`. A feature needs its dictionary among those given."""
    options = run.manifest["options"]
    own: dict[str, Member] = {}
    for term in name.split("+"):
        label = term.partition("@")[0]
        dictionary, _, index = label.rpartition(".f")
        if label in options.get("directions", {}):
            basis = torch.tensor(run.contents.arrays["directions"][label])
            own[label] = Subspace(options["directions"][label]["hook"], label, basis)
        elif dictionary in options.get("dictionaries", {}):
            features = _find_dictionary(run, dictionary, dictionaries)
            own[label] = replace(features[int(index)], label=label)
    return parse_target(name, own)


def with_members(run: Run, names: Sequence[str], dictionaries: Sequence[Features]) -> list[str]:
    """Return names that `ablate` can take, even where they are those of directions or features.

    A run of features that was opened without its dictionaries has only the names.
    """
    if "dictionaries" in run.manifest["options"] and not dictionaries:
        return list(names)
    carrying: list[str] = []
    for name in names:
        own = MemberName(name)
        (own.member,) = members(target_of(run, name, dictionaries))
        carrying.append(own)
    return carrying


def _find_dictionary(run: Run, name: str, dictionaries: Sequence[Features]) -> Features:
    for features in dictionaries:
        if _describe_dictionary(features) == run.manifest["options"]["dictionaries"][name] and same_signature(
            run.manifest["signatures"][f"dictionary {name}"], _encoder_signature(features)
        ):
            return features
    given = "those given are other dictionaries" if dictionaries else "a run does not hold its encoder"
    raise ValueError(
        f"This run has features of {name}, and {given}. Pass the run's own `Features` as `features=`, to "
        "`load_run` or `score_constants`."
    )


def _describe_dictionary(features: Features) -> dict[str, Any]:
    return {"hook": features.hook, "features": len(features), "sha256": features.digest}


@torch.no_grad()
def _encoder_signature(features: Features) -> list[float]:
    """The summed feature values for some mixtures of decoder rows, at sizes that a stream may have."""
    mixtures = torch.stack([rows.sum(0) for rows in features.decoder[:256].tensor_split(4)])
    directions = torch.nn.functional.normalize(mixtures, dim=1)
    inputs = torch.cat([size * directions for size in (3, 30, 300)])
    return [float(f"{total:.6g}") for total in features.encode(inputs).sum(1).tolist()]


def _as_loss(metric: OwnMetric) -> Any:
    def loss(full: LogProbs, ablated: LogProbs, prompts: Sequence[Prompt]) -> torch.Tensor:
        return metric(Answering(prompts, full, ablated, torch.arange(len(prompts), device=full.device)))

    return loss


def _directions_of(targets: Sequence[Target]) -> list[Subspace]:
    found = {member.name: member for member in _every_member(targets) if isinstance(member, Subspace)}
    return list(found.values())


def _every_member(targets: Sequence[Target]) -> list[Member]:
    return [member for target in targets for member in members(target)]
