"""On a CPU the default length is the model's limit, as far as memory allows, and short requests don't pay for it."""

import json
import re
import shutil
import warnings
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, SamplingParams, errors, ops
from optimum_ext.backends import cores as control_groups
from optimum_ext.backends import long_attention, memory
from optimum_ext.ops.library import PORTABLE
from optimum_ext.plan.serving import plan_for_serving
from tests import checkpoints
from tests.checkpoints import TOLERANCE, VOCABULARY, assert_each_row_as_if_alone, edit_json, prompt, reference_steps
from tests.families import build_family

LIMIT = 131_072
TOKEN_BYTES = 2 * 2 * 2 * 12 * 4  # of KV: layers, keys and values, KV heads, head size, float32
PROCESS_BYTES = 1 << 29  # what is allowed for Python and torch

eager = partial(NeuronModelForCausalLM.from_pretrained, target="cpu", enforce_eager=True)
get_config = NeuronModelForCausalLM.get_neuron_config
greedy = partial(SamplingParams, temperature=0, ignore_eos=True)

pytestmark = pytest.mark.filterwarnings("error:.*lacks the memory")


@pytest.fixture(scope="module")
def long_llama(llama, tmp_path_factory):
    """The same weights as `llama`, so `reference` serves for both."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("long") / "checkpoint")
    edit_json(folder / "config.json", max_position_embeddings=LIMIT)
    return folder


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Sets up the files of a process's cgroups, in place of the system's."""

    def set_up(membership, limits):
        for name, text in {"membership": membership, **limits}.items():
            (path := tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        monkeypatch.setattr(control_groups, "_ROOT", tmp_path / "cgroups")
        monkeypatch.setattr(control_groups, "_MEMBERSHIP", tmp_path / "cgroups/membership")

    return set_up


@pytest.fixture
def leave(cgroups):
    """Limits memory to so many megabytes for each process, beyond what Python and torch take."""
    return lambda megabytes, processes=1: cgroups(
        "0::/", {"memory.max": processes * (PROCESS_BYTES + megabytes * 10**6)}
    )


class LargestTensor(TorchDispatchMode):
    """Finds the size of the largest tensor that torch's ops give, inside our ops too."""

    nbytes = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op in PORTABLE:
            with self:
                return PORTABLE[op](*arguments, **options or {})
        result = op(*arguments, **options or {})
        self.nbytes = max([self.nbytes, *(leaf.nbytes for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


def pool_tokens(model):
    """The tokens that the KV pool has memory for at present."""
    return sum(pool[1:].nbytes for pool in model.engine.core.executor.graph_runner.cache.values()) // TOKEN_BYTES


def shortened(load, *arguments, **settings):
    """Loads a model that must say that memory has shortened it."""
    with pytest.warns(UserWarning, match="takes up to 131,072 tokens, but this machine lacks the memory") as caught:
        model = load(*arguments, **settings)
    assert f"sequence_length={model.neuron_config.sequence_length}." in str(caught[-1].message)
    return model


def test_20000_tokens_run_on_the_defaults_and_give_transformers_logits(long_llama, reference):
    model, ids = NeuronModelForCausalLM.from_pretrained(long_llama, target="cpu"), prompt(20_000)
    options = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, max_new_tokens=3, **options)
    expected = reference(output.sequences[:, :-1], logits_to_keep=3).logits[0]
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=TOLERANCE, rtol=0)
    assert (model.neuron_config.sequence_length, pool_tokens(model) < 2 * 20_003) == (LIMIT, True)


def test_a_long_prompt_is_encoded_a_chunk_a_step(long_llama):
    model = NeuronModelForCausalLM.from_pretrained(long_llama, target="cpu")
    model.engine.add_request(prompt(20_000)[0].tolist(), greedy(max_tokens=1))
    model.engine.step()
    assert [request.computed for request in model.engine.core.admitted] == [4096]


@pytest.mark.parametrize(
    "settings",
    [{}, {"enable_bucketing": False, "prefill_chunk_size": 32}, {"token_generation_buckets": [16], "batch_size": 2}],
    ids=str,
)
def test_a_short_request_takes_no_more_memory_than_under_a_short_limit(long_llama, settings):
    def cost(**length):
        model = eager(long_llama, **settings, **length)
        with LargestTensor() as largest:
            model.generate(prompt(20), max_new_tokens=2)
        return largest.nbytes, pool_tokens(model)

    assert cost() == cost(sequence_length=4096)


@pytest.mark.parametrize("family", ["llama", "mpt", "gemma3_text", "gpt_oss"])
def test_eager_attention_in_blocks_gives_transformers_logits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(long_attention, "KEYS_AT_ONCE", 8)
    reference = build_family(tmp_path, family)
    model = eager(tmp_path, batch_size=3, sequence_length=64, pa_block_size=4, prefill_chunk_size=20)
    for pool in model.engine.core.executor.graph_runner.cache.values():
        pool.fill_(torch.nan)
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(45)], count=5)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_ranks_part_of_attention_is_the_same_in_blocks(rank, monkeypatch):
    monkeypatch.setattr(long_attention, "KEYS_AT_ONCE", 4)
    generator, whole = torch.Generator().manual_seed(0), partial(torch.tensor, dtype=torch.int32)
    queries, pool = torch.randn(10, 6, 12, generator=generator), torch.randn(2, 17, 2, 2, 12, generator=generator)
    rows = whole([0, 5]), whole([5, 2]), whole([22, 3]), whole([range(1, 9), range(9, 17)])
    arguments = queries, *pool, *rows, torch.rand(6, generator=generator), 0.3, 0, 0, 0.0, whole([rank]), 2
    torch.testing.assert_close(long_attention.partial_attention(*arguments), ops.partial_attention(*arguments))


