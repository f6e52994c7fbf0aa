"""The Hugging Face checkpoint that a model was loaded from.

A loaded model keeps its name but not its revision, and compatibility mode rewrites its weights. So both are
found by reading checkpoints again, and keeping the one that predicts what the model does.
"""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from optablate_lite.engine.batch import pack
from optablate_lite.engine.clean import CleanRun
from optablate_lite.engine.forward import Engine
from optablate_lite.engine.weights import Model

_TOLERANCE = 1e-5  # in nats of KL, which is above rounding and below what a little training does


@dataclass(frozen=True)
class SavedModel:
    """What a checkpoint's files say. A folder on disk has no `commit`."""

    commit: str | None
    unembedding: Float[Tensor, "vocab d_model"]


def source_name(model: Model) -> str:
    """The name on the Hugging Face Hub, or the folder, that the model was loaded from."""
    return str(model.original_model.config.name_or_path)


def find_saved_model(model: Model, engine: Engine) -> SavedModel | None:
    """The checkpoint on this machine that is this model, or None if the model or its files have changed."""
    name = source_name(model)
    is_folder = Path(name).is_dir()
    for folder in [Path(name)] if is_folder else _downloaded_revisions(name):
        saved = _load(str(folder))
        if saved is not None and _predicts_alike(saved, engine):
            commit = None if is_folder else folder.name
            return SavedModel(commit, saved.get_output_embeddings().weight.detach())
    return None


def is_revision(model: Model, engine: Engine, revision: str) -> bool | None:
    """Whether the model is that revision of its Hub repository, or None if the revision cannot be had."""
    saved = _load(source_name(model), revision)
    return None if saved is None else _predicts_alike(saved, engine)


def _downloaded_revisions(name: str) -> list[Path]:
    """The cache's folder for each revision of a Hub repository. Each is named after its commit."""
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
    """The Hugging Face model on the CPU, or None if its files cannot be read."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    shows_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            return AutoModelForCausalLM.from_pretrained(
                name, revision=revision, dtype=torch.float32, trust_remote_code=False
            )
    except (OSError, ValueError):
        return None
    finally:
        if shows_bars:
            logging.enable_progress_bar()


@torch.no_grad()
def _predicts_alike(saved: Any, engine: Engine) -> bool:
    if len(saved.get_output_embeddings().weight) != engine.d_vocab:
        return False
    length = min(16, engine.context)
    tokens = torch.randint(engine.d_vocab, (4, length), generator=torch.Generator().manual_seed(0))
    batch = pack([tuple(row) for row in tokens.tolist()], engine.device)
    ours = CleanRun(engine, batch).log_probs().cpu().double().log_softmax(-1)
    theirs = saved(tokens).logits[:, -1].double().log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    return bool(divergence <= _TOLERANCE)
