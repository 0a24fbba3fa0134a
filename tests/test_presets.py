"""configs/ and export/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
import torch
import yaml
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from optimum_ext import NeuronConfig
from tests.checkpoints import SMOL
from tests.distributed.test_torchrun import free_port
from tests.families import build_family

ROOT = Path(__file__).parents[1]
DATA, PRESETS = ROOT / "tests/data", sorted((ROOT / "configs").glob("*.yaml"))
# The model's published shape, the smallest instance that holds it, and a tiny model of its architecture.
MODELS = {
    "laptop": (SMOL, "inf2.xlarge", "llama"),
    "llama-3.1-8b-inf2": (DATA / "llama-3.1-8b", "inf2.8xlarge", "llama"),
    "llama-3.1-8b-trn2": (DATA / "llama-3.1-8b", "trn2.3xlarge", "llama"),
    "phi-3.5-moe": (DATA / "phi-3.5-moe", "trn2.48xlarge", "phimoe"),
    "ernie-4.5-moe-prefill": (DATA / "ernie-4.5-21b-a3b", "trn2.48xlarge", "ernie4_5_moe"),
    "qwen-shared-prefix": (DATA / "qwen2.5-7b", "trn2.3xlarge", "qwen2"),
    "replit-code": (DATA / "replit-code", "inf2.xlarge", "mpt"),
    "qwen3.5-9b": (DATA / "qwen3.5-9b", "trn2.3xlarge", "qwen3_5_text"),
    "gpt-oss-20b": (DATA / "gpt-oss-20b", "trn2.3xlarge", "gpt_oss"),
}
each_preset = pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)


@each_preset
def test_a_preset_suits_its_models_published_shape(preset, cli):
    model, instance, family = MODELS[preset.stem]
    code, out, error = cli("plan", "-m", model, "--config", preset, "--json")
    report = json.loads(out)
    assert (code, report["instance"], "warning" in error) == (0, instance, False), error
    if family != "mpt" and family in CONFIG_MAPPING:  # transformers lacks its grouped KV heads
        with torch.device("meta"):
            expected = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model)).num_parameters()
        assert report["parameters"] == expected


@each_preset
def test_a_preset_fits_the_schema_and_reads_the_same_however_it_is_saved(preset, tmp_path):
    values, schema = yaml.safe_load(preset.read_text()), json.loads((ROOT / "configs/schema.json").read_text())
    jsonschema_rs.validate(schema, values)
    assert not jsonschema_rs.is_valid(schema, values | {"batch_size": 0})
    (tmp_path / "a.yaml").write_bytes(preset.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    quoted = {"$schema": "schema.json"} | {name: str(own) if type(own) is int else own for name, own in values.items()}
    (tmp_path / "a.json").write_bytes(json.dumps(quoted).encode("utf-16"))
    for name in ("a.yaml", "a.json"):
        assert NeuronConfig.from_pretrained(tmp_path / name) == NeuronConfig.from_pretrained(preset)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "# tp_degre: 1\nbatch_size: 1\ntp_degre: 2", "'tp_degre'. Did you mean 'tp_degree'"),
        ("a.json", '{"batch_size": 1,\n"tp_degre": 2}', "unknown setting 'tp_degre'"),
        ("a.json", '{"batch_size": 1,\n\n"batch_size": 2}', "'batch_size' is given twice"),
        ("a.json", '{"seed": 1,\r\n"config_overrides": {"seed": 1},\r\n"seed": 2}', "'seed' is given twice"),
        ("a.yaml", "batch_size: 1\rtp_degre: 2", "unknown setting 'tp_degre'"),
    ],
)
def test_an_unknown_or_repeated_key_is_named(name, text, message, cli, llama, tmp_path):
    (tmp_path / name).write_text(text)
    assert message in cli("plan", "-m", llama, "--config", tmp_path / name)[2]
    with pytest.raises(ValueError, match=message):
        NeuronConfig.from_pretrained(tmp_path / name)


def run_recipe(recipe, preset, tmp_path, changes, *others, **environment):
    """On a tiny model, with the preset's lengths cut down to suit it."""
    build_family(tmp_path / "tiny", MODELS[preset][2], tokenizer=True)
    values = yaml.safe_load((ROOT / f"configs/{preset}.yaml").read_text()) | {"sequence_length": 48} | changes
    values |= {name: [16] for name in values if name.endswith("_buckets")}
    (tmp_path / "preset.yaml").write_text(yaml.safe_dump(values | {"prefill_chunk_size": 16, "pa_num_blocks": None}))
    command = [*[sys.executable] * recipe.endswith(".py"), ROOT / "export" / recipe, tmp_path / "preset.yaml"]
    environment |= {"PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))}
    arguments = [*command, tmp_path / "tiny", tmp_path / "out", *others]
    done = subprocess.run(arguments, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


ON_A_CPU = {"target": "cpu", "enforce_eager": True}


@pytest.mark.full
@pytest.mark.parametrize("preset", ["laptop", "qwen-shared-prefix", "replit-code", "ernie-4.5-moe-prefill"])
def test_the_recipe_for_one_host_publishes_a_verified_artifact(preset, hub, tmp_path):
    changes = ON_A_CPU | ({"ep_degree": 2} if "ernie" in preset else {})
    out = run_recipe("one_host.sh", preset, tmp_path, changes, "--overwrite", REPO="ada/tiny")
    assert (out.count("The logits match"), "manifest.json" in hub.files("ada/tiny")) == (2, True)


@pytest.mark.full
def test_the_recipe_for_torchrun_publishes_a_verified_artifact(hub, tmp_path):
    environment = {"REPO": "ada/tiny", "RANKS_A_NODE": "4", "MASTER_PORT": str(free_port())}
    out = run_recipe("torchrun.sh", "phi-3.5-moe", tmp_path, ON_A_CPU | {"tp_degree": 2}, "--overwrite", **environment)
    assert (out.count("The logits match"), "manifest.json" in hub.files("ada/tiny")) == (2, True)


@pytest.mark.full
@pytest.mark.parametrize("preset", ["llama-3.1-8b-inf2", "llama-3.1-8b-trn2"])
def test_the_recipe_for_neuron_needs_no_sdk(preset, hub, tmp_path):
    run_recipe("for_neuron.py", preset, tmp_path, {}, "ada/tiny")
    assert json.loads(hub.files("ada/tiny")["manifest.json"])["validation"]["ran_on"].startswith("cpu, standing in")
