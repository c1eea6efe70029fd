#!/usr/bin/env bash
# bash run_all.sh [DATASET ... | all] [train.py flags]   run the study's grid over 9 seeds, write the report
# bash run_all.sh --test [pytest flags]                  run the tests
# Either sets up .venv first if needed. With no DATASET it takes those that need no download.
# In a Slurm job array each task trains one shard. So does each GPU, or each device named in $DEVICES.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[ -f "$repo/train.py" ] || repo=${SLURM_SUBMIT_DIR:-$PWD} # Slurm runs a copy of this script
python=$repo/.venv/bin/python

refuse() {
  echo "error: $*" >&2
  exit 1
}

new_enough() { # exits with 3 if this Python is too old, and otherwise if it does not run at all
  "$1" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11, 4) else 3)' >/dev/null 2>&1
}

make_venv() {
  for candidate in python3 python3.14 python3.13 python3.12 python3.11; do
    if new_enough "$candidate"; then
      "$candidate" -m venv "$@" "$repo/.venv"
      return
    fi
  done
  refuse "this needs Python 3.11.4 or newer on the PATH; on a cluster, load its module first"
}

set_up() { # installs a requirements file, unless that very file was installed before
  (
    if command -v flock >/dev/null; then flock 9; fi # array tasks start together
    status=0
    new_enough "$python" || status=$?
    if [ $status = 3 ]; then
      make_venv --clear
    elif [ ! -e "$python" ] && [ ! -L "$python" ]; then
      rm -f "$repo"/.venv/installed-*
      make_venv
    elif [ $status != 0 ]; then # perhaps only on this node, so other jobs may be using it
      refuse "$python does not run here; load the Python that made it, or delete $repo/.venv"
    fi
    wanted=$(cat "$repo/requirements.txt" "$repo/$1")
    if [ "$wanted" != "$(cat "$repo/.venv/installed-$1" 2>/dev/null)" ]; then
      echo "Setting up $repo/.venv"
      [ -x "$repo/.venv/bin/pip" ] || "$python" -m ensurepip --default-pip >/dev/null
      "$python" -m pip install --quiet -r "$repo/$1"
      echo "$wanted" >"$repo/.venv/installed-$1"
    fi
  ) 9>"$repo/.venv.lock"
}

case ${1:-} in
-h | --help) sed -n '2,5s/^# //p' "$repo/run_all.sh" && exit ;;
--test)
  set_up requirements-dev.txt
  cd "$repo"
  exec "$python" -m pytest -q -n auto --maxprocesses 4 "${@:2}"
  ;;
esac
set_up requirements.txt

datasets=()
while [ $# -gt 0 ] && [[ $1 != --* ]]; do
  datasets+=("$1")
  shift
done
results=results shard= flags=()
while [ $# -gt 0 ]; do
  case $1 in
  --results=* | --shard=* | --device=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
  --results) results=${2:-} && flags+=("$1") ;;
  --shard) shard=${2:-} && shift ;;
  --device) DEVICES=${2:-} && shift ;;
  *) flags+=("$1") ;;
  esac
  shift || refuse "the last flag needs a value"
done
set -- ${flags[@]+"${flags[@]}"}
if [ ${#datasets[@]} -eq 0 ] || [ "${datasets[0]}" = all ]; then
  listed=$("$python" "$repo/train.py" "$@" --list "${datasets[0]:-ready}")
  read -rd '' -a datasets <<<"$listed" || true
fi

if [ -z "${DEVICES:-}" ]; then
  gpus=$(cd "$repo" && "$python" -c 'from common.hardware import usable_gpus; print(*usable_gpus())')
  [[ $gpus != cuda:*cuda:* ]] || DEVICES=$gpus
fi
read -ra devices <<<"${DEVICES:-auto}"

if [ -n "$shard" ]; then
  [[ $shard =~ ^([0-9]+)/([1-9][0-9]*)$ ]] || refuse "--shard $shard is not I/N"
  task=$((10#${BASH_REMATCH[1]})) tasks=${BASH_REMATCH[2]}
  [ "$task" -le "$tasks" ] || refuse "--shard $shard is not I/N with I at most N"
  task=$((task % tasks))
else
  # The tasks of any array divide the whole grid, and skip its finished runs. Slurm does not tell a
  # task its place in the array, which can be worked out only if the numbers are evenly spaced.
  tasks=${SLURM_ARRAY_TASK_COUNT:-1} first=${SLURM_ARRAY_TASK_MIN:-0}
  offset=$((${SLURM_ARRAY_TASK_ID:-0} - first))
  span=$((${SLURM_ARRAY_TASK_MAX:-$((first + (tasks - 1) * ${SLURM_ARRAY_TASK_STEP:-1}))} - first))
  step=$((tasks > 1 ? span / (tasks - 1) : 1))
  if ((span != step * (tasks - 1) || offset % step || offset > span)); then
    refuse "this array's numbers are not evenly spaced; submit --array=0-$((tasks - 1)), which trains only the missing runs"
  fi
  task=$((offset / step))
fi
shards=$((tasks * ${#devices[@]}))

trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT TERM
failed=
for dataset in "${datasets[@]}"; do
  shifts=
  [ "$dataset" != metashift ] || shifts="--shift 0.44 0.71 1.12 1.43"
  jobs=()
  for i in "${!devices[@]}"; do
    "$python" "$repo/train.py" --dataset "$dataset" --method all --seed 0 1 2 3 4 5 6 7 8 $shifts \
      --device "${devices[i]}" --shard "$((task * ${#devices[@]} + i))/$shards" "$@" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || failed="$failed $dataset"; done
done
if [ -z "$failed" ] || compgen -G "$results/*.json" >/dev/null; then "$python" "$repo/analysis.py" --results "$results"; fi
[ -z "$failed" ] || refuse "did not finish:$failed"
