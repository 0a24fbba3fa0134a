"""The readers of published formats. tests/data/published holds what each format's own library packed and unpacked."""

import json
from pathlib import Path

import pytest
import safetensors
import torch
from packaging.version import Version
from safetensors.torch import load_file, save_file

from optimum_ext.checkpoint.published import PublishedTensors, read_quantization_config
from optimum_ext.checkpoint.tensors import Header, TensorFiles
from optimum_ext.errors import CheckpointError, UnsupportedArchitectureError
from optimum_ext.plan.tensors import find_unexpected
from optimum_ext.quantization.matrix import dequantize, describe
from optimum_ext.quantization.scheme import Scheme
from tests.published import DEQUANTIZED, FORMATS, compressed, pack

DATA = Path(__file__).parents[1] / "data" / "published"
CASES = json.loads((DATA / "cases.json").read_text())
MODULE = "model.layers.0.mlp.up_proj"
NAME = f"{MODULE}.weight"
GPTQ, AWQ, PACKED, INT8, BLOCKS = (FORMATS[name] for name in ("gptq", "awq", "packed", "int8", "fp8-blocks"))


def declared(config, **others):
    return read_quantization_config({"quantization_config": config, **others}, "tiny")


def packed(config, columns=24, depth=72):
    return pack(torch.randn(columns, depth, generator=torch.Generator().manual_seed(columns + depth)), config)


def named(parts, module=MODULE):
    return {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items() if tensor is not None}


@pytest.fixture
def opened(tmp_path):
    def open_(config, tensors, name="model.safetensors", **others):
        (save_file if name.endswith(".safetensors") else torch.save)(tensors, tmp_path / name)
        return PublishedTensors(TensorFiles([tmp_path / name], "tiny", CheckpointError), declared(config, **others))

    return open_


def assert_reads(tensors, expected, name=NAME):
    matrix = tensors.read_quantized(name)
    assert tensors.headers[name] == Header(tuple(expected.shape), "F32")
    assert matrix.map(lambda part: (tuple(part.shape), part.dtype)) == describe(tensors.schemes[name], expected.shape)
    assert all(part.is_contiguous() for part in matrix.parts.values())
    for values in tensors.read(name), dequantize(matrix):
        torch.testing.assert_close(values, expected, atol=0, rtol=0)


def assert_dequantizes(tensors, expected, name=NAME):
    assert name in tensors.dequantized.keys() - tensors.schemes.keys()
    assert tensors.headers[name] == Header(tuple(expected.shape), "F32")
    torch.testing.assert_close(tensors.read(name), expected, atol=0, rtol=0)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("case", CASES)
def test_a_matrix_is_exactly_what_its_own_library_unpacks(opened, case, file):
    kept = load_file(DATA / "cases.safetensors")
    parts = {name.partition(".")[2]: tensor.clone() for name, tensor in kept.items() if name.startswith(f"{case}.")}
    expected = parts.pop("expected")
    tensors = opened(CASES[case], named(parts), file)
    if case == "bnb-int8":  # it multiplies by SCB and then by 1/127, and we by their product
        torch.testing.assert_close(tensors.read(NAME), expected, atol=0, rtol=2**-22)
    elif any(word in case for word in ("act-order", "gemv-fast", "bnb")):
        assert_dequantizes(tensors, expected)
    else:
        assert_reads(tensors, expected)
    assert find_unexpected(tensors, tensors.headers, ()) == [NAME]
    assert declared(CASES[case]).expected_scheme(NAME, expected.shape[1]) == tensors.schemes.get(NAME)


@pytest.mark.parametrize("shape", [(8, 8), (40, 72), (8, 136)])
@pytest.mark.parametrize("name", FORMATS)
def test_a_last_group_or_block_may_be_short(opened, name, shape):
    parts, expected = packed(FORMATS[name], *shape)
    tensors = opened(FORMATS[name], named(parts))
    assert_reads(tensors, expected)
    assert declared(FORMATS[name]).expected_scheme(NAME, shape[1]) == tensors.schemes[NAME]


