#!/bin/bash
# 16 GPUs: one node trains under FSDP2, and the other runs four vLLM servers of two GPUs each.
#   sbatch examples/vllm.slurm -c my_run.yaml
# Both nodes must see the run's folder. Whoever can reach the second node's ports can replace its weights.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=SIGUSR1@300
set -euo pipefail

read -r trainer sampler < <(scontrol show hostnames "$SLURM_JOB_NODELIST" | xargs)
settings=("$@" -c configs/fsdp2.yaml -c configs/vllm_server.yaml)
servers=() urls=()
trap 'kill "${servers[@]}"' EXIT

for number in 0 1 2 3; do
  port=$((8000 + number))
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$sampler" \
    env CUDA_VISIBLE_DEVICES="$((2 * number)),$((2 * number + 1))" \
    lit-rl serve "${settings[@]}" --host "$sampler" --port "$port" -- --tensor-parallel-size 2 &
  servers+=($!) urls+=("http://$sampler:$port")
done
for url in "${urls[@]}"; do
  curl --silent --fail --retry 180 --retry-delay 10 --retry-all-errors "$url/health"
done

srun --nodes=1 --ntasks=8 --nodelist="$trainer" lit-rl fit "${settings[@]}" --trainer.devices 8 \
  --model.sampler.url "[$(IFS=,; echo "${urls[*]}")]" --ckpt_path last
