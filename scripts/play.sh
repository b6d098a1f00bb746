#!/usr/bin/env bash
# Set up .venv if need be, then run pgg_local with the arguments given. With none it plays a small Study 3.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m pgg_local "$@"
