"""A name from NxD Inference or vLLM is refused with our name for the same thing, however it is given."""

import pytest

from optimum_ext import NeuronModelForCausalLM, NxDNeuronConfig
from optimum_ext.configs.loading import KEYWORDS
from optimum_ext.configs.validated import _MEANT
from optimum_ext.errors import ConfigError

each_name = pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("seq_len", "sequence_length"),
        ("tkg_batch_size", "batch_size"),
        ("global_topk", "max_topk"),
        ("kv_cache_quant", "kv_cache_dtype"),
        ("moe_ep_degree", "ep_degree"),
        ("draft_model_path", "draft_model"),
        ("max_model_len", "sequence_length"),
        ("max_num_seqs", "batch_size"),
        ("max_num_batched_tokens", "prefill_chunk_size"),
        ("pipeline_parallel_size", "pp_degree"),
        ("download_dir", "cache_dir"),
        ("hf_overrides", "config_overrides"),
    ],
)


@each_name
def test_a_keyword_gets_our_name(llama, theirs, ours):
    with pytest.raises(ConfigError, match=f"Did you mean '{ours}'"):
        NeuronModelForCausalLM.from_pretrained(llama, **{theirs: 2})


def test_a_keyword_of_the_config_gets_our_name():
    with pytest.raises(ConfigError, match="Did you mean 'sequence_length'"):
        NxDNeuronConfig(seq_len=2)


@each_name
@pytest.mark.parametrize("separator", "_-")
def test_a_key_of_a_preset_gets_our_name(llama, cli, tmp_path, theirs, ours, separator):
    (preset := tmp_path / "preset.yaml").write_text(f"{theirs.replace('_', separator)}: 2")
    code, _, error = cli("plan", "-m", llama, "--config", preset)
    assert code == 2
    assert f"Did you mean '{ours}'?" in error


def refusal(cli, capsys, flag):
    with pytest.raises(SystemExit):
        cli("generate", "-m", "unread", flag)
    return capsys.readouterr().err


@each_name
@pytest.mark.parametrize("separator", "_-")
def test_a_flag_gets_our_name(cli, capsys, theirs, ours, separator):
    assert f"Did you mean '--{ours}'?" in refusal(cli, capsys, f"--{theirs.replace('_', separator)}=2")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model-path", "--model"),
        ("--lora-ckpt-path", "--lora_modules"),
        ("--no-enable-prefix-caching", "--no-is_prefix_caching"),
    ],
)
def test_a_flag_that_is_no_keyword_gets_our_flag(cli, capsys, theirs, ours):
    assert f"Did you mean '{ours}'?" in refusal(cli, capsys, theirs)


def test_every_suggestion_is_a_name_that_exists():
    assert set(_MEANT.values()) - KEYWORDS == {"cuda", "lora_modules"}  # a target and a flag
    assert not _MEANT.keys() & KEYWORDS


def test_a_setting_that_we_lack_is_not_taken_for_one_spelt_like_it():
    with pytest.raises(ConfigError, match=r"cp_degree.*has no equivalent here"):
        NxDNeuronConfig(cp_degree=2)