def test_eager_attention_takes_no_more_memory_for_a_longer_prompt(long_llama, monkeypatch):
    monkeypatch.setattr(long_attention, "KEYS_AT_ONCE", 256)
    model, sizes = eager(long_llama, prefill_chunk_size=256), []
    for length in (500, 1500):
        with LargestTensor() as largest:
            model.generate(prompt(length), max_new_tokens=2)
        sizes.append(largest.nbytes)
    assert sizes == [6 * 256 * 256 * 4] * 2  # the scores of a block, for each head


@pytest.mark.parametrize("settings", [{}, {"async_mode": True}, {"draft_model": "the same"}], ids=str)
def test_the_pool_grows_under_running_requests_and_changes_no_token(llama, reference, monkeypatch, settings):
    monkeypatch.setattr("optimum_ext.runner.model_runner.USUAL_LENGTH", 4)
    settings = {"draft_model": llama} if "draft_model" in settings else settings
    model, prompts = eager(llama, batch_size=2, pa_block_size=4, **settings), [prompt(3), prompt(21)]
    assert pool_tokens(model) == 2 * 4
    outputs = model.engine.generate([ids[0].tolist() for ids in prompts], greedy(max_tokens=14))
    assert [output.token_ids for output in outputs] == [reference_steps(reference, ids, 14)[0] for ids in prompts]
    assert model.engine.stats.preemptions == 0


def test_cached_prefixes_never_grow_the_pool(llama, monkeypatch):
    monkeypatch.setattr("optimum_ext.runner.model_runner.USUAL_LENGTH", 32)
    model = eager(llama, is_prefix_caching=True, pa_block_size=4)

    def cached_tokens(length, seed):
        return model.engine.generate([prompt(length, seed)[0].tolist()], greedy(max_tokens=1))[0].cached_tokens

    assert ([cached_tokens(17, seed) for seed in (*range(9), 8)], pool_tokens(model)) == ([0] * 9 + [16], 32)
    assert [cached_tokens(101, 0), cached_tokens(101, 0)] == [0, 100]


