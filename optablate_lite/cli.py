"""The `optablate` command: argument parsing, and nothing else."""

from pathlib import Path

import typer

app = typer.Typer()


@app.callback()
def optablate() -> None:
    """Optimal ablation for TransformerLens models."""


@app.command()
def reproduce(name: str, out: Path = Path("runs/table1"), budget: str = "book") -> None:
    """Run one of the paper's experiments."""
    import optablate_lite as oa
    from optablate_lite.api.ablation import Sweep
    from optablate_lite.runs.runner import run_job

    model = oa.load_model("gpt2")
    sweep = Sweep(model, oa.ioi(model), methods=["zero", "mean", "resample", "cf_mean", "cf"], budget=budget)
    run_job(sweep.settings, sweep.work, out, sweep.engine.device, progress=True)


def main() -> None:
    app()
