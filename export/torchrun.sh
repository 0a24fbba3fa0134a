#!/bin/sh
# Does what one_host.sh does, with ranks that torchrun starts. Run it on every host, each with its own NODE_RANK.
#
#     NODES=2 RANKS_A_NODE=4 NODE_RANK=0 MASTER_ADDR=host-0 \
#         export/torchrun.sh configs/phi-3.5-moe.yaml microsoft/Phi-3.5-MoE-instruct /shared/phi
#
# NODES times RANKS_A_NODE must equal the product of tp_degree, pp_degree and ep_degree.
# Host 0 writes the artifact, so name a folder that all the hosts can read.
set -eu
preset=${1:?name a preset} model=${2:?name a model} output=${3:?name a folder to write}
shift 3
node=${NODE_RANK:-0}

on_every_rank() {
    torchrun --nnodes "${NODES:-1}" --node_rank "$node" --nproc_per_node "$RANKS_A_NODE" \
        --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${MASTER_PORT:-29500}" -m optimum_ext "$@"
}

plan() {
    for word; do shift; [ "$word" = --overwrite ] || set -- "$@" "$word"; done  # plan doesn't take --overwrite
    optimum-cli neuron plan "$@"
}

plan --model "$model" --config "$preset" --nnodes "${NODES:-1}" "$@"
on_every_rank export --model "$model" --config "$preset" "$@" "$output"
# The other hosts' ranks exit while host 0 is still writing. The next torchrun waits for host 0 to join.
on_every_rank verify --model "$output"
if [ -n "${REPO:-}" ] && [ "$node" = 0 ]; then
    optimum-cli neuron push --model "$output" --private "$REPO"
fi
