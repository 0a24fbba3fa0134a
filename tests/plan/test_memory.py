"""The KV that sliding layers are charged for. A token takes 128 KiB in the 32 layers of Llama 3.1 8B's shape."""

import json
from pathlib import Path

import pytest

from optimum_ext.plan.report import plan_report
from optimum_ext.plan.resolve import make_plan

LLAMA = json.loads((Path(__file__).parents[1] / "data/llama-3.1-8b/config.json").read_text())
PAGE_OF_A_LAYER = 32 * 4096  # bytes
WINDOW_PAGES = (1024 + 4096) // 32 + 2  # the window, a chunk and two pages of slack


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr("optimum_ext.backends.backend.host_memory", lambda: 26 * 10**9)

    def with_sliding_layers(count, **settings):
        kinds = ["sliding_attention"] * count + ["full_attention"] * (32 - count)
        sliding = {"use_sliding_window": True, "sliding_window": 1024, "layer_types": kinds}
        family = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | family | sliding))
        return plan_report(make_plan(tmp_path, settings, reads_weights=False), None, None)

    return with_sliding_layers


@pytest.mark.parametrize(
    ("settings", "sliding_pages"),
    [
        ({"target": "cpu", "sequence_length": 16384}, 2 * WINDOW_PAGES),
        ({"target": "cpu", "sequence_length": 512}, 2 * 16),
        ({"target": "cpu", "sequence_length": 16384, "role": "prefill"}, 2 * 512),  # a hand-off keeps every page
        ({"target": "trn2", "sequence_length": 16384, "prefill_chunk_size": 4096}, 2 * 512),
    ],
)
def test_a_sliding_layer_holds_a_window_for_each_sequence_unless_it_keeps_all(report, settings, sliding_pages):
    full_pages = 2 * settings["sequence_length"] // 32
    expected = (24 * (sliding_pages + 1) + 8 * (full_pages + 1)) * PAGE_OF_A_LAYER
    assert report(24, batch_size=2, **settings)["kv_bytes_per_rank"] == expected


@pytest.mark.filterwarnings("ignore:.*lacks the memory")
def test_sliding_layers_leave_room_for_a_longer_sequence(report):
    none, half, every = (report(count, target="cpu")["neuron_config"]["sequence_length"] for count in (0, 16, 32))
    # Half the layers have all the room, less what the other half's windows take.
    assert half == pytest.approx(2 * none - WINDOW_PAGES * 32, abs=1024)
    assert none < half < every == LLAMA["max_position_embeddings"]


@pytest.mark.parametrize(
    ("sliding", "settings", "length"),
    [
        (32, {"pa_num_blocks": WINDOW_PAGES}, LLAMA["max_position_embeddings"]),
        (32, {"pa_num_blocks": 150}, 150 * 32),
        (32, {"pa_num_blocks": 200, "role": "prefill"}, 200 * 32),
        (31, {"pa_num_blocks": 200}, 200 * 32),
    ],
)
def test_a_sized_pool_shortens_the_length_unless_it_holds_every_layers_window(report, sliding, settings, length):
    assert report(sliding, target="cpu", **settings)["neuron_config"]["sequence_length"] == length
