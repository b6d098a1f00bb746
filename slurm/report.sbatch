#!/bin/bash
# Writes the report of a run, and fails if games are missing.
#SBATCH --open-mode=append

# >>> `submit` fills in this part. By hand, give the run folder after the script:
#   sbatch --dependency=afterany:ARRAY_ID slurm/report.sbatch runs/qwen
#SBATCH --job-name=pgg-report
#SBATCH --output=pgg-report-%j.log
#SBATCH --mem=16G
#SBATCH --time=00:30:00
python=${PGG_PYTHON:-python}
arguments=("$@")
setup() { :; }
# <<<

export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
set -e
setup
set +e

"$python" -m pgg_local report "${arguments[@]}"
reported=$?
"$python" -m pgg_local status "${arguments[0]}" && exit "$reported"
