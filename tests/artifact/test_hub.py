"""The real client, against the stand-in Hub."""

import json
import re
import shutil
import sys
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.artifact.manifest import Entry, Manifest, digest
from optimum_ext.plan.resolve import make_plan
from optimum_ext.plan.tensors import CheckedTensors
from tests.checkpoints import TOLERANCE, assert_each_row_as_if_alone, edit_json, edit_tensors, prompt, reference_steps
from tests.hub import TOKEN

load = NeuronModelForCausalLM.from_pretrained
EAGER = {"target": "cpu", "enforce_eager": True}

GENERATE = """
import sys, warnings, torch
warnings.simplefilter("ignore")
from optimum_ext import NeuronModelForCausalLM
for trusts in (False, True):
    model = NeuronModelForCausalLM.from_pretrained("ada/tiny", trust_remote_code=trusts)
    mapped = sum("/hub/" in line and "r-xp" in line for line in open("/proc/self/maps"))
    print(model.backend, mapped, model.generate(torch.tensor({ids}), max_new_tokens=4)[0, -4:].tolist())
"""


def test_a_pushed_artifact_runs_its_own_code_elsewhere_only_when_trusted(hub, llama, reference, cli, python, tmp_path):
    source = hub.put("ada/source", llama)
    code, out, error = cli("export", "-m", "ada/source", "--target=cpu", "--push_to_hub=tiny", "--json", tmp_path / "a")
    assert code == 0, error
    files, repo = dict(hub.files("ada/tiny")), hub.repos["ada/tiny"]
    assert (len(repo.commits), json.loads(out)["commit"], len(hub.parts) > 1) == (2, repo.refs["main"], True)
    card = ModelCard(files.pop("README.md").decode())
    local = {path.relative_to(tmp_path / "a").as_posix(): path for path in (tmp_path / "a").rglob("*.*")}
    assert files == {name: path.read_bytes() for name, path in local.items()} | {".gitattributes": b""}
    assert card.data.base_model == "ada/source"
    for fact in (source, "`target=cpu`", "matches transformers", "optimum-cli neuron serve -m ada/tiny"):
        assert fact in card.text

    bare = {"OPTIMUM_EXT_CACHE": str(tmp_path / "empty"), "CXX": "absent"}
    done, expected = (
        python("-c", GENERATE.format(ids=prompt(5).tolist()), **bare),
        reference_steps(reference, prompt(5), 4),
    )
    assert done.stdout.splitlines() == [f"eager 0 {expected[0]}", f"cpu 1 {expected[0]}"], done.stderr


def test_only_what_this_target_and_these_stages_need_is_fetched(hub, model, cli):
    model.push_to_hub("ada/tiny")
    code, out, _ = cli("inspect", "-m", "ada/tiny", "--json")
    assert (code, json.loads(out)["has_weights"], json.loads(out)["validation"]["positions"] > 0) == (0, True, True)
    CheckedTensors(replace(make_plan("ada/tiny", {"pp_degree": 2}), rank=1), only_this_stage=True)
    large = sorted(name.rpartition("/")[2] for name in hub.downloaded if "/weights/" in name or "/graphs/" in name)
    assert large == ["block-1.0.safetensors", "head.0.safetensors"]
    assert load("ada/tiny").backend == "cpu"
    assert not [name for name in hub.downloaded if "/graphs/" in name]
    stores = make_plan("ada/tiny", {"trust_remote_code": True, "local_files_only": True}).source.stores
    assert stores.find(*stores.toolchains, "kernels", "in no cache") is None  # so it is rebuilt


def test_an_edited_model_isnt_called_validated(hub, artifact, cli):
    edit_json(artifact / "config.json", rms_norm_eps=0.5)
    assert "edited: config.json; the rest intact" in cli("inspect", "-m", artifact, "--check")[1]
    assert cli("push", "-m", artifact, "ada/tiny")[0] == 0
    assert b"Validation: none" in hub.files("ada/tiny")["README.md"]


