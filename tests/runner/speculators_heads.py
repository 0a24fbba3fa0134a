"""Run with speculators' own Python: save EAGLE-3 heads of each kind for a model, and their logits for some inputs."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

KINDS = {
    "plain": ("llama", 1, {}),
    "normed residual": ("llama", 1, {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 1, 3, 6]}),
    "norm before fc": ("llama", 1, {"norm_before_fc": True}),
    "EAGLE-3.1": ("qwen3", 1, {"fc_norm": True, "norm_output": True}),
    "two layers": ("qwen3", 2, {}),
}
SIZES = {"vocab_size": 259, "hidden_size": 72, "intermediate_size": 40, "num_attention_heads": 4, "head_dim": 16}


def build(model, model_type, layers, options):
    layer = AutoConfig.for_model(model_type, **SIZES, num_key_value_heads=2, num_hidden_layers=layers)
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(model),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer, draft_vocab_size=50, speculators_config=about, **options
    )
    head = Eagle3DraftModel(config).eval().requires_grad_(False)
    for parameter in head.parameters():
        parameter.copy_((parameter.dim() == 1) + 0.1 * torch.randn(parameter.shape))
    head.d2t.copy_(torch.arange(50) * 2)
    return head


def main(model, folder):
    torch.manual_seed(0)
    inputs, logits = load_file(folder / "inputs"), {}
    for name, (model_type, layers, options) in KINDS.items():
        head, steps = build(model, model_type, layers, options), []
        head.save_pretrained(folder / name)
        head.lm_head.register_forward_hook(lambda _, __, output, steps=steps: steps.append(output[0, -3]))
        taps = torch.cat([*inputs["states"][options.get("eagle_aux_hidden_state_layer_ids", [2, 3, 4])]], dim=1)
        padded = torch.nn.functional.pad(taps, (0, 0, 0, 2))[None]  # for the two forced draft tokens
        with torch.compiler.set_stance("force_eager"):
            head(padded, inputs["tokens"], torch.zeros_like(inputs["tokens"]), ttt_steps=3)
        logits[name] = torch.stack(steps)
    save_file(logits, folder / "logits")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
