#!/bin/sh
# Plans, exports and verifies a model with a preset. If REPO is set, it also pushes the artifact to the Hub.
#
#     export/one_host.sh configs/laptop.yaml HuggingFaceTB/SmolLM2-360M-Instruct smol/ [flags that override the preset]
#
# For a Neuron preset on a machine without the Neuron SDK, use for_neuron.py.
set -eu
preset=${1:?name a preset} model=${2:?name a model} output=${3:?name a folder to write}
shift 3

plan() {
    for word; do shift; [ "$word" = --overwrite ] || set -- "$@" "$word"; done  # plan doesn't take --overwrite
    optimum-cli neuron plan "$@"
}

plan -m "$model" --config "$preset" "$@"
optimum-cli export neuron -m "$model" --config "$preset" "$@" "$output"
optimum-cli neuron verify -m "$output"
if [ -n "${REPO:-}" ]; then
    optimum-cli neuron push -m "$output" --private "$REPO"
fi