def test_a_private_branch_and_subfolder_load_with_a_token_and_then_offline(
    hub, llama, reference, monkeypatch, tmp_path
):
    monkeypatch.delenv("HF_TOKEN")
    model, where = load(llama, **EAGER), {"revision": "v/1", "subfolder": "a[1] `b`/"}
    with pytest.raises(errors.DestinationError, match="Log in"):
        model.push_to_hub("ada/tiny")
    model.push_to_hub("ada/tiny", private=True, token=f"{TOKEN}\n", **where)
    assert "--subfolder 'a[1] `b`/'" in hub.files("ada/tiny", "v/1")["a[1] `b`/README.md"].decode()
    assert list(hub.files("ada/tiny")) == [".gitattributes"]
    where["cache_dir"] = tmp_path / "downloads"
    for options, message in (({}, "pass a token"), ({"local_files_only": True}, "local_files_only")):
        with pytest.raises(errors.CheckpointError, match=message):
            load("ada/tiny", **where, **options)
    load("ada/tiny", token=TOKEN, **where)
    with pytest.raises(errors.ConfigError, match=r"^token is not valid: it should be one line of ASCII text\.$"):
        load("ada/tiny", token="hf_a\nb")
    hub.repos.clear()
    assert_each_row_as_if_alone(load("ada/tiny", local_files_only=True, **where), reference, [prompt(5)])


def test_a_push_replaces_the_artifact_and_keeps_the_rest(hub, model, artifact, llama, tmp_path):
    (artifact / "secret.key").write_text("mine")
    (artifact / "README.md").write_text("---\nlicense: mit\n---\nMy words.\n")
    first = model.push_to_hub(artifact, "ada/tiny", endpoint=hub.url)
    hub.files("ada/tiny")["notes.txt"] = b"kept"
    load(llama, batch_size=7, **EAGER).save_pretrained(tmp_path / "new")
    (tmp_path / "new/README.md").write_text("An older card.")
    model.push_to_hub(save_directory=tmp_path / "new", repository_id="ada/tiny")
    files = hub.files("ada/tiny")
    card = files["README.md"].decode()
    assert ("My words." in card, "batch_size=7" in card, "batch_size=4" in card) == (True, True, False)
    assert ("notes.txt" in files, "secret.key" in files, any("graphs" in name for name in files)) == (
        True,
        False,
        False,
    )
    assert [load("ada/tiny", revision=each).neuron_config.batch_size for each in (first.oid, None)] == [4, 7]


