#!/usr/bin/env bash
# bash run_all.sh [DATASET ... | all] [train.py flags]   run the study's grid over 9 seeds, write the report
# bash run_all.sh --test [pytest flags]                  run the tests
# Either sets up .venv first if needed. With no DATASET it takes those that need no download.
# In a Slurm job array each task trains one shard. So does each GPU, or each device named in $DEVICES.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[ -f "$repo/train.py" ] || repo=${SLURM_SUBMIT_DIR:-$PWD} # Slurm runs a copy of this script
python=$repo/.venv/bin/python

set_up() { # installs a requirements file, unless that very file was installed before
  (
    if command -v flock >/dev/null; then flock 9; fi # array tasks start together
    wanted=$(cat "$repo/requirements.txt" "$repo/$1")
    if [ "$wanted" != "$(cat "$repo/.venv/installed-$1" 2>/dev/null)" ]; then
      echo "Setting up $repo/.venv"
      [ -x "$repo/.venv/bin/pip" ] || python3 -m venv "$repo/.venv"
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
results=results previous=
for argument; do
  [ "$previous" != --results ] || results=$argument
  [[ $argument != --results=* ]] || results=${argument#*=}
  previous=$argument
done
if [ ${#datasets[@]} -eq 0 ] || [ "${datasets[0]}" = all ]; then
  listed=$("$python" "$repo/train.py" "$@" --list "${datasets[0]:-ready}")
  read -rd '' -a datasets <<<"$listed" || true
fi

gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)
[ -z "${CUDA_VISIBLE_DEVICES+set}" ] || gpus=$(tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true)
[ "$gpus" -lt 2 ] || : "${DEVICES:=$(seq -f 'cuda:%g' -s ' ' 0 $((gpus - 1)))}"
read -ra devices <<<"${DEVICES:-auto}"
task=$(((${SLURM_ARRAY_TASK_ID:-0} - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
shards=$((${SLURM_ARRAY_TASK_COUNT:-1} * ${#devices[@]}))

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
[ -z "$failed" ] || { echo "error: did not finish:$failed" >&2 && exit 1; }
