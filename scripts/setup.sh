#!/usr/bin/env bash
# Install the project into .venv, unless that is already done.
#   scripts/setup.sh [EXTRAS]     extras as in pyproject.toml, such as test,lint
# A machine with an NVIDIA GPU gets vLLM. Any other gets a CPU build of torch, where one is to be had.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extras=${1:-}
if nvidia-smi -L >/dev/null 2>&1; then extras=vllm${extras:+,$extras}; fi
stamp=.venv/installed-$(cksum <pyproject.toml | cut -d' ' -f1)-$extras
[[ -e $stamp ]] && exit 0

supported() {
  "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

if ! supported .venv/bin/python; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [[ -n $python ]] || { echo "error: pgg_local needs Python 3.11 to 3.13. Set PYTHON to one." >&2; exit 2; }
    supported "$python" && break
  done
  "$python" -m venv --clear .venv
fi

echo "Installing into .venv, which takes a few minutes the first time." >&2
pip=(.venv/bin/python -m pip install --quiet)
if [[ $extras != vllm* && $(uname) == Linux ]] && ! .venv/bin/python -m pip show --quiet torch 2>/dev/null; then
  # On Linux, plain torch brings gigabytes of CUDA. First try the sources that pip is set to, then PyTorch's own.
  "${pip[@]}" 'torch==2.13.0+cpu' 2>/dev/null ||
    { "${pip[@]}" uv && .venv/bin/uv pip install --quiet --python .venv --torch-backend cpu 'torch>=2.13'; } ||
    echo "No CPU build of torch is within reach, so the general one is installed." >&2
fi
"${pip[@]}" --editable ".${extras:+[$extras]}"
# The tests read its chat templates, and never import it.
[[ $extras != *test* ]] || "${pip[@]}" --no-deps trl==1.20.0
touch "$stamp"
