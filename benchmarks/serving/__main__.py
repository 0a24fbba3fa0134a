"""Measures the engine's features with SmolLM2-360M, and prints a table."""

import argparse

from benchmarks.cpu import cpu_model
from benchmarks.models import SMOLLM2
from benchmarks.peers import Peers, add_cache_option

PARTS = ("prefix", "batching", "speculation", "drafts", "adapters", "overhead", "host")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="of: %(choices)s")
    add_cache_option(parser)
    arguments = parser.parse_args()
    # Late, so that --help doesn't wait for torch.
    import torch

    from benchmarks.serving.adapters import adapters
    from benchmarks.serving.comparisons import batching, prefix, print_lines, speculation
    from benchmarks.serving.drafts import drafts
    from benchmarks.serving.overhead import host, overhead

    parts = prefix, batching, speculation, drafts, adapters, overhead, host
    chosen = [part for part in parts if part.__name__ in arguments.only]
    print_lines((line for part in chosen for line in part(Peers(arguments.cache_dir))), "engine")
    print(f"\n- {SMOLLM2.id} in bf16 unless a row says otherwise, on {torch.get_num_threads()} cores of {cpu_model()}.")


if __name__ == "__main__":
    main()
