#!/bin/sh
# Takes a preset through plan, export, verify and, if REPO is set, publishing.
#
#     export/one_host.sh configs/laptop.yaml HuggingFaceTB/SmolLM2-360M-Instruct smol/ [settings that override it]
set -eu
preset=${1:?name a preset} model=${2:?name a model} output=${3:?name a folder to write}
shift 3

plan() {
    for word; do shift; [ "$word" = --overwrite ] || set -- "$@" "$word"; done  # which is export's alone
    optimum-cli neuron plan "$@"
}

plan -m "$model" --config "$preset" "$@"
optimum-cli export neuron -m "$model" --config "$preset" "$@" "$output"
optimum-cli neuron verify -m "$output"
if [ -n "${REPO:-}" ]; then
    optimum-cli neuron push -m "$output" --private "$REPO"
fi
