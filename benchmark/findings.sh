#!/usr/bin/env bash
# bash benchmark/findings.sh PART ...   reruns parts of docs/findings.md, each into results/PART
# The data lies in $DATA (default: data), as that page describes.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
data=${DATA:-data}
python=${PYTHON:-$repo/.venv/bin/python}

train() { # every method over 9 seeds, unless later flags say otherwise
  "$python" "$repo/train.py" --data-dir "$data" --results "results/$part" --save none \
    --seed 0 1 2 3 4 5 6 7 8 --dataset "$@"
}
adult=("$data/adult/adult.csv.gz" --label income)
bank=("$data/bank_marketing/bank-additional-full.csv.gz" --name bank --label y --drop duration)
diabetes=("$data/diabetes130/diabetic_data.csv.gz" --name diabetes130 --label readmitted
  --positive '<30' --keep-together patient_nbr)

for part; do
  case $part in
  waterbirds)
    train waterbirds --method all group_dro irm fish domain_mix
    train waterbirds --model mlp --method erm resampling lisa baselines
    PYTHONPATH=$repo "$python" -m benchmark.figure_2 "results/$part"
    ;;
  waterbirds-best) train waterbirds --encoder facebook/dinov2-base ;;
  huffpost)
    train huffpost --encoder sentence-transformers/all-mpnet-base-v2 --model mlp
    ;;
  huffpost-finetune) train huffpost --finetune --method erm selective_mixup --seed 0 1 2 ;;
  pacs) train "$data/PACS" --encoder facebook/dinov2-small --test-domains each ;;
  cmnist) train cmnist ;;
  cmnist-best)
    for seed in 0 1 2 3 4 5 6 7 8; do
      train cmnist --method resampling --seed $seed --data-seed $seed --steps 10000 \
        --batch-size 64 --eval-every 2000 --optimizer adamw --weight-decay 0.1
    done
    ;;
  civilcomments)
    train "$data/civilcomments/comments.csv.gz" --name civilcomments --label toxic \
      --text comment_text --groups LGBTQ muslim other_religions black white --encoder bert-tiny
    ;;
  arxiv) train arxiv ;;
  arxiv-bag) train arxiv --model bag --fraction 1 ;;
  tables)
    train "${adult[@]}" --domain sex
    train "${bank[@]}" --domain month
    train "${diabetes[@]}" --codes diag_1 diag_2 diag_3 --domain admission_source_id \
      --test-domains 4 5 6 --metric auroc
    ;;
  embedded) train gaussian cdigits toward_uniform away_from_uniform ;;
  shift) train gaussian --shift 1 6 --method erm lisa ;;
  regret)
    for fraction in 0.05 0.5; do
      for seed in 0 1 2 3 4; do
        small=(--model linear --seed 0 1 2 --fraction $fraction --data-seed $seed)
        train "${adult[@]}" --domain sex "${small[@]}"
        train "${adult[@]}" --domain race "${small[@]}"
        train "${bank[@]}" --domain month "${small[@]}"
        train "${diabetes[@]}" --domain race --drop diag_1 diag_2 diag_3 "${small[@]}"
      done
    done
    PYTHONPATH=$repo "$python" -m benchmark.regret "results/$part"
    continue
    ;;
  *) echo "error: there is no part $part" >&2 && exit 1 ;;
  esac
  "$python" "$repo/analysis.py" --results "results/$part"
done
