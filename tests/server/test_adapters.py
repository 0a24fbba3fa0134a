"""--lora_modules, in the three APIs and in a batch file."""

import json

import openai
import pytest

from tests.adapters import build_adapters
from tests.checkpoints import byte_tokenizer
from tests.server.served import EAGER, KEYS, Served, greedy_text

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return folder, build_adapters(folder, tokenizer=True)


def answer(reference):
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(tokenizer.apply_chat_template(CHAT, tokenize=False), add_special_tokens=False)
    return greedy_text(reference, ids, 6)


def test_each_adapter_is_a_model_in_every_api(tuned, tmp_path):
    folder, references = tuned
    modules = {"OPTIMUM_EXT_SERVE_LORA_MODULES": f"wide={folder}/wide bad={folder}/base narrow={folder}/narrow"}
    with Served(tmp_path, folder / "base", *EAGER, keys=KEYS | modules) as server:
        assert [model.id for model in server.client.models.list()] == ["tiny", "wide", "narrow"]
        for name in ("wide", "narrow", "tiny"):
            asked, expected = {"model": name, "temperature": 0}, answer(references.get(name, references["__base__"]))
            chat = server.client.chat.completions.create(messages=CHAT, max_tokens=6, **asked)
            response = server.client.responses.create(input=CHAT, max_output_tokens=6, **asked)
            message = server.send("/v1/messages", asked | {"messages": CHAT, "max_tokens": 6}).json()
            assert [chat.choices[0].message.content, response.output_text, message["content"][0]["text"]] == [
                expected
            ] * 3
            assert [chat.model, response.model, message["model"]] == [name] * 3
        with pytest.raises(openai.NotFoundError, match="'bad' couldn't be loaded"):
            server.client.chat.completions.create(model="bad", messages=CHAT)
        assert "is no adapter" in server.log


def test_a_batch_files_rows_pick_their_adapters(tuned, tmp_path, cli):
    (folder, references), names = tuned, ["wide", None, "absent", "narrow"]
    (tmp_path / "in").write_text("\n".join(json.dumps({"messages": CHAT, "model": name}) for name in names))
    files = "--input_file", tmp_path / "in", "--output_file", tmp_path / "out"
    narrow = json.dumps({"name": "narrow", "path": str(folder / "narrow")})
    flags = "-m", folder / "base", *EAGER, *files, "--max_new_tokens", 6, "--ignore_eos", "--lora_modules", narrow
    cli("generate", *flags, f"wide={folder}/wide")
    rows = [json.loads(line) for line in (tmp_path / "out").read_text().split("\n")[:-1]]
    assert "No adapter named 'absent'" in rows.pop(2)["error"]
    assert [row["text"] for row in rows] == [answer(references[name]) for name in ("wide", "__base__", "narrow")]
    status, _, error = cli("generate", *flags, f"wide={folder}/uneven")
    assert (status != 0, "adapter" in error) == (True, True), error
