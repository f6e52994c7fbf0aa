"""Take the tuned lens's weights out of finished lens runs, where they are too large to commit."""

import sys
from pathlib import Path

from optablate_lite.runs.folder import read_run, write_run

for folder in map(Path, sys.argv[1:]):
    run = read_run(folder)
    lenses = run.results.arrays["lenses"]
    run.results.arrays["lenses"] = {key: x for key, x in lenses.items() if not key.startswith("tuned/")}
    write_run(folder, run)
