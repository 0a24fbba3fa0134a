"""Exports a model with a Neuron preset, on a machine with neither the device nor its SDK.

    python export/for_neuron.py configs/llama-3.1-8b-trn2.yaml meta-llama/Llama-3.1-8B-Instruct llama/ [REPO]

The export runs the programs' ops on the CPU, and compares the logits with those of transformers. When an instance
first loads the artifact, it compiles the programs and compares their logits with the ones that the export saved.
If you give REPO, the artifact is also pushed to that repository on the Hub, which is created as a private one.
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
