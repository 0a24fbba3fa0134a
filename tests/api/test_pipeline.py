import pytest
import transformers

from optimum_ext import errors, pipeline

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def theirs(llama):
    return transformers.pipeline("text-generation", str(llama), device="cpu")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("Once upon", {}),
        (["A", "much longer prompt", "third"], {}),
        (["A", "much longer prompt"], {"return_full_text": False}),
        (CHAT, {}),
        ([CHAT, [{"role": "user", "content": "Something else"}]], {}),
    ],
    ids=["text", "texts", "new-text", "chat", "chats"],
)
def test_it_behaves_as_transformers_does(inputs, options, side, llama, theirs):
    ours = pipeline("text-generation", llama, device="cpu", batch_size=2, padding_side=side)
    options = options | {"max_new_tokens": 8, "do_sample": False}
    assert ours.tokenizer.padding_side == side
    assert ours(inputs, **options) == theirs(inputs, **options)


def test_it_takes_a_loaded_model_and_defaults_for_generate(model, theirs):
    ours = pipeline("text-generation", model, max_new_tokens=3, do_sample=False)
    assert ours("Once") == theirs("Once", max_new_tokens=3, do_sample=False)
    assert "Pipeline" in repr(ours)
    assert len(ours("Once", do_sample=True, num_return_sequences=3)) == 3


def test_what_it_cannot_do_is_refused(model):
    with pytest.raises(errors.UnsupportedSettingError, match="translation"):
        pipeline("translation", model)
    with pytest.raises(errors.InputError, match="needs a NeuronModelForMaskedLM"):
        pipeline("fill-mask", model)
    with pytest.raises(errors.UnsupportedSettingError, match="moved to cuda:0"):
        pipeline("text-generation", model, device=0)
    with pytest.raises(errors.InputError, match=r"sequence_length.*already loaded"):
        pipeline("text-generation", model, sequence_length=64)