@pytest.mark.parametrize("shape", [(1, 1), (1, 33), (9, 1), (13, 35)])
@pytest.mark.parametrize("config", [PACKED, INT8, BLOCKS, compressed("pack-quantized", num_bits=8, strategy="channel")])
def test_a_matrix_need_not_fill_its_words(opened, config, shape):
    parts, expected = packed(config, *shape)
    assert_reads(opened(config, named(parts)), expected)


def test_every_fp8_number_is_read(opened):
    codes = [code for code in range(256) if code & 127 != 127]
    sizes = [
        (code & 7) / 8 * 2**-6 if code & 120 == 0 else (1 + (code & 7) / 8) * 2 ** ((code >> 3 & 15) - 7)
        for code in codes
    ]
    expected = torch.tensor([[-size if code > 127 else size for code, size in zip(codes, sizes, strict=True)]])
    weight = torch.tensor([codes], dtype=torch.uint8).view(torch.float8_e4m3fn)
    assert_reads(opened({"quant_method": "fp8"}, named({"weight": weight, "weight_scale": torch.ones(1)})), expected)


def test_fp8_blocks_are_128_wide_unless_the_config_says(opened):
    parts, expected = packed(BLOCKS | {"weight_block_size": [128, 128]}, 130, 260)
    assert_reads(opened({"quant_method": "fp8"}, named(parts)), expected)


def test_symmetric_awq_needs_no_zeros(opened):
    parts, expected = packed(config := AWQ | {"zero_point": False})
    for zeros in parts["qzeros"], None:
        tensors = opened(config, named(parts | {"qzeros": zeros}))
        assert_reads(tensors, expected)
        assert not tensors.schemes[NAME].has_zeros


def test_early_compressed_tensors_keep_unpacked_zeros_and_an_unset_order(opened):
    config = compressed("pack-quantized", num_bits=4, strategy="group", group_size=8)
    parts, expected = packed(config)
    parts |= {"weight_zero_point": torch.zeros(24, 9, dtype=torch.int8), "weight_g_idx": torch.full((72,), -1)}
    tensors = opened(None, named(parts), compression_config=config | {"quant_method": None})
    assert_reads(tensors, expected)
    assert tensors.headers.keys() == {NAME}


def test_a_module_takes_the_group_of_its_name_then_of_a_pattern_then_of_its_class(opened):
    configs = {"Linear": PACKED, "re:.*mlp": INT8, "0.mlp.down_proj": FORMATS["float"], "Embedding": INT8}
    groups = {
        target: each["config_groups"]["a"] | {"targets": [target], "format": each["format"]}
        for target, each in configs.items()
    }
    config = PACKED | {"format": "mixed-precision", "config_groups": groups}
    modules = dict(
        zip(["0.attn.q_proj", "0.mlp.up_proj", "0.mlp.down_proj", "embed_tokens"], configs.values(), strict=True)
    )
    made = {module: packed(each) for module, each in modules.items()}
    tensors = opened(config, {k: v for module, (parts, _) in made.items() for k, v in named(parts, module).items()})
    for module, (_, expected) in made.items():
        assert_reads(tensors, expected, f"{module}.weight")
        assert declared(config).expected_scheme(f"{module}.weight", 72) == tensors.schemes[f"{module}.weight"]


def test_a_module_that_no_group_targets_is_an_error(opened):
    groups = {name: each["config_groups"]["a"] | {"targets": [name]} for name, each in [("a", INT8), ("b", PACKED)]}
    with pytest.raises(CheckpointError, match=rf"{NAME}_scale of tiny .* none of config.json's config_groups"):
        opened(INT8 | {"config_groups": groups}, named(packed(INT8)[0]))


def test_gptq_follows_its_dynamic_rules(opened):
    override = {"bits": 8, "group_size": 16, "sym": False}
    config = GPTQ | {"dynamic": {r"-:.*\.1\.": {}, r"+:.*up_proj": override}}
    parts, expected = packed(GPTQ | override)
    assert_reads(opened(config, named(parts)), expected)
    assert declared(config).expected_scheme("model.layers.1.mlp.up_proj.weight", 72) is None
    assert declared(config).expected_scheme("model.layers.0.mlp.down_proj.weight", 72) == Scheme(
        "int4", 32, False, True
    )


