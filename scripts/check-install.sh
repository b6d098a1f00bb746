#!/usr/bin/env bash
# Install the last commit as a user would, outside the checkout, and use it.
#   scripts/check-install.sh wheel|git [PYTHON]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source=${1:?wheel or git} python=${2:-$root/.venv/bin/python}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

"$root/scripts/setup.sh" test,lint
uv=$root/.venv/bin/uv
package="pgg-local @ git+file://$root"
if [[ $source == wheel ]]; then
  git clone --quiet "$root" clone
  "$uv" build --quiet --python "$python" --out-dir dist clone
  rm -rf clone
  package=$(echo dist/*.whl)
fi

"$uv" venv --quiet --python "$python" env
install=("$uv" pip install --quiet --python env "$package")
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
echo "The install from $source works on $(env/bin/python --version)."
