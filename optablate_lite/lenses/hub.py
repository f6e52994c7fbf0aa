"""The Hugging Face checkpoint that a model was loaded from.

A loaded model keeps its name but not its revision, and compatibility mode rewrites its weights. So both are
found by reading checkpoints again, and keeping the one that predicts what the model does.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.identity import predictions
from optablate_lite.engine.models import divergence, loading_quietly
from optablate_lite.engine.transformer import Engine
from optablate_lite.engine.weights import Model

_TOLERANCE = 1e-5  # in nats of KL, which is above rounding and below what a little training does


@dataclass(frozen=True)
class SavedModel:
    """What a checkpoint's files say. A folder on disk has no `commit`."""

    commit: str | None
    unembedding: Float[Tensor, "vocab d_model"]


def source_name(model: Model) -> str:
    """Return the name on the Hugging Face Hub, or the folder, that the model was loaded from."""
    return str(model.original_model.config.name_or_path)


def find_saved_model(model: Model, engine: Engine) -> SavedModel | None:
    """Find this model's checkpoint on this machine, or None if the model or its files have changed."""
    name = source_name(model)
    is_folder = Path(name).is_dir()
    for folder in [Path(name)] if is_folder else _downloaded_revisions(name):
        saved = _load(str(folder))
        if saved is not None and _predicts_alike(saved, engine):
            commit = None if is_folder else folder.name
            return SavedModel(commit, saved.get_output_embeddings().weight.detach())
    return None


def is_revision(model: Model, engine: Engine, revision: str) -> bool | None:
    """Say whether the model is that revision of its Hub repository, or None if that cannot be had."""
    saved = _load(source_name(model), revision)
    return None if saved is None else _predicts_alike(saved, engine)


def _downloaded_revisions(name: str) -> list[Path]:
    """List the cache's folder for each revision of a Hub repository. Each is named after its commit."""
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repositories = scan_cache_dir().repos
    except CacheNotFound:
        return []
    revisions = [
        revision
        for repository in repositories
        if repository.repo_type == "model" and repository.repo_id == name
        for revision in repository.revisions
    ]
    revisions.sort(key=lambda revision: ("main" in revision.refs, revision.last_modified), reverse=True)
    return [revision.snapshot_path for revision in revisions]


def _load(name: str, revision: str = "main") -> Any:
    """Load the Hugging Face model on the CPU, or return None if its files cannot be read."""
    from transformers import AutoModelForCausalLM

    try:
        with loading_quietly():
            return AutoModelForCausalLM.from_pretrained(
                name, revision=revision, dtype=torch.float32, trust_remote_code=False
            )
    except (OSError, ValueError):
        return None


@torch.no_grad()
def _predicts_alike(saved: Any, engine: Engine) -> bool:
    if len(saved.get_output_embeddings().weight) != engine.d_vocab:
        return False
    length = min(16, engine.context)
    tokens = torch.randint(engine.d_vocab, (4, length), generator=torch.Generator().manual_seed(0))
    ours = predictions(engine, [tuple(prompt) for prompt in tokens.tolist()]).cpu()
    return bool(divergence(saved(tokens).logits[:, -1], ours).mean() <= _TOLERANCE)