def test_nothing_pushed_holds_a_local_path_and_the_local_artifact_still_finds_its_source(
    hub, checkpoint, reference, cli, tmp_path
):
    edit_json(checkpoint / "config.json", _name_or_path="runs/ada-secret", notes={"data": [str(tmp_path / "data")]})
    edit_json(checkpoint / "generation_config.json", stop_strings=["/end/"], _name_or_path=str(checkpoint))
    edit_json(
        checkpoint / "tokenizer_config.json",
        name_or_path=str(checkpoint),
        cache_dir="~/ada-secret",
        origin="C:\\ada-secret",
    )
    weights = (checkpoint / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    flags = "--target=cpu", "--weight_file", weights, "--push_to_hub=ada/tiny"
    code, _, error = cli("export", "-m", checkpoint, *flags, tmp_path / "out")
    assert code == 0, error
    files = hub.files("ada/tiny")
    assert sum(name.endswith(".so") for name in files) == 1
    local = re.compile("|".join(map(re.escape, (tmp_path.name, "ada-secret", f"{sys.prefix}/", "/tmp/"))).encode())
    assert [name for name, data in files.items() if local.search(data)] == []
    assert json.loads(files["generation_config.json"])["stop_strings"] == ["/end/"]
    assert json.loads(cli("inspect", "-m", "ada/tiny", "--check", "--json")[1])["edited"] == []
    ids = prompt(5)
    assert load("ada/tiny", **EAGER)(ids).logits.allclose(reference(ids).logits, atol=TOLERANCE)
    for name, has_source in ((tmp_path / "out", True), ("ada/tiny", False)):
        code, _, error = cli("verify", "-m", name, "--enforce_eager", "--max_length", 40)
        assert (code, "Using the logits that" not in error) == (0, has_source), error


def test_an_adapter_its_base_a_tokenizer_and_kv_scales_leave_no_local_path(hub, llama, cli, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(llama)
    get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    (tmp_path / "text").write_text("Some text.")
    cli("calibrate", "-m", llama, "--enforce_eager", "--input_file", tmp_path / "text", tmp_path / "scales")
    settings = {"tokenizer": llama, "kv_cache_dtype": "int8", "kv_scale_dir": tmp_path / "scales"}
    load(tmp_path / "adapter", **settings, **EAGER).push_to_hub("ada/tiny", disable_validation=True)
    files = hub.files("ada/tiny")
    assert [name for name, data in files.items() if bytes(tmp_path) in data or bytes(llama) in data] == []
    assert "kv_scales.safetensors" in files


def test_a_hub_checkpoint_with_local_weights_is_not_named_as_the_source(hub, llama, tmp_path):
    hub.put("ada/source", llama)
    load("ada/source", weight_file=llama / "model.safetensors", **EAGER).push_to_hub("ada/tiny")
    assert not [name for name, data in hub.files("ada/tiny").items() if b"ada/source" in data or bytes(llama) in data]


def test_graphs_that_hold_a_local_path_are_left_out_of_a_push(hub, llama, cli, tmp_path):
    load(llama, **EAGER).save_pretrained(folder := tmp_path / "out", disable_validation=True)
    manifest, name, data = Manifest.read(folder / "manifest.json"), "graphs/cpu/avx2/a.so", b"\0/home/ada/env/utils.h\0"
    manifest.files[name], manifest.toolchains["cpu/avx2"] = Entry(size=len(data), xxh3_128=digest(data)), {}
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_bytes(data)
    (folder / "manifest.json").write_bytes(manifest.to_bytes())
    assert "graphs for cpu/avx2 aren't pushed" in cli("push", "-m", folder, "ada/tiny")[2]
    assert (name in hub.files("ada/tiny"), cli("inspect", "-m", "ada/tiny", "--check")[0]) == (False, 0)


def test_a_push_keeps_what_someone_wrote_in_the_repository(hub, llama, cli, tmp_path):
    load(llama, **EAGER).save_pretrained(folder := tmp_path / "out", disable_validation=True)
    cli("push", "-m", folder, "ada/tiny")
    begin, end = re.findall("<!--.*-->", hub.files("ada/tiny")["README.md"].decode())
    card = f"---\nlicense: mit\n---\n{begin}\nBefore.\n{begin}\nStale.\n{end}\nAfter `{end}`.\n"
    theirs = {"chat_template.jinja": b"edited", "chat_template.json": b"added"}
    hub.files("ada/tiny").update(theirs | {"README.md": card.encode()})
    assert cli("push", "-m", folder, "ada/tiny")[0] == 0
    files = hub.files("ada/tiny")
    assert {name.removesuffix(".old"): data for name, data in files.items() if name.endswith(".old")} == theirs
    assert [text in files["README.md"] for text in (b"Before.", b"After `", b"Stale.")] == [True, True, False]
    files["other/weights/head.0.safetensors"] = b"mine"
    code, _, error = cli("push", "-m", folder, "--subfolder", "other", "ada/tiny")
    assert (code, "never replaced" in error, hub.files("ada/tiny")) == (2, True, files)


def test_a_push_that_would_lose_or_expose_something_is_refused(hub, model, artifact, llama):
    before = hub.put("ada/source", llama)
    with pytest.raises(errors.DestinationError, match=r"holds chat_template.jinja"):
        model.push_to_hub("ada/source")
    with pytest.raises(errors.DestinationError, match="is public"):
        model.push_to_hub("ada/source", private=True, subfolder="export")
    assert hub.repos["ada/source"].refs["main"] == before
    hub.before_commit = lambda: hub.record(hub.repos["ada/tiny"], "main", {"theirs": b""})
    with pytest.raises(errors.DestinationError, match="changed while"):
        model.push_to_hub("ada/tiny")
    assert list(hub.files("ada/tiny")) == ["theirs"]
    (artifact / "weights/head.0.safetensors").write_bytes(b"")
    with pytest.raises(errors.ArtifactError, match=r"head.0"):
        model.push_to_hub(artifact, "ada/tiny")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_without_weights_it_is_pinned_to_the_checkpoints_commit(quantization, hub, checkpoint, tmp_path):
    commit, model = hub.put("ada/source", checkpoint), load("ada/source", quantization=quantization, **EAGER)
    model.push_to_hub("ada/tiny", no_weights=True)
    edit_tensors(checkpoint, lambda all_: all_["lm_head.weight"].neg_())
    hub.put("ada/source", checkpoint)
    shutil.rmtree(tmp_path / "hf-home")
    assert not [name for name in hub.files("ada/tiny") if name.startswith("weights")]
    pulled = load("ada/tiny")
    assert (pulled(prompt(9)).logits.equal(model(prompt(9)).logits), pulled.verify(max_length=9).passed) == (True, True)
    with pytest.raises(errors.IncompatibleConfigError, match="pins the weights to a commit"):
        load(checkpoint, **EAGER).save_pretrained(tmp_path / "local", no_weights=True)
    del hub.repos["ada/source"]
    with pytest.raises(errors.CheckpointError, match=f"takes its weights from ada/source at {commit}"):
        load("ada/tiny", cache_dir=tmp_path / "another")


def test_a_mirror_that_cant_list_a_commit_serves_a_checkpoint(hub, llama, reference):
    commit, hub.lists_only_branches = hub.put("ada/tiny", llama), True
    model = load("ada/tiny", **EAGER)
    assert (model.neuron_config.checkpoint_revision, model.tokenizer is None) == (commit, False)
    assert_each_row_as_if_alone(model, reference, [prompt(5)])


@pytest.mark.parametrize("source", ["llama", "artifact"])
def test_a_downloaded_model_costs_one_request(hub, source, request):
    hub.put("ada/tiny", request.getfixturevalue(source))
    load("ada/tiny", **EAGER)
    hub.requests.clear()
    assert load("ada/tiny", **EAGER).tokenizer is not None
    assert [asked for asked in hub.requests if "ada/tiny" in asked] == ["GET /api/models/ada/tiny/revision/main"]


def test_a_branch_that_has_moved_is_followed_and_then_loads_offline(hub, checkpoint):
    def loaded(**options):
        model = load("ada/tiny", **EAGER, **options)
        return model.neuron_config.checkpoint_revision, model.generation_config.top_k

    commits = []
    for top_k in (3, 7):
        edit_json(checkpoint / "generation_config.json", top_k=top_k)
        commits.append(hub.put("ada/tiny", checkpoint))
        assert loaded() == loaded(local_files_only=True) == (commits[-1], top_k)
    hub.repos["ada/tiny"].refs["main"] = commits[0]  # back to one whose files are all here
    assert loaded() == loaded(local_files_only=True) == (commits[0], 3)


def test_a_small_file_that_is_missing_from_the_download_is_fetched_again(hub, llama, tmp_path):
    hub.put("ada/tiny", llama)
    load("ada/tiny", cache_dir=tmp_path / "downloads", **EAGER)
    next(tmp_path.glob("downloads/*/snapshots/*/tokenizer.json")).unlink()
    assert load("ada/tiny", cache_dir=tmp_path / "downloads", **EAGER).tokenizer is not None


def test_an_edited_config_that_a_push_keeps_loses_its_local_paths(hub, artifact, llama, cli, tmp_path):
    edited = shutil.copytree(artifact, tmp_path / "edited")
    edit_json(edited / "neuron_config.json", batch_size=3)
    hub.put("ada/tiny", edited)
    assert cli("push", "-m", artifact, "ada/tiny")[0] == 0
    kept = hub.files("ada/tiny")["neuron_config.json.old"].decode()
    assert (json.loads(kept)["batch_size"], str(llama) in kept) == (3, False)
