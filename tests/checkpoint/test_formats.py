"""What each released format stored must open in every later version. Never change or make again what is in data/."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from optimum_ext import NeuronModelForCausalLM, SamplingParams

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"
pytestmark = pytest.mark.filterwarnings("error:.*after export", "ignore:Using the logits that")


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [("plain", {}, 2e-3), ("encrypted", {"key_file": FORMAT_1 / "key.txt"}, 2e-3), ("quantized", {}, 0.1)],
)
def test_an_artifact_and_a_prefix_of_format_1_load(name, options, tolerance):
    """`expected` is from transformers, on the checkpoint that they were made from."""
    expected = load_file(FORMAT_1 / "expected.safetensors")
    model = NeuronModelForCausalLM.from_pretrained(FORMAT_1 / name, target="cpu", enforce_eager=True, **options)
    assert (model.neuron_config.batch_size, model.neuron_config.sequence_length, model.verify().passed) == (2, 64, True)
    assert model.engine.load_prefix(FORMAT_1 / f"{name}.prefix") == 16
    (output,) = model.engine.generate([expected["tokens"].tolist()], SamplingParams(max_tokens=1, logprobs=32))
    logprobs = torch.tensor([output.logprobs[0][token] for token in range(32)])
    torch.testing.assert_close(logprobs, expected["logits"].log_softmax(-1), atol=tolerance, rtol=0)
    assert output.cached_tokens == 16
