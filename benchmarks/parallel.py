"""Measures SmolLM2-360M over two ranks against one process on the same cores, and prints a table."""

import argparse
from contextlib import ExitStack
from typing import Any

from benchmarks.cpu import cpu_model
from benchmarks.method import BATCH_SIZE
from benchmarks.models import SMOLLM2
from benchmarks.processes import progress
from benchmarks.recording import cpu_name, marked, record

PROMPT_TOKENS, NEW_TOKENS = 128, 64
MOST_OF_AN_EVEN_SHARE = 1.15
SHAPES = {"batch_size": BATCH_SIZE, "max_batch_size": 2 * BATCH_SIZE}  # so the most sequences run as two batches
ALONE = "one process"
LAYOUTS: dict[str, dict[str, Any]] = {
    ALONE: {},
    "tp 2": {"tp_degree": 2},
    "tp 2, vocab_parallel": {"tp_degree": 2, "vocab_parallel": True},
    "pp 2": {"pp_degree": 2},
}
# The least share of one process's decode speed, by layout and sequences.
TARGETS = {("tp 2", 1): 0.7, ("tp 2, vocab_parallel", 1): 0.7, ("pp 2", BATCH_SIZE): 0.8}


def rank_weight_bytes(model: Any) -> int:
    """The most bytes of weights that any rank has placed, padding and packing included."""
    loaded = model.loaded_model()
    return max(loaded.bytes_by_rank) if model.plan.config.world_size > 1 else loaded.weights.nbytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="in which the layouts take turns (default: %(default)s)")
    rounds = parser.parse_args().rounds
    # Late, so that --help doesn't wait for torch.
    import torch

    from benchmarks.serving.comparisons import load
    from optimum_ext.cli.benchmark import time_batch

    speeds: dict[tuple[str, int], list[float]] = {}  # the best prefill and decode
    with ExitStack() as stack:
        models = {name: stack.enter_context(load(**SHAPES, **layout)) for name, layout in LAYOUTS.items()}
        held = {name: rank_weight_bytes(model) for name, model in models.items()}
        for batch in (1, BATCH_SIZE, 2 * BATCH_SIZE) * rounds:
            for name, model in models.items():
                timing = time_batch(model, batch, PROMPT_TOKENS, NEW_TOKENS, runs=1)
                rates = [timing.prefill_tokens_per_second, timing.decode_tokens_per_second]
                progress(f"{name}, batch {batch}: {rates[0]:.0f} and {rates[1]:.1f} tokens/s")
                speeds[name, batch] = list(map(max, rates, speeds.get((name, batch), rates)))

    print("| | sequences | prefill, tokens/s | decode, tokens/s | of one process's decode | target | met |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for (name, batch), (prefill, decode) in speeds.items():
        share, least = decode / speeds[ALONE, batch][1], TARGETS.get((name, batch))
        verdict = f"{least:.0%} | {'yes' if share >= least else 'no'}" if least else " | "
        print(f"| {name} | {batch} | {prefill:,.0f} | {decode:,.1f} | {share:.0%} | {verdict} |")
        if least:
            figures = {"figure": marked(f"{share:.0%}", share >= least), "target": f"{least:.0%}", "CPU": cpu_name()}
            record("ranks", {"what": f"{name}, batch {batch}"}, figures)
    print("\n| | a rank's weights | of an even share | target | met |\n|---|--:|--:|--:|---|")
    for name, size in held.items():
        share = size * models[name].plan.config.world_size / held[ALONE]
        is_met = "yes" if share <= MOST_OF_AN_EVEN_SHARE else "no"
        verdict = f"{MOST_OF_AN_EVEN_SHARE} | {is_met}" if LAYOUTS[name].get("vocab_parallel") else " | "
        print(f"| {name} | {size / 1e6:,.0f} MB | {share:.2f} | {verdict} |")
    print(f"\n- {SMOLLM2.id} in bf16, on {torch.get_num_threads()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
