import json
import warnings
from pathlib import Path

import pytest
import torch

from optimum_ext import IncompatibleConfigError, NeuronConfig, NxDNeuronConfig, errors, register_neuron_config
from optimum_ext.configs.files import parse_settings
from optimum_ext.configs.loading import split_keywords
from tests.checkpoints import SMOL, edit_json

OLD_FILES = Path(__file__).parents[1] / "data" / "optimum-neuron"
PRESET = "# a comment\nbatch_size: 4\nsequence_length: 512\ncontext_encoding_buckets: [128, 512]\ntorch_dtype: fp16\n"


@register_neuron_config
class LabelledConfig(NeuronConfig):
    label: str = "none"


@pytest.mark.parametrize(
    "config",
    [
        NeuronConfig(),
        NeuronConfig(batch_size=4, context_encoding_buckets=[64], is_chunked_prefill=True, torch_dtype="float32"),
        NeuronConfig(quantization="int8", expert_quantization=None),
        NxDNeuronConfig(target="trn2", tp_degree=4, attn_kernel_enabled=True),
        LabelledConfig(label="é"),
    ],
)
def test_a_saved_config_comes_back_whole_as_its_own_class(config, tmp_path):
    config.save_pretrained(tmp_path / "new")
    assert json.loads((tmp_path / "new/neuron_config.json").read_text()).keys() >= type(config).model_fields.keys()
    loaded = NeuronConfig.from_pretrained(tmp_path / "new")
    assert (loaded, type(loaded), loaded.model_fields_set) == (config, type(config), config.model_fields_set)


def test_replace_works_out_again_only_what_the_user_left_unset():
    def longer(**given):
        return NeuronConfig.from_dict(NeuronConfig(**given).to_dict()).replace(sequence_length=512, tp_degree=2)

    derived = longer(enable_bucketing=True)
    assert (derived.max_context_length, derived.local_ranks_size) == (512, 2)
    assert derived.context_encoding_buckets == (128, 256, 512)
    assert longer(max_context_length=128).max_context_length == 128
    assert not NeuronConfig(context_encoding_buckets=[64]).replace(context_encoding_buckets=None).enable_bucketing


def test_replace_validates():
    with pytest.raises(IncompatibleConfigError, match="max_context_length"):
        NeuronConfig(max_context_length=128).replace(sequence_length=64)


def test_a_value_edited_by_hand_counts_as_set(tmp_path):
    NeuronConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "neuron_config.json", sequence_length=256, max_batch_size=3)
    config = NeuronConfig.from_pretrained(tmp_path)
    assert (config.sequence_length, config.max_context_length, config.max_batch_size) == (256, 256, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", PRESET),
        ("a.yml", PRESET.replace("\n", "\r\n").replace("4", '"4"')),
        ("a.yaml", PRESET.replace("512\n", "0512\n")),
        (
            "a.json",
            '{\n\t"batch_size": "4", "sequence_length": 512.0, "context_encoding_buckets": [128, 512],'
            '\r\n"torch_dtype": "float16"}',
        ),
    ],
)
def test_a_preset_reads_the_same_however_it_was_saved(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    expected = NeuronConfig(batch_size=4, sequence_length=512, context_encoding_buckets=[128, 512], torch_dtype="fp16")
    assert NeuronConfig.from_pretrained(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "batch_size: 1\nbatch_size: 2", "'batch_size' is given twice"),
        ("a.json", '{"batch_size": 1, "batch_size": 2}', "'batch_size' is given twice"),
        ("a.yaml", "batch_size: [1", "Can't read the config.*line 1"),
        ("a.yaml", "- batch_size", "must map names to values"),
        ("a.yaml", "bath_size: 2", "Did you mean 'batch_size'"),
        ("a.json", '{"_serialized_key": "Mine"}', "'Mine', which isn't registered"),
    ],
)
def test_a_bad_file_says_what_is_wrong(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(errors.ConfigError, match=message):
        NeuronConfig.from_pretrained(tmp_path / name)


def test_a_choice_is_read_in_any_case(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "target: TRN2.48xlarge\nneuron_route: XLA\nrole: Decode\nquantization: INT8\nexpert_quantization: NONE\n"
        "kv_cache_dtype: Int8\npadding_side: Left\ncheckpoint_id: Ada/Tiny"
    )
    choices = {"target": "trn2", "neuron_route": "xla", "role": "decode", "quantization": "int8"}
    choices |= {"expert_quantization": None, "kv_cache_dtype": "int8", "padding_side": "left"}
    assert NeuronConfig.from_pretrained(tmp_path / "a.yaml") == NeuronConfig(**choices, checkpoint_id="Ada/Tiny")
    assert NeuronConfig(target="CPU").target == "cpu"
    options, settings = split_keywords({"cpu_isa": "AVX2,Generic", "dtype": "Auto", "revision": "Main"})
    assert (options.cpu_isa, options.revision, settings) == (("avx2", "generic"), "Main", {})


def test_a_number_may_have_an_exponent_but_no_ambiguous_point():
    overrides = parse_settings(b"config_overrides: {a: 1e6, b: 1e-5, c: '1e6'}", Path("a.yaml"))["config_overrides"]
    assert (overrides, NeuronConfig(sequence_length="2E+03").sequence_length) == (
        {"a": 1e6, "b": 1e-5, "c": "1e6"},
        2000,
    )
    with pytest.raises(errors.ConfigError, match="decimals or thousands"):
        NeuronConfig(sequence_length="2.000")


@pytest.mark.parametrize(
    "theirs",
    [b'{"batch_size": 2}', b"notes", (OLD_FILES / "0.4.5/neuron_config.json").read_bytes()],
    ids=["a preset", "text", "optimum-neuron's"],
)
def test_saving_replaces_only_a_config_that_was_saved(theirs, tmp_path):
    NeuronConfig().save_pretrained(tmp_path)
    NeuronConfig(batch_size=3).save_pretrained(tmp_path)
    assert NeuronConfig.from_pretrained(tmp_path).batch_size == 3
    (tmp_path / "neuron_config.json").write_bytes(theirs)
    with pytest.raises(errors.DestinationError, match="never replaced"):
        NeuronConfig().save_pretrained(tmp_path)
    assert (tmp_path / "neuron_config.json").read_bytes() == theirs


def test_a_missing_config_is_named(tmp_path):
    for missing, message in [
        (tmp_path, "no neuron_config"),
        (tmp_path / "a.yaml", "a.yaml"),
        (SMOL, "no neuron_config"),
    ]:
        with pytest.raises(errors.ConfigError, match=message):
            NeuronConfig.from_pretrained(missing)


def test_a_newer_format_says_to_upgrade():
    with pytest.raises(errors.ArtifactError, match="Upgrade"):
        NeuronConfig.from_dict(NeuronConfig().to_dict() | {"_format_version": 2})


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.2.2", "0.4.5"])
def test_optimum_neurons_files_give_their_settings(release):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = NeuronConfig.from_pretrained(OLD_FILES / release)
    assert (config.checkpoint_id, config.batch_size, config.sequence_length, config.tp_degree) == (SMOL, 4, 1024, 2)
    assert config.torch_dtype == (torch.float16 if release == "0.1.0" else torch.bfloat16)
    assert any("attention_layout" in str(warning.message) for warning in caught) == (release == "0.2.0")
    changed = config.replace(sequence_length=2048, tp_degree=1)
    assert (changed.max_context_length, changed.local_ranks_size) == (2048, 1)
