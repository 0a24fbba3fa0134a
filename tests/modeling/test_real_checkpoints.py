"""Published checkpoints, which are downloaded."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from optimum_ext import NeuronModelForCausalLM, NeuronModelForImageTextToText, SamplingParams
from tests.checkpoints import SMOL, assert_each_row_as_if_alone
from tests.vision import chat_of

pytestmark = pytest.mark.xdist_group("memory")  # one at a time

GPT2 = "distilbert/distilgpt2"
GRANITE = pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.full)
PYTHIA, SMOL_VLM = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXTS = ["The sky is blue because", "def fibonacci(n):\n    # the n-th number of the sequence, counted from zero\n"]


@pytest.fixture(scope="module")
def smol_answers():
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a haiku about compilers.")]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )
    return inputs, AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).generate(**inputs, max_new_tokens=48)


def test_greedy_tokens_equal_transformers(load, smol_answers):
    inputs, expected = smol_answers
    with load(SMOL, batch_size=2, torch_dtype="float32") as model:
        assert torch.equal(model.generate(**inputs, max_new_tokens=48), expected)
        assert model.neuron_config.checkpoint_id == SMOL
        assert len(model.neuron_config.checkpoint_revision) == 40


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "auto_class"), [(PYTHIA, AutoModelForCausalLM), (SMOL_VLM, AutoModelForImageTextToText)]
)
def test_pythia_and_the_text_half_of_smolvlm_generate_as_transformers_does(name, auto_class, load):
    reference = auto_class.from_pretrained(name, dtype=torch.float32)
    with load(name, sequence_length=64, torch_dtype="float32") as model:
        for text in TEXTS:
            inputs = {**model.tokenizer(text, return_tensors="pt"), "max_new_tokens": 32}
            assert torch.equal(model.generate(**inputs), reference.generate(**inputs))


@pytest.mark.parametrize("name", [GPT2, GRANITE])
def test_float32_logits_match_transformers(name, load):
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    with load(name, batch_size=2, context_encoding_buckets=[32], sequence_length=64, torch_dtype="float32") as model:
        prompts = [model.tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]
        assert_each_row_as_if_alone(model, reference, prompts)


@pytest.mark.parametrize("name", [GPT2, GRANITE])
def test_bfloat16_passes_a_sharp_verify(name):
    settings = {"batch_size": 2, "sequence_length": 256, "torch_dtype": "bfloat16", "require_compiled": True}
    with NeuronModelForCausalLM.from_pretrained(name, target="cpu", **settings) as model:
        report = model.verify()
    assert (report.passed, report.longest) == (True, 256)
    assert report.tolerance < 0.15
    assert report.mean_kl < 0.002


@pytest.mark.full
def test_granite_calls_a_tool_in_its_own_form_and_uses_the_result():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": parameters}
    tools, params = [{"type": "function", "function": function}], SamplingParams(max_tokens=48, temperature=0)
    chat = [{"role": "user", "content": "What is the weather in Boston?"}]
    with NeuronModelForCausalLM.from_pretrained(GRANITE.values[0], target="cpu", sequence_length=1024) as model:
        (output,) = model.engine.generate(chat, params, tools=tools)
        expected = model.tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, return_dict=True)
        assert output.prompt_token_ids == expected["input_ids"]
        ((name, arguments),) = output.tool_calls
        assert (name, json.loads(arguments), output.content) == ("get_weather", {"city": "Boston"}, "")
        chat.append({"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]})
        (output,) = model.engine.generate([*chat, {"role": "tool", "content": "17 degrees"}], params, tools=tools)
        assert "17" in output.content


@pytest.mark.full
def test_smolvlm_describes_an_image_as_transformers_does(tmp_path, cli):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (480, 110), "white")
    ImageDraw.Draw(image).ellipse((190, 5, 290, 105), fill="red")
    chat, processor = chat_of(image, "What is in this picture?"), transformers.AutoProcessor.from_pretrained(name)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=12, do_sample=False)
    assert cli("export", "-m", name, "--torch_dtype", "float32", tmp_path / "artifact")[0] == 0
    model = NeuronModelForImageTextToText.from_pretrained(tmp_path / "artifact")
    assert torch.equal(model.generate(**inputs, max_new_tokens=12, do_sample=False), expected)
    (output,) = model.engine.generate(chat, SamplingParams(temperature=0, max_tokens=12))
    assert output.prompt_token_ids + output.token_ids == expected[0].tolist()
