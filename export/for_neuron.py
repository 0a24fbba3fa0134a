"""Prepares a Neuron preset on a machine with neither the device nor its SDK, from Python.

    python export/for_neuron.py configs/llama-3.1-8b-trn2.yaml meta-llama/Llama-3.1-8B-Instruct llama/ [REPO]

The programs' ops are checked against transformers on the CPU. The instance compiles them when it first loads the
artifact, and holds them to the logits that are kept in it.
"""

import subprocess
import sys

from optimum_ext import NeuronConfig, NeuronModelForCausalLM

preset, checkpoint, output, *repo = sys.argv[1:]

subprocess.run([sys.executable, "-m", "optimum_ext", "plan", "-m", checkpoint, "--config", preset], check=True)
with NeuronModelForCausalLM.export(checkpoint, NeuronConfig.from_pretrained(preset), defer_compile=True) as model:
    model.save_pretrained(output)
    if repo:
        print(model.push_to_hub(output, repo[0], private=True).commit_url)