def test_gpt2s_matrices_have_their_inputs_first_as_floats(opened):
    parts, expected = packed(GPTQ)
    tensors = opened(GPTQ, named(parts, "h.0.attn.c_attn"), model_type="gpt2")
    assert tensors.headers["h.0.attn.c_attn.weight"].shape == (72, 24)
    assert torch.equal(tensors.read("h.0.attn.c_attn.weight"), expected.T)
    assert torch.equal(dequantize(tensors.read_quantized("h.0.attn.c_attn.weight")), expected)


def test_gpt2_is_refused_in_the_other_formats():
    with pytest.raises(UnsupportedArchitectureError, match=r'quant_method="fp8".*Conv1D'):
        declared(BLOCKS, model_type="gpt2")


def test_other_tensors_pass_through_but_for_the_scales_of_activations_and_the_cache(opened):
    others = {"lm_head.weight": torch.rand(3, 4), "model.norm.weight": torch.rand(4), f"{MODULE}.bias": torch.zeros(24)}
    scales = {
        f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_scale", "k_proj.output_scale")
    }
    tensors = opened(INT8, named(packed(INT8)[0] | {"input_zero_point": torch.zeros(1)}) | others | scales)
    assert tensors.headers.keys() == {NAME, *others}
    assert tensors.schemes.keys() == {NAME}
    assert all(torch.equal(tensors.read(name), tensor) for name, tensor in others.items())


def test_a_gptq_bias_of_zeros_is_passed_over_and_a_real_one_isnt(opened):
    real = named(packed(GPTQ)[0] | {"bias": torch.eye(24)[5]}, "q_proj")
    tensors = opened(GPTQ, named(packed(GPTQ)[0]) | real | {"norm.bias": torch.zeros(3)})
    assert find_unexpected(tensors, [f"{MODULE}.bias", "q_proj.bias"], ()) == ["q_proj.bias"]
    assert tensors.headers.keys() == {NAME, f"{MODULE}.bias", "q_proj.weight", "q_proj.bias", "norm.bias"}


@pytest.mark.parametrize(
    ("name", "read"), [("gptq", ["g_idx"]), ("packed", ["weight_shape"]), ("awq", []), ("int8", [])]
)
def test_opening_reads_one_small_tensor_for_all_layers(opened, monkeypatch, name, read):
    names, original = [], TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda files, name: names.append(name) or original(files, name))
    layers = [named(packed(FORMATS[name])[0], f"layers.{layer}.up_proj") for layer in range(3)]
    assert len(opened(FORMATS[name], layers[0] | layers[1] | layers[2]).schemes) == 3
    assert [name.rpartition(".")[2] for name in names] == read


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (GPTQ, "q_proj gate_proj"),
        (GPTQ | {"lm_head": True}, "q_proj gate_proj lm_head"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.gate"]]}, "q_proj gate"),
        (AWQ | {"modules_to_not_convert": ["self_attn"]}, "gate_proj"),
        (INT8, "q_proj gate_proj gate"),
        (INT8 | {"ignore": ["re:.*gate$", "model.0.self_attn.q_proj"]}, "gate_proj lm_head"),
        (INT8 | {"format": "dense", "config_groups": None, "kv_cache_scheme": {"num_bits": 8}}, ""),
        (BLOCKS | {"modules_to_not_convert": ["mlp.gate", "lm_head"]}, "q_proj gate_proj"),
        (BLOCKS | {"ignored_layers": ["model.0.mlp"], "modules_to_convert": ["embed_tokens"]}, "q_proj embed_tokens"),
    ],
)
def test_the_config_tells_which_matrices_are_quantized(config, quantized):
    layer = ["model.0.self_attn.q_proj", "model.0.mlp.gate_proj", "model.0.mlp.gate", "model.0.moe.input_linear"]
    names = [f"{module}.weight" for module in (*layer, "lm_head", "model.embed_tokens")] + ["0.experts.down_proj"]
    assert [name.split(".")[-2] for name in names if declared(config).expected_scheme(name, 64)] == quantized.split()


