"""Draw the README's picture from the stored Table 1."""

import optablate_lite as oa
from optablate_lite import viz

head = oa.load_run("data/results/table1").table.query("component == 'a9.h9' and method != 'cf'")
figure = viz.plot_split(head.set_index("method").gap.to_dict())
figure.savefig("book/_static/spoofing.png", dpi=150, facecolor="white")
