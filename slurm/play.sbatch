#!/bin/bash
# Runs one pgg_local command, as a shard of it in an array. At the warning before the time limit, or when
# pre-empted, it stops the command, which keeps every finished round, and returns to the queue.
#SBATCH --requeue
#SBATCH --open-mode=append

# >>> `submit` fills in this part. By hand, give resources to sbatch, and keys or a command after the script:
#   sbatch --array=0-7 --gres=gpu:1 --mem=48G slurm/play.sbatch study=3 model=qwen3-8b out=runs/qwen
#SBATCH --job-name=pgg
#SBATCH --output=pgg-%A_%a.log
#SBATCH --cpus-per-task=4
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@120
python=${PGG_PYTHON:-python}
requeues=${PGG_REQUEUES:-10}
arguments=("$@")
setup() { :; }
# <<<

job=$SLURM_JOB_ID
restarts=${SLURM_RESTART_COUNT:-0}
if [[ -n ${SLURM_ARRAY_TASK_ID-} ]]; then
  # The plain id of the last task stands for the whole array.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  first=${SLURM_ARRAY_TASK_MIN:?} count=${SLURM_ARRAY_TASK_COUNT:?}
  if printf '%s\n' "${arguments[@]}" | grep -qE '^(\+|--)?shards(=|$)'; then
    arguments+=("shard=$SLURM_ARRAY_TASK_ID")
  elif ((SLURM_ARRAY_TASK_MAX - first + 1 == count)); then
    arguments+=("shard=$((SLURM_ARRAY_TASK_ID - first))" "shards=$count")
  else
    echo "error: this array has gaps, so it does not tell the number of shards. Add shards=N." >&2
    exit 2
  fi
fi

give_up() {
  echo "error: job $job has used its $requeues requeues. Finished work is kept: submit again to go on." >&2
  exit 1
}
((restarts <= requeues)) || give_up

pid='' stopped=''
trap 'stopped=warning; [[ -z $pid ]] || kill -TERM "$pid" 2>/dev/null' USR1
trap 'stopped=term; [[ -z $pid ]] || kill -TERM "$pid" 2>/dev/null' TERM

echo "Job $job starts on $(hostname) at $(date -u +%FT%TZ), after $restarts requeues." >&2
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
set -e
setup
set +e

status=143
if [[ -z $stopped ]]; then
  # In the background, because bash runs no trap while it waits for a command in the foreground.
  "$python" -m pgg_local "${arguments[@]}" &
  pid=$!
  [[ -z $stopped ]] || kill -TERM "$pid"
  while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done
  wait "$pid"
  status=$?
fi
((status != 0)) || exit 0

# A job that failed by itself, or that its owner cancelled, stays out of the queue.
record=$(scontrol show job "$job")
case $stopped:$record in
  warning:* | term:*JobState=RUNNING* | *PreemptTime=[0-9]*) ;;
  *) exit "$status" ;;
esac
((restarts < requeues)) || give_up
echo "Job $job returns to the queue." >&2
scontrol requeue "$job"
exit "$status"