def test_a_config_without_quantization_declares_none():
    assert read_quantization_config({"model_type": "llama"}, "tiny") is None
    assert declared(None) is None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *[({"quant_method": name}, f'quant_method="{name}"') for name in ("quark", "hqq", "modelopt")],
        ({"bits": 4, "group_size": 64}, "quant_method=null"),
        (GPTQ | {"bits": 5}, "bits=5"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 6}}}, "bits=6"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"pack_dtype": "int64"}, "int64"),
        (GPTQ | {"rotation": "hadamard"}, "hadamard"),
        (GPTQ | {"adapter": {"rank": 32}}, "adapter"),
        *[(AWQ | {"version": name}, name) for name in ("marlin", "exllama")],
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits=8"),
        *[(PACKED | {"format": name}, name) for name in ("marlin-24", "dense", "mxfp6-pack-quantized")],
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED | {"moe_sparsity_config": {"method": "prune"}}, "prune"),
        (PACKED | {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        (PACKED | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        (compressed("pack-quantized", num_bits=9), "num_bits=9"),
        (compressed("pack-quantized", strategy="tensor_group"), "tensor_group"),
        (compressed("int-quantized", dynamic=True), "dynamic"),
        (compressed("naive-quantized", type="codebook"), "codebook"),
        (compressed("float-quantized", type="float", num_bits=4), "num_bits=4"),
        (compressed("float-quantized", type="float", symmetric=False), "symmetric=false"),
        (BLOCKS | {"fmt": "e5m2"}, "e5m2"),
        (BLOCKS | {"expert_dtype": "fp4"}, "fp4"),
        (BLOCKS | {"weight_scale_semantics": "inverse"}, "scales divide"),
    ],
)
def test_a_scheme_that_is_not_read_is_refused_by_name(config, words):
    with pytest.raises(UnsupportedArchitectureError, match=f"config.json of tiny .*{words}"):
        declared(config)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("gptq", "must be a mapping"),
        ({"quant_method": "gptq"}, "has no quantization_config.bits"),
        (GPTQ | {"group_size": 0}, "group_size=0"),
        (GPTQ | {"group_size": "128"}, "a positive integer"),
        (GPTQ | {"sym": "no"}, "true or false"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regular expression"),
        (AWQ | {"modules_to_not_convert": "gate"}, "a list of names"),
        (PACKED | {"ignore": ["re:*"]}, "no regular expression"),
        (compressed("pack-quantized", strategy="group"), "group_size=null"),
        (compressed("int-quantized", strategy="block"), "block_structure=null"),
        (BLOCKS | {"weight_block_size": [128]}, "two positive integers"),
    ],
)
def test_a_malformed_config_is_an_error(config, words):
    with pytest.raises(CheckpointError, match=words) as caught:
        declared(config)
    assert type(caught.value) is CheckpointError


NEEDED = {
    "gptq": ["qweight", "qzeros", "scales"],
    "awq": ["qweight", "qzeros", "scales"],
    "packed": ["weight_packed", "weight_scale", "weight_zero_point", "weight_shape"],
    "int8": ["weight", "weight_scale"],
    "float": ["weight", "weight_scale"],
    "fp8-blocks": ["weight", "weight_scale_inv"],
    "fbgemm": ["weight", "weight_scale"],
}
EACH_PART = [(name, part) for name, parts in NEEDED.items() for part in parts]


@pytest.mark.parametrize(("name", "part"), EACH_PART)
def test_a_missing_or_misshapen_tensor_is_named_on_opening(opened, name, part):
    parts = packed(FORMATS[name])[0]
    with pytest.raises(CheckpointError, match=f"tiny lacks {MODULE}.{part},"):
        opened(FORMATS[name], named(parts | {part: None}))
    with pytest.raises(CheckpointError, match=f"{MODULE}.{part} of tiny is F64"):
        opened(FORMATS[name], named(parts | {part: parts[part].double()}))
    with pytest.raises(CheckpointError, match=f"{MODULE}.{part} of tiny has the shape"):
        opened(FORMATS[name], named(parts | {part: parts[part].flatten().repeat(2)}))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("name", "part"), [(name, part) for name, part in EACH_PART if "scale" in part])