def test_a_request_that_the_pool_cant_grow_for_fails_alone(llama, reference, monkeypatch):
    def no_memory(_):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr("optimum_ext.runner.model_runner.USUAL_LENGTH", 32)
    model = eager(llama, is_prefix_caching=True, pa_block_size=4)
    monkeypatch.setattr("optimum_ext.backends.memory.map_anonymous", no_memory)
    with pytest.raises(errors.DeviceError, match=r"The KV pool needs .* no longer has"):
        model.generate(prompt(100), max_new_tokens=1)
    for seed in range(4):
        assert_each_row_as_if_alone(model, reference, [prompt(17, seed)], count=2)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 700_000_000}),
        ("0::/jobs/7/step", {"jobs/7/memory.max": 700_000_000, "jobs/7/step/memory.max": "max"}),
        ("4:memory:/jobs/7\n0::/", {"memory/jobs/7/memory.limit_in_bytes": 700_000_000}),
        ("4:cpu,memory:/docker/1", {"memory/memory.limit_in_bytes": 700_000_000}),
    ],
)
def test_the_limit_of_any_cgroup_above_the_process_counts(cgroups, membership, limits):
    cgroups(membership, limits)
    assert memory.host_memory() == 700_000_000


def test_an_export_without_weights_has_the_length_that_loading_gives(long_llama, leave):
    leave(30)
    unloaded = NeuronModelForCausalLM.export(long_llama, target="cpu", enforce_eager=True, load_weights=False)
    assert unloaded.neuron_config == shortened(eager, long_llama).neuron_config


