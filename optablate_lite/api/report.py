"""What each kind of run shows in its `report.html`. Nothing here needs torch."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from optablate_lite import viz
from optablate_lite.api.circuit_results import CircuitResult
from optablate_lite.api.elicit_results import ElicitResult
from optablate_lite.api.lens_results import LensResult
from optablate_lite.api.loading import result_of
from optablate_lite.api.result import Result
from optablate_lite.api.results import AblationResult
from optablate_lite.api.summary import summarize
from optablate_lite.api.trace_results import TraceResult
from optablate_lite.engine.components import parse_component
from optablate_lite.runs.files import Run, write_atomically
from optablate_lite.viz.explorers import Frame
from optablate_lite.viz.report import report_page

REPORT = "report.html"
_JOBS = {
    "ablate": "Ablations",
    "circuit": "Circuits",
    "trace": "Causal tracing",
    "lens": "Lenses",
    "elicit": "Elicitation",
}


def write_report(run: Run, folder: Path) -> None:
    result, manifest = result_of(run), run.manifest
    page = report_page(
        f"{_JOBS[manifest['job']]} of {manifest['model']['name']}",
        manifest["command"],
        summarize(result),
        *_views(result),
        [name for name in manifest["files"] if name.endswith(".csv")],
        json.dumps(manifest, indent=2, ensure_ascii=False),
    )
    write_atomically(folder / REPORT, page.encode())


def _views(result: Result) -> tuple[dict[str, Figure], list[Frame]]:
    """Its figures, by their captions, and its explorers."""
    table, tables, model = result.table, result.tables, result.manifest["model"]["name"]
    match result:
        case AblationResult():
            single = table[table.component.map(parse_component).notna()]
            explorers = [viz.head_explorer(single, result._unit)] if len(single) else []
            return {"The largest loss gaps, under each method.": result.plot()}, explorers
        case CircuitResult():
            cfg, task = (
                next(iter(result._run.results.documents.values()))["cfg"],
                result.manifest["data"]["name"],
            )
            shape = cfg["n_layers"], cfg["n_heads"]
            explorer = viz.circuit_explorer({task: table}, lambda _, file: result.edges(file), {}, *shape)
            return {"Each circuit's loss gap against its size.": result.plot()}, [explorer]
        case TraceResult():
            figures = {
                f"The effect of restoring a window of {n}.": result.plot(n) for n in table.window.unique()
            }
            return figures, [viz.effects_explorer({model: table})]
        case ElicitResult():
            return {"Calibrated accuracy at each layer.": result.plot()}, [viz.accuracy_explorer(table)]
    assert isinstance(result, LensResult)
    figures, explorers = {}, []
    if "kl" in tables:
        figures["How far each lens is from the model's prediction."] = viz.plot_lenses(tables["kl"])
        explorers.append(viz.kl_explorer({model: tables["kl"]}))
    if "faithfulness" in tables:
        figures["How closely each lens responds as the model does."] = viz.plot_faithfulness(
            tables["faithfulness"]
        )
        explorers.append(viz.faithfulness_explorer({model: tables["faithfulness"]}))
        explorers.append(viz.response_explorer(result.responses(), tables["faithfulness"]))
    return figures, explorers
