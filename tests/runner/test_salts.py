"""`cache_salt`: whose cached pages a request may share."""

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from tests.checkpoints import prompt, reference_steps

IDS = prompt(41)[0].tolist()


def test_a_salt_shares_pages_only_with_itself_but_a_pinned_prefix_with_all(llama, reference, tmp_path):
    settings = {"enforce_eager": True, "is_prefix_caching": True, "pa_block_size": 8, "sequence_length": 256}
    engine = NeuronModelForCausalLM.from_pretrained(llama, **settings).engine
    engine.save_prefix(IDS[:16], tmp_path / "prefix")
    engine.load_prefix(tmp_path / "prefix")
    salts = ["hers", "his", None, "", "hers", None]
    outputs = [engine.generate(IDS, SamplingParams(max_tokens=3, cache_salt=salt))[0] for salt in salts]
    assert [output.cached_tokens for output in outputs] == [16, 16, 16, 16, 40, 40]
    assert [output.token_ids for output in outputs] == [reference_steps(reference, prompt(41), 3)[0]] * 6
