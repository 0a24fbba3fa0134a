"""Tiny draft heads in their published forms, what each should predict, and a check of every draft's logits."""

import copy
import json
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from optimum_ext import SamplingParams
from optimum_ext.runner.draft_head import HeadDrafter
from tests.checkpoints import TOLERANCE, VOCABULARY, build, edit_tensors, prompt, reference_steps
from tests.families import FAMILIES, build_family

HIDDEN = 72
_DEEPSEEK = {"layers.0": "model.layers.2", "norm": "model.layers.2.shared_head.norm"}
_DEEPSEEK |= {name: f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj")}
_QWEN = {"layers.0": "mtp.layers.0", "norm": "mtp.norm", "eh_proj": "mtp.fc"}
_QWEN |= {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
_ERNIE = {"layers.0": "model.mtp_block.0", "enorm": "model.mtp_emb_norm.0", "hnorm": "model.mtp_hidden_norm.0"}
_ERNIE |= {"eh_proj": "model.mtp_linear_proj.0"}
_NEMOTRON = {"layers": "mtp.layers", "norm_f": "mtp.layers.1.final_layernorm"}
_NEMOTRON |= {name: f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj")}
_ONE = {"num_hidden_layers": 1}
_ATTENDING = _ONE | {"layer_types": ["full_attention"], "mlp_only_layers": []}
# Each family's names for the layer's parts, and what makes a model of that family consist of the layer's blocks alone.
PREDICTING = {
    "deepseek_v3": (_DEEPSEEK, _ONE | {"first_k_dense_replace": 0}),
    "glm4_moe": (_DEEPSEEK, _ONE | {"first_k_dense_replace": 0}),
    "glm4_moe_lite": (_DEEPSEEK, _ONE | {"mlp_layer_types": ["sparse"]}),
    "ernie4_5_moe": (_ERNIE, _ONE),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), (_QWEN, _ATTENDING)),
    "nemotron_h": (_NEMOTRON, {"hybrid_override_pattern": "*E"}),
}


def _random(seed, *shape):
    return (len(shape) == 1) + 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _normed(x, gain, epsilon=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gain


def _chained(step, features):
    """From a head's one pass, (tokens, features) -> (logits, features), to its logits after some draft tokens."""

    def predict(tokens, drafts):
        given = features(torch.tensor([tokens[:-1]]))
        for count in range(len(drafts) + 1):
            logits, states = step(torch.tensor([tokens[1:] + drafts[:count]]), given)
            given = torch.cat((given, states[:, -1:]), dim=1)
        return logits[0, -1]

    return predict


def build_with_mtp(folder, family, **changes):
    """Save a model with a prediction layer. Returns transformers' model, and what the layer predicts."""
    (names, options), model = PREDICTING[family], build_family(folder, family, **changes)
    blocks = build(folder / "blocks", family, seed=1, **copy.deepcopy(FAMILIES[family] | options | changes))
    weights = {"enorm": _random(1, HIDDEN), "hnorm": _random(2, HIDDEN), "eh_proj": _random(3, HIDDEN, 2 * HIDDEN)}
    saved = {name.partition(".")[2]: each for name, each in load_file(folder / "blocks/model.safetensors").items()}
    saved |= {f"{name}.weight": each for name, each in weights.items()}
    for ours, theirs in names.items():
        renamed = {theirs + name[len(ours) :]: each for name, each in saved.items() if name.startswith(f"{ours}.")}
        edit_tensors(folder, lambda tensors, renamed=renamed: tensors.update(renamed))
    if family == "ernie4_5_moe":
        blocks.model.norm = model.model.norm
    offset, epsilon = family.startswith("qwen"), getattr(model.config, "rms_norm_eps", 1e-5)

    def step(tokens, features):
        pairs = (model.get_input_embeddings()(tokens), weights["enorm"]), (features, weights["hnorm"])
        x = torch.cat([_normed(each, gain + offset, epsilon) for each, gain in pairs], dim=-1) @ weights["eh_proj"].T
        hidden = blocks.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
        return model.lm_head(hidden), hidden

    return model, _chained(step, lambda ids: model.base_model(ids, use_cache=False).last_hidden_state)


def build_eagle(folder, model, taps=None, **config):
    """Save a head for `model` as EAGLE-3's authors do, with an odd third of the tokens. Returns what it predicts."""
    donor, tokens = build(folder, seed=2, num_hidden_layers=1).model, torch.arange(3, VOCABULARY, 3)
    layer, count = donor.layers[0], model.config.num_hidden_layers
    for seed, name in enumerate(("q_proj", "k_proj", "v_proj")):
        linear = getattr(layer.self_attn, name)
        linear.weight.data = _random(seed, len(linear.weight), 2 * HIDDEN)
    taps = taps or [2, count // 2, count - 3]
    weights = {
        "fc.weight": _random(4, HIDDEN, len(taps) * HIDDEN) / 20,
        "midlayer.hidden_norm.weight": _random(5, HIDDEN),
    }
    weights |= {"lm_head.weight": _random(6, len(tokens), HIDDEN), "norm.weight": donor.norm.weight.data}
    weights |= {"d2t": tokens - torch.arange(len(tokens)), "t2d": torch.isin(torch.arange(VOCABULARY), tokens)}
    save_file(
        weights | {f"midlayer.{name}": each for name, each in layer.state_dict().items()}, folder / "model.safetensors"
    )
    values = json.loads((folder / "config.json").read_text()) | {"draft_vocab_size": len(tokens)} | config
    (folder / "config.json").write_text(json.dumps(values))

    def step(ids, features):
        embedded = layer.input_layernorm(model.get_input_embeddings().weight[ids])
        both = torch.cat((embedded, _normed(features, weights["midlayer.hidden_norm.weight"])), dim=-1)
        angles, mask = (
            donor.rotary_emb(both, torch.arange(ids.shape[1])[None]),
            torch.full((ids.shape[1],) * 2, -torch.inf),
        )
        x = features + layer.self_attn(both, position_embeddings=angles, attention_mask=mask.triu(1)[None, None])[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return donor.norm(x) @ weights["lm_head.weight"].T, x

    def features(ids):
        states = model(ids, output_hidden_states=True, use_cache=False).hidden_states
        return torch.cat([states[tap] for tap in sorted(taps)], dim=-1) @ weights["fc.weight"].T

    return _chained(step, features)


@contextmanager
def recording(choose):
    """Yields each draft's (tokens, earlier drafts, logits). An untrained head is never right, so `choose` drafts."""
    seen = []

    def sample(self, logits, rows, drafts):
        seen.extend(
            (list(request.tokens), list(drafts[request]), row) for request, row in zip(rows, logits, strict=True)
        )
        return [[choose(request.tokens + drafts[request])] for request in rows]

    with mock.patch.object(HeadDrafter, "_sample", sample):
        yield seen


def assert_drafts_as_reference(model, reference, predict, prompts=None, count=9, atol=TOLERANCE):
    """Generate while a draft token is wrong now and then, and check the tokens and every draft's logits."""
    prompts = [ids[0].tolist() for ids in prompts or (prompt(21), prompt(1), prompt(8))]
    whole = [ids + reference_steps(reference, torch.tensor([ids]), count)[0] for ids in prompts]

    def choose(tokens):
        right = next((each[len(tokens)] for each in whole if each[: len(tokens)] == tokens), 3)
        return (right + (len(tokens) % 5 == 0)) % VOCABULARY

    before = model.engine.stats
    with recording(choose) as seen:
        outputs = model.engine.generate(prompts, SamplingParams(temperature=0, max_tokens=count, ignore_eos=True))
    assert [output.prompt_token_ids + output.token_ids for output in outputs] == whole
    assert 0 < model.engine.stats.accepted_tokens - before.accepted_tokens < len(seen)
    for tokens, drafts, logits in seen:
        torch.testing.assert_close(logits, predict(tokens, drafts), atol=atol, rtol=0)
    return outputs
