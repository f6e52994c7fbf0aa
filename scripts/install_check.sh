#!/bin/sh
# Installs the committed package into a new environment outside the checkout, from a wheel and from a git URL,
# and runs a job with each.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "$(grep '^torch==' "$root/requirements.txt")"
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "git+file://$root"
for source in dist/*.whl "git+file://$root"; do
    env/bin/pip install --quiet "$source"
    env/bin/optablate ablate --task ioi --components a9.h9 --out run
    test -s run/report.html
    rm -r run
    env/bin/pip uninstall --quiet --yes optablate-lite
done