def test_a_scale_that_is_not_finite_is_named(opened, name, part, value):
    parts = packed(FORMATS[name])[0]
    parts[part].view(-1)[-1] = value
    with pytest.raises(CheckpointError, match=f"{MODULE}.{part} of tiny holds NaN or infinite"):
        opened(FORMATS[name], named(parts)).read_quantized(NAME)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("name", ["float", "fp8-blocks"])
def test_a_nan_among_fp8_codes_is_named(opened, name, code):
    parts = packed(FORMATS[name])[0]
    parts["weight"].view(torch.uint8)[5, 7] = code
    with pytest.raises(CheckpointError, match=f"{NAME} of tiny holds NaN"):
        opened(FORMATS[name], named(parts)).read(NAME)


@pytest.mark.parametrize(
    ("written", "stated", "words"),
    [
        (GPTQ | {"sym": False}, GPTQ, "qzeros of tiny holds zero points off the middle"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, GPTQ, "qzeros of tiny holds zero points off the middle"),
        (AWQ, AWQ | {"zero_point": False}, "qzeros of tiny holds zero points off the middle"),
        (PACKED, compressed("pack-quantized", num_bits=4, group_size=16), "weight_zero_point of tiny holds zero"),
        (INT8, compressed("int-quantized", num_bits=4, group_size=-1), "weight of tiny holds values outside -8 to 7"),
        (GPTQ, GPTQ | {"group_size": 16}, r"scales of tiny has the shape \[3, 24\], .* \[5, 24\]"),
        (PACKED, compressed("pack-quantized", group_size=16), r"weight_packed of tiny has the shape \[24, 9\]"),
        (BLOCKS, BLOCKS | {"weight_block_size": [32, 16]}, r"weight_scale_inv of tiny has the shape \[2, 3\]"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(opened, written, stated, words):
    with pytest.raises(CheckpointError, match=f"{MODULE}.{words}"):
        opened(stated, named(packed(written)[0])).read_quantized(NAME)


def test_a_later_layers_stated_shape_is_checked_when_it_is_read(opened):
    later = named(packed(PACKED, depth=71)[0], "model.layers.1.mlp.up_proj")
    with pytest.raises(CheckpointError, match=r"layers.1.mlp.up_proj.weight_shape of tiny is \[24, 71\]"):
        opened(PACKED, named(packed(PACKED)[0]) | later).read("model.layers.1.mlp.up_proj.weight")


def test_a_float_matrix_beside_its_codes_is_an_error(opened):
    with pytest.raises(CheckpointError, match=f"{NAME} of tiny is there beside"):
        opened(GPTQ, named(packed(GPTQ)[0] | {"weight": torch.zeros(24, 72)}))


LATER = "model.layers.1.mlp.up_proj"
ORDERED = [("desc_act", "g_idx"), ("actorder", "weight_g_idx")]


def without_act_order(config):
    return json.loads(json.dumps(config).replace('"desc_act"', '"unused"').replace('"actorder"', '"unused"'))


@pytest.mark.parametrize(("name", "part"), ORDERED)
def test_under_act_order_only_a_matrix_whose_groups_are_consecutive_keeps_its_codes(opened, name, part):
    config = DEQUANTIZED[name]
    (parts, expected), (shuffled, expected_later) = packed(without_act_order(config)), packed(config)
    tensors = opened(config, named(parts | {part: torch.arange(72) // 16}) | named(shuffled, LATER))
    assert_reads(tensors, expected)
    assert_dequantizes(tensors, expected_later, f"{LATER}.weight")


@pytest.mark.parametrize(("name", "part"), ORDERED)
def test_act_order_is_followed_where_the_config_does_not_mention_it(opened, name, part):
    shuffled, expected = packed(DEQUANTIZED[name])
    config = without_act_order(DEQUANTIZED[name])
    assert_dequantizes(opened(config, named(shuffled)), expected)
    tensors = opened(config, named(packed(config)[0] | {part: torch.arange(72) // 16}) | named(shuffled, LATER))
    with pytest.raises(CheckpointError, match=f"{LATER}.{part} of tiny .*neither desc_act nor actorder"):
        tensors.read(f"{LATER}.weight")


@pytest.mark.parametrize(("name", "part"), ORDERED)
def test_a_missing_or_impossible_order_is_named(opened, name, part):
    parts = packed(config := DEQUANTIZED[name])[0]
    with pytest.raises(CheckpointError, match=f"lacks {MODULE}.{part}"):
        opened(config, named(parts | {part: None}))
    for shift in (-1, 1):
        with pytest.raises(CheckpointError, match=f"{MODULE}.{part} of tiny names groups outside 0 to 4"):
            opened(config, named(parts | {part: parts[part] + shift})).read(NAME)


@pytest.mark.parametrize("word", [torch.int16, torch.int8])
def test_gptq_may_be_packed_into_shorter_words(opened, word):
    parts, expected = packed(config := GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:7.3.4"]}})
    parts |= {"qweight": parts["qweight"].T.contiguous().view(word).T, "qzeros": parts["qzeros"].view(word)}
    assert_reads(opened(config | {"pack_dtype": str(word).removeprefix("torch.")}, named(parts)), expected)


def test_awqs_scaled_activation_divides_the_next_matrixs_inputs(opened):
    (parts, values), scales = packed(AWQ), torch.linspace(0.5, 2, 72)
    tensors = opened(AWQ, named(parts, "blocks.0.ffn.down_proj") | {"blocks.0.ffn.act.scales": scales})
    assert tensors.headers.keys() == {"blocks.0.ffn.down_proj.weight"}
    assert_dequantizes(tensors, values / scales, "blocks.0.ffn.down_proj.weight")


@pytest.mark.parametrize("name", ["fp8-blocks", "fp8-tensor", "fbgemm"])
def test_fp8_experts_may_be_stacked(opened, name):
    made = [pack(torch.randn(24, 72, generator=torch.Generator().manual_seed(n)), FORMATS[name]) for n in range(3)]
    stack, parts = "model.layers.0.mlp.experts.down_proj", [part for part in made[0][0] if "weight" in part]
    files = {stack + part.removeprefix("weight"): torch.stack([each[part] for each, _ in made]) for part in parts}
    assert_reads(opened(FORMATS[name], files), torch.stack([values for _, values in made]), stack)
    if name != "fp8-blocks":
        with pytest.raises(UnsupportedArchitectureError, match="stack of experts with their inputs first"):
            opened(FORMATS[name], files, model_type="llama4_text")


@pytest.mark.parametrize(
    ("part", "edit", "words"),
    [
        ("weight.absmax", lambda _: None, "lacks .*weight.absmax"),
        ("weight.absmax", lambda scales: scales[1:], "26 scales for 27 blocks"),
        ("weight.absmax", lambda scales: scales / 0, "NaN or infinite"),
        ("weight", lambda codes: codes[1:], "has 863 bytes"),
        ("weight.quant_state.bitsandbytes__fp4", lambda text: text[:-1], "isn't the JSON"),
    ],
)
def test_a_damaged_bitsandbytes_matrix_is_named(opened, part, edit, words):
    parts = packed(DEQUANTIZED["bnb-4bit"])[0]
    with pytest.raises(CheckpointError, match=words):
        opened({"load_in_4bit": True}, named(parts | {part: edit(parts[part])})).read(NAME)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        (BLOCKS, {NAME: torch.zeros(8, 8, dtype=torch.float8_e5m2)}, f"{NAME} of tiny is F8_E5M2"),
        pytest.param(
            FORMATS["float"],
            {NAME: torch.zeros(8, 8, dtype=torch.float8_e4m3fnuz)},
            f"{NAME} of tiny is F8_E4M3FNUZ",
            marks=pytest.mark.skipif(
                Version(safetensors.__version__) < Version("0.8"), reason="it can't write this dtype"
            ),
        ),
        (INT8, {NAME: torch.zeros(2, 8, 8, dtype=torch.int8)}, "stack of experts"),
    ],
)
def test_tensors_in_a_form_that_is_not_read_are_refused_by_name(opened, config, tensors, words):
    with pytest.raises(UnsupportedArchitectureError, match=words):
        opened(config, tensors)
