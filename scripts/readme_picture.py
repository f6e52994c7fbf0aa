"""Draws the README's picture from the stored Table 1."""

from pathlib import Path

import optablate_lite as oa
from optablate_lite import viz
from optablate_lite.viz.figure import png

head = oa.load_run("data/results/table1").table.query("component == 'a9.h9' and method != 'cf'")
figure = viz.plot_split(head.set_index("method").gap.to_dict())
Path("book/_static/spoofing.png").write_bytes(png(figure, dpi=150))
