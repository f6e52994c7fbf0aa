"""`elicit`: what a model's middle layers know when its demonstrations lie."""

import warnings
from pathlib import Path

from optablate_lite.api.elicit_job import ElicitJob
from optablate_lite.api.elicit_results import ElicitResult
from optablate_lite.api.lenses import Fitted
from optablate_lite.engine.torch_state import default_torch_state
from optablate_lite.engine.weights import Model
from optablate_lite.formats.examples import Labelled, read_examples
from optablate_lite.runs import budgets
from optablate_lite.runs.limits import Budget


@default_torch_state()
def elicit(
    model: Model,
    examples: Labelled,
    fitted: Fitted,
    *,
    budget: str | Budget = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ElicitResult:
    """Classify examples after nine demonstrations, true or false, with the model and with its learned lenses.

    Args:
        model: A TransformerLens model in fp32. It is left as it was.
        examples: The path of a file, or a list of (text, label). The labels are the words that prompts show.
        fitted: What `fit_lens` returned, its folder, or a folder of the tuned-lens package.
        budget: "auto", "quick" for a first look, "book", "paper", or a `Budget`.
        seed: Fixes the prompts.
        out: A folder to save the run in. The same call again resumes it.
        scheduler: The address of a Dask scheduler, whose workers then do the work.
        progress: Show progress bars on standard error.
    """
    chosen = budgets.resolve(budget, budgets.ELICITATION)
    job = ElicitJob(model, [read_examples(examples)], fitted, chosen, seed)
    if (counts := job.settings["samples"]["examples"])["shortened"]:
        warnings.warn(
            f"{counts['shortened']} of the {counts['queries']} prompts lose their first demonstrations, "
            f"to fit the model's context of {job.engine.context} tokens.",
            stacklevel=3,
        )
    return ElicitResult(job.run(job.command("elicit", {}), out, progress, scheduler))
