"""Images in each family's prompts, against transformers, with each of the engine's features."""

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, NeuronModelForImageTextToText, SamplingParams, pipeline
from optimum_ext.errors import ConfigError, InputError, ValidationError
from optimum_ext.runner.tower import Tower
from tests.checkpoints import TOLERANCE, edit_tensors
from tests.vision import FAMILIES, IMAGE, as_file, build_with_vision, chat_of, greedy, picture, processed

GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
CHATS = [
    chat_of("Look at ", picture(0), " and at ", picture(1, 20, 44), ". Which?"),
    chat_of(picture(2, 17, 17), "And this one?"),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    known = {}

    def build(family):
        if family not in known:
            known[family] = (folder := tmp_path_factory.mktemp(family)), *build_with_vision(folder, family)
        return known[family]

    return build


def load(folder, **settings):
    return NeuronModelForImageTextToText.from_pretrained(folder, **{"target": "cpu", "sequence_length": 512} | settings)


def assert_answers_as_transformers(model, reference, processor, chats=CHATS):
    outputs = model.engine.generate(chats, GREEDY.model_copy(update={"logprobs": 0}))
    for chat, output in zip(chats, outputs, strict=True):
        tokens, logits = greedy(reference, processor, chat)
        assert output.prompt_token_ids == processed(processor, chat)["input_ids"][0].tolist()
        assert output.token_ids == tokens
        ours = torch.tensor([found[token] for found, token in zip(output.logprobs, tokens, strict=True)])
        torch.testing.assert_close(ours, logits.log_softmax(-1).amax(-1), atol=TOLERANCE, rtol=0)
    return outputs


@pytest.mark.parametrize(
    "how", [{"enforce_eager": True}, {}, pytest.param({"target": "cuda"}, marks=pytest.mark.cuda)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_processors_batch_generates_as_in_transformers(built, family, how):
    folder, reference, processor = built(family)
    model, inputs = load(folder, batch_size=2, **how), processed(processor, *CHATS)
    output = model.generate(
        **inputs, max_new_tokens=5, eos_token_id=None, return_dict_in_generate=True, output_logits=True
    )
    for row, chat in enumerate(CHATS):
        tokens, logits = greedy(reference, processor, chat)
        assert output.sequences[row, -5:].tolist() == tokens
        torch.testing.assert_close(torch.stack(output.logits)[:, row].cpu(), logits, atol=TOLERANCE, rtol=0)
    alone = processed(processor, CHATS[0])
    torch.testing.assert_close(model(**alone).logits, reference(**alone).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_vl_moe", "qwen3_5_moe"])
def test_messages_work_with_chunks_batches_and_drafts(built, family):
    folder, *others = built(family)
    chunk = {"gemma3": 17, "gemma4": 70}.get(family, 5)
    model = load(folder, batch_size=3, prefill_chunk_size=chunk, speculation_length=2, pa_block_size=4)
    assert_answers_as_transformers(model, *others, [*CHATS, chat_of("No picture here.")])


@pytest.mark.parametrize("family", FAMILIES)
def test_one_image_shares_its_pages_and_another_never_does(built, family, monkeypatch):
    folder, reference, processor = built(family)
    model, calls, run = load(folder, is_prefix_caching=True, pa_block_size=4), [], Tower.run
    monkeypatch.setattr(Tower, "run", lambda *arguments: calls.append(1) or run(*arguments))

    def ask(image):
        chat = chat_of("Here is one: ", image, " and what is it that you see in it, then?")
        (output,) = assert_answers_as_transformers(model, reference, processor, [chat])
        return output

    first, tiles = ask(picture(0)), len(calls)
    assert ask(picture(1)).cached_tokens <= first.prompt_token_ids.index(IMAGE)
    assert ask(picture(0)).cached_tokens > len(first.prompt_token_ids) - first.prompt_token_ids[::-1].index(IMAGE)
    assert len(calls) == 2 * tiles


def test_a_processors_tensors_share_pages_by_their_pixels(built):
    folder, reference, processor = built("idefics3")
    model = load(folder, is_prefix_caching=True, pa_block_size=4)
    for seed in (0, 1, 0):
        chat = chat_of(picture(seed), "What is it that you see?")
        inputs = processed(processor, chat)
        output = model.generate(
            **inputs, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, eos_token_id=None
        )
        torch.testing.assert_close(
            torch.cat(output.logits), greedy(reference, processor, chat)[1], atol=TOLERANCE, rtol=0
        )


def test_a_preempted_request_is_given_its_images_again(built):
    folder, *others = built("qwen3_vl")
    chats = [chat_of(picture(seed), "Two") for seed in range(3)]
    length = processed(others[1], chats[0])["input_ids"].shape[1]
    model = load(folder, batch_size=3, pa_block_size=1, pa_num_blocks=2 * length + 3, async_mode=True)
    assert_answers_as_transformers(model, *others, chats)
    assert model.engine.stats.preemptions


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", {"pp_degree": 2}),
        pytest.param("qwen3_vl", {"tp_degree": 2, "sequence_parallel_enabled": True}, marks=pytest.mark.full),
        pytest.param("gemma4", {"tp_degree": 2, "sequence_parallel_enabled": True}, marks=pytest.mark.full),
        ("gemma3", {"embedding_on_disk": True}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:embedding_on_disk saves no")
def test_images_reach_every_rank(built, family, settings):
    folder, *others = built(family)
    with load(folder, **settings) as model:
        assert_answers_as_transformers(model, *others)
        assert model.verify(max_length=200).passed


def test_forward_goes_on_from_a_cache_that_holds_an_image(built):
    folder, reference, processor = built("qwen3_vl")
    model, (tokens, logits) = load(folder), greedy(reference, processor, CHATS[0])
    cache = model(**processed(processor, CHATS[0])).to_tuple()[1]
    for token, expected in zip(tokens[:2], logits[1:], strict=False):
        torch.testing.assert_close(
            model(torch.tensor([[token]]), past_key_values=cache).logits[0, 0], expected, atol=TOLERANCE, rtol=0
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_an_artifact_holds_the_tower_and_the_processor(built, family, tmp_path, cli):
    folder, *others = built(family)
    status, out, err = cli("export", "-m", folder, tmp_path / "artifact")
    assert (status, "image-text-to-text" in out, "match transformers" in out, "of 4 sequences" in out) == (
        0,
        True,
        True,
        True,
    ), out + err
    model = load(tmp_path / "artifact")
    (expected, _) = assert_answers_as_transformers(model, *others)
    (tmp_path / "key").write_bytes(bytes(range(32)))
    model.save_pretrained(tmp_path / "sealed", key_file=tmp_path / "key", disable_validation=True)
    assert not list((tmp_path / "sealed" / "weights").glob("*.safetensors"))
    sealed = load(tmp_path / "sealed", key_file=tmp_path / "key")
    assert sealed.engine.generate(CHATS[0], GREEDY)[0].token_ids == expected.token_ids


def test_verify_finds_another_tower(built, tmp_path):
    build_with_vision(tmp_path, "idefics3")
    edit_tensors(tmp_path, lambda tensors: next(each for name, each in tensors.items() if "connector" in name).mul_(2))
    with pytest.raises(ValidationError, match=r"vision tower differs.*connector"):
        load(tmp_path).verify(built("idefics3")[0])


def test_verify_finds_an_image_whose_tokens_dont_see_each_other(built, monkeypatch):
    model = load(built("gemma3")[0])
    monkeypatch.setattr("optimum_ext.modeling.layers.block.Block.with_images", lambda block, looks_ahead: block)
    with pytest.raises(ValidationError, match="layer 0"):
        model.verify(max_length=64)


def test_generate_shows_an_image_from_a_file(built, tmp_path, cli):
    folder, reference, processor = built("idefics3")
    (tmp_path / "a.png").write_bytes(as_file(picture(2, 17, 17)))
    flags = "--prompt", "And this one?", "--temperature", 0, "--max_new_tokens", 5, "--ignore_eos", "--json"
    status, out, _ = cli("generate", "-m", folder, "--image", tmp_path / "a.png", *flags)
    assert (status, f'"token_ids": {greedy(reference, processor, CHATS[1])[0]}' in out) == (0, True)
    status, _, err = cli("generate", "-m", folder, "--image", tmp_path / "b.png", *flags)
    assert (status, "b.png' can't be read" in err) == (2, True)


def test_the_pipeline_answers_a_chat(built):
    folder, reference, processor = built("idefics3")
    (answer,) = pipeline("image-text-to-text", folder)(text=CHATS[0], max_new_tokens=5, return_tensors=True)
    assert answer["generated_token_ids"][-5:].tolist() == greedy(reference, processor, CHATS[0])[0]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_message_that_spells_the_image_token_is_text(built, family):
    model = load(built(family)[0])
    plain, spelt = (model.engine.generate(chat_of(text, picture(0)), GREEDY)[0] for text in ("", "<image><boi>"))
    assert len(spelt.prompt_token_ids) == len(plain.prompt_token_ids) + len("<image><boi>")


def test_what_cant_work_is_refused(built, tmp_path):
    folder, _, processor = built("gemma3")
    with pytest.raises(InputError, match=r"takes 16 tokens.*prefill_chunk_size=16"):
        load(folder, prefill_chunk_size=8).engine.generate(CHATS[0])
    with pytest.raises(ConfigError, match="flash_decoding_enabled"):
        load(folder, flash_decoding_enabled=True)
    with pytest.raises(ConfigError, match="NeuronModelForImageTextToText"):
        NeuronModelForCausalLM.from_pretrained(folder).generate(**processed(processor, CHATS[1]))
    with pytest.raises(InputError, match="reads text only"):
        NeuronModelForCausalLM.from_pretrained(folder).engine.generate(CHATS[1])
    model, inputs = load(folder), processed(processor, CHATS[0])
    with pytest.raises(InputError, match="2 runs of image tokens, but its images have 1"):
        model.generate(inputs["input_ids"], pixel_values=inputs["pixel_values"][:1])
    with pytest.raises(InputError, match="can't hold an image"):
        model.engine.save_prefix(CHATS[0], tmp_path / "prefix")
    with pytest.raises(InputError, match="first 33 images take 528 tokens"):
        model.engine.generate(chat_of(*[picture(0)] * 100))
