#!/usr/bin/env bash
# Train on several ranks: one per GPU, or CPU processes where there is no GPU.
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail

if [[ $# -lt 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 CONFIG RANKS_PER_MACHINE [options of mmadapt train]" >&2
    exit 2
fi

tools=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH=$(dirname "$tools")${PYTHONPATH:+:$PYTHONPATH}

exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" \
    --node_rank "${NODE_RANK:-0}" \
    --master_addr "${MASTER_ADDR:-127.0.0.1}" \
    --master_port "${PORT:-29500}" \
    --nproc_per_node "$2" \
    "$tools/train.py" "$1" --launcher pytorch "${@:3}"
