"""A run on one page, which needs no network."""

from collections.abc import Mapping, Sequence
from html import escape
from string import Template

from matplotlib.figure import Figure

from optablate_lite.viz.explorers import Frame, asset
from optablate_lite.viz.figure import captioned


def report_page(
    title: str,
    command: str,
    summary: str,
    figures: Mapping[str, Figure],
    explorers: Sequence[Frame],
    tables: Sequence[str],
    settings: str,
) -> str:
    """`figures` are by caption, and `tables` the names of files beside the page. Strings are plain text."""
    texts = {"title": title, "command": command, "summary": summary, "settings": settings}
    return Template(asset("report.html")).substitute(
        {name: escape(text) for name, text in texts.items()},
        figures="".join(captioned(figure, caption, caption) for caption, figure in figures.items()),
        explorers="".join(f"<h2>{escape(each.title)}</h2>{each._repr_html_()}" for each in explorers),
        tables=", ".join(f'<a href="{escape(name)}">{escape(name)}</a>' for name in tables),
    )