def test_little_memory_shortens_the_length_and_loading_says_so(long_llama, leave, cli):
    leave(30)
    model = shortened(eager, long_llama, batch_size=16)
    length, stats = model.neuron_config.sequence_length, model.engine.stats
    assert 10_000_000 < length * TOKEN_BYTES <= stats.total_pages * 32 * TOKEN_BYTES < 30_000_000
    assert pool_tokens(model) <= stats.total_pages * 32 / 2
    assert get_config(long_llama, target="cpu", enforce_eager=True, batch_size=16) == model.neuron_config
    with pytest.raises(errors.InputError, match=f"sequence_length={length}"):
        model.generate(prompt(length), max_new_tokens=1)
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        flags = "--target", "cpu", "--enforce_eager", "--prompt", "Hi", "--max_new_tokens", 1
        code, _, error = cli("generate", "-m", long_llama, *flags)
    assert (code, bool(re.search("warning: .* lacks the memory", error))) == (0, True)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_rows_that_advance_together_hold_only_the_windows_that_memory_has_room_for(family, tmp_path, leave):
    reference = build_family(tmp_path, family, sliding_window=200, max_position_embeddings=LIMIT)
    ids, options = prompt(200).repeat(24, 1), {"max_new_tokens": 2, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    model = eager(tmp_path, prefill_chunk_size=64)
    expected = model.generate(ids, **options).sequences
    assert model.engine.stats.preemptions == 0
    assert expected[0, -2:].tolist() == reference_steps(reference, ids[:1], 2)[0]

    leave(2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*lacks the memory")  # for the layers that don't slide
        model = eager(tmp_path, prefill_chunk_size=64)
    with pytest.warns(UserWarning, match="the KV pool can't hold them all"):
        assert torch.equal(model.generate(ids, **options).sequences, expected)
    executor = model.engine.core.executor
    assert executor.cache.pages[-1] < model.engine.stats.total_pages / 2
    assert sum(tensor.nbytes for tensor in executor.graph_runner.cache.values()) < 0.75 * 2 * 10**6


def test_a_length_or_a_pool_that_the_user_set_is_never_shortened(long_llama, leave):
    leave(30)
    with pytest.warns(UserWarning, match="has room for the KV of .* but sequence_length=100000"):
        model = eager(long_llama, sequence_length=100_000, batch_size=4)
    assert (model.neuron_config.sequence_length, model.engine.stats.total_pages) == (100_000, 100_000 / 32)
    model = eager(long_llama, pa_num_blocks=5000)
    assert (model.neuron_config.sequence_length, pool_tokens(model)) == (LIMIT, 5000 * 32)


def test_replicas_and_a_draft_model_share_the_memory(long_llama, leave):
    def serve(replicas, draft=None):
        plan = plan_for_serving(long_llama, {"target": "cpu", "enforce_eager": True}, replicas)
        return shortened(NeuronModelForCausalLM, plan, draft).neuron_config.sequence_length

    leave(30)
    alone, with_draft = serve(1), serve(1, long_llama)
    leave(30, processes=3)
    assert serve(3) == alone
    assert 0.25 * alone < with_draft < 0.5 * alone


def test_an_artifact_chooses_its_length_again_where_it_is_loaded(long_llama, leave, tmp_path):
    leave(30)
    shortened(eager, long_llama).save_pretrained(tmp_path / "artifact", disable_validation=True)
    leave(300)
    assert eager(tmp_path / "artifact").neuron_config.sequence_length == LIMIT
    eager(long_llama, sequence_length=5000).save_pretrained(tmp_path / "set", disable_validation=True)
    assert eager(tmp_path / "set").neuron_config.sequence_length == 5000


def test_a_config_that_was_saved_with_the_earlier_choice_chooses_again(long_llama):
    lengths = dict.fromkeys(("sequence_length", "max_context_length", "n_active_tokens"), 4096)
    worked_out = lengths | {"target": "cpu", "is_chunked_prefill": False}
    saved = NeuronConfig.from_dict(worked_out | {"_set_by_user": [], "_worked_out": worked_out})
    config = eager(long_llama, neuron_config=saved).neuron_config
    assert (saved.sequence_length, config.max_context_length, config.prefill_chunk_size) == (4096, LIMIT, 4096)


def test_neuron_keeps_its_default_whatever_was_chosen_for_a_cpu(long_llama):
    on_cpu = get_config(long_llama, target="cpu")
    assert NeuronConfig.from_dict(json.loads(json.dumps(on_cpu.to_dict()))) == on_cpu
    for config in (on_cpu.replace(target="trn2"), get_config(long_llama, target="inf2.xlarge")):
        assert (config.sequence_length, config.is_chunked_prefill) == (4096, False)


@pytest.mark.full
def test_an_artifact_for_a_cpu_and_for_neuron_keeps_both_its_graphs(machine, long_llama, tmp_path):
    machine.install("xla")
    export = partial(NeuronModelForCausalLM.export, disable_validation=True)
    export(long_llama, target="trn2", enable_bucketing=False).save_pretrained(tmp_path / "a", disable_validation=True)
    model = export(tmp_path / "a", target="cpu", enforce_eager=True)
    model.save_pretrained(tmp_path / "b", disable_validation=True)
    machine.plug_in("trn2").take("compile")
    again = export(tmp_path / "b", target="trn2", enforce_eager=False)
    assert (model.neuron_config.sequence_length, again.neuron_config.sequence_length) == (LIMIT, 4096)
    assert again.plan.source.manifest.toolchains == model.plan.source.manifest.toolchains != {}


def test_a_prompt_isnt_cut_unasked_where_that_would_change_the_result(tmp_path, leave):
    build_family(tmp_path, "mixtral", max_position_embeddings=LIMIT)
    leave(30)
    whole, cut = (shortened(eager, tmp_path, capacity_factor=factor).plan.config for factor in (1.0, None))
    assert (whole.chunk_size, cut.chunk_size) == (whole.sequence_length, 4096)
    assert whole.sequence_length < cut.sequence_length / 2  # a whole prompt's activations need room too


def test_the_largest_limit_that_a_config_can_state_loads(checkpoint, reference, leave):
    edit_json(checkpoint / "config.json", max_position_embeddings=2**31 - 1)
    leave(300)
    with pytest.warns(UserWarning, match="takes up to 2,147,483,647 tokens"):
        model = eager(checkpoint)
    assert_each_row_as_if_alone(model, reference, [prompt(5)], count=2)
    assert pool_tokens(model) == 4096


def test_longrope_keeps_its_short_factors_for_a_short_sequence(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "factor": LIMIT / 32}
    rope["original_max_position_embeddings"] = 32
    reference = checkpoints.build(tmp_path, max_position_embeddings=LIMIT, rope_scaling=rope)
    model = eager(tmp_path)
    assert model.neuron_config.sequence_length == LIMIT
    assert_each_row_as_if_alone(model, reference, [prompt(5), prompt(30)], count=5)


def test_beside_the_users_pool_output_stops_where_that_pool_ends(long_llama):
    model = eager(long_llama, pa_num_blocks=200)
    with pytest.warns(UserWarning, match="sequence_length=6400 leaves room for 6395"):
        output = model.generate(prompt(5), max_new_tokens=8192, eos_token_id=list(range(VOCABULARY)))
    assert output.shape == (1, 6)
