#!/usr/bin/env bash
# Runs one stage on several Slurm nodes, which must share this checkout and the run folder:
#
#     sbatch --nodes=4 scripts/slurm.sbatch sft configs/qwen14b.toml
#     sbatch --nodes=4 scripts/slurm.sbatch rl configs/qwen14b.toml --set rl.groups=32
#
# Each stage uses every GPU. If the config has `servers.api`, only the first TRAINER_NODES nodes
# (default 1) train in `rl`, and each GPU of the others runs a sampling server. Submit the job again
# to resume the stage.
#SBATCH --job-name=arc-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@900
set -euo pipefail

stage=${1:?name sft, rl or eval}
shift
bin=${ARC_TRAIN_BIN:-$PWD/.venv/bin}
gpus=${GPUS_PER_NODE:-8}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=${#nodes[@]}
settings=(--set "devices.$stage=[]")

server_api='"none"'
if [ "$stage" = rl ]; then
    server_api=$("$bin/arc-train" serve --print-api "$@")
fi

if [ "$server_api" != '"none"' ]; then
    trainers=${TRAINER_NODES:-1}
    if [ "$trainers" -ge "${#nodes[@]}" ]; then
        echo "error: rl needs at least one node for sampling servers, in addition to its $trainers training node(s)" >&2
        exit 2
    fi

    # Start a sampling server on each GPU of the nodes that do not train.
    port=${SERVER_PORT:-8000}
    urls=()
    servers=()
    for node in "${nodes[@]:trainers}"; do
        srun --nodes=1 --nodelist="$node" "$bin/arc-train" serve "$@" --host "$node" --port "$port" \
            --set "devices.servers=[$(seq -s, 0 $((gpus - 1)))]" --set servers.gpus_each=1 &
        servers+=($!)
        for ((gpu = 0; gpu < gpus; gpu++)); do
            urls+=("\"http://$node:$((port + gpu))\"")
        done
    done
    trap 'kill "${servers[@]}" 2>/dev/null || true; wait' EXIT
    settings+=(--set "servers.urls=[$(IFS=,; echo "${urls[*]}")]")
fi

# Slurm sends SIGTERM 900 seconds before the time limit (--signal above). The ranks get all of that
# time to finish their step and save a checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=900
# SLURM_KILL_BAD_EXIT is --kill-on-bad-exit: without it, a frozen node would block the others.
# The command is in single quotes so that each task expands its own SLURM_PROCID.
# shellcheck disable=SC2016
SLURM_KILL_BAD_EXIT=1 srun --nodes="$trainers" --nodelist="$(IFS=,; echo "${nodes[*]:0:trainers}")" \
    bash -c 'exec "$0" --node-rank="$SLURM_PROCID" "$@"' "$bin/torchrun" \
    --nnodes="$trainers" --nproc-per-node="$gpus" \
    --master-addr="${nodes[0]}" --master-port="${MASTER_PORT:-29500}" \
    --no-python "$bin/arc-train" "$stage" "$@" "${settings[@]}"
