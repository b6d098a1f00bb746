#!/usr/bin/env bash
# Install the last commit as a user would, from a wheel and from git, outside the checkout, and use it.
#   scripts/check-install.sh [PYTHON]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${1:-$root/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

"$root/scripts/setup.sh" test,lint
uv=$root/.venv/bin/uv
git clone --quiet "$root" clone
"$uv" build --quiet --python "$python" --out-dir dist clone
rm -rf clone
"$uv" venv --quiet --python "$python" env

check() {
  local install=("$uv" pip install --quiet --python env "$1") entry script
  { [[ -n ${PIP_FIND_LINKS:-} ]] && "${install[@]}" --find-links "$PIP_FIND_LINKS" 'torch==2.13.0+cpu'; } ||
    "${install[@]}" --torch-backend cpu || "${install[@]}"

  test -f env/lib/python*/site-packages/pgg_local/py.typed
  # One entry point starts the main job, cut to two rounds, and the other adds its second game.
  env/bin/pgg-local game.rounds=2 games=1
  env/bin/python -m pgg_local game.rounds=2
  test -s runs/*/report.html
  for entry in "env/bin/pgg-local" "env/bin/python -m pgg_local"; do
    $entry status runs/*
    script=$($entry submit +study=3 shards=2 --dry-run)
    [[ $script == *'#SBATCH --array'* ]]
  done
  echo "The install of $1 works on $(env/bin/python --version)."
}

check dist/*.whl
# The dependencies stay, with their bytecode.
"$uv" pip uninstall --quiet --python env pgg-local
rm -rf runs env/lib/python*/site-packages/pgg_local
check "pgg-local @ git+file://$root"
