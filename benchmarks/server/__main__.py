"""Measures the server against its own engine, and prints a table."""

import argparse

from benchmarks.cpu import cpu_model

PARTS = ("throughput", "stall", "parsing", "crowd")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="of: %(choices)s")
    arguments = parser.parse_args()
    from benchmarks.server import parts  # late, so that --help doesn't wait for torch
    from benchmarks.serving.comparisons import print_lines

    print_lines((line for name in arguments.only for line in getattr(parts, name)()), "server")
    print(f"\n- On {cpu_model()}, whose cores the clients share with the server.")


if __name__ == "__main__":
    main()
