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

install() {
  local command=("$uv" pip install --quiet --python env "$1")
  { [[ -n ${PIP_FIND_LINKS:-} ]] && "${command[@]}" --find-links "$PIP_FIND_LINKS" 'torch==2.13.0+cpu'; } ||
    "${command[@]}" --torch-backend cpu || "${command[@]}"
}

check_entry_points() {
  local entry script
  for entry in "env/bin/pgg-local" "env/bin/python -m pgg_local"; do
    $entry status runs/*
    script=$($entry submit +study=3 shards=2 --dry-run)
    [[ $script == *'#SBATCH --array'* ]]
  done
}

play_built_in_games() {
  local games
  games=$(basename -s .yaml "$root"/conf/game/*.yaml | paste -sd, -)
  env/bin/pgg-local each_game="$games" model=random pairings=N games=1 game.rounds=1 out="$1"
  test -s "$1/report.html"
}

install dist/*.whl
package=$(echo env/lib/python*/site-packages/pgg_local)
test -f "$package/py.typed"
# The main job, on real weights, cut to one pairing of two rounds.
env/bin/pgg-local game.rounds=2 games=1 pairings=NNNN
test -s runs/*/report.html
check_entry_points
play_built_in_games games-from-wheel
echo "The install from a wheel works on $(env/bin/python --version)."

# From git come the very same files, so the main job need not be played again.
cp -r "$package" from-wheel
"$uv" pip uninstall --quiet --python env pgg-local
rm -rf "$package"
install "pgg-local @ git+file://$root"
diff -r -x __pycache__ from-wheel "$package"
check_entry_points
play_built_in_games games-from-git
echo "The install from git works too."
